"""Choose the engine and the tile for a group of runs."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax

from jaxsgd.engines import hardware
from jaxsgd.engines.cost import Cost
from jaxsgd.engines.interface import Engine, Stage, Tile, grid_pace
from jaxsgd.engines.xla import XlaEngine

ENGINES = ("auto", "xla", "lanes")
# Beyond so many bytes in one row's largest array, or in a run's state, no cache holds a step.
_ARRAY_BYTES, _STATE_BYTES = 2**24, 2**25
# A group that takes longer gets XLA's full optimization, and so does a convolution, which needs it.
_LONG_SECONDS = 5.0
_NEGLIGIBLE = 0.01  # Of a run's work.
_TINY = 3e6  # Multiply-adds and other elements.
_DOUBT = 1.5  # The models of the engines' speed cannot tell times within this factor apart.
# Trials may take this share of a sweep. Each takes some seconds, and more for each operation.
_TRIAL_SHARE, _SETUP_SECONDS, _EQUATION_SECONDS, _MOST_RIVALS = 0.05, 1.0, 2e-3, 3


class Choice(NamedTuple):
    engine: Engine
    reason: str
    tile: Tile

    def pace(self, cost: Cost, seeds: int, configs: int) -> float:
        """Guess the seconds for one step of every run of a grid."""
        return grid_pace(self.engine, cost, self.tile, seeds, configs)


def local_devices() -> list[jax.Device]:
    """All of this process's devices, or the one that the user has made the default."""
    default = jax.default_device.value
    return [default] if isinstance(default, jax.Device) else jax.local_devices(backend=default)


def require_engine(name: str) -> None:
    if name not in ENGINES:
        raise ValueError(f"engine must be one of {ENGINES}, got {name!r}.")


def choose(
    name: str, stage: Stage, cost: Cost, seeds: int, configs: int, *, needs_jax: str = ""
) -> list[Choice]:
    """The choices that `name` allows, each with its reason, and the most promising first.

    Args:
        stage: The one that takes the time.
        needs_jax: What, if anything, needs the stages to be plain jitted functions.
    """
    require_engine(name)
    devices = local_devices()
    build = functools.partial(
        XlaEngine,
        devices,
        cores=hardware.cores() / (seeds * configs),
        negligible=_NEGLIGIBLE * cost.steps * cost.work.elements,
        follows=bool(needs_jax),
    )
    (xla,) = ranked({build(): "requested"}, cost, seeds, configs)
    rival = xla.pace(cost, seeds, configs)
    is_long = rival * cost.steps > _LONG_SECONDS
    if cost.work.convolves or is_long:
        xla = xla._replace(engine=build(level=3))
    if name == "xla":
        return [xla]
    if needs_jax:
        return _instead(name, xla, needs_jax)
    if name == "auto" and devices[0].platform != "cpu":
        return [xla._replace(reason=f"the device is a {devices[0].platform.upper()}")]
    is_large = cost.work.largest > _ARRAY_BYTES * max(cost.rows, 1)
    if name == "auto" and (is_large or cost.state_bytes > _STATE_BYTES):
        return [xla._replace(reason="the model is too large for lanes to stay in the cache")]

    from jaxsgd.engines.lanes.engine import LaneEngine, translate
    from jaxsgd.engines.lanes.graph import Unsupported

    # Unoptimized lanes are seven times as slow, so that suits only a short group's tiny stages.
    whole = cost.steps * cost.work.size
    minor = max(_NEGLIGIBLE / 20 * whole, 0 if is_long else min(2 * _NEGLIGIBLE * whole, _TINY))
    try:
        lanes: Engine = LaneEngine(
            XlaEngine(jax.local_devices(backend="cpu")[:1]),
            minor,
        )
        reasons = {lanes: "requested"}
        if name == "auto":
            reasons[lanes] = "supported, and expected to be faster"
            reasons[xla.engine] = "expected to be faster than lanes"
        choices = ranked(reasons, cost, seeds, configs)
        translate(stage, next(x.tile for x in choices if x.engine is lanes))
    except Unsupported as error:
        return _instead(name, xla, str(error))
    return choices


def ranked(reasons: Mapping[Engine, str], cost: Cost, seeds: int, configs: int) -> list[Choice]:
    """Every tile of some engines for a grid of runs, from the fastest by their own guesses."""
    choices = (
        Choice(engine, reason, tile)
        for engine, reason in reasons.items()
        for tile in engine.tiles(cost, seeds, configs)
    )
    return sorted(choices, key=lambda choice: choice.pace(cost, seeds, configs))


def worth_timing(
    choices: Sequence[Choice], cost: Cost, seeds: int, configs: int, steps: int
) -> Sequence[Choice]:
    """The first choice, and as many that may be faster as `steps` more steps repay trying."""
    best = choices[0].pace(cost, seeds, configs)
    trial = _SETUP_SECONDS + _EQUATION_SECONDS * cost.work.equations
    count = min(int(_TRIAL_SHARE * steps * best / trial), _MOST_RIVALS)
    return [x for x in choices[: 1 + count] if x.pace(cost, seeds, configs) <= _DOUBT * best]


def _instead(name: str, xla: Choice, unsupported: str) -> list[Choice]:
    """XLA in place of lanes, which do not support something, unless lanes were asked for."""
    if name == "lanes":
        raise ValueError(
            f'the lane engine does not support {unsupported}. Use engine="auto" or "xla".'
        ) from None
    return [xla._replace(reason=f"lanes do not support {unsupported}")]
