"""A norm of pytrees that is finite and nonzero whenever the true norm is."""

import functools

import jax
import jax.numpy as jnp

from jaxsgd.core.trees import PyTree


def norm(tree: PyTree) -> jax.Array:
    """The Euclidean norm of all leaves together.

    `optax.tree.norm` squares first, so in float32 it is infinite above 2e19 and zero below 1e-19:
    just where exploding and vanishing gradients are.

    >>> print(f"{norm([jnp.float32(3e30), jnp.float32(4e30)]):.1e}")
    5.0e+30
    """
    sizes = [jnp.abs(leaf) for leaf in jax.tree.leaves(tree)]
    dtype = jnp.result_type(jnp.float32, *sizes)
    largest = functools.reduce(jnp.maximum, (x.astype(dtype).max(initial=0) for x in sizes))
    tiny = jnp.finfo(dtype).tiny  # Compilers divide by a reciprocal, which must not underflow.
    unit = jax.lax.stop_gradient(jnp.clip(largest, tiny, 1 / tiny))
    return unit * jnp.sqrt(sum(jnp.square(x.astype(dtype) / unit).sum() for x in sizes))
