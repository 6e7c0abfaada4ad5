"""Values and the structure of trees as JSON, so that reading them needs no code of the user's."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxsgd.core.fingerprint import label
from jaxsgd.storage.layout import Layout, Leaf


class Label(str):
    """The name of a value that JSON cannot hold, such as a function."""


def to_json(value: Any) -> Any:
    value = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(value, tuple | list):
        return list(map(to_json, value))
    if isinstance(value, Label) or not isinstance(value, int | float | str | None):
        return {"label": value if isinstance(value, Label) else label(value)}
    return value


def from_json(value: Any) -> Any:
    if isinstance(value, dict):
        return Label(value["label"])
    return tuple(map(from_json, value)) if isinstance(value, list) else value


def layout_to_json(layout: Layout) -> Any:
    """A class of the user's becomes a dict."""
    return _skeleton(layout.structure, layout.leaves)


def layout_from_json(skeleton: Any) -> Layout:
    def build(node: Any, *path: Any) -> Any:
        match node:
            case {"array": [name, shape, dtype, key_type]}:
                return Leaf(name, path, tuple(shape), jnp.dtype(dtype), key_type)
            case {"dict": pairs}:
                return {from_json(key): build(child, *path, from_json(key)) for key, child in pairs}
            case {"list": children}:
                return [build(child, *path, place) for place, child in enumerate(children)]
            case {"tuple": children}:
                return tuple(build({"list": children}, *path))
        return None

    leaves, structure = jax.tree.flatten(build(skeleton), lambda node: isinstance(node, Leaf))
    return Layout(structure, tuple(leaves))


def _skeleton(structure: Any, leaves: Sequence[Leaf], depth: int = 0) -> Any:
    if not leaves:
        kind = (structure.node_data() or [None])[0]
        return {kind.__name__: []} if kind in (dict, list, tuple) else None
    if structure.node_data() is None:
        (leaf,) = leaves
        return {"array": [leaf.name, leaf.shape, leaf.dtype.name, leaf.key_type]}
    (kind, keys), children, start = structure.node_data(), [], 0
    for place, child in enumerate(structure.children()):
        own = leaves[start : (start := start + child.num_leaves)]
        name = keys[place] if kind is dict else own and own[0].path[depth]
        children.append([to_json(name), _skeleton(child, own, depth + 1)])
    if kind in (list, tuple):
        return {kind.__name__: [child for _, child in children]}
    return {"dict": [pair for pair in children if pair[0] != []]}
