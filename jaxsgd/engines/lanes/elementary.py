"""Elementary functions as branch-free expressions, good to a few ulp over their whole range.

They rely on subnormal numbers being flushed to zero, and not on fused multiply-adds.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxsgd.engines.lanes.expr import Expr, apply, call, const, select

# ln 2 in two parts. The first is short, so its product with any exponent is exact.
_LN2 = {4: (0.693359375, -2.1219444005469058e-4), 8: (0.6931471803691238, 1.9082149292705877e-10)}
_EXP_RANGE = {4: (-87.33654, 88.72283), 8: (-708.3964185322641, 709.782712893384)}
_TWO_OVER_PI = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041F  # The first 196 bits.


def horner(x: Expr, coefficients: Sequence[Any]) -> Expr:
    """The polynomial with these coefficients, lowest degree first."""
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


def _estrin(x: Expr, coefficients: Sequence[Any]) -> Expr:
    """`horner` for an even number of coefficients, in pairs that do not wait for each other."""
    pairs = zip(coefficients[::2], coefficients[1::2], strict=True)
    return horner(x * x, [x * odd + even for even, odd in pairs])


def bits(x: Expr) -> Expr:
    return x.view(f"i{x.dtype.itemsize}")


def _single(x: Expr) -> bool:
    return x.dtype.itemsize == 4


def _clip(x: Expr, low: float, high: float) -> Expr:
    """Keeps NaN, in one instruction for each bound."""
    x = select(x < low, low, x)
    return select(x > high, high, x)


def _nearest(x: Expr) -> tuple[Expr, Expr]:
    """The integer nearest to a small `x`, as a float and as an integer."""
    shift = const(1.5 * 2.0 ** np.finfo(x.dtype).nmant, x.dtype)
    return (x + shift) - shift, bits(x + shift) - bits(shift)


def _two_to(k: Expr, dtype: np.dtype) -> Expr:
    info = np.finfo(dtype)
    return ((k + (info.maxexp - 1)) << info.nmant).view(dtype)


def _scale(x: Expr, k: Expr) -> Expr:
    """`x * 2**k`, in two steps because `2**k` may be out of range when the product is not."""
    info = np.finfo(x.dtype)
    both = k + 2 * (info.maxexp - 1)  # The sum of the two biased exponents.
    first, second = both >> 1, both - (both >> 1)
    return x * (first << info.nmant).view(x.dtype) * (second << info.nmant).view(x.dtype)


def _exp_series(r: Expr) -> Expr:
    """`(exp(r) - 1 - r) / r**2` for `|r| <= ln(2) / 2`."""
    return _estrin(r, [1 / math.factorial(n) for n in range(2, 8 if _single(r) else 14)])


def _split_ln2(x: Expr) -> tuple[Expr, Expr]:
    """`k` and a small `r` with `x = k ln(2) + r`, for an `x` at which `exp` does not saturate."""
    n, k = _nearest(x * math.log2(math.e))
    head, tail = _LN2[x.dtype.itemsize]
    return k, x - n * head - n * tail


def exp(x: Expr, correction: Expr | float = 0.0) -> Expr:
    """`exp(x + correction)`, for a correction too small to add to `x` without loss."""
    info, (k, r) = np.finfo(x.dtype), _split_ln2(x)
    r = r + correction
    # Adding to the exponent's bits is right wherever the result is a normal number.
    result = (bits((_exp_series(r) * r + 1) * r + 1) + (k << info.nmant)).view(x.dtype)
    low, high = _EXP_RANGE[x.dtype.itemsize]
    return select((x >= low) & (x <= high), result, select(x < 0, 0, x + np.inf))


def exp2(x: Expr) -> Expr:
    limit = np.finfo(x.dtype).maxexp + 1
    x = _clip(x, -limit, limit)
    n, k = _nearest(x)
    r = (x - n) * math.log(2)
    return _scale((_exp_series(r) * r + 1) * r + 1, k)


def expm1(x: Expr) -> Expr:
    k, r = _split_ln2(_clip(x, -40, 89 if _single(x) else 710))
    half = _two_to(k - 1, x.dtype)
    result = (half * (_exp_series(r) * (r * r) + r) + (half - 0.5)) * 2
    return select(abs(x) < np.finfo(x.dtype).eps / 4, x, result)


def tanh(x: Expr) -> Expr:
    e = expm1(select(abs(x) > 20, 20, abs(x)) * 2)
    return apply("copysign", e / (e + 2), x)


def _split_exponent(x: Expr) -> tuple[Expr, Expr]:
    """`k` and `f` with `x = 2**k (1 + f)` and `1 + f` between `sqrt(1/2)` and `sqrt(2)`."""
    mantissa = np.finfo(x.dtype).nmant
    k = (bits(x) - bits(const(math.sqrt(0.5), x.dtype))) >> mantissa
    return k, (bits(x) - (k << mantissa)).view(x.dtype) - 1


def _log_series(f: Expr) -> Expr:
    """`log(1 + f)`, as `2 atanh(s)`."""
    s = f / (f + 2)
    series = _estrin(s * s, [2 / n for n in range(3, 11 if _single(f) else 23, 2)])
    return f - s * (f - series * (s * s))


def _log_of_parts(k: Expr, f: Expr) -> Expr:
    n = k.astype(np.int32).astype(f.dtype)
    head, tail = _LN2[f.dtype.itemsize]
    return n * head + (n * tail + _log_series(f))


def _log_limits(x: Expr, result: Expr) -> Expr:
    special = select(x.eq(0), const(-np.inf, x.dtype), np.nan)
    return select(x > 0, select(x < np.inf, result, x), special)


def log(x: Expr) -> Expr:
    return _log_limits(x, _log_of_parts(*_split_exponent(x)))


def log2(x: Expr) -> Expr:
    k, f = _split_exponent(x)
    return _log_limits(x, _log_series(f) * math.log2(math.e) + k.astype(np.int32).astype(x.dtype))


def log1p(x: Expr) -> Expr:
    u = x + 1
    k, f = _split_exponent(u)
    lost = (x - (u - 1)) * _two_to(-apply("min", k, 64), x.dtype)
    return select(x.eq(0), x, _log_limits(u, _log_of_parts(k, f + lost)))


def power(x: Expr, y: Expr) -> Expr:
    if y.equals(1) or y.equals(2):
        return x if y.equals(1) else x * x
    if not _single(x):
        return call("pow", x, y.astype(x.dtype))
    # The logarithm's rounding error is multiplied by y, so it is taken in double precision.
    y = y.astype(np.float64)
    size = exp(y * log(abs(x).astype(np.float64))).astype(x.dtype)
    size = select(y.eq(0) | abs(x).eq(1) & (y.eq(y) | x.eq(1)), 1, size)
    whole = apply("floor", y).eq(y)
    odd = whole & apply("floor", y * 0.5).ne(y * 0.5)
    signed = select(odd & (bits(x) < 0), -size, size)
    return select((x < 0) & (x > -np.inf) & ~whole, np.nan, signed)


def _sine(x: Expr, quarter_turns: int) -> Expr:
    """`sin(x + quarter_turns * pi / 2)` in single precision.

    A float32 times 28 bits of 2/pi is exact in float64, and so is dropping whole turns from it.
    """
    wide = x.astype(np.float64)
    fraction, quadrant = const(0, wide.dtype), const(quarter_turns, wide.dtype)
    for piece in range(1, 8):
        term = wide * math.ldexp(_TWO_OVER_PI >> (196 - 28 * piece) & (2**28 - 1), -28 * piece)
        if piece < 6:
            fraction += term - apply("rint", term * 0.25) * 4
            whole = apply("rint", fraction)
            fraction, quadrant = fraction - whole, quadrant + whole
        else:
            fraction += term
    r = (fraction * (math.pi / 2)).astype(x.dtype)
    _, k = _nearest(quadrant.astype(x.dtype))
    taylor = [(-1) ** (n // 2) / math.factorial(n) for n in range(11)]
    sine, cosine = horner(r * r, taylor[3::2]) * (r * r) * r + r, horner(r * r, taylor[::2])
    value = select((k & 1).eq(0), sine, cosine)
    return select((k & 2).eq(0), value, -value)


def sin(x: Expr) -> Expr:
    return select(abs(x) < 1e-4, x, _sine(x, 0)) if _single(x) else call("sin", x)


def cos(x: Expr) -> Expr:
    return _sine(x, 1) if _single(x) else call("cos", x)


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The polynomial that agrees with `function` at the Chebyshev points of an interval."""
    points = (np.polynomial.chebyshev.chebpts1(degree + 1) + 1) * (high - low) / 2 + low
    values = [function(point) for point in points]
    return list(np.linalg.solve(np.vander(points, increasing=True), values))


