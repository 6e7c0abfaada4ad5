"""Run the segments of one run from Python, for a `train` that is not being traced."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsgd.training.loader import MAX_BATCHES, Loader
from jaxsgd.training.rollout import FEED_ROWS
from jaxsgd.training.settings import Settings
from jaxsgd.training.step import Carry
from jaxsgd.training.timeline import capacity, next_segment

_MAX_INTERVALS = 4096
_INTERVALS_BETWEEN_STOP_CHECKS = 4


def drive(
    segment: Callable[..., Any],
    settings: Settings,
    carry: Carry,
    step: int,
    records: np.ndarray,
    loader: Loader | None,
) -> tuple[Carry, dict[str, np.ndarray], np.ndarray]:
    """Run from `step` through `records`, and return those that were reached with their values.

    JAX returns from a call before it has finished, so a loader's next batches are read while the
    device works on the ones before.
    """
    sampler, every = settings.sampler, settings.record_every
    most = MAX_BATCHES if loader else FEED_ROWS // (sampler.batch_size if sampler else 1)
    most = min(most, every * (_INTERVALS_BETWEEN_STOP_CHECKS if settings.stop else _MAX_INTERVALS))
    max_steps, max_intervals = capacity(int(records[-1]) - step, every, max(most, 1))
    equal = not loader and jax.default_backend() != "cpu"
    parts: list[tuple[dict[str, Any], int]] = []
    taken, count = 0, max_steps
    while taken < len(records):
        feed = sampler and sampler.cursor(step)
        if loader:
            left = int(records[-1]) - step
            feed, count, ran_out = loader.peek(min(max_steps, left), more_needed=max_steps < left)
            if ran_out:
                records = np.append(records[records < step + count], np.int32(step + count))
        part = next_segment(records, step, taken, count, max_intervals, equal=equal)
        if loader:
            loader.drop(part.stop - step)
        previous = carry
        carry, values = segment(carry, feed, part.intervals, max_steps)
        parts.append((values, len(part.records)))
        step, taken = part.stop, part.records.stop
        jax.block_until_ready(previous.step)  # Stay one segment ahead, so that Ctrl-C is prompt.
        if step and carry.plateau and carry.plateau.stopped_at.item() >= 0:
            carry = carry._replace(step=records[-1])
            break

    # `settle` fills in the records of a run that stopped early.
    history = {
        name: np.concatenate([np.asarray(values[name])[:count] for values, count in parts])
        for name in parts[0][0]
    }
    return carry, history, records
