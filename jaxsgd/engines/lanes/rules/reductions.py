"""Rules for sums, extremes, running totals and matrix products."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes.expr import BOOL, INDEX, Expr, select
from jaxsgd.engines.lanes.graph import Array, Builder, Index, Map, Shape, full
from jaxsgd.engines.lanes.rules.layout import (
    interleave,
    replace,
    without,
)
from jaxsgd.engines.lanes.rules.table import Dims, Out, require, rule

# A block of a long sum of products has at least so many terms. A matrix product with more than the
# second number of them is taken in blocks of about the third.
_BLOCK_TERMS, _LONG_PRODUCT, _PRODUCT_BLOCK = 32, 1024, 256


def _reduce(op: str, g: Builder, out: Out, x: Array, *, axes: Dims) -> Array:
    node = x.element.param
    if isinstance(node, Map) and node.body.op == "mul" and node.body.args == node.loads * 2:
        x = Array(x.shape, ex.substitute(node.body, x.element.args))  # A norm stores no squares.
    extent = tuple(x.shape[k] for k in axes)
    return g.reduce(op, without(x.shape, axes), extent, lambda i, r: x[interleave(i, axes, r)])


def _arg_reduce(op: str, g: Builder, out: Out, x: Array, *, axes: Dims) -> Array:
    best, size = _reduce(op, g, out, x, axes=axes), x.shape[axes[0]]

    def position(i: Index, r: Index) -> Expr:
        value = x[interleave(i, axes, r)]
        return select(value.eq(best[i]) | value.ne(value), r[0].astype(out.dtype), size - 1)

    return g.reduce("min", out.shape, (size,), position)


def _cumulative(op: str, g: Builder, out: Out, x: Array, *, axis: int, reverse: bool) -> Array:
    def write(i: Index, read: Callable[[Index], Expr]) -> tuple[Index, Expr]:
        steps = [i[axis], i[axis] + 1]
        before, here = (replace(i, axis, last - j if reverse else j) for j in steps)
        return here, ex.apply(op, read(before), read(here))

    last = x.shape[axis] - 1
    return g.scatter(x, (*x.shape[:axis], last, *x.shape[axis + 1 :]), write)


for _name, _op in {"sum": "add", "prod": "mul", "max": "max", "min": "min"}.items():
    rule(f"reduce_{_name}")(functools.partial(_reduce, _op))
    rule(f"cum{_name}")(functools.partial(_cumulative, _op))
for _op in ("and", "or", "xor"):
    rule(f"reduce_{_op}")(functools.partial(_reduce, _op))
for _op in ("max", "min"):
    rule(f"arg{_op}", ignore=["index_dtype"])(functools.partial(_arg_reduce, _op))


def _collective(
    op: str, g: Builder, out: Out, *operands: Array, axes: Dims, axis_index_groups: Any
) -> list[Array]:
    """`vmap` leaves a reduction over its named axis as a collective over a numbered one."""
    numbered = all(isinstance(k, int) for k in axes) and axis_index_groups is None
    require(numbered, f"axes={axes} across devices")
    return [_reduce(op, g, out, x, axes=axes) for x in operands]


for _name, _op in {"psum": "add", "pmax": "max", "pmin": "min"}.items():
    rule(_name)(functools.partial(_collective, _op))

# On the CPU, XLA multiplies the operands of both as they are and accumulates in float32.
_ALGORITHMS = (lax.DotAlgorithmPreset.BF16_BF16_F32, lax.DotAlgorithmPreset.F32_F32_F32)


def _factor(g: Builder, x: Array, dtype: np.dtype) -> Array:
    """`x` ready to be read many times, with no conversion or index division left to do."""
    x = g.elementwise(lambda a: a.astype(dtype), x)
    terms = [term for load in x.element.loads for i in load.args for term, _ in ex.linear(i)[0]]
    return g.store(x) if any(term.axes and term.op != "axis" for term in terms) else x


def factors(g: Builder, out: Out, x: Array, y: Array, precision: Any) -> tuple[Array, Array]:
    """The operands of a product, in the type of its result."""
    algorithm = isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    plain = precision in _ALGORITHMS and out.dtype == np.float32
    require(plain or not algorithm, f"precision={precision}")
    widens = all(np.can_cast(a.dtype, out.dtype) for a in (x, y))
    require(widens and out.dtype != BOOL, f"{x.dtype} and {y.dtype} to {out.dtype}")
    return _factor(g, x, out.dtype), _factor(g, y, out.dtype)


def sum_in_blocks(g: Builder, shape: Shape, extent: Shape, term: Any, most: int) -> Array:
    """A sum of products, taken at most `most` steps of `extent[0]` at a time.

    The operands of one block stay in the cache while every element of the result reads them.
    """
    size = max(n for n in range(1, min(max(most, 1), extent[0]) + 1) if not extent[0] % n)
    if size == extent[0] or math.prod(extent[1:]) * size < _BLOCK_TERMS:
        return g.reduce("add", shape, extent, term)
    last = extent[0] - size

    def step(state: list[Array]) -> list[Array]:
        _, done, total = state
        first = g.elementwise(lambda n: ex.clip(n, 0, last), done).element
        block = (size, *extent[1:])
        part = g.reduce("add", shape, block, lambda i, r: term(i, (first + r[0], *r[1:])))
        done = g.elementwise(lambda n: n + size, done)
        total = g.elementwise(lambda a, b: a + b, total, part)
        return [g.elementwise(lambda n: n <= last, done), done, total]

    sample = term(ex.axes(shape), ex.axes(extent, len(shape)))
    state = [full((), True, BOOL), full((), 0, INDEX), full(shape, 0, sample.dtype)]
    return g.loop(state, (False, False, Array((), sample).varying), step)[2]


@rule("dot_general", ignore=["preferred_element_type"])
def _dot_general(
    g: Builder, out: Out, x: Array, y: Array, *, dimension_numbers: Any, precision: Any
) -> Array:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x, y = factors(g, out, x, y, precision)
    first_x, first_y = len(x_batch), len(x.shape) - len(x_summed)

    def term(i: Index, r: Index) -> Expr:
        shared = (*i[:first_x], *r)
        left = x[interleave(i[first_x:first_y], (*x_batch, *x_summed), shared)]
        return left * y[interleave(i[first_y:], (*y_batch, *y_summed), shared)]

    extent = tuple(x.shape[k] for k in x_summed)
    rows, columns = math.prod(out.shape[first_x:first_y]), math.prod(out.shape[first_y:])
    if math.prod(extent) > _LONG_PRODUCT and min(rows, columns) > 1:
        return sum_in_blocks(g, out.shape, extent, term, _PRODUCT_BLOCK // math.prod(extent[1:]))
    return g.reduce("add", out.shape, extent, term)
