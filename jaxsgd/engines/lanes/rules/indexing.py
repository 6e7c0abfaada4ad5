"""Rules that index by values. Every start is clamped, whatever the program promises."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes.expr import BOOL, INDEX, Expr, select
from jaxsgd.engines.lanes.graph import Array, Builder, Index, Shape, full
from jaxsgd.engines.lanes.rules.layout import (
    interleave,
    offset,
    paste,
    take,
    without,
)
from jaxsgd.engines.lanes.rules.table import Dims, Out, require, rule


def _clamp(g: Builder, start: Array, last: int) -> tuple[Array, Array]:
    """`start` as an index from 0 to `last`, and whether it was there already."""
    last = min(last, np.iinfo(start.dtype).max)
    if last <= 0:
        clamped = full(start.shape, 0, INDEX)
    else:
        clamped = g.elementwise(lambda s: ex.clip(s, 0, last).astype(INDEX), start)
    return clamped, g.elementwise(lambda s: (s >= 0) & (s <= max(last, 0)), start)


def _corner(g: Builder, starts: Sequence[Array], shape: Shape, window: Shape) -> list[Expr]:
    return [_clamp(g, s, n - w)[0].element for s, n, w in zip(starts, shape, window, strict=True)]


@rule("dynamic_slice", ignore=["slice_sizes"])
def _dynamic_slice(g: Builder, out: Out, x: Array, *starts: Array) -> Array:
    return g.map(out.shape, lambda i: x[offset(i, _corner(g, starts, x.shape, out.shape))])


@rule("dynamic_update_slice")
def _dynamic_update_slice(g: Builder, out: Out, x: Array, part: Array, *starts: Array) -> Array:
    return paste(g, x, part, _corner(g, starts, x.shape, part.shape))


def _windows(
    g: Builder, shape: Shape, indices: Array, slices: Shape, dims: Sequence[Dims]
) -> Callable[[Index], tuple[Index, Expr]]:
    """Maps an element of the `slices` to its index in `shape` and whether its window is in range.

    `dims` holds the dimension numbers, whose five fields mean the same for gather and scatter.
    """
    window_dims, collapsed, indexed, batched, index_batched = dims
    unit = (*collapsed, *batched)
    sizes = dict(zip(without(range(len(shape)), unit), window_dims, strict=True))
    starts, inside = {}, full(indices.shape[:-1], True, BOOL)
    for k, dim in enumerate(indexed):
        column = take(g, indices, len(indices.shape) - 1, ex.const(k))
        starts[dim], fits = _clamp(
            g, column, shape[dim] - (1 if dim in unit else slices[sizes[dim]])
        )
        inside = g.elementwise(operator.and_, inside, fits)

    def locate(i: Index) -> tuple[Index, Expr]:
        batch = without(i, window_dims)
        placed = [ex.const(0)] * len(collapsed) + [batch[k] for k in index_batched]
        index = interleave([i[k] for k in window_dims], unit, placed)
        for dim, start in starts.items():
            index[dim] += start[batch]
        return index, inside[batch]

    return locate


_Mode = lax.GatherScatterMode
_HINTS = ["indices_are_sorted", "unique_indices"]


@rule("gather", ignore=["slice_sizes", *_HINTS])
def _gather(
    g: Builder, out: Out, x: Array, at: Array, *, dimension_numbers: Any, mode: Any, fill_value: Any
) -> Array:
    require(mode in (_Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS), f"mode={mode}")
    fills = mode == _Mode.FILL_OR_DROP
    require(not fills or np.isscalar(fill_value), f"fill_value={fill_value!r}")
    locate = _windows(g, x.shape, at, out.shape, dimension_numbers)

    def element(i: Index) -> Expr:
        index, inside = locate(i)
        return select(inside, x[index], np.array(fill_value).astype(x.dtype)) if fills else x[index]

    return g.map(out.shape, element)


def _scatter(
    op: str | None,
    g: Builder,
    out: Out,
    x: Array,
    at: Array,
    updates: Array,
    *,
    dimension_numbers: Any,
    mode: Any,
    update_jaxpr: Any,
) -> Array:
    require(mode in (_Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS), f"mode={mode}")
    require(op is not None or update_jaxpr is None, "an update_jaxpr")
    require(x.dtype != BOOL or op in (None, "max", "min"), "dtype bool")
    locate = _windows(g, x.shape, at, updates.shape, dimension_numbers)

    def write(i: Index, read: Callable[[Index], Expr]) -> tuple[Index, Expr]:
        index, inside = locate(i)
        new = ex.apply(op, read(index), updates[i]) if op else updates[i]
        return index, new if mode == _Mode.CLIP else select(inside, new, read(index))

    return g.scatter(x, updates.shape, write)


rule("scatter", ignore=["update_consts", *_HINTS])(functools.partial(_scatter, None))
for _op in ("add", "sub", "mul", "min", "max"):
    rule(f"scatter-{_op}", ignore=["update_consts", *_HINTS])(functools.partial(_scatter, _op))
