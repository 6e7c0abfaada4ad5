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
    return arrays


def unpack(
    group_runs: GroupRuns,
    arrays: Mapping[str, np.ndarray],
    configs: np.ndarray,
    seeds: np.ndarray,
    rows: np.ndarray | slice = slice(None),
) -> Checkpoint:
    """The inverse of `pack`, for the `rows` that go to `configs` and `seeds`."""
    has_carry = any(name.startswith("carry") for name in arrays)
    parts = {
        part: [arrays[part + x.name].view(_dtype(part, x))[rows] for x in layout.leaves]
        if part != "carry" or has_carry
        else []
        for part, layout in _layouts(group_runs).items()
    }
    return Checkpoint(int(arrays["step"]), configs, seeds, **parts)


def _layouts(group_runs: GroupRuns) -> dict[str, Layout]:
    return {"history": group_runs.record, "outcome": group_runs.outcome, "carry": group_runs.carry}


def _dtype(part: str, leaf: Leaf) -> np.dtype:
    return history_dtype(leaf.dtype) if part == "history" else jnp.dtype(leaf.dtype)
