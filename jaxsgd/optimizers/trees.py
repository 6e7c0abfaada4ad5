"""Lining up the leaves of gradients, parameters and settings, with errors that name the leaf."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath, PyTreeDef, keystr
from jax.typing import ArrayLike

from jaxsgd.core.trees import PyTree


def flatten(tree: PyTree) -> tuple[list[tuple[KeyPath, Any]], PyTreeDef]:
    """The paths and leaves of a tree, and its structure. `None` counts as a leaf."""
    return jax.tree.flatten_with_path(tree, _is_none)


def _is_none(node: object) -> bool:
    return node is None


def float_dtype(name: str, path: KeyPath, leaf: object) -> np.dtype:
    """The dtype of a leaf, which must be real or complex floating point."""
    if isinstance(leaf, float | complex):
        return jnp.result_type(leaf)
    if hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact):
        return jax.dtypes.canonicalize_dtype(leaf.dtype)
    raise TypeError(
        f"{name}{keystr(path)} has type {getattr(leaf, 'dtype', type(leaf).__name__)}, but only "
        "floating-point and complex leaves can be optimized. Cast it to a float, or keep it out "
        "of the optimizer with None or optax.masked."
    )


def align(name: str, tree: PyTree, structure: PyTreeDef) -> list[PyTree]:
    """What `tree` holds at each leaf of the gradients, whose structure is given."""
    try:
        return structure.flatten_up_to(tree)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The gradients and {name} have different structures: {error}\n"
            "Pass the gradient of the same tree that was given to init."
        ) from None


def check_shape(path: KeyPath, grad: ArrayLike, expected: ArrayLike | None) -> None:
    """Refuses a gradient that would broadcast against its parameter or accumulator."""
    if expected is None or np.shape(grad) != np.shape(expected):
        found = "is None" if expected is None else f"has shape {np.shape(expected)}"
        raise ValueError(
            f"grads{keystr(path)} has shape {np.shape(grad)}, but its parameter {found}. "
            "Each gradient needs the shape of its parameter."
        )


def spread(name: str, prefix: PyTree, tree: PyTree) -> list[Any]:
    """The leaf of `prefix` that covers each leaf of `tree`, where `None` counts as a leaf."""
    values, structure = flatten(prefix)
    try:
        subtrees = structure.flatten_up_to(tree)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} does not match the parameters: {error}\n"
            "It needs their structure, in which one value may stand for a whole subtree."
        ) from None
    return [
        value
        for (_, value), subtree in zip(values, subtrees, strict=True)
        for _ in jax.tree.leaves(subtree, _is_none)
    ]
