"""bfloat16 and float16, which the later stages never see.

Inside a program such a number is the float32 of the same value. A primitive runs its float32 rule
and then rounds, so sums and products accumulate in float32. Only at the inputs and outputs, and for
the primitives that read bits, is it a 16-bit word.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes.elementary import bits
from jaxsgd.engines.lanes.expr import Expr, select
from jaxsgd.engines.lanes.graph import Array, Builder, Port
from jaxsgd.engines.lanes.rules.elementwise import next_after
from jaxsgd.engines.lanes.rules.table import RULES, Out, require

BFLOAT16, FLOAT16 = HALVES = np.dtype(jnp.bfloat16), np.dtype(np.float16)
SINGLE, WORD = np.dtype(np.float32), np.dtype(np.int16)

# The results of these primitives fit their type already, and rounding would make views into copies.
_EXACT = frozenset((
    "abs", "broadcast_in_dim", "ceil", "clamp", "concatenate", "copy", "cummax", "cummin",
    "device_put", "dynamic_slice", "dynamic_update_slice", "empty", "empty2", "floor", "gather",
    "max", "min", "name", "neg", "optimization_barrier", "pad", "reduce_max", "reduce_min",
    "reduce_window_max", "reduce_window_min", "select_and_gather_add",
    "reshape", "rev", "round", "scatter", "scatter-max", "scatter-min", "select_n", "sign", "slice",
    "sort", "split", "squeeze", "stack", "stop_gradient", "tile", "top_k", "transpose", "unstack",
))  # fmt: skip

_SMALLEST_NORMAL, _LARGEST = 2.0**-14, 65504.0  # Of float16.
_EXPONENT = 0x7F800000  # The bits of a float32's exponent.
_REBIAS = (127 - 15) << 23  # What float32 adds to an exponent, less what float16 adds.


@dataclass(frozen=True)
class HalfPort(Port):
    """An input or output whose node holds the words of numbers of `dtype`."""

    dtype: np.dtype


def dtype_of(port: Port) -> np.dtype:
    """The dtype that the caller gives or gets."""
    return port.dtype if isinstance(port, HalfPort) else port.node.dtype


def round_to(dtype: np.dtype, x: Expr) -> Expr:
    """The number of `dtype` that is nearest to a float32. A tie goes to the even one."""
    word = bits(x)
    if dtype == BFLOAT16:
        # A carry could turn a NaN into something else, so a NaN is made quiet and cut short.
        rounded = select(x.ne(x), word | 0x400000, word + 0x7FFF + (word >> 16 & 1))
        return (rounded & -0x10000).view(SINGLE)
    # The last place of `shift` is that of the float16, so adding it rounds the rest away.
    low, high = (bits(ex.const(limit, SINGLE)) for limit in (_SMALLEST_NORMAL, 2**16))
    shift = (ex.clip(word & _EXPONENT, low, high) + (13 << 23)).view(SINGLE)
    size = (abs(x) + shift) - shift
    return ex.apply("copysign", select(size > _LARGEST, np.inf, size), x)


def encode(dtype: np.dtype, x: Expr) -> Expr:
    """The word of a float32 that is a number of `dtype` already."""
    if dtype == BFLOAT16:
        return (bits(x) >> 16).astype(WORD)
    size = abs(x)
    # The last place of 0.5 is the step between the subnormal numbers of float16.
    subnormal = bits(size + 0.5) - bits(ex.const(0.5, SINGLE))
    finite = select(size < _SMALLEST_NORMAL, subnormal, (bits(size) - _REBIAS) >> 13)
    word = select(size < np.inf, finite, bits(size) >> 13 & 0x7FFF)
    return (word | bits(x) >> 16 & 0x8000).astype(WORD)


def decode(dtype: np.dtype, word: Expr) -> Expr:
    """The float32 that a word of `dtype` stands for."""
    wide = word.astype(np.int32)
    if dtype == BFLOAT16:
        return (wide << 16).view(SINGLE)
    size = wide & 0x7FFF
    finite = select(size < 0x400, bits(size.astype(SINGLE) * 2.0**-24), (size << 13) + _REBIAS)
    return (select(size < 0x7C00, finite, size << 13 | _EXPONENT) | (wide ^ size) << 16).view(
        SINGLE
    )


def translate(g: Builder, out: Out, eqn: JaxprEqn, args: Sequence[Array]) -> Sequence[Array]:
    """Applies the rule of `eqn`, whose operands or results may be 16-bit floats."""
    name, params = eqn.primitive.name, eqn.params
    avals: list[Any] = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    dtypes = [aval.dtype for aval in avals]
    if name in _ON_WORDS and (dtypes[0] in HALVES or dtypes[-1] in HALVES):
        return [_ON_WORDS[name](g, dtypes[0], dtypes[-1], *args, **params)]
    if name == "gather" and dtypes[0] in HALVES and np.isscalar(params["fill_value"]):
        params = params | {"fill_value": np.array(params["fill_value"]).astype(dtypes[0]).item()}
    results = RULES[name].build(g, out, *args, **params)
    results = [results] if isinstance(results, Array) else results
    if name in _EXACT:
        return results
    return [
        g.elementwise(functools.partial(round_to, dtype), x) if dtype in HALVES else x
        for x, dtype in zip(results, dtypes[len(args) :], strict=True)
    ]


def _bitcast(g: Builder, old: np.dtype, new: np.dtype, x: Array, **_: Any) -> Array:
    require(old.itemsize == new.itemsize, f"{old} to {new}, of another size")

    def cast(a: Expr) -> Expr:
        word = encode(old, a) if old in HALVES else a.view(WORD)
        return decode(new, word) if new in HALVES else word.view(new)

    return g.elementwise(cast, x)


def _nextafter(g: Builder, dtype: np.dtype, _: np.dtype, x: Array, y: Array) -> Array:
    to_word, from_word = functools.partial(encode, dtype), functools.partial(decode, dtype)
    return g.elementwise(lambda a, b: next_after(a, b, to_word, from_word), x, y)


def _reduce_precision(
    g: Builder, dtype: np.dtype, _: np.dtype, x: Array, *, exponent_bits: int, mantissa_bits: int
) -> Array:
    info = jnp.finfo(dtype)
    require(exponent_bits >= info.nexp and mantissa_bits >= info.nmant, "fewer bits")
    return x


# The primitives whose meaning depends on how the type lays out its bits.
_ON_WORDS: dict[str, Callable[..., Array]] = {
    "bitcast_convert_type": _bitcast,
    "nextafter": _nextafter,
    "reduce_precision": _reduce_precision,
}
