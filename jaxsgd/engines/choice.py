"""Choose the engine for a group of runs."""

import functools
from typing import NamedTuple

import jax

from jaxsgd.engines import hardware
from jaxsgd.engines.cost import Cost
from jaxsgd.engines.interface import Engine, Stage, Tile, grid_pace
from jaxsgd.engines.xla import XlaEngine

ENGINES = ("auto", "xla", "lanes")
# Lanes block only convolutions for the cache, so XLA is faster on larger arrays or models.
_LANE_BYTES, _CONVOLUTION_BYTES, _STATE_BYTES = 2**20, 2**24, 2**22
# A group that takes longer gets XLA's full optimization, and so does a convolution, which needs it.
_LONG_SECONDS = 5.0
_NEGLIGIBLE = 0.01  # Of a run's work.


class Choice(NamedTuple):
    engine: Engine
    reason: str
    tile: Tile


def local_devices() -> list[jax.Device]:
    """All of this process's devices, or the one that the user has made the default."""
    default = jax.default_device.value
    return [default] if isinstance(default, jax.Device) else jax.local_devices(backend=default)


def choose(
    name: str, stage: Stage, cost: Cost, seeds: int, configs: int, *, needs_jax: str = ""
) -> Choice:
    """Return the engine that `name` asks for, why, and its tile.

    Args:
        stage: The one that takes the time.
        needs_jax: What, if anything, needs the stages to be plain jitted functions.
    """
    devices = local_devices()
    build = functools.partial(
        XlaEngine,
        devices,
        one_core=seeds * configs >= hardware.cores(),
        negligible=_NEGLIGIBLE * cost.steps * cost.work.elements,
        follows=bool(needs_jax),
    )
    xla = build()
    xla_tile = xla.tile(cost, seeds, configs)
    rival = grid_pace(xla, cost, xla_tile, seeds, configs)
    if cost.work.convolves or rival * cost.steps > _LONG_SECONDS:
        xla = build(level=3)
    if name == "xla":
        return Choice(xla, "requested", xla_tile)
    if needs_jax:
        return _instead(name, Choice(xla, needs_jax, xla_tile))
    if name == "auto" and devices[0].platform != "cpu":
        return Choice(xla, f"the device is a {devices[0].platform.upper()}", xla_tile)
    most = (_CONVOLUTION_BYTES if cost.work.convolves else _LANE_BYTES) * max(cost.rows, 1)
    if name == "auto" and (cost.work.largest > most or cost.state_bytes > _STATE_BYTES):
        return Choice(xla, "the model is too large for lanes to stay in the cache", xla_tile)

    from jaxsgd.engines.lanes.engine import LaneEngine, translate
    from jaxsgd.engines.lanes.graph import Unsupported

    try:
        lanes = LaneEngine(XlaEngine(jax.local_devices(backend="cpu")[:1]))
        tile = lanes.tile(cost, seeds, configs)
        if name == "auto" and rival < grid_pace(lanes, cost, tile, seeds, configs):
            return Choice(xla, "expected to be faster than lanes", xla_tile)
        translate(stage, tile)
    except Unsupported as error:
        return _instead(name, Choice(xla, str(error), xla_tile))
    return Choice(
        lanes, "requested" if name == "lanes" else "supported, and expected to be faster", tile
    )


def _instead(name: str, xla: Choice) -> Choice:
    """XLA in place of lanes, which do not support `xla.reason`, unless lanes were asked for."""
    if name == "lanes":
        raise ValueError(
            f'the lane engine does not support {xla.reason}. Use engine="auto" or "xla".'
        ) from None
    return xla._replace(reason=f"lanes do not support {xla.reason}")
