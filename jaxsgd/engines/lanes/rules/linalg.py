"""Rules for small triangular systems and Cholesky factors, as loops over rows or columns."""

from collections.abc import Callable

import numpy as np

from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes.expr import BOOL, INDEX, Expr, select
from jaxsgd.engines.lanes.graph import Array, Builder, Index, full
from jaxsgd.engines.lanes.rules.layout import put
from jaxsgd.engines.lanes.rules.table import Out, require, rule

# These loops are not blocked for the cache and do not skip the zeros, so larger matrices are left
# to LAPACK.
_MOST_ROWS = 128


def _fill(
    g: Builder, out: Out, axis: int, varying: bool, part: Callable[[Array, Expr], Array]
) -> Array:
    """Starts from zeros, and sets slice `k` along `axis` to `part(result, k)` for each in turn."""
    size, zeros = out.shape[axis], full(out.shape, 0, out.dtype)
    require(size <= _MOST_ROWS, f"more than {_MOST_ROWS} rows")
    if 0 in out.shape:
        return zeros

    def step(state: list[Array]) -> list[Array]:
        _, done, result = state
        result = put(g, result, axis, done.element, part(result, done.element))
        done = g.elementwise(lambda n: n + 1, done)
        return [g.elementwise(lambda n: n < size, done), done, result]

    state = [full((), True, BOOL), full((), 0, INDEX), zeros]
    return g.loop(state, [False, False, varying], step)[-1]


@rule("cholesky")
def _cholesky(g: Builder, out: Out, a: Array) -> Array:
    batch, size = out.shape[:-2], out.shape[-1]

    def column(factor: Array, j: Expr) -> Array:
        # The columns from `j` on are still zero, so the sum can run over all of them.
        known = g.reduce(
            "add", out.shape[:-1], (size,), lambda i, k: factor[*i, *k] * factor[*i[:-1], j, *k]
        )
        rest = g.map(known.shape, lambda i: a[*i, j] - known[i])
        pivot = g.map(batch, lambda i: ex.apply("sqrt", rest[*i, j]))

        def element(i: Index) -> Expr:
            root = pivot[i[:-1]]
            return select(i[-1] > j, rest[i] / root, select(i[-1].eq(j), root, 0))

        return g.map(rest.shape, element)

    factor = _fill(g, out, len(batch) + 1, a.varying, column)
    # As in JAX, a matrix that is not positive definite gives NaN throughout.
    definite = g.reduce("and", batch, (size,), lambda i, k: factor[*i, *k, *k] > 0)
    return g.map(out.shape, lambda i: select(definite[i[:-2]], factor[i], np.nan))


def _transposed(x: Array) -> Array:
    shape = (*x.shape[:-2], x.shape[-1], x.shape[-2])
    *batch, row, column = ex.axes(shape)
    return Array(shape, x[*batch, column, row])


def _reversed(x: Array, *dims: int) -> Array:
    index = list(ex.axes(x.shape))
    for dim in dims:
        index[dim] = x.shape[dim] - 1 - index[dim]
    return Array(x.shape, x[index])


def _substitute(g: Builder, a: Array, b: Array, unit_diagonal: bool) -> Array:
    """Solves `a @ x = b` from the first row down, with the lower triangle of `a`."""
    shape, size = (*b.shape[:-2], b.shape[-1]), b.shape[-2]

    def row(x: Array, j: Expr) -> Array:
        # The other triangle may hold anything, NaN included.
        left = g.map(a.shape[:-1], lambda i: select(i[-1] < j, a[*i[:-1], j, i[-1]], 0))
        known = g.reduce(
            "add", shape, (size,), lambda i, k: left[*i[:-1], *k] * x[*i[:-1], *k, i[-1]]
        )

        def element(i: Index) -> Expr:
            rest = b[*i[:-1], j, i[-1]] - known[i]
            return rest if unit_diagonal else rest / a[*i[:-1], j, j]

        return g.map(shape, element)

    return _fill(g, Out(b.shape, b.dtype), len(shape) - 1, a.varying or b.varying, row)


@rule("triangular_solve", ignore=["conjugate_a"])
def _triangular_solve(
    g: Builder,
    out: Out,
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
) -> Array:
    # Transposing both sides moves the matrix to the left, and reversing the order of the unknowns
    # makes an upper triangle a lower one.
    if transpose_a == left_side:
        a, lower = _transposed(a), not lower
    b = b if left_side else _transposed(b)
    if lower:
        x = _substitute(g, a, b, unit_diagonal)
    else:
        x = _reversed(_substitute(g, _reversed(a, -2, -1), _reversed(b, -2), unit_diagonal), -2)
    return x if left_side else _transposed(x)
