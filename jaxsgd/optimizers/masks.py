"""Choosing the leaves that weight decay applies to."""

import re
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

from jaxsgd.core.trees import PyTree
from jaxsgd.optimizers import trees
from jaxsgd.optimizers.hyperparameters import as_pytree

Mask = Annotated[PyTree, lambda _, mask: as_pytree(mask)]


def decay_mask(params: PyTree) -> PyTree:
    """Marks weight matrices for decay, and spares biases and the parameters of norms.

    A leaf is spared if it has fewer than two axes, is named `bias` or `scale`, or belongs to a
    layer with a name like `norm1` or `LayerNorm_0`. The names catch the biases of convolutions and
    attention, and layers stacked for `scan`, which have more axes.

    Pass the function itself, `adamw(rate, mask=decay_mask)`, or its result.

    >>> decay_mask({"kernel": jnp.ones((3, 2)), "bias": jnp.ones(2)})
    {'bias': False, 'kernel': True}
    """
    if isinstance(params, jax.Array) and params.shape == () and params.dtype == jnp.int32:
        raise TypeError(
            "decay_mask was given a step count, but it needs parameters. inject_hyperparams takes "
            'every function for a schedule: pass it static_args="mask".'
        )
    return jax.tree.map_with_path(
        lambda path, leaf: getattr(leaf, "ndim", 0) > 1 and not _is_bias_or_norm(path), params
    )


def _is_bias_or_norm(path: KeyPath) -> bool:
    # Flax NNX keeps each array in a box, which adds "value" to its path.
    name = jax.tree_util.keystr(path, simple=True, separator="/").lower().removesuffix("/value")
    return re.search(r"((^|/)(bias|scale)|norm[_\d]*(/[^/]+)?)$", name) is not None


def select(mask: Mask, params: PyTree, grads: PyTree) -> list[ArrayLike | None]:
    """For each leaf of `grads`, its parameter if the mask selects it, and `None` if not."""
    # A mask made from a callable model is callable too, but it is a tree and not a function.
    if callable(mask) and type(mask) is not type(params):
        mask = mask(params)
    chosen = trees.spread("mask", True if mask is None else mask, grads)
    leaves, structure = trees.flatten(grads)
    return [
        None if grad is None else _keep(choice, param)
        for (_, grad), choice, param in zip(
            leaves, chosen, structure.flatten_up_to(params), strict=True
        )
    ]


def _keep(choice: Any, param: ArrayLike) -> ArrayLike | None:
    if choice is None or isinstance(choice, bool | np.bool_):
        return param if choice else None
    if getattr(choice, "dtype", None) != np.bool_ or choice.shape not in ((), np.shape(param)):
        raise TypeError(
            f"mask holds {choice!r} for a parameter of shape {np.shape(param)}, but it needs True, "
            "False or a boolean array of that shape."
        )
    return jnp.where(choice, param, 0)
