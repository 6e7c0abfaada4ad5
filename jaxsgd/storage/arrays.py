"""A checkpoint as named arrays that NumPy can save without pickle."""

import functools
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
    twins = _twins(group_runs)
    for name in [name for name in arrays if name.startswith(("outcome", "carry"))]:
        if name in twins and np.array_equal(_bits(arrays[name]), _bits(arrays[twins[name]])):
            del arrays[name]
        elif _is_repeated(arrays[name]):
            arrays[name] = arrays[name][:1]
    return arrays


def unpack(
    group_runs: GroupRuns,
    arrays: Mapping[str, np.ndarray],
    configs: np.ndarray,
    seeds: np.ndarray,
    rows: np.ndarray | slice = slice(None),
) -> Checkpoint:
    """The inverse of `pack`, for the `rows` that go to `configs` and `seeds`."""

    twins, found = _twins(group_runs), functools.cache(arrays.__getitem__)

    def read(part: str, leaf: Leaf) -> np.ndarray:
        name = part + leaf.name
        array = found(name if name in arrays else twins[name]).view(_dtype(part, leaf))
        shape = len(configs), *array.shape[1:]
        return np.broadcast_to(array, shape) if len(array) == 1 else array[rows]

    has_carry = any(name.startswith("carry") for name in arrays)
    parts = {
        part: [read(part, x) for x in layout.leaves] if part != "carry" or has_carry else []
        for part, layout in _layouts(group_runs).items()
    }
    return Checkpoint(int(arrays["step"]), configs, seeds, **parts)


def _twins(group_runs: GroupRuns) -> dict[str, str]:
    """For the model in the carry, the names of the outcome's. If equal, they are stored once."""
    outcome = {leaf[1:4]: f"outcome{leaf.name}" for leaf in group_runs.outcome.leaves}
    return {f"carry{x.name}": outcome[x[1:4]] for x in group_runs.carry.leaves if x[1:4] in outcome}


def _bits(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).view(f"u{min(array.itemsize, 8)}")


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
