"""A pytree as a list of plain, named arrays: the form that engines and stores handle."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxsgd.core.fingerprint import is_key
from jaxsgd.core.jaxprs import nbytes
from jaxsgd.core.trees import PyTree


class Leaf(NamedTuple):
    """One array of one run. For a random key it is the key's data, and `key_type` its kind.

    A Python float has a weak type, so it does not widen the arrays that it meets.
    """

    name: str
    path: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    key_type: str | None = None
    weak_type: bool = False


class Layout(NamedTuple):
    """The structure of a pytree, and its leaves."""

    structure: Any
    leaves: tuple[Leaf, ...]

    @classmethod
    def of(cls, tree: PyTree) -> Self:
        """The layout of a tree of arrays or tracers."""
        paths, structure = jax.tree.flatten_with_path(tree)
        leaves = []
        for (path, leaf), array in zip(paths, to_plain(tree), strict=True):
            key_type = str(jax.random.key_impl(leaf)) if is_key(leaf) else None
            name, keys = jax.tree_util.keystr(path), tuple(map(_key, path))
            leaves.append(Leaf(name, keys, array.shape, array.dtype, key_type, type(leaf) is float))
        return cls(structure, tuple(leaves))

    @property
    def nbytes(self) -> int:
        return sum(map(nbytes, self.leaves))

    def places(self) -> PyTree:
        """The tree with the place of each leaf in the list of them."""
        return self.structure.unflatten(range(len(self.leaves)))

    def zeros(self) -> PyTree:
        return self.build([np.zeros(leaf.shape, leaf.dtype) for leaf in self.leaves])

    def build(self, arrays: Sequence[Any]) -> PyTree:
        """The inverse of `to_plain`."""
        return self.structure.unflatten(
            jax.random.wrap_key_data(array, impl=leaf.key_type) if leaf.key_type else array
            for leaf, array in zip(self.leaves, arrays, strict=True)
        )


def in_classes(tree: PyTree, template: PyTree, name: str, stacked: int = 0) -> PyTree:
    """The leaves of `tree` in the structure of `template`, which has the same paths and shapes.

    The leaves may have some `stacked` axes before their own.
    """
    found = {tuple(map(_key, path)): leaf for path, leaf in jax.tree.leaves_with_path(tree)}

    def leaf_at(path: jax.tree_util.KeyPath, wanted: Any) -> Any:
        leaf = found.pop(tuple(map(_key, path)), None)
        shape = "none" if leaf is None else leaf.shape[stacked:]
        if shape != wanted.shape:
            raise ValueError(
                f"the problem's init gives {name}{jax.tree_util.keystr(path)} of shape "
                f"{wanted.shape}, and the run has {shape}. Pass the problem that it was trained on."
            )
        return leaf

    built = jax.tree.map_with_path(leaf_at, template)
    if found:
        raise ValueError(
            f"the run has {name} at {next(iter(found))}, which the problem's init does not give. "
            "Pass the problem that it was trained on."
        )
    return built


def to_plain(tree: PyTree) -> list[Any]:
    """The leaves, with keys as their data and Python floats as arrays."""

    def plain(leaf: Any) -> Any:
        if isinstance(leaf, float | np.ndarray | np.generic):
            return np.asarray(leaf, jax.dtypes.canonicalize_dtype(np.result_type(leaf)))
        return jax.random.key_data(leaf) if is_key(leaf) else leaf

    return list(map(plain, jax.tree.leaves(tree)))


def _key(entry: Any) -> Any:
    """The dict key, attribute name or index that an entry of a path stands for."""
    return next(
        (getattr(entry, x) for x in ("key", "name", "idx") if hasattr(entry, x)), str(entry)
    )
