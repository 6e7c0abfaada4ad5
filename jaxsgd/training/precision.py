"""Mixed precision: float32 master parameters, and dynamic loss scaling for float16."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsgd.core.trees import Numeric, PyTree

LOWEST_SCALE = 2.0**-14
_GROWTH_INTERVAL = 500


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Dtypes:
    """The dtypes that `init` gave the parameters. The loop keeps a copy of at least float32."""

    leaves: tuple[np.dtype, ...]

    @classmethod
    def of(cls, params: PyTree) -> Self:
        return cls(tuple(leaf.dtype for leaf in jax.tree.leaves(params)))

    def restore(self, params: PyTree) -> PyTree:
        leaves, tree = jax.tree.flatten(params)
        return jax.tree.unflatten(tree, map(jnp.astype, leaves, self.leaves))


def widen(params: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), params)


def cast_floats(tree: PyTree, dtype: np.dtype) -> PyTree:
    def cast(leaf: ArrayLike) -> jax.Array:
        leaf = jnp.asarray(leaf)
        return leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(cast, tree)


class LossScale(NamedTuple):
    """A factor on the loss that keeps float16 gradients from underflowing.

    It halves when a gradient overflows, and doubles after a stretch of steps in which none did.
    """

    factor: Numeric = np.float32(2**15)
    good_steps: Numeric = np.int32(0)

    def adjust(self, finite: jax.Array) -> "LossScale":
        good_steps = jnp.where(finite, self.good_steps + 1, 0)
        change = jnp.where(finite, jnp.where(good_steps == _GROWTH_INTERVAL, 2.0, 1.0), 0.5)
        factor = jnp.clip(self.factor * change, LOWEST_SCALE, 2.0**24)
        return LossScale(factor, good_steps % _GROWTH_INTERVAL)
