"""What the runtime asks of an engine."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax.extend.core import ClosedJaxpr

from jaxsgd.engines.cost import Cost, count_work

TileFunction = Callable[..., Sequence[Any]]


class Axes(NamedTuple):
    """The axes of the tile that lead an array's own, in this order."""

    seed: bool
    config: bool


SHARED, BY_SEED = Axes(False, False), Axes(True, False)
BY_CONFIG, BY_RUN = Axes(False, True), Axes(True, True)


class Tile(NamedTuple):
    """The runs that advance together: every one of `seeds` seeds with `configs` configurations.

    Attributes:
        lanes: The runs in a block of the lane engine.
        rows: If not 0, the rows of a batch to take at a time, so that a step stays in the cache.
        threads: The cores that the lane engine may spend on it.
    """

    seeds: int
    configs: int
    lanes: int = 0
    rows: int = 0
    threads: int = 1

    def leading(self, axes: Axes) -> tuple[int, ...]:
        return (self.seeds,) * axes.seed + (self.configs,) * axes.config

    def needed(self, seeds: int, configs: int) -> int:
        """The number of tiles that cover a grid."""
        return math.ceil(seeds / self.seeds) * math.ceil(configs / self.configs)


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """A function of one run, from plain arrays to plain arrays.

    Attributes:
        once: Whether it runs once for a tile, and not in every segment.
        compiled: Whatever engines have made of it, under keys of their own.
    """

    jaxpr: ClosedJaxpr
    inputs: tuple[Axes, ...]
    outputs: tuple[Axes, ...]
    once: bool
    compiled: dict[Any, Any] = dataclasses.field(default_factory=dict)


class Engine(Protocol):
    """Sizes tiles, and compiles stages for them."""

    name: str
    workers: list[jax.Device]
    """The device of each thread that may run a tile."""

    def tiles(self, cost: Cost, seeds: int, configs: int) -> list[Tile]:
        """The tiles that are worth considering for a grid of runs."""

    def pace(self, cost: Cost, tile: Tile) -> float:
        """Guess the seconds that one step of a tile takes."""

    def compile(self, stage: Stage, tile: Tile, device: jax.Device) -> TileFunction:
        """Return `stage` for a whole tile. Equal requests share one compilation."""

    def place(self, array: Any, device: jax.Device) -> Any:
        """Put an array that many calls will read where the kernels want it."""


def is_minor(stage: Stage, negligible: float) -> bool:
    """Whether a stage runs once, and has less work than is `negligible`."""
    if stage.once and "work" not in stage.compiled:
        stage.compiled["work"] = count_work(stage.jaxpr.jaxpr).size
    return stage.once and stage.compiled["work"] < negligible


def grid_pace(engine: Engine, cost: Cost, tile: Tile, seeds: int, configs: int) -> float:
    """Guess the seconds for one step of every run of a grid."""
    return math.ceil(tile.needed(seeds, configs) / len(engine.workers)) * engine.pace(cost, tile)


def even_tile(seeds: int, configs: int, most: int, workers: int) -> tuple[int, int]:
    """Split a grid into tiles of at most `most` runs that waste little and occupy every worker.

    Configurations fill a tile first, because those of one seed share each batch.

    >>> even_tile(seeds=8, configs=20, most=16, workers=2)
    (1, 10)
    >>> even_tile(seeds=32, configs=32, most=4096, workers=2)
    (16, 32)
    """
    most = max(1, min(most, math.ceil(seeds * configs / workers)))
    columns = math.ceil(configs / most)
    if seeds == 1:
        columns = math.ceil(columns / workers) * workers
    width = math.ceil(configs / columns)
    rows = math.ceil(seeds / max(1, most // width))
    if columns % workers:
        rows = min(seeds, math.ceil(rows / workers) * workers)
    return math.ceil(seeds / rows), width
