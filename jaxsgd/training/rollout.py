"""A whole run as nested scans of known length, for use under `jit`, `vmap` and `grad`."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsgd.core.chunks import even_size
from jaxsgd.training.loop import advance
from jaxsgd.training.records import Record
from jaxsgd.training.step import Carry, RunSpec
from jaxsgd.training.timeline import EqualIntervals

_FEED_ROWS = 2**18
_TAPE_BYTES = 2**26  # Reverse mode may keep this much of the carries before it checkpoints.


def rollout(spec: RunSpec, carry: Carry, start: int, records: np.ndarray) -> tuple[Carry, Record]:
    """Run from `start` through `records`.

    Reverse mode keeps one carry for each step of a segment and one for each segment, so segments
    of about the square root of the run's length need the least memory.
    """
    sampler, steps = spec.settings.sampler, int(records[-1]) - start
    carry_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(carry))
    nested = steps * carry_bytes > _TAPE_BYTES
    most = 2 * math.isqrt(steps) if nested else steps
    most = max(1, min(most, _FEED_ROWS // sampler.batch_size)) if sampler else most

    def segments(carry: Carry, cursors: Any, intervals: EqualIntervals) -> tuple[Carry, Record]:
        """Scan over equal segments, one for each cursor."""

        def segment(carry: Carry, cursor: Any) -> tuple[Carry, Record]:
            feed = sampler and sampler.batches(
                spec.seed, cursor, intervals.count * intervals.length + 1
            )
            return advance(spec, carry, feed, intervals, remat=True)

        body = jax.checkpoint(segment, prevent_cse=False) if nested else segment
        return _scan_flat(body, carry, cursors)

    def cursor(at: np.ndarray) -> np.ndarray:
        return sampler.cursor(at) if sampler else at

    def long_intervals(carry: Carry, starts: np.ndarray, length: int) -> tuple[Carry, Record]:
        size = even_size(length, most)
        parts, rest = divmod(length, size)

        def interval(carry: Carry, cursors: Any) -> tuple[Carry, Record]:
            carry, _ = segments(carry, cursors[:-1], EqualIntervals(1, size, False))
            return segments(carry, cursors[-1:], EqualIntervals(1, rest, True))

        body = (
            jax.checkpoint(interval, prevent_cse=False) if nested and len(starts) > 1 else interval
        )
        return _scan_flat(body, carry, cursor(starts[:, None] + size * np.arange(parts + 1)))

    history = []
    starts = np.concatenate([[start], records[:-1]], dtype=np.int64)
    for length, run in itertools.groupby(zip(starts, records, strict=True), lambda x: x[1] - x[0]):
        begins, length = np.array([begin for begin, _ in run]), int(length)
        if length > most:
            carry, values = long_intervals(carry, begins, length)
            history.append(values)
            continue
        count = even_size(len(begins), most // max(length, 1))
        for part in np.split(begins, [len(begins) // count * count]):
            if part.size:
                intervals = EqualIntervals(min(count, part.size), length, True)
                carry, values = segments(carry, cursor(part[:: intervals.count]), intervals)
                history.append(values)
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), *history)


def _scan_flat(body: Callable[..., Any], carry: Carry, inputs: Any) -> tuple[Carry, Record]:
    """Scan a body that returns a stack of records, and join the stacks."""
    carry, stacks = lax.scan(body, carry, inputs)
    return carry, jax.tree.map(lambda x: lax.collapse(x, 0, 2), stacks)
