"""The arithmetic of adaptive methods, made safe at zero without slowing the forward pass."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsgd.core.trees import Numeric


def abs_square(x: jax.Array) -> jax.Array:
    """|x|², which is real for a complex `x`."""
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x


@jax.custom_jvp
def sqrt(x: jax.Array) -> jax.Array:
    """√x, with a derivative of 0 in place of infinity at 0.

    A second moment is 0 only if every gradient so far was, and then the numerator that it divides
    is 0 too. The true derivative of the update has no term from the root, where 0·∞ gives NaN.
    """
    return lax.sqrt(x)


@sqrt.defjvp
def _sqrt_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (x,), (dx,) = primals, tangents
    # Safe to differentiate again. Calling `sqrt` would not be: inside `scan` it loses this rule.
    zero = x == 0
    root = lax.sqrt(jnp.where(zero, 1, x))
    return jnp.where(zero, 0, root), dx * jnp.where(zero, 0, 0.5 / root)


@jax.custom_jvp
def bias_correction(weight: Numeric, count: jax.Array) -> jax.Array:
    """1 − (1 − weight)^count for count ≥ 1, with no cancellation when `weight` is small."""
    return -lax.expm1(count * lax.log1p(-weight))


@bias_correction.defjvp
def _bias_correction_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # Differentiating through the logarithm gives NaN at a weight of 1. The count is a constant.
    (weight, count), (d_weight, _) = primals, tangents
    return bias_correction(weight, count), count * (1 - weight) ** (count - 1) * d_weight


def floor_eps(eps: Numeric, *, in_sqrt: bool = False) -> jax.Array:
    """Raises `eps` to where squares underflow, so that even eps = 0 never divides by zero."""
    tiny = jnp.finfo(eps.dtype).tiny
    return lax.max(eps, tiny if in_sqrt else eps.dtype.type(tiny**0.5))


def root(square: jax.Array, eps: jax.Array, *, in_sqrt: bool = False) -> jax.Array:
    """The denominator of an adaptive step: √square + eps, or √(square + eps)."""
    return sqrt(square + eps) if in_sqrt else sqrt(square) + eps
