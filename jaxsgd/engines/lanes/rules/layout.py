"""Rules that rearrange the elements of arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes.expr import INDEX, Expr
from jaxsgd.engines.lanes.graph import Array, Builder, Index, Shape, full
from jaxsgd.engines.lanes.rules.table import Dims, Out, rule


def flatten(index: Index, shape: Shape) -> Expr:
    return sum((i * math.prod(shape[k + 1 :]) for k, i in enumerate(index)), ex.const(0))


def without(items: Sequence[Any], dims: Dims) -> tuple[Any, ...]:
    return tuple(item for k, item in enumerate(items) if k not in dims)


def interleave(rest: Index, dims: Dims, placed: Index) -> list[Expr]:
    """The index that has `placed` at the positions `dims`, and `rest` in order at the others."""
    given, others = dict(zip(dims, placed, strict=True)), iter(rest)
    return [given[k] if k in given else next(others) for k in range(len(rest) + len(dims))]


def replace(index: Index, dim: int, value: Expr) -> Index:
    return (*index[:dim], value, *index[dim + 1 :])


@rule("iota", ignore=["dtype", "shape"])
def _iota(g: Builder, out: Out, *, dimension: int) -> Array:
    return g.map(out.shape, lambda i: i[dimension].astype(out.dtype))


@rule("empty", ignore=["dtype", "shape"])
@rule("empty2", ignore=["dtype", "memory_space"])
def _empty(g: Builder, out: Out) -> Array:
    return full(out.shape, 0, out.dtype)


@rule("broadcast_in_dim", ignore=["shape"])
def _broadcast_in_dim(g: Builder, out: Out, x: Array, *, broadcast_dimensions: Dims) -> Array:
    return g.map(out.shape, lambda i: x[[i[k] for k in broadcast_dimensions]])


@rule("transpose")
def _transpose(g: Builder, out: Out, x: Array, *, permutation: Dims) -> Array:
    return g.map(out.shape, lambda i: x[interleave((), permutation, i)])


@rule("reshape", ignore=["new_sizes"])
def _reshape(g: Builder, out: Out, x: Array, *, dimensions: Dims | None = None) -> Array:
    if 0 in out.shape:
        return full(out.shape, 0, out.dtype)
    if dimensions is not None:
        shape = tuple(x.shape[k] for k in dimensions)
        x = _transpose(g, Out(shape, x.dtype), x, permutation=dimensions)

    def element(i: Index) -> Expr:
        # Only axes that are merged need division, so match the shortest runs of equal size.
        source: list[Expr] = []
        taken = 0
        for stop in range(1, len(x.shape) + 1):
            run, end = x.shape[len(source) : stop], taken
            while math.prod(out.shape[taken:end]) < math.prod(run):
                end += 1
            if math.prod(out.shape[taken:end]) == math.prod(run):
                flat, taken = flatten(i[taken:end], out.shape[taken:end]), end
                if max(run) < math.prod(run) < 2**32:
                    flat = flat.astype(np.uint32)  # Processors divide vectors of these much faster.
                for k, size in enumerate(run):
                    digit = flat / math.prod(run[k + 1 :])
                    source.append((digit % size if k else digit).astype(INDEX))
        return x[source]

    return g.map(out.shape, element)


@rule("squeeze", ignore=["dimensions"])
def _squeeze(g: Builder, out: Out, x: Array) -> Array:
    return _reshape(g, out, x)


@rule("rev")
def _rev(g: Builder, out: Out, x: Array, *, dimensions: Dims) -> Array:
    last = [size - 1 for size in x.shape]
    return g.map(
        x.shape, lambda i: x[[last[k] - j if k in dimensions else j for k, j in enumerate(i)]]
    )


@rule("tile", ignore=["reps"])
def _tile(g: Builder, out: Out, x: Array) -> Array:
    return g.map(out.shape, lambda i: x[[j % max(n, 1) for j, n in zip(i, x.shape, strict=True)]])


def offset(index: Index, starts: Sequence[Any], strides: Dims | None = None) -> list[Expr]:
    strides = strides or [1] * len(index)
    return [i * stride + start for i, start, stride in zip(index, starts, strides, strict=True)]


@rule("slice", ignore=["limit_indices"])
def _slice(g: Builder, out: Out, x: Array, *, start_indices: Dims, strides: Dims | None) -> Array:
    return g.map(out.shape, lambda i: x[offset(i, start_indices, strides)])


@rule("split")
def _split(g: Builder, out: Out, x: Array, *, sizes: Dims, axis: int) -> list[Array]:
    def piece(k: int) -> Array:
        shape = (*x.shape[:axis], sizes[k], *x.shape[axis + 1 :])
        return g.map(shape, lambda i: x[replace(i, axis, i[axis] + sum(sizes[:k]))])

    return [piece(k) for k in range(len(sizes))]


def take(g: Builder, x: Array, axis: int, position: Expr) -> Array:
    return g.map(without(x.shape, [axis]), lambda i: x[interleave(i, [axis], [position])])


def put(g: Builder, x: Array, axis: int, position: Expr, part: Array) -> Array:
    return g.scatter(x, part.shape, lambda i, _: (interleave(i, [axis], [position]), part[i]))


def paste(g: Builder, x: Array, part: Array, starts: Sequence[Any], strides: Dims = ()) -> Array:
    return g.scatter(x, part.shape, lambda i, _: (offset(i, starts, strides), part[i]))


@rule("unstack")
def unstack(g: Builder, out: Out, x: Array, *, axis: int) -> list[Array]:
    return [take(g, x, axis, ex.const(k)) for k in range(x.shape[axis])]


@rule("stack")
def _stack(g: Builder, out: Out, *parts: Array, axis: int) -> Array:
    result = Array(out.shape, ex.blank(out.dtype))
    for k, part in enumerate(parts):
        result = put(g, result, axis, ex.const(k), part)
    return result


@rule("concatenate")
def _concatenate(g: Builder, out: Out, *parts: Array, dimension: int) -> Array:
    result, starts = Array(out.shape, ex.blank(out.dtype)), [0] * len(out.shape)
    for part in parts:
        result = paste(g, result, part, starts)
        starts[dimension] += part.shape[dimension]
    return result


@rule("pad")
def _pad(g: Builder, out: Out, x: Array, value: Array, *, padding_config: Sequence[Dims]) -> Array:
    skips, counts, starts, strides = [], [], [], []
    for size, (low, high, interior) in zip(x.shape, padding_config, strict=True):
        # Negative padding cuts elements off.
        before, after = (max(0, -(edge // (interior + 1))) for edge in (low, high))
        skips.append(before)
        counts.append(max(0, size - before - after))
        starts.append(low + before * (interior + 1))
        strides.append(interior + 1)
    kept = g.map(counts, lambda i: x[offset(i, skips)])
    return paste(g, Array(out.shape, value.element), kept, starts, strides)
