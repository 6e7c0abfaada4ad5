"""The lane engine: lay the runs of a tile out over the lanes of compiled kernels."""

import functools
import math
from typing import Any

import jax
import numpy as np

from jaxsgd.engines import hardware
from jaxsgd.engines.cost import CHUNKS, Cost
from jaxsgd.engines.interface import (
    BY_RUN,
    Axes,
    Engine,
    Stage,
    Tile,
    TileFunction,
    even_tile,
    grid_pace,
)
from jaxsgd.engines.lanes import host, kernel, tuning
from jaxsgd.engines.lanes.normalize import LaneProgram, Unsupported, normalize


class LaneEngine:
    """Runs a stage as one native loop in which each SIMD lane is a run.

    If a tile's configurations fill whole blocks, the lanes of a block share a seed, and with it
    each batch. Otherwise the lanes mix seeds, and each gathers its own. A block with fewer lanes
    than a vector fills the rest of it from the last axis of each array.

    Args:
        fallback: Runs a stage that the lane compiler does not support, such as a rare initializer.
    """

    name = "lanes"

    def __init__(self, fallback: Engine) -> None:
        self._fallback = fallback
        self.workers = fallback.workers[:1] * hardware.cores()

    def tile(self, cost: Cost, seeds: int, configs: int) -> Tile:
        widest = tuning.REGISTERS_WIDE * host.vector_bytes() // cost.itemsize
        tiles = [
            lay_out(cost, seeds, configs, lanes)._replace(rows=_best_rows(cost, lanes))
            for lanes in kernel.WIDTHS
            for lay_out in (self._shared_seeds, self._mixed_seeds)
            if lanes <= widest
        ]
        # A tie goes to the narrower block, and then to the shared seed.
        return min(tiles, key=lambda tile: grid_pace(self, cost, tile, seeds, configs))

    def pace(self, cost: Cost, tile: Tile) -> float:
        seconds = _block_seconds(cost, tile.lanes, tile.rows)
        if _mixes_seeds(tile) and cost.batch_bytes:
            gather = tuning.GATHER_LATENCY + cost.batch_bytes / tuning.GATHER_SPEED
            seconds = seconds * tuning.MIXED_SEEDS + tile.lanes * gather
        return math.ceil(tile.seeds * tile.configs / tile.lanes) * (seconds + tuning.STEP_LATENCY)

    def _shared_seeds(self, cost: Cost, seeds: int, configs: int, lanes: int) -> Tile:
        most = int(self._most_blocks(cost, lanes))
        rows, blocks = even_tile(seeds, math.ceil(configs / lanes), most, len(self.workers))
        return Tile(rows, blocks * lanes, lanes)

    def _mixed_seeds(self, cost: Cost, seeds: int, configs: int, lanes: int) -> Tile:
        most = min(
            self._most_blocks(cost, lanes) * lanes, tuning.TILE_BYTES / max(cost.feed_bytes, 1)
        )
        return Tile(
            *even_tile(seeds, configs, max(int(most) // lanes, 1) * lanes, len(self.workers)), lanes
        )

    def _most_blocks(self, cost: Cost, lanes: int) -> float:
        seconds = cost.steps * self.pace(cost, Tile(1, lanes, lanes))
        return min(tuning.TILE_SECONDS / seconds, tuning.TILE_BYTES / (lanes * cost.peak_bytes))

    def compile(self, stage: Stage, tile: Tile, device: jax.Device) -> TileFunction:
        try:
            program = translate(stage, tile)
        except Unsupported:
            return self._fallback.compile(stage, tile, device)
        key = self.name, id(program), tile.lanes
        if key not in stage.compiled:
            stage.compiled[key] = kernel.Kernel(program, tile.lanes)
        return functools.partial(_call, stage.compiled[key], stage, _Blocks(stage, tile))

    def place(self, array: Any, device: jax.Device) -> Any:
        return np.asarray(array, order="C")


def translate(stage: Stage, tile: Tile) -> LaneProgram:
    """The lane compiler's program for a stage, or `Unsupported` with the reason."""
    if not host.supported():
        raise Unsupported("this operating system or processor")
    varying = tuple(map(_Blocks(stage, tile).varies, stage.inputs))
    if varying not in stage.compiled:
        try:
            stage.compiled[varying] = normalize(stage.jaxpr, varying)
        except Unsupported as error:
            stage.compiled[varying] = str(error)
    if isinstance(known := stage.compiled[varying], str):
        raise Unsupported(known)
    return known


def _block_seconds(cost: Cost, lanes: int, rows: int) -> float:
    """Guess the seconds of one step of a block, which takes `rows` at a time unless that is 0."""
    register, work = host.vector_bytes(), cost.work
    chunk = max(1, register // (4 * lanes))
    size = lanes * chunk * cost.itemsize
    products, elements = (
        x[CHUNKS.index(chunk)] / x[0] if x[0] else 1.0 for x in work.vectors.tolist()
    )
    parts = cost.rows / rows if rows else 1
    sums = (parts - 1) * tuning.PART_ELEMENTS * cost.state_bytes / cost.itemsize
    packed = work._replace(
        products=work.products * products, elements=(work.elements + sums) * elements
    )
    seconds = packed.seconds(*tuning.SPEED) * size / tuning.SPEED_BYTES
    seconds *= 1 + tuning.NARROW * (chunk - 1)
    if lanes * cost.itemsize > register and lanes * cost.live_bytes > tuning.L1_BYTES:
        return seconds * tuning.SPILLED
    # Of the state, only the parameters are read in every part.
    working_set = lanes * (cost.state_bytes / 3 + (cost.live_bytes - cost.state_bytes) / parts)
    doublings = math.log2(max(1, working_set / hardware.cache_bytes()))
    return seconds * min(1 + tuning.DOUBLING * doublings, tuning.MOST_SPILLED)


def _best_rows(cost: Cost, lanes: int) -> int:
    fewest = 1 if cost.work.convolves else tuning.FEWEST_ROWS
    sizes = [0, *(x for x in range(fewest, min(cost.rows, tuning.MOST_ROWS)) if not cost.rows % x)]
    return min(sizes, key=lambda rows: _block_seconds(cost, lanes, rows))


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
