"""The lane engine: lay the runs of a tile out over the lanes of compiled kernels."""

import functools
import math
from typing import Any

import jax
import numpy as np

from jaxsgd.engines import hardware
from jaxsgd.engines.cost import Cost
from jaxsgd.engines.interface import (
    BY_RUN,
    Axes,
    Engine,
    Stage,
    Tile,
    TileFunction,
    even_tile,
    grid_pace,
    is_minor,
)
from jaxsgd.engines.lanes import kernel
from jaxsgd.engines.lanes.mode import WIDTHS, Mode
from jaxsgd.engines.lanes.normalize import LaneProgram, Unsupported, normalize
from jaxsgd.engines.lanes.pace import best_rows, best_threads, block_seconds
from jaxsgd.engines.lanes.target import host

# A tile has as many blocks as make a segment take this long, so that Python's share is small.
_TILE_SECONDS = 0.15
_SEGMENT_OVERHEAD = 5e-4  # The seconds that Python takes for each segment of a tile.
_TILE_BYTES = 2**24
_MOST_THREADS = 16


class LaneEngine:
    """Runs a stage as one native loop in which each SIMD lane is a run.

    If a tile's configurations fill whole blocks, the lanes of a block share a seed, and with it
    each batch. Otherwise the lanes mix seeds, and each gathers its own. A block with fewer lanes
    than a vector fills the rest of it from the last axis of each array.

    Args:
        fallback: Runs a stage that the lane compiler does not support, such as a rare initializer.
        negligible: A stage that runs once and does less work than this is not optimized.
    """

    name = "lanes"

    def __init__(self, fallback: Engine, negligible: float = 0) -> None:
        self._negligible = negligible
        self._fallback, self._target = fallback, host()
        self.workers = fallback.workers[:1] * hardware.cores()

    def tiles(self, cost: Cost, seeds: int, configs: int) -> list[Tile]:
        tuning = self._target.tuning
        widest = tuning.registers_wide * self._target.vector_bytes // cost.itemsize
        widest = min(widest, 2 * seeds * configs - 1)  # At most half of the lanes may be idle.

        def seconds(tile: Tile) -> float:
            python = tile.needed(seeds, configs) * _SEGMENT_OVERHEAD / cost.segment_steps
            return grid_pace(self, cost, tile, seeds, configs) + python

        # A tie goes to the shared seed.
        return [
            min((self._fill(cost, seeds, configs, lanes, x) for x in (False, True)), key=seconds)
            for lanes in WIDTHS
            if lanes <= widest
        ]

    def pace(self, cost: Cost, tile: Tile) -> float:
        tuning = self._target.tuning
        seconds = block_seconds(cost, Mode(self._target, tile.lanes, tile.threads), tile.rows)
        if _mixes_seeds(tile) and cost.batch_bytes:
            gather = tuning.gather_latency + cost.batch_bytes / tuning.gather_speed
            seconds = seconds * tuning.mixed_seeds + tile.lanes * gather
        return math.ceil(tile.seeds * tile.configs / tile.lanes) * (seconds + tuning.step_latency)

    def _fill(self, cost: Cost, seeds: int, configs: int, lanes: int, mixes_seeds: bool) -> Tile:
        """A tile with blocks of `lanes` runs. Cores that get no tile help the others."""
        mode, cores = Mode(self._target, lanes), len(self.workers)
        rows = best_rows(cost, mode)  # For one thread, since helpers may turn out to be of no use.
        step = self.pace(cost, Tile(1, lanes, lanes, rows))
        seconds = min(cost.steps, cost.segment_steps) * step
        blocks = int(min(_TILE_SECONDS / seconds, _TILE_BYTES / (lanes * cost.peak_bytes)))
        if mixes_seeds:
            blocks = min(blocks, _TILE_BYTES // max(lanes * cost.feed_bytes, 1))
            tile = Tile(*even_tile(seeds, configs, max(blocks, 1) * lanes, cores), lanes, rows)
        else:
            most_seeds = max(1, _TILE_BYTES // max(cost.feed_bytes, 1))
            across = math.ceil(configs / lanes)
            height, width = even_tile(seeds, across, min(blocks, most_seeds * across), cores)
            tile = Tile(height, width * lanes, lanes, rows)
        free = min(max(cores // tile.needed(seeds, configs), 1), _MOST_THREADS)
        return tile._replace(threads=best_threads(cost, mode._replace(threads=free), rows))

    def compile(self, stage: Stage, tile: Tile, device: jax.Device) -> TileFunction:
        try:
            program = translate(stage, tile)
        except Unsupported:
            return self._fallback.compile(stage, tile, device)
        by_config = any(axes.config for axes in stage.outputs)
        mode = Mode(self._target, tile.lanes, tile.threads if by_config and not stage.once else 1)
        if is_minor(stage, self._negligible if by_config else math.inf):
            mode = mode._replace(target=self._target.hurried())
        if (key := (self.name, id(program), mode)) not in stage.compiled:
            stage.compiled[key] = kernel.Kernel(program, mode)
        return functools.partial(_call, stage.compiled[key], stage, _Blocks(stage, tile))

    def place(self, array: Any, device: jax.Device) -> Any:
        return np.asarray(array, order="C")


def translate(stage: Stage, tile: Tile) -> LaneProgram:
    """The lane compiler's program for a stage, or `Unsupported` with the reason."""
    varying = tuple(map(_Blocks(stage, tile).varies, stage.inputs))
    if varying not in stage.compiled:
        try:
            stage.compiled[varying] = normalize(stage.jaxpr, varying)
        except Unsupported as error:
            stage.compiled[varying] = str(error)
    if isinstance(known := stage.compiled[varying], str):
        raise Unsupported(known)
    return known


def _mixes_seeds(tile: Tile) -> bool:
    return tile.seeds > 1 and tile.configs % tile.lanes > 0


class _Blocks:
    """Where the runs of a tile go among the blocks and lanes of a kernel."""

    def __init__(self, stage: Stage, tile: Tile) -> None:
        # A stage that depends on the seed alone takes a block for each, and leaves the lanes idle.
        self._by_seed = not any(axes.config for axes in stage.outputs)
        self._mixed = not self._by_seed and _mixes_seeds(tile)
        self._tile, self._runs = tile, tile.seeds * tile.configs
        places = np.minimum(np.arange(-self._runs % tile.lanes + self._runs), self._runs - 1)
        self._places = places.reshape(-1, tile.lanes)

    def varies(self, axes: Axes) -> bool:
        return axes.config or (axes.seed and self._mixed)

    def spread(self, array: Any, axes: Axes) -> np.ndarray:
        array, tile = np.asarray(array), self._tile
        if not (axes.seed or axes.config):
            return array[None]
        if axes == BY_RUN:
            own = array.shape[2:]
            if self._runs % tile.lanes:
                return array.reshape(self._runs, *own)[self._places]
            return array.reshape(len(self._places), tile.lanes, *own)
        if self._by_seed:
            return array if axes.seed else np.broadcast_to(array[0], (1, tile.lanes))
        if axes.config:
            return array[self._places % tile.configs]
        if self._mixed:
            return array[self._places // tile.configs]
        needs_no_copy = tile.seeds == 1 or tile.configs == tile.lanes
        return array if needs_no_copy else array[self._places[:, 0] // tile.configs]

    def gather(self, array: np.ndarray, axes: Axes) -> np.ndarray:
        own, tile = array.shape[2:], self._tile
        if not axes.config:
            return array[:, 0] if axes.seed else array[0, 0, ...]
        if self._runs % tile.lanes:
            array = array.reshape(self._places.size, *own)[: self._runs]
        return array.reshape(tile.seeds, tile.configs, *own)


def _call(compiled: kernel.Kernel, stage: Stage, blocks: _Blocks, *arrays: Any) -> list[np.ndarray]:
    results = compiled(*map(blocks.spread, arrays, stage.inputs))
    return list(map(blocks.gather, results, stage.outputs))
