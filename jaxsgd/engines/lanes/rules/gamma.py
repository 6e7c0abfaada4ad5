"""Rules for the logarithm of the gamma function and its derivatives.

Each moves its argument up by a recurrence until Stirling's series is accurate, and reflects a
negative one. Both steps cancel digits, so they are taken in float64 whatever the type.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes.elementary import horner, log
from jaxsgd.engines.lanes.expr import Expr, select
from jaxsgd.engines.lanes.graph import Array, Builder
from jaxsgd.engines.lanes.rules.table import Out, require, rule

# The series are good to the last place of a float64 from here on.
_SHIFT = 10
_HIGHEST_ORDER = 8
_BERNOULLI = {
    2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6,
    16: -3617 / 510, 18: 43867 / 798,
}  # fmt: skip


def _sin_pi(r: Expr) -> Expr:
    """`sin(pi r)` for `|r| <= 1/2`."""
    taylor = [(-1) ** (n // 2) * math.pi**n / math.factorial(n) for n in range(1, 23, 2)]
    return r * horner(r * r, taylor)


def _fraction(x: Expr) -> Expr:
    """The distance from the nearest integer, with its sign. It is exact."""
    return x - ex.apply("rint", x)


def _cot_pi(x: Expr) -> Expr:
    return _sin_pi(0.5 - abs(_fraction(x))) / _sin_pi(_fraction(x))


def _is_pole(x: Expr) -> Expr:
    return (x <= 0) & ex.apply("rint", x).eq(x)


def _rising(x: Expr) -> tuple[Expr, Expr]:
    """`x (x + 1) ... (x + _SHIFT - 1)` and its derivative."""
    product, slope = x, ex.const(1, x.dtype)
    for k in range(1, _SHIFT):
        product, slope = product * (x + k), slope * (x + k) + product
    return product, slope


def _series(z: Expr, order: int) -> Expr:
    """The sum of `B(n) (n + order - 1)! / n! / z**(n - 2)` over the Bernoulli numbers `B(n)`."""
    terms = [b * math.factorial(n + order - 1) / math.factorial(n) for n, b in _BERNOULLI.items()]
    return horner((1 / z) * (1 / z), terms)


def _lgamma(x: Expr) -> Expr:
    # Just below zero the function is -log|x|, as it is just above, and reflecting would underflow.
    size, reflects = abs(x), x < -1e-20
    small = size < _SHIFT
    z, product = select(small, size + _SHIFT, size), select(small, _rising(size)[0], 1)
    stirling = (z - 0.5) * (log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + _series(z, -1) * (1 / z)
    rest = log(select(reflects, abs(_sin_pi(_fraction(x))) * size / product, product))
    result = select(reflects, math.log(math.pi) - stirling, stirling) - rest
    return select(_is_pole(x), np.inf, select(x.eq(1) | x.eq(2), 0, result))


def _digamma(x: Expr) -> Expr:
    y = select(x < 0, 1 - x, x)
    small, (product, slope) = y < _SHIFT, _rising(y)
    z = select(small, y + _SHIFT, y)
    result = log(z) - (_series(z, 0) * (1 / z) + 0.5) * (1 / z) - select(small, slope / product, 0)
    result = select(x < 0, result - math.pi * _cot_pi(x), result)
    return select(x.eq(0), -1 / x, select(_is_pole(x), np.nan, result))


def _power(x: Expr, n: int) -> Expr:
    return functools.reduce(Expr.__mul__, [x] * n)


def _polygamma(order: int, x: Expr) -> Expr:
    # A higher order needs a larger argument for the same accuracy.
    y, shift, factorial = select(x < 0, 1 - x, x), _SHIFT + order, math.factorial(order)
    z = y + shift
    tail = (_series(z, order) * (1 / z) + factorial / 2) * (1 / z) + factorial / order
    terms = (_power(1 / (y + k), order + 1) * factorial for k in reversed(range(shift)))
    size = sum(terms, tail * _power(1 / z, order))

    # Each derivative of cot(pi x) is a polynomial in cot(pi x).
    derivative = np.polynomial.Polynomial([0, 1])
    for _ in range(order):
        derivative = derivative.deriv() * np.polynomial.Polynomial([-math.pi, 0, -math.pi])
    reflected = horner(_cot_pi(x), (derivative * -math.pi).coef.tolist()) - size
    result = select(x < 0, reflected, size if order % 2 else -size)
    return select(_is_pole(x), np.inf if order % 2 else np.nan, result)


def _in_float64(function: Callable[[Expr], Expr], g: Builder, out: Out, x: Array) -> Array:
    return g.elementwise(lambda a: function(a.astype(np.float64)).astype(out.dtype), x)


rule("lgamma")(functools.partial(_in_float64, _lgamma))
rule("digamma")(functools.partial(_in_float64, _digamma))


@rule("polygamma")
def _polygamma_rule(g: Builder, out: Out, order: Array, x: Array) -> Array:
    known = [n for n in range(_HIGHEST_ORDER + 1) if order.element.equals(n)]
    require(bool(known), f"an order that is not a constant from 0 to {_HIGHEST_ORDER}")
    function = functools.partial(_polygamma, known[0]) if known[0] else _digamma
    return _in_float64(function, g, out, Array(out.shape, x.element))
