"""A checkpoint as named arrays that NumPy can save without pickle."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsgd.storage.layout import Layout, Leaf
from jaxsgd.storage.table import Checkpoint, GroupRuns, history_dtype


def pack(group_runs: GroupRuns, checkpoint: Checkpoint) -> dict[str, Any]:
    """Name the arrays of a checkpoint from the table."""
    arrays: dict[str, Any] = {"step": checkpoint.step}
    for part, layout in _layouts(group_runs).items():
        for leaf, array in zip(layout.leaves, getattr(checkpoint, part), strict=False):
            # The format knows only NumPy's own dtypes, so bfloat16 and its kin go as their bits.
            foreign = not issubclass(array.dtype.type, np.number | np.bool_)
            arrays[part + leaf.name] = array.view(f"u{array.itemsize}") if foreign else array
    for leaf in group_runs.carry.leaves if checkpoint.carry else ():
        if _is_repeated(array := arrays[f"carry{leaf.name}"]):
            arrays[f"carry{leaf.name}"] = array[:1]
    return arrays


def unpack(
    group_runs: GroupRuns,
    arrays: Mapping[str, np.ndarray],
    configs: np.ndarray,
    seeds: np.ndarray,
    rows: np.ndarray | slice = slice(None),
) -> Checkpoint:
    """The inverse of `pack`, for the `rows` that go to `configs` and `seeds`."""

    def read(array: np.ndarray) -> np.ndarray:
        shape = len(configs), *array.shape[1:]
        return np.broadcast_to(array, shape) if len(array) == 1 else array[rows]

    has_carry = any(name.startswith("carry") for name in arrays)
    parts = {
        part: [read(arrays[part + x.name].view(_dtype(part, x))) for x in layout.leaves]
        if part != "carry" or has_carry
        else []
        for part, layout in _layouts(group_runs).items()
    }
    return Checkpoint(int(arrays["step"]), configs, seeds, **parts)


def _is_repeated(array: np.ndarray) -> bool:
    """Whether every run has the same bits, as it has for a counter. Then one row stands for all."""
    if array.ndim > 1 or array.itemsize > 8:
        return False
    bits = array.view(f"u{array.itemsize}")
    return bool(bits[0] == bits[-1] and (bits == bits[0]).all())


def _layouts(group_runs: GroupRuns) -> dict[str, Layout]:
    return {"history": group_runs.record, "outcome": group_runs.outcome, "carry": group_runs.carry}


def _dtype(part: str, leaf: Leaf) -> np.dtype:
    return history_dtype(leaf.dtype) if part == "history" else jnp.dtype(leaf.dtype)
