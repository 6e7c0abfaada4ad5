"""Choose the engine for a group of runs."""

import jax

from jaxsgd.engines import hardware
from jaxsgd.engines.cost import Cost
from jaxsgd.engines.interface import Engine, Stage, grid_pace
from jaxsgd.engines.xla import XlaEngine

ENGINES = ("auto", "xla", "lanes")
# Lanes multiply the working set by their number. Past this, no cache holds it.
_LANE_BYTES = 2**20


def local_devices() -> list[jax.Device]:
    """All of this process's devices, or the one that the user has made the default."""
    default = jax.default_device.value
    return [default] if isinstance(default, jax.Device) else jax.local_devices(backend=default)


def choose(name: str, stage: Stage, cost: Cost, seeds: int, configs: int) -> tuple[Engine, str]:
    """Return the engine that `name` asks for, and the reason for it. `stage` is the hot one."""
    devices = local_devices()
    xla = XlaEngine(devices, one_core=seeds * configs >= hardware.cores())
    if name == "xla":
        return xla, "requested"
    if name == "auto" and devices[0].platform != "cpu":
        return xla, f"the device is a {devices[0].platform.upper()}"
    if name == "auto" and cost.live_bytes > _LANE_BYTES:
        return xla, "the model is too large for lanes to stay in the cache"

    from jaxsgd.engines.lanes.engine import LaneEngine, translate
    from jaxsgd.engines.lanes.graph import Unsupported

    lanes = LaneEngine(XlaEngine(jax.local_devices(backend="cpu")[:1]))
    tile = lanes.tile(cost, seeds, configs)
    rival = grid_pace(xla, cost, xla.tile(cost, seeds, configs), seeds, configs)
    if name == "auto" and rival < grid_pace(lanes, cost, tile, seeds, configs):
        return xla, "too few runs of this size to fill the lanes"
    try:
        translate(stage, tile)
    except Unsupported as error:
        if name == "lanes":
            raise ValueError(
                f'the lane engine does not support {error}. Use engine="auto" or "xla".'
            ) from None
        return xla, f"lanes do not support {error}"
    return lanes, "requested" if name == "lanes" else "supported, and expected to be faster"
