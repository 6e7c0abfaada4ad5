"""The results of a sweep so far, as plain arrays over configurations and seeds."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxsgd.spaces import Points, rows_by_label
from jaxsgd.storage.layout import Layout

STATUSES = np.array(["ok", "diverged", "pruned", "pending"])


class Checkpoint(NamedTuple):
    """Some runs of one group, at one step. Every array has a first axis of runs.

    Attributes:
        configs, seeds: The place of each run in the group.
        history: The records up to `step`.
        outcome: The leaves of the outcome, as if the runs ended here.
        carry: The leaves that the runs need to go on; none if they are finished.
    """

    step: int
    configs: np.ndarray
    seeds: np.ndarray
    history: list[np.ndarray]
    outcome: list[np.ndarray]
    carry: list[np.ndarray]


@dataclasses.dataclass(eq=False)
class GroupRuns:
    """The runs of one group.

    Attributes:
        space: The name of the group's space.
        points: Its configurations, with their indices in the whole sweep.
        records: The steps at which it takes records.
        record, outcome, carry: The layouts of what one run has of each.
        fingerprint: Gives its settings, and a digest of the data and of each function.
        reached: The step that each run has reached, or -1.
    """

    space: str
    points: Points
    seed_count: int
    batch_size: int | None
    records: np.ndarray
    record: Layout
    outcome: Layout
    carry: Layout
    fingerprint: Callable[[], dict[str, str]]

    def __post_init__(self) -> None:
        runs = len(self.points.indices), self.seed_count
        self.reached = np.full(runs, -1, np.int32)
        self.pruned = np.zeros(runs[0], bool)
        self.history = [
            np.full((*runs, len(self.records), *leaf.shape), np.nan, history_dtype(leaf.dtype))
            for leaf in self.record.leaves
        ]
        self.outcomes = [np.zeros((*runs, *x.shape), x.dtype) for x in self.outcome.leaves]
        self.drop_carries()

    def __getstate__(self) -> dict[str, Any]:
        """The fingerprint is worked out now, since the function that would do so is a closure."""
        return vars(self) | {"fingerprint": self.fingerprint().copy}

    @property
    def steps(self) -> int:
        return int(self.records[-1])

    def metrics(self) -> dict[str, np.ndarray]:
        return self.record.structure.unflatten(self.history)

    def ends(self) -> dict[str, Any]:
        return self.outcome.structure.unflatten(self.outcomes)

    def status_codes(self) -> np.ndarray:
        """The place of each run's status in `STATUSES`."""
        pruned = self.pruned[:, None]
        codes = np.where(pruned, np.int8(2), np.int8(0)).repeat(self.seed_count, axis=1)
        codes[self.ends()["diverged"]] = 1
        codes[(self.reached != self.steps) & ~pruned] = 3
        return codes

    def absorb(self, checkpoint: Checkpoint) -> None:
        """Write down a checkpoint, in place of what was known of its runs."""
        runs = compact(checkpoint.configs * self.seed_count + checkpoint.seeds)
        for mine, new in zip(self.history, checkpoint.history, strict=True):
            _by_run(mine)[runs, : new.shape[1]] = new
        for mine, new in zip(self.outcomes, checkpoint.outcome, strict=True):
            _by_run(mine)[runs] = new
        _by_run(self.reached)[runs] = checkpoint.step
        if checkpoint.carry or self._parked:
            self._park(checkpoint)

    def checkpoint(self, configs: np.ndarray, seeds: np.ndarray) -> Checkpoint:
        """Read back runs that have all reached one step, with their carries if all have one."""
        runs = compact(configs * self.seed_count + seeds)
        step = int(self.reached[configs[0], seeds[0]])
        taken = np.searchsorted(self.records, step, "right")
        history = [_by_run(array)[runs, :taken] for array in self.history]
        outcome = [_by_run(array)[runs] for array in self.outcomes]
        carry = self._carry(configs, seeds) if self._parked else []
        return Checkpoint(step, configs, seeds, history, outcome, carry)

    def checkpoints(self, wanted: np.ndarray) -> Iterator[Checkpoint]:
        """Read back the wanted runs that have begun."""
        for step in np.unique(self.reached[wanted & (self.reached >= 0)]):
            runs = np.flatnonzero(wanted & (self.reached == step))
            yield self.checkpoint(*np.divmod(runs, self.seed_count))

    def blocks(self, wanted: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """Cover the wanted runs with rectangles of configurations and seeds.

        The runs of a rectangle can all go on from one step, or must all start afresh (-1).
        """
        starts = np.where(self._parked_at[0] < 0, -1, self.reached)
        for start in np.unique(starts[wanted]):
            here = wanted & (starts == start)
            patterns = np.ascontiguousarray(np.packbits(here, axis=0).T)
            kinds = np.unique(patterns.view(f"V{patterns.shape[1]}")[:, 0], return_inverse=True)[1]
            for seeds in rows_by_label(kinds):
                if here[:, seeds[0]].any():
                    yield np.flatnonzero(here[:, seeds[0]]), seeds, int(start)

    def subset(self, configs: np.ndarray, seeds: np.ndarray) -> "GroupRuns":
        """Some of the runs, without their carries."""
        group_runs = dataclasses.replace(
            self, points=self.points.subset(configs), seed_count=len(seeds)
        )
        runs = np.ix_(configs, seeds)
        group_runs.history, group_runs.outcomes = (
            [x[runs] for x in part] for part in (self.history, self.outcomes)
        )
        group_runs.reached, group_runs.pruned = self.reached[runs], self.pruned[configs]
        return group_runs

    def drop_carries(self) -> None:
        self._parked: dict[int, Checkpoint] = {}
        # For each run, the key of the checkpoint that holds its carry, and its row there.
        self._parked_at = np.full((2, *self.reached.shape), -1, np.int32)

    def _park(self, checkpoint: Checkpoint) -> None:
        keys, rows = self._parked_at
        runs, key = (checkpoint.configs, checkpoint.seeds), next(reversed(self._parked), -1) + 1
        replaced = np.unique(keys[runs])
        keys[runs], rows[runs] = key if checkpoint.carry else -1, np.arange(len(checkpoint.configs))
        if checkpoint.carry:
            self._parked[key] = checkpoint._replace(history=[], outcome=[])
        for old in replaced[replaced >= 0]:
            if old not in keys[self._parked[old].configs, self._parked[old].seeds]:
                del self._parked[old]

    def _carry(self, configs: np.ndarray, seeds: np.ndarray) -> list[np.ndarray]:
        keys, rows = self._parked_at[:, configs, seeds]
        if keys.min() < 0:
            return []
        carry = [np.empty((len(keys), *leaf.shape), leaf.dtype) for leaf in self.carry.leaves]
        for key in np.unique(keys):
            for mine, parked in zip(carry, self._parked[key].carry, strict=True):
                mine[keys == key] = parked[rows[keys == key]]
        return carry


class RunTable(NamedTuple):
    """The seeds of a sweep, and the runs of each of its groups."""

    seeds: np.ndarray
    groups: list[GroupRuns]


def compact(rows: np.ndarray) -> np.ndarray | slice:
    """Consecutive rows as a slice, which NumPy reads without a copy and writes much faster."""
    consecutive = rows.size and (np.diff(rows) == 1).all()
    return slice(rows[0], rows[-1] + 1) if consecutive else rows


def _by_run(array: np.ndarray) -> np.ndarray:
    """A view with one axis of runs in place of those of configurations and seeds."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:], copy=False)


def history_dtype(dtype: np.dtype) -> np.dtype:
    """A type that holds `dtype` and also NaN, which marks a record that was not taken."""
    if issubclass(dtype.type, np.inexact):
        return dtype
    return np.dtype(float if dtype.kind in "iu" else np.float32)
