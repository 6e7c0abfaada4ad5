"""Cut the steps of a run into legs and segments, on the host.

A leg is a stretch of steps that ends at a record, or early if the record is far off. A segment is
the legs between two returns to Python.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Legs:
    """Legs whose number and lengths are inputs, so that one compiled program serves them all."""

    count: Any
    lengths: Any
    recorded: Any


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class EqualLegs:
    """Legs known at compile time. Reverse mode needs them, and so does a GPU to run unaided."""

    count: int
    length: int
    recorded: bool


class Segment(NamedTuple):
    """The steps from `start` to `stop`, which take the records numbered `records`."""

    start: int
    stop: int
    records: range
    legs: Legs | EqualLegs


def record_steps(start: int, stop: int, every: int) -> np.ndarray:
    """The steps at which a run from `start` to `stop` takes records.

    >>> record_steps(0, 10, 4).tolist(), record_steps(10, 20, 4).tolist()
    ([0, 4, 8, 10], [12, 16, 20])
    """
    first = (start // every + 1) * every if start else 0
    return np.concatenate([np.arange(first, stop, every), [stop]], dtype=np.int32)


def next_segment(
    records: np.ndarray, step: int, taken: int, max_steps: int, max_legs: int, *, equal: bool
) -> Segment:
    """The longest segment from `step`, after `taken` of the `records`, within the limits."""
    ends = records[taken : taken + max_legs].astype(np.int64)
    ends = ends[ends <= step + max_steps]
    recorded = bool(ends.size)
    lengths = np.diff(ends, prepend=step) if recorded else np.array([max_steps])
    legs: Legs | EqualLegs
    if equal:
        lengths = lengths[: np.argmin(np.append(lengths == lengths[0], False))]
        legs = EqualLegs(len(lengths), int(lengths[0]), recorded)
    else:
        padded = np.zeros(max_legs, np.int32)
        padded[: len(lengths)] = lengths
        legs = Legs(np.int32(len(lengths)), padded, np.bool_(recorded))
    stop = step + int(lengths.sum())
    return Segment(step, stop, range(taken, taken + recorded * len(lengths)), legs)


def capacity(steps: int, every: int, most: int) -> tuple[int, int]:
    """The steps and legs that a segment has room for, given room for at most `most` steps."""
    if steps <= most:
        return steps, -(-steps // every) + 1
    if every > most:
        return -(-every // -(-every // most)), 2
    return most // every * every, most // every + 1
