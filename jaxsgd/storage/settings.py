"""The settings of a run as JSON, so that a stored run can go on with them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxsgd import probes
from jaxsgd.core.fingerprint import label
from jaxsgd.storage.skeletons import from_json, to_json
from jaxsgd.training.monitors import Stop
from jaxsgd.training.records import Probe
from jaxsgd.training.sampling import Sampler
from jaxsgd.training.settings import Settings


def settings_to_json(settings: Settings) -> dict[str, Any]:
    """Devices belong to a process, so the sharding is left out."""
    stop = settings.stop and dataclasses.asdict(settings.stop)
    return vars(settings) | {
        "sampler": to_json(settings.sampler),
        "probes": list(map(_probe_to_json, settings.probes)),
        "compute_dtype": settings.compute_dtype and settings.compute_dtype.name,
        "keep_best": to_json(settings.keep_best),
        "stop": stop and {name: to_json(x) for name, x in stop.items()},
        "sharding": None,
        "record_at": to_json(settings.record_at),
    }


def settings_from_json(fields: dict[str, Any]) -> Settings:
    builders: dict[str, Callable[[Any], Any]] = {
        "sampler": lambda listed: Sampler(*listed),
        "probes": lambda listed: tuple(map(_probe_from_json, listed)),
        "compute_dtype": jnp.dtype,
        "keep_best": tuple,
        "record_at": tuple,
        "stop": lambda stop: Stop(**stop),
    }
    given = {name: value for name, value in fields.items() if value is not None}
    return Settings(**given | {n: build(given[n]) for n, build in builders.items() if n in given})


def _probe_to_json(probe: Any) -> Any:
    """One of ours by its name and options. Of the user's, only the name can be kept."""
    if not isinstance(probe, Probe):
        return probe if isinstance(probe, str) else label(probe)
    return {"name": label(probe), "options": {name: to_json(x) for name, x in probe.options}}


def _probe_from_json(probe: Any) -> Any:
    if isinstance(probe, str):
        return probe
    ours = {name: x for name, x in vars(probes).items() if isinstance(x, Probe)}
    return ours[probe["name"]](**{name: from_json(x) for name, x in probe["options"].items()})
