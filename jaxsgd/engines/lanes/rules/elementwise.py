"""Rules for operations on each element alone."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from jax import lax

from jaxsgd.engines.lanes import elementary
from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes.expr import BOOL, Expr, select
from jaxsgd.engines.lanes.graph import Array, Builder, Map, full
from jaxsgd.engines.lanes.rules.table import Out, require, rule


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


def next_after(
    x: Expr, y: Expr, to_word: Callable[[Expr], Expr], from_word: Callable[[Expr], Expr]
) -> Expr:
    """The neighbour of `x` towards `y`, in the format that the two functions write and read."""
    a, b = to_word(x), to_word(y)
    magnitude = np.iinfo(a.dtype).max
    inwards = ((a ^ b) < 0) | ((a & magnitude) > (b & magnitude))
    stepped = select((a & magnitude).eq(0), b & ~magnitude | 1, select(inwards, a - 1, a + 1))
    return select(x.ne(x) | y.ne(y), np.nan, from_word(select(x.eq(y), b, stepped)))


def rank(x: Expr) -> Expr:
    """An integer that orders floats as -NaN, -inf, ..., -0, 0, ..., inf, NaN."""
    if x.dtype.kind != "f":
        return x
    word = elementary.bits(x)
    return select(word < 0, word ^ np.iinfo(word.dtype).max, word)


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
        for name in ("exp2", "expm1", "log", "log2", "log1p", "tanh", "sin", "cos")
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
    "le_to": lambda x, y: rank(x) <= rank(y),
    "lt_to": lambda x, y: rank(x) < rank(y),
    "nextafter": lambda x, y: next_after(x, y, elementary.bits, lambda word: word.view(x.dtype)),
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


@rule("exp")
def _exp(g: Builder, out: Out, x: Array) -> Array:
    # JAX gives the slope of softplus as exp(z - softplus(z)), which has to wait for a logarithm.
    # The same number is logistic(z). Binary cross-entropy spends most of its time here.
    if (difference := _opened(x.element)).op == "sub":
        z, total = map(_finite_operand, difference.args)
        if z is not None and total is not None and _expanded(total, z) is _softplus(z):
            return _logistic(g, out, Array(x.shape, z))
    return g.elementwise(elementary.exp, x)


def _softplus(z: Expr) -> Expr:
    smooth = elementary.log1p(elementary.exp(-abs(z)))
    return select(z.ne(z), z, ex.apply("max", z, 0) + smooth)


def _opened(e: Expr) -> Expr:
    """What a load of a map computes."""
    is_map = e.op == "load" and isinstance(e.param, Map)
    return ex.substitute(e.param.body, e.args) if is_map else e


def _finite_operand(e: Expr) -> Expr | None:
    """`x`, if `e` is `where(x == inf, 0, x)`."""
    if (e := _opened(e)).op == "select" and e.args[1].equals(0):
        return e.args[2] if _opened(e.args[0]) is e.args[2].eq(np.inf) else None
    return None


def _expanded(e: Expr, z: Expr) -> Expr:
    """`e` in terms of `z`, if as few maps lie between them as in softplus."""
    for _ in range(5):
        e = ex.replace(e, {load: _opened(load) for load in e.loads if load not in z.loads})
    return e


@rule("integer_pow")
def _integer_pow(g: Builder, out: Out, x: Array, *, y: int) -> Array:
    require(y >= 0 or out.dtype.kind == "f", "a negative power of an integer")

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
def convert(g: Builder, out: Out, x: Array) -> Array:
    return g.elementwise(lambda a: a.astype(out.dtype), x)


@rule("bitcast_convert_type", ignore=["new_dtype"])
def _bitcast(g: Builder, out: Out, x: Array) -> Array:
    require(x.dtype.itemsize == out.dtype.itemsize, f"{x.dtype} to {out.dtype}, of another size")
    return g.elementwise(lambda a: a.view(out.dtype), x)


@rule("reduce_precision")
def _reduce_precision(
    g: Builder, out: Out, x: Array, *, exponent_bits: int, mantissa_bits: int
) -> Array:
    # `checkpoint` marks the values that it saves with one that keeps every bit.
    info = np.finfo(out.dtype)
    require(exponent_bits >= info.nexp and mantissa_bits >= info.nmant, "fewer bits")
    return x


@rule("platform_index")
def _platform_index(g: Builder, out: Out, *, platforms: Sequence[Sequence[str] | None]) -> Array:
    # The default branch is `None`, and comes last.
    fitting = [k for k, names in enumerate(platforms) if names is None or "cpu" in names]
    require(bool(fitting), "no branch for the CPU")
    return full((), fitting[0], out.dtype)


@rule("copy", "stop_gradient", "optimization_barrier", "random_clone")
@rule("name", ignore=["name"])
@rule("device_put", ignore=["devices", "srcs", "copy_semantics"])
def _identity(g: Builder, out: Out, *operands: Array) -> Sequence[Array]:
    return operands
