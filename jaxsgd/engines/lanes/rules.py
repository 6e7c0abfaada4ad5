"""The table of primitives: how each is written as maps, reductions and scatters.

A rule is `rule(graph, out, *operands, **parameters)` and returns an array or a list of arrays.
`out` has the shape and dtype of the first result. The keywords that a rule declares are the
parameters that it understands; `normalize` refuses any other.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxsgd.engines.lanes import elementary, threefry
from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes.expr import BOOL, INDEX, Expr, select
from jaxsgd.engines.lanes.graph import Array, Builder, Index, Map, Shape, Unsupported, full

Dims = Sequence[int]


class Out(NamedTuple):
    shape: Shape
    dtype: np.dtype


class Translation(NamedTuple):
    build: Callable[..., Any]
    parameters: frozenset[str]


RULES: dict[str, Translation] = {}


def rule(*names: str, ignore: Sequence[str] = ()) -> Callable[[Any], Any]:
    """Enters a rule. `ignore` lists parameters that are hints, or that `out` already reflects."""

    def register(build: Callable[..., Any]) -> Callable[..., Any]:
        declared = frozenset(inspect.getfullargspec(build).kwonlyargs)

        def apply(*args: Any, **parameters: Any) -> Any:
            return build(*args, **{k: v for k, v in parameters.items() if k in declared})

        RULES.update(dict.fromkeys(names, Translation(apply, declared.union(ignore))))
        return build

    return register


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise Unsupported(what)


# Elementwise operations


def _sign(x: Expr) -> Expr:
    if x.dtype.kind != "f":
        return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)
    return select(x.eq(x), ex.apply("copysign", x.ne(0).astype(x.dtype), x), x)


def _safe_divisor(x: Expr, y: Expr) -> Expr:
    """`y`, or 1 where the processor would trap."""
    overflows = x.eq(np.iinfo(x.dtype).min) & y.eq(-1) if x.dtype.kind == "i" else False
    return select(y.eq(0) | overflows, 1, y)


def _rem(x: Expr, y: Expr) -> Expr:
    return x % y if x.dtype.kind == "f" else select(y.eq(0), x, x % _safe_divisor(x, y))


def _shift(kind: str, op: str, x: Expr, y: Expr) -> Expr:
    """A shift by the width or more leaves only zeros, or only the sign."""
    last = 8 * x.dtype.itemsize - 1
    word, amount = x.view(f"{kind}{x.dtype.itemsize}"), y.view(f"u{x.dtype.itemsize}")
    shifted = ex.apply(op, word, ex.apply("min", amount, last).view(word.dtype))
    return (shifted if kind == "i" else select(amount > last, 0, shifted)).view(x.dtype)


def _nextafter(x: Expr, y: Expr) -> Expr:
    a, b = elementary.bits(x), elementary.bits(y)
    magnitude = np.iinfo(a.dtype).max
    inwards = ((a ^ b) < 0) | ((a & magnitude) > (b & magnitude))
    stepped = select((a & magnitude).eq(0), b & ~magnitude | 1, select(inwards, a - 1, a + 1))
    return select(x.ne(x) | y.ne(y), np.nan, select(x.eq(y), b, stepped).view(x.dtype))


def _total_order(compare: Callable[[Expr, Expr], Expr], x: Expr, y: Expr) -> Expr:
    """Compares floats in the order -NaN, -inf, ..., -0, 0, ..., inf, NaN."""

    def rank(value: Expr) -> Expr:
        word = elementary.bits(value)
        return select(word < 0, word ^ np.iinfo(word.dtype).max, word)

    return compare(rank(x), rank(y)) if x.dtype.kind == "f" else compare(x, y)


def _select_n(which: Expr, *cases: Expr) -> Expr:
    if which.dtype == BOOL:
        return select(which, cases[-1], cases[0])
    chosen = cases[0]
    for k, case in enumerate(cases[1:], 1):
        chosen = select(which >= k, case, chosen)
    return chosen


_LIBM = ("tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh", "cbrt")
ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    **{
        name: functools.partial(ex.apply, name)
        for name in ("eq", "ne", "and", "or", "xor", "max", "min", "sqrt", "floor", "ceil")
    },
    **{
        name: getattr(elementary, name)
        for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "sin", "cos")
    },
    **{name: functools.partial(ex.call, name) for name in _LIBM},
    "add_any": operator.add,
    "clamp": lambda low, x, high: ex.clip(x, low, high),
    "erf": elementary.erf,
    "erf_inv": elementary.erf_inv,
    "erfc": elementary.erfc,
    "fma": functools.partial(ex.apply, "fma"),
    "fmuladd": functools.partial(ex.apply, "fma"),
    "is_finite": lambda x: abs(x) < np.inf,
    "le_to": functools.partial(_total_order, operator.le),
    "lt_to": functools.partial(_total_order, operator.lt),
    "nextafter": _nextafter,
    "not": operator.invert,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "polynomial": lambda x, *coefficients: elementary.horner(x, coefficients),
    "pow": elementary.power,
    "rem": _rem,
    "rsqrt": lambda x: 1 / ex.apply("sqrt", x),
    "select_n": _select_n,
    "shift_left": functools.partial(_shift, "u", "shl"),
    "shift_right_arithmetic": functools.partial(_shift, "i", "shr"),
    "shift_right_logical": functools.partial(_shift, "u", "shr"),
    "sign": _sign,
    "square": lambda x: x * x,
}


def _elementwise(function: Callable[..., Expr], g: Builder, out: Out, *operands: Array) -> Array:
    return g.elementwise(function, *operands)


for _name, _function in ELEMENTWISE.items():
    rule(_name, ignore=["unroll"])(functools.partial(_elementwise, _function))


@rule("div")
def _div(g: Builder, out: Out, x: Array, y: Array) -> Array:
    if out.dtype.kind != "f":
        ones = ~out.dtype.type(0)
        return g.elementwise(lambda a, b: select(b.eq(0), ones, a / _safe_divisor(a, b)), x, y)
    exact = y.element.op == "const" and abs(math.frexp(y.element.param)[0]) == 0.5
    if not exact and not x.element.axes & ~y.element.axes:
        return g.elementwise(operator.truediv, x, y)
    # Each divisor is used many times, so multiply by its reciprocal. That of a huge number would
    # be flushed to zero, unless it is scaled first.
    huge, one = 1 / np.finfo(out.dtype).tiny, ex.const(1, out.dtype)
    scale = g.elementwise(lambda b: select(abs(b) > huge, 0.25, one), y)
    inverse = g.elementwise(lambda b, s: 1 / (b * s), y, scale)
    return g.elementwise(lambda a, r, s: a * r * s, x, inverse, scale)


@rule("logistic")
def _logistic(g: Builder, out: Out, x: Array) -> Array:
    # In steps, so that softplus(x), logistic(x) and logistic(-x) share one exponential.
    small = g.elementwise(lambda a: elementary.exp(-a), g.elementwise(abs, x))
    large = g.elementwise(lambda e: 1 / (1 + e), small)
    return g.elementwise(lambda a, e, r: select(a < 0, e * r, r), x, small, large)


@rule("integer_pow")
def _integer_pow(g: Builder, out: Out, x: Array, *, y: int) -> Array:
    _require(y >= 0 or out.dtype.kind == "f", "a negative power of an integer")

    def power(base: Expr) -> Expr:
        result = ex.const(1, base.dtype)
        for digit in f"{abs(y):b}":
            result = result * result * base if digit == "1" else result * result
        return 1 / result if y < 0 else result

    return g.elementwise(power, x)


@rule("round")
def _round(g: Builder, out: Out, x: Array, *, rounding_method: lax.RoundingMethod) -> Array:
    def away_from_zero(a: Expr) -> Expr:
        whole = ex.apply("trunc", a)
        return select(abs(a - whole) >= 0.5, whole + _sign(a), whole)

    even = rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN
    return g.elementwise(functools.partial(ex.apply, "rint") if even else away_from_zero, x)


@rule("convert_element_type", ignore=["new_dtype", "weak_type"])
def _convert(g: Builder, out: Out, x: Array) -> Array:
    return g.elementwise(lambda a: a.astype(out.dtype), x)


@rule("bitcast_convert_type", ignore=["new_dtype"])
def _bitcast(g: Builder, out: Out, x: Array) -> Array:
    _require(x.dtype.itemsize == out.dtype.itemsize, f"{x.dtype} to {out.dtype}, of another size")
    return g.elementwise(lambda a: a.view(out.dtype), x)


@rule("reduce_precision")
def _reduce_precision(
    g: Builder, out: Out, x: Array, *, exponent_bits: int, mantissa_bits: int
) -> Array:
    # `checkpoint` marks the values that it saves with one that keeps every bit.
    info = np.finfo(out.dtype)
    _require(exponent_bits >= info.nexp and mantissa_bits >= info.nmant, "fewer bits")
    return x


@rule("platform_index")
def _platform_index(g: Builder, out: Out, *, platforms: Sequence[Sequence[str] | None]) -> Array:
    # The default branch is `None`, and comes last.
    fitting = [k for k, names in enumerate(platforms) if names is None or "cpu" in names]
    _require(bool(fitting), "no branch for the CPU")
    return full((), fitting[0], out.dtype)


@rule("copy", "stop_gradient", "optimization_barrier", "random_clone")
@rule("name", ignore=["name"])
@rule("device_put", ignore=["devices", "srcs", "copy_semantics"])
def _identity(g: Builder, out: Out, *operands: Array) -> Sequence[Array]:
    return operands


# Rearrangements


def _flatten(index: Index, shape: Shape) -> Expr:
    return sum((i * math.prod(shape[k + 1 :]) for k, i in enumerate(index)), ex.const(0))


def _without(items: Sequence[Any], dims: Dims) -> tuple[Any, ...]:
    return tuple(item for k, item in enumerate(items) if k not in dims)


def _interleave(rest: Index, dims: Dims, placed: Index) -> list[Expr]:
    """The index that has `placed` at the positions `dims`, and `rest` in order at the others."""
    given, others = dict(zip(dims, placed, strict=True)), iter(rest)
    return [given[k] if k in given else next(others) for k in range(len(rest) + len(dims))]


def _replace(index: Index, dim: int, value: Expr) -> Index:
    return (*index[:dim], value, *index[dim + 1 :])


@rule("iota", ignore=["dtype", "shape"])
def _iota(g: Builder, out: Out, *, dimension: int) -> Array:
    return g.map(out.shape, lambda i: i[dimension].astype(out.dtype))


@rule("empty", ignore=["dtype", "shape"])
def _empty(g: Builder, out: Out) -> Array:
    return full(out.shape, 0, out.dtype)


@rule("broadcast_in_dim", ignore=["shape"])
def _broadcast_in_dim(g: Builder, out: Out, x: Array, *, broadcast_dimensions: Dims) -> Array:
    return g.map(out.shape, lambda i: x[[i[k] for k in broadcast_dimensions]])


@rule("transpose")
def _transpose(g: Builder, out: Out, x: Array, *, permutation: Dims) -> Array:
    return g.map(out.shape, lambda i: x[_interleave((), permutation, i)])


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
                flat, taken = _flatten(i[taken:end], out.shape[taken:end]), end
                for k, size in enumerate(run):
                    digit = flat / math.prod(run[k + 1 :])
                    source.append(digit % size if k else digit)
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


def _offset(index: Index, starts: Sequence[Any], strides: Dims | None = None) -> list[Expr]:
    strides = strides or [1] * len(index)
    return [i * stride + start for i, start, stride in zip(index, starts, strides, strict=True)]


@rule("slice", ignore=["limit_indices"])
def _slice(g: Builder, out: Out, x: Array, *, start_indices: Dims, strides: Dims | None) -> Array:
    return g.map(out.shape, lambda i: x[_offset(i, start_indices, strides)])


@rule("split")
def _split(g: Builder, out: Out, x: Array, *, sizes: Dims, axis: int) -> list[Array]:
    def piece(k: int) -> Array:
        shape = (*x.shape[:axis], sizes[k], *x.shape[axis + 1 :])
        return g.map(shape, lambda i: x[_replace(i, axis, i[axis] + sum(sizes[:k]))])

    return [piece(k) for k in range(len(sizes))]


def take(g: Builder, x: Array, axis: int, position: Expr) -> Array:
    return g.map(_without(x.shape, [axis]), lambda i: x[_interleave(i, [axis], [position])])


def put(g: Builder, x: Array, axis: int, position: Expr, part: Array) -> Array:
    return g.scatter(x, part.shape, lambda i, _: (_interleave(i, [axis], [position]), part[i]))


def _paste(g: Builder, x: Array, part: Array, starts: Sequence[Any], strides: Dims = ()) -> Array:
    return g.scatter(x, part.shape, lambda i, _: (_offset(i, starts, strides), part[i]))


@rule("unstack")
def _unstack(g: Builder, out: Out, x: Array, *, axis: int) -> list[Array]:
    return [take(g, x, axis, ex.const(k)) for k in range(x.shape[axis])]


@rule("stack")
def _stack(g: Builder, out: Out, *parts: Array, axis: int) -> Array:
    result = _empty(g, out)
    for k, part in enumerate(parts):
        result = put(g, result, axis, ex.const(k), part)
    return result


@rule("concatenate")
def _concatenate(g: Builder, out: Out, *parts: Array, dimension: int) -> Array:
    result, starts = _empty(g, out), [0] * len(out.shape)
    for part in parts:
        result = _paste(g, result, part, starts)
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
    kept = g.map(counts, lambda i: x[_offset(i, skips)])
    return _paste(g, Array(out.shape, value.element), kept, starts, strides)


# Reductions


def _reduce(op: str, g: Builder, out: Out, x: Array, *, axes: Dims) -> Array:
    node = x.element.param
    if isinstance(node, Map) and node.body.op == "mul" and node.body.args == node.loads * 2:
        x = Array(x.shape, ex.substitute(node.body, x.element.args))  # A norm stores no squares.
    extent = tuple(x.shape[k] for k in axes)
    return g.reduce(op, _without(x.shape, axes), extent, lambda i, r: x[_interleave(i, axes, r)])


def _arg_reduce(op: str, g: Builder, out: Out, x: Array, *, axes: Dims) -> Array:
    best, size = _reduce(op, g, out, x, axes=axes), x.shape[axes[0]]

    def position(i: Index, r: Index) -> Expr:
        value = x[_interleave(i, axes, r)]
        return select(value.eq(best[i]) | value.ne(value), r[0].astype(out.dtype), size - 1)

    return g.reduce("min", out.shape, (size,), position)


def _cumulative(op: str, g: Builder, out: Out, x: Array, *, axis: int, reverse: bool) -> Array:
    def write(i: Index, read: Callable[[Index], Expr]) -> tuple[Index, Expr]:
        steps = [i[axis], i[axis] + 1]
        before, here = (_replace(i, axis, last - j if reverse else j) for j in steps)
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


def _factor(g: Builder, x: Array, dtype: np.dtype) -> Array:
    """`x` ready to be read many times, with no conversion or index division left to do."""
    x = g.elementwise(lambda a: a.astype(dtype), x)
    terms = [term for load in x.element.loads for i in load.args for term, _ in ex.linear(i)[0]]
    return g.store(x) if any(term.axes and term.op != "axis" for term in terms) else x


@rule("dot_general", ignore=["preferred_element_type"])
def _dot_general(
    g: Builder, out: Out, x: Array, y: Array, *, dimension_numbers: Any, precision: Any
) -> Array:
    algorithm = isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    _require(not algorithm, f"precision={precision}")
    widens = all(np.can_cast(a.dtype, out.dtype) for a in (x, y))
    _require(widens and out.dtype != BOOL, f"{x.dtype} and {y.dtype} to {out.dtype}")
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x, y = _factor(g, x, out.dtype), _factor(g, y, out.dtype)
    first_x, first_y = len(x_batch), len(x.shape) - len(x_summed)

    def term(i: Index, r: Index) -> Expr:
        shared = (*i[:first_x], *r)
        left = x[_interleave(i[first_x:first_y], (*x_batch, *x_summed), shared)]
        return left * y[_interleave(i[first_y:], (*y_batch, *y_summed), shared)]

    return g.reduce("add", out.shape, tuple(x.shape[k] for k in x_summed), term)


# Indexing by values. Every start is clamped, whatever the program promises.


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
    return g.map(out.shape, lambda i: x[_offset(i, _corner(g, starts, x.shape, out.shape))])


@rule("dynamic_update_slice")
def _dynamic_update_slice(g: Builder, out: Out, x: Array, part: Array, *starts: Array) -> Array:
    return _paste(g, x, part, _corner(g, starts, x.shape, part.shape))


def _windows(
    g: Builder, shape: Shape, indices: Array, slices: Shape, dims: Sequence[Dims]
) -> Callable[[Index], tuple[Index, Expr]]:
    """Maps an element of the `slices` to its index in `shape` and whether its window is in range.

    `dims` holds the dimension numbers, whose five fields mean the same for gather and scatter.
    """
    window_dims, collapsed, indexed, batched, index_batched = dims
    unit = (*collapsed, *batched)
    sizes = dict(zip(_without(range(len(shape)), unit), window_dims, strict=True))
    starts, inside = {}, full(indices.shape[:-1], True, BOOL)
    for k, dim in enumerate(indexed):
        column = take(g, indices, len(indices.shape) - 1, ex.const(k))
        starts[dim], fits = _clamp(
            g, column, shape[dim] - (1 if dim in unit else slices[sizes[dim]])
        )
        inside = g.elementwise(operator.and_, inside, fits)

    def locate(i: Index) -> tuple[Index, Expr]:
        batch = _without(i, window_dims)
        placed = [ex.const(0)] * len(collapsed) + [batch[k] for k in index_batched]
        index = _interleave([i[k] for k in window_dims], unit, placed)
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
    _require(mode in (_Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS), f"mode={mode}")
    fills = mode == _Mode.FILL_OR_DROP
    _require(not fills or np.isscalar(fill_value), f"fill_value={fill_value!r}")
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
    _require(mode in (_Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS), f"mode={mode}")
    _require(op is not None or update_jaxpr is None, "an update_jaxpr")
    _require(x.dtype != BOOL or op in (None, "max", "min"), "dtype bool")
    locate = _windows(g, x.shape, at, updates.shape, dimension_numbers)

    def write(i: Index, read: Callable[[Index], Expr]) -> tuple[Index, Expr]:
        index, inside = locate(i)
        new = ex.apply(op, read(index), updates[i]) if op else updates[i]
        return index, new if mode == _Mode.CLIP else select(inside, new, read(index))

    return g.scatter(x, updates.shape, write)


rule("scatter", ignore=["update_consts", *_HINTS])(functools.partial(_scatter, None))
for _op in ("add", "sub", "mul", "min", "max"):
    rule(f"scatter-{_op}", ignore=["update_consts", *_HINTS])(functools.partial(_scatter, _op))


# Random numbers. The keys' dtype has already shown that their `impl` is threefry.


def _encrypt(keys: Array, index: Index, shape: Shape) -> tuple[Expr, Expr]:
    """Two random words for each element of `shape`, for each key."""
    _require(jax.config.values["jax_threefry_partitionable"], "jax_threefry_partitionable=False")
    counter = _flatten(index[len(keys.shape) :], shape)
    key = threefry.halves(keys.element)
    if math.prod(shape) < 2**32:
        return threefry.threefry(key, (ex.const(0, key[0].dtype), counter.astype(np.uint32)))
    return threefry.threefry(key, threefry.halves(counter))


@rule("random_seed", ignore=["impl"])
def _random_seed(g: Builder, out: Out, seeds: Array) -> Array:
    word = np.uint64 if seeds.dtype.itemsize == 8 else np.uint32
    return g.elementwise(lambda seed: seed.astype(word).astype(out.dtype), seeds)


@rule("random_wrap", ignore=["impl"])
def _random_wrap(g: Builder, out: Out, data: Array) -> Array:
    return g.elementwise(threefry.join, *_unstack(g, out, data, axis=len(out.shape)))


@rule("random_unwrap")
def _random_unwrap(g: Builder, out: Out, keys: Array) -> Array:
    return g.map(out.shape, lambda i: select(i[-1].eq(0), *threefry.halves(keys.element)))


@rule("random_split")
def _random_split(g: Builder, out: Out, keys: Array, *, shape: Shape) -> Array:
    return g.map(out.shape, lambda i: threefry.join(*_encrypt(keys, i, shape)))


@rule("random_fold_in")
def _random_fold_in(g: Builder, out: Out, keys: Array, data: Array) -> Array:
    def fold(key: Expr, word: Expr) -> Expr:
        counter = threefry.halves(word.astype(np.uint32))
        return threefry.join(*threefry.threefry(threefry.halves(key), counter))

    return g.elementwise(fold, keys, data)


@rule("random_bits", ignore=["bit_width"])
def _random_bits(g: Builder, out: Out, keys: Array, *, shape: Shape, num_streams: int = 1) -> Array:
    _require(num_streams == 1, f"num_streams={num_streams}")

    def element(i: Index) -> Expr:
        x, y = _encrypt(keys, i, shape)
        return threefry.join(x, y) if out.dtype.itemsize == 8 else (x ^ y).astype(out.dtype)

    return g.map(out.shape, element)


@rule("threefry2x32")
def _threefry2x32(g: Builder, out: Out, *words: Array) -> list[Array]:
    both = g.elementwise(lambda *w: threefry.join(*threefry.threefry(w[:2], w[2:])), *words)
    high = g.elementwise(lambda word: threefry.halves(word)[0], both)
    return [high, _convert(g, out, both)]
