"""Operations on pytrees that Optax lacks."""

import functools
import operator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

PyTree = Any
Numeric = jax.Array | np.ndarray | np.number  # Numbers with a dtype, on a device or on the host.
Tree = TypeVar("Tree")


def select(condition: ArrayLike, new: Tree, old: Tree) -> Tree:
    """`new` where the scalar `condition` holds, else `old`, in `old`'s dtypes."""
    return optax.tree.where(condition, like(new, old), old)


def like(tree: Tree, template: PyTree) -> Tree:
    """Cast a carried tree back to the dtypes that it began with. Random keys pass through."""

    def cast(path: jax.tree_util.KeyPath, leaf: ArrayLike, old: Numeric) -> ArrayLike:
        if getattr(leaf, "dtype", None) == old.dtype:
            return leaf
        if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact) > jnp.issubdtype(
            old.dtype, jnp.inexact
        ):
            raise TypeError(
                f"the state at {jax.tree_util.keystr(path)} starts as {old.dtype} and becomes "
                f"{jnp.result_type(leaf)}, which would be truncated. Start it as a float, like 0.0."
            )
        return jnp.asarray(leaf, old.dtype)

    return jax.tree.map_with_path(cast, tree, template)


def all_finite(tree: PyTree) -> jax.Array:
    return functools.reduce(operator.and_, (jnp.isfinite(x).all() for x in jax.tree.leaves(tree)))


def has_tracer(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
