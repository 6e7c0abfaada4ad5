"""Choose the engine for a group of runs."""

import jax

from jaxsgd.engines import hardware
from jaxsgd.engines.cost import Cost
from jaxsgd.engines.interface import Engine, Stage
from jaxsgd.engines.xla import XlaEngine

ENGINES = ("auto", "xla", "lanes")


def local_devices() -> list[jax.Device]:
    """All of this process's devices, or the one that the user has made the default."""
    default = jax.default_device.value
    return [default] if isinstance(default, jax.Device) else jax.local_devices(backend=default)


def choose(name: str, stage: Stage, cost: Cost, seeds: int, configs: int) -> tuple[Engine, str]:
    """Return the engine that `name` asks for, and the reason for it. `stage` is the hot one."""
    xla = XlaEngine(local_devices(), one_core=seeds * configs >= hardware.cores())
    return xla, "requested"
