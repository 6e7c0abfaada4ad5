"""Cut the steps of a run into intervals and segments, on the host.

An interval is a stretch of steps that ends at a record, or early if the record is far off. A
segment is the intervals between two returns to Python.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Intervals:
    """Intervals whose number and lengths are inputs, so that one program serves them all."""

    count: jax.Array | np.int32
    lengths: Any
    recorded: jax.Array | np.bool_


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class EqualIntervals:
    """Intervals known at compile time, which reverse mode needs, and a GPU to run unaided."""

    count: int
    length: int
    recorded: bool


class Segment(NamedTuple):
    """The steps from `start` to `stop`, which take the records numbered `records`."""

    start: int
    stop: int
    records: range
    intervals: Intervals | EqualIntervals


def record_steps(start: int, stop: int, every: int) -> np.ndarray:
    """The steps at which a run from `start` to `stop` takes records.

    >>> record_steps(0, 10, 4).tolist(), record_steps(10, 20, 4).tolist()
    ([0, 4, 8, 10], [12, 16, 20])
    """
    first = (start // every + 1) * every if start else 0
    return np.concatenate([np.arange(first, stop, every), [stop]], dtype=np.int32)


def next_segment(
    records: np.ndarray, step: int, taken: int, max_steps: int, max_intervals: int, *, equal: bool
) -> Segment:
    """The longest segment from `step`, after `taken` of the `records`, within the limits."""
    ends = records[taken : taken + max_intervals].astype(np.int64)
    ends = ends[ends <= step + max_steps]
    recorded = bool(ends.size)
    lengths = np.diff(ends, prepend=step) if recorded else np.array([max_steps])
    intervals: Intervals | EqualIntervals
    if equal:
        lengths = lengths[: np.argmin(np.append(lengths == lengths[0], False))]
        intervals = EqualIntervals(len(lengths), int(lengths[0]), recorded)
    else:
        padded = np.zeros(max_intervals, np.int32)
        padded[: len(lengths)] = lengths
        intervals = Intervals(np.int32(len(lengths)), padded, np.bool_(recorded))
    stop = step + int(lengths.sum())
    return Segment(step, stop, range(taken, taken + recorded * len(lengths)), intervals)


def capacity(steps: int, every: int, most: int) -> tuple[int, int]:
    """The steps and intervals that a segment has room for, given room for at most `most` steps."""
    if steps <= most:
        return steps, -(-steps // every) + 1
    if every > most:
        return -(-every // -(-every // most)), 2
    return most // every * every, most // every + 1
