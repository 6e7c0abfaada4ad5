"""Operations on pytrees and batches that the loop needs and Optax lacks."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxsgd.training.data import PyTree, count_rows

Tree = TypeVar("Tree")


def select(condition: Any, new: Tree, old: Tree) -> Tree:
    """`new` where the scalar `condition` holds, else `old`, in `old`'s dtypes."""
    return jax.tree.map(functools.partial(jnp.where, condition), like(new, old), old)


def like(tree: Tree, template: PyTree) -> Tree:
    """Cast a carried tree back to the dtypes that it began with. Random keys pass through."""

    def cast(path: jax.tree_util.KeyPath, leaf: Any, old: Any) -> Any:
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


def even_size(total: int, most: int) -> int:
    """A part size of at most `most`. It divides `total` if one that is nearly as large does."""
    most = max(1, min(total, most))
    return next((size for size in range(most, most // 3, -1) if total % size == 0), most)


def mean_over_rows(
    function: Callable[[PyTree, PyTree, Any], tuple[PyTree, PyTree]],
    state: PyTree,
    batch: PyTree,
    size: int | None,
) -> tuple[PyTree, PyTree]:
    """Average `function(state, chunk, index) -> (means, state)` over chunks of `size` rows.

    Every row counts once and with equal weight, also when the last chunk is short.
    """
    if size is None or size >= (rows := count_rows(batch)):
        return function(state, batch, None)
    chunks, rest = divmod(rows, size)
    function = jax.jit(function, inline=True)  # So that the shapes below cost no second trace.

    def add(carry: tuple[PyTree, PyTree], index: Any, size: int = size) -> tuple[Any, None]:
        means, state = function(carry[1], cut(index, size), index)
        return (optax.tree.add_scale(carry[0], size / rows, means), like(state, carry[1])), None

    def cut(index: Any, length: int) -> PyTree:
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, index * size, length), batch)

    first = jnp.int32(0)
    zeros = optax.tree.zeros_like(jax.eval_shape(function, state, cut(first, size), first)[0])
    carry, _ = lax.scan(add, (zeros, state), jnp.arange(chunks, dtype=jnp.int32))
    return add(carry, jnp.int32(chunks), rest)[0] if rest else carry
