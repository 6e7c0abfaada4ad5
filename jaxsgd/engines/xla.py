"""The XLA engine: `jit(vmap(vmap(stage)))` on tiles, with one thread for each core or device."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jaxsgd.core.convolutions import for_cpu
from jaxsgd.core.memory import free_bytes
from jaxsgd.engines import hardware
from jaxsgd.engines.cost import Cost, count_work
from jaxsgd.engines.interface import Axes, Stage, Tile, TileFunction, even_tile

_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
# XLA spreads a small loop over cores badly, so tiles that have a core each keep to it.
_ONE_CORE = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
# The seconds to launch one operation; then multiply-adds and other elements per second.
_CPU_SPEED, _ACCELERATOR_SPEED = (9e-7, 9e10, 2e10), (3e-7, 3e12, 1e11)
_STEP_SECONDS = {True: 2e-6, False: 2e-5}  # The least for a step, by whether it is on a CPU.
_CONVOLUTION_SLOWDOWN = 5.0
# XLA uses one more core for each so many seconds of a mean operation, at a share of its speed.
_CORE_SECONDS, _CORE_SHARE = 4e-6, 0.55
_CACHE_SHARE = 2.0
_MAX_CPU_RUNS = 2048
_DEVICE_SHARE = 0.5
_MAX_FEED_BYTES = 2**25


class XlaEngine:
    """Runs anything that JAX can, on any backend.

    Args:
        cores: Those that a tile has to itself. It keeps to one, unless there are more.
        level: LLVM's optimization level on a CPU. 1 compiles up to twice as fast as 3, and dense
            layers run no slower for it.
        negligible: A stage that runs once and makes fewer elements than this is not optimized.
        follows: Whether JAX places a stage by its arguments, as a run with sharded arrays needs.
    """

    name = "xla"

    def __init__(
        self,
        devices: list[jax.Device],
        *,
        cores: float = 1,
        level: int = 1,
        negligible: float = 0,
        follows: bool = False,
    ) -> None:
        self._on_cpu = devices[0].platform == "cpu"
        self._options = _CPU_OPTIONS | (_ONE_CORE if cores <= 1 else {})
        self._cores = max(cores, 1)
        self._level, self._negligible, self._follows = level, negligible, follows
        threads = max(len(devices), hardware.cores()) if self._on_cpu else len(devices)
        self.workers = [devices[index % len(devices)] for index in range(threads)]

    def tiles(self, cost: Cost, seeds: int, configs: int) -> list[Tile]:
        if self._on_cpu:
            each = cost.live_bytes + cost.batch_bytes / configs
            fits = int(_CACHE_SHARE * hardware.cache_bytes() / each)
            most_seeds = _MAX_FEED_BYTES // max(cost.feed_bytes, 1)
            # Under `vmap` a convolution gets groups, for which XLA has no fast kernel.
            most = 1 if cost.work.convolves else min(fits, _MAX_CPU_RUNS, most_seeds * configs)
        else:
            most = fit_in_memory(cost, configs, free_bytes(self.workers[0]))
        return [Tile(*even_tile(seeds, configs, most, len(self.workers)))]

    def pace(self, cost: Cost, tile: Tile) -> float:
        launch, products, elements = _CPU_SPEED if self._on_cpu else _ACCELERATOR_SPEED
        if self._on_cpu and cost.work.convolves:
            products /= _CONVOLUTION_SLOWDOWN
        seconds = cost.work.products / products + cost.work.elements / elements
        seconds *= tile.seeds * tile.configs * cost.itemsize / 4
        if self._on_cpu:
            cores = min(self._cores, 1 + seconds / max(cost.work.equations, 1) // _CORE_SECONDS)
            seconds /= 1 + _CORE_SHARE * (cores - 1)
        return seconds + max(launch * cost.work.equations, _STEP_SECONDS[self._on_cpu])

    def compile(self, stage: Stage, tile: Tile, device: jax.Device) -> TileFunction:
        key = self.name, tile[:2], device, self._level, self._follows, *self._options
        if key not in stage.compiled:
            minor = stage.once and count_work(stage.jaxpr.jaxpr).elements < self._negligible
            options = self._options | {
                "xla_backend_optimization_level": 0 if minor else self._level
            }
            fast = dataclasses.replace(stage, jaxpr=for_cpu(stage.jaxpr)) if self._on_cpu else stage
            jit = functools.partial(
                jax.jit, over_tile(fast, tile), compiler_options=options if self._on_cpu else None
            )
            if self._follows:
                stage.compiled[key] = jit()
            else:
                sharding = jax.device_put(0, device).sharding
                shapes = tile_shapes(stage, tile, sharding)
                stage.compiled[key] = jit(out_shardings=sharding).lower(*shapes).compile()
        return stage.compiled[key]

    def place(self, array: Any, device: jax.Device) -> Any:
        return jax.device_put(array, None if self._follows else device)


def fit_in_memory(cost: Cost, configs: int, free: int) -> int:
    """The most runs that an accelerator should hold. It is fastest on as many as it can."""
    each = cost.peak_bytes + (cost.feed_bytes + 16 * cost.batch_bytes) / configs
    return int(_DEVICE_SHARE * free / each)


def over_tile(stage: Stage, tile: Tile) -> TileFunction:
    """Map a stage over configurations and then seeds, so that one seed gathers each batch once."""
    function: Any = jaxpr_as_fun(stage.jaxpr)
    for field, size in (("config", tile.configs), ("seed", tile.seeds)):
        inputs, outputs = ([getattr(axes, field) for axes in side] for side in _sides(stage))
        function = _map(function, inputs, outputs, size)
    return function


def tile_shapes(stage: Stage, tile: Tile, sharding: Any = None) -> list[jax.ShapeDtypeStruct]:
    return [
        jax.ShapeDtypeStruct(tile.leading(axes) + aval.shape, aval.dtype, sharding=sharding)
        for axes, aval in zip(stage.inputs, stage.jaxpr.in_avals, strict=True)
    ]


def _sides(stage: Stage) -> tuple[tuple[Axes, ...], tuple[Axes, ...]]:
    return stage.inputs, stage.outputs


def _map(
    function: TileFunction, inputs: list[bool], outputs: list[bool], size: int
) -> TileFunction:
    if size > 1:
        in_axes, out_axes = ([0 if has else None for has in side] for side in (inputs, outputs))
        return jax.vmap(function, in_axes=in_axes, out_axes=out_axes, axis_size=size)

    @functools.wraps(function)
    def alone(*args: Any) -> list[Any]:  # XLA has faster kernels for products with no batch axis.
        results = function(*(x[0] if has else x for x, has in zip(args, inputs, strict=True)))
        return [jnp.asarray(x)[None] if has else x for x, has in zip(results, outputs, strict=True)]

    return alone
