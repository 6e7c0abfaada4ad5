"""Checks of arguments that every layer makes."""

import numbers
from typing import Any

import jax
import numpy as np

MAX_COUNT = 2**31 - 1


def as_count(name: str, value: Any, most: int = MAX_COUNT) -> int:
    """Check that `value` is a whole number from 1 to `most`. 1e4 will do."""
    if isinstance(value, np.ndarray | jax.Array) and not value.shape:
        value = value.item()
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and 1 <= value <= most and value == int(value)):
        raise ValueError(f"{name} must be a whole number from 1 to {most}, got {value!r}.")
    return int(value)