def _erf_ratio(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _erfc_ratio(t: float) -> float:
    x = 2 * (1 + t) / (1 - t)
    return math.erfc(x) * math.exp(x * x) * (x + 2)


def _erfc_of_size(x: Expr) -> Expr:
    x = select(abs(x) > 10, 10, abs(x))
    head = (bits(x) & -4096).view(x.dtype)  # Its square is exact.
    ratio = horner((x - 2) / (x + 2), _fit(_erfc_ratio, -1, 2 / 3, 11)) / (x + 2)
    return exp(-(head * head), (head - x) * (head + x)) * ratio


def erf(x: Expr) -> Expr:
    if not _single(x):
        return call("erf", x)
    near = x * horner(x * x, _fit(_erf_ratio, 0, 1, 6))
    return select(abs(x) < 1, near, apply("copysign", 1 - _erfc_of_size(x), x))


def erfc(x: Expr) -> Expr:
    if not _single(x):
        return call("erfc", x)
    tail = _erfc_of_size(x)
    return select(x < 0, 2 - tail, tail)


def erf_inv(x: Expr) -> Expr:
    """Giles's approximation. XLA uses it too, so normal samples agree to rounding."""
    w = -log((1 - x) * (1 + x))
    (limit, centre, coefficients), *tails = _GILES[x.dtype.itemsize]
    ratio = horner(w - centre, coefficients[::-1])
    for next_limit, centre, coefficients in tails:
        ratio = select(w < limit, ratio, horner(apply("sqrt", w) - centre, coefficients[::-1]))
        limit = next_limit
    return select(abs(x).eq(1), np.inf, ratio) * x


# By item size: the largest w, the centre and the coefficients of each piece, highest degree first.
# fmt: off
_GILES = {
    4: [
        (5.0, 2.5, [2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
         -0.00125372503, -0.00417768164, 0.246640727, 1.50140941]),
        (math.inf, 3.0, [-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844,
         0.00573950773, -0.0076224613, 0.00943887047, 1.00167406, 2.83297682]),
    ],
    8: [
        (6.25, 3.125, [-3.64441206401782e-21, -1.6850591381820166e-19, 1.28584807152564e-18,
         1.1157877678025181e-17, -1.333171662854621e-16, 2.0972767875968562e-17,
         6.637638134358324e-15, -4.054566272975207e-14, -8.151934197605472e-14,
         2.6335093153082323e-12, -1.2975133253453532e-11, -5.415412054294628e-11,
         1.0512122733215323e-09, -4.112633980346984e-09, -2.9070369957882005e-08,
         4.2347877827932404e-07, -1.3654692000834679e-06, -1.3882523362786469e-05,
         0.00018673420803405714, -0.000740702534166267, -0.006033670871430149, 0.24015818242558962,
         1.6536545626831027]),
        (16.0, 3.25, [2.2137376921775787e-09, 9.075656193888539e-08, -2.7517406297064545e-07,
         1.8239629214389228e-08, 1.5027403968909828e-06, -4.013867526981546e-06,
         2.9234449089955446e-06, 1.2475304481671779e-05, -4.7318229009055734e-05,
         6.828485145957318e-05, 2.4031110387097894e-05, -0.0003550375203628475,
         0.0009532893797373805, -0.0016882755560235047, 0.002491442096107851, -0.003751208507569241,
         0.005370914553590064, 1.0052589676941592, 3.0838856104922208]),
        (math.inf, 5.0, [-2.7109920616438573e-11, -2.555641816996525e-10, 1.5076572693500548e-09,
         -3.789465440126737e-09, 7.61570120807834e-09, -1.496002662714924e-08,
         2.914795345090108e-08, -6.771199775845234e-08, 2.2900482228026655e-07,
         -9.9298272942317e-07, 4.526062597223154e-06, -1.968177810553167e-05, 7.599527703001776e-05,
         -0.00021503011930044477, -0.00013871931833623122, 1.0103004648645344, 4.849906401408584]),
    ],
}
# fmt: on
