"""The runs of a call so far, as plain arrays over configurations and seeds."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxsgd.spaces import Points, rows_by_label
from jaxsgd.storage.layout import Layout
from jaxsgd.storage.settings import settings_from_json, settings_to_json
from jaxsgd.training.settings import Settings

STATUSES = np.array(["ok", "diverged", "pruned", "pending"])


class Checkpoint(NamedTuple):
    """Some runs of one group, at one step. Every array has a first axis of runs.

    Attributes:
        configs, seeds: The place of each run in the group.
        history: The records up to `step`. If that lies between two of the group's records, one
            more may follow, which was taken there.
        outcome: The leaves of the outcome, as if the runs ended here.
        carry: The leaves that the runs need to go on, if those are kept. To spare a copy, the
            runs may still lie on the two axes of a tile.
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
        points: Its configurations, with their places in the whole sweep.
        records: The steps at which it takes records.
        record, outcome, carry: The layouts of what one run has of each.
        fingerprint: Gives its settings, and a digest of the data and of each function.
        start: The step at which its runs branch off another, or 0.
        conditions: The names of those of its points' values that are never tuned.
        added: The metrics that `Result.evaluate` measured, at the last and the best record only.
        rounds: If a search chose its points, the first id of each round.
        looks: How often its runs may have been compared to decide whether to add seeds.
        tiles: How its runs were laid out, by request and round.
        ids: What each configuration is known by: its place, unless a store has given it another.
        reached: The step that each run has reached, or -1.
    """

    space: str
    points: Points
    seed_count: int
    settings: Settings
    records: np.ndarray
    record: Layout
    outcome: Layout
    carry: Layout
    fingerprint: Callable[[], dict[str, str]]
    start: int = 0
    conditions: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    rounds: tuple[int, ...] = ()
    looks: int = 1
    tiles: dict[str, list[Any]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        runs = len(self.points.indices), self.seed_count
        self.ids = self.points.indices
        self.reached = np.full(runs, -1, np.int32)
        self.pruned = np.zeros(runs[0], bool)
        self.outcomes = [np.zeros((*runs, *x.shape), x.dtype) for x in self.outcome.leaves]
        self.drop_carries()

    def __getstate__(self) -> dict[str, Any]:
        """Functions cannot be pickled, so a copy has what a store would have of them."""
        settings = settings_from_json(settings_to_json(self.settings))
        return vars(self) | {"fingerprint": self.fingerprint().copy, "settings": settings}

    @functools.cached_property
    def history(self) -> list[np.ndarray]:
        """The leaves of the records, over (config, seed, record)."""
        shape = *self.reached.shape, len(self.records)
        return [
            np.full(shape + x.shape, np.nan, history_dtype(x.dtype)) for x in self.record.leaves
        ]

    @property
    def steps(self) -> int:
        return int(self.records[-1])

    @property
    def batch_size(self) -> int | None:
        return self.settings.batch_size

    def conditions_at(self, row: int) -> dict[str, Any]:
        values = self.points.at(row)
        return {name: values[name] for name in self.conditions}

    def require_history(self, metric: str, purpose: str) -> None:
        if metric in self.added:
            raise ValueError(
                f"{metric} was not recorded throughout the runs, so {purpose}. For that, put its "
                "set in the problem's eval_data before the sweep."
            )

    def steps_taken(self) -> np.ndarray:
        """The steps that each run has really taken, which end where `stop` fired."""
        steps, stopped_at = self.reached.clip(min=0), self.ends()["stopped_at"]
        return steps if stopped_at is None else np.where(stopped_at >= 0, stopped_at, steps)

    def flops(self) -> np.ndarray:
        """The mean operations of a step of each run, or 0 if they were not counted."""
        return self.ends().get("flops", np.zeros(self.reached.shape, np.float32))

    def derived(self, verb: str) -> Callable[[], dict[str, str]]:
        """The fingerprint of a copy with other records, which no sweep could go on with."""
        known = self.fingerprint
        return lambda: known() | {"records": f"{known().get('records')}, then {verb}"}

    def copy(self, **changes: Any) -> "GroupRuns":
        """The same arrays, with some attributes changed."""
        copied = object.__new__(GroupRuns)
        vars(copied).update(vars(self), **changes)
        return copied

    def taken(self, step: int) -> int:
        """The number of records up to a step."""
        return int(np.searchsorted(self.records, step, "right"))

    def metrics(self) -> dict[str, np.ndarray]:
        return self.record.structure.unflatten(self.history)

    def ends(self) -> dict[str, Any]:
        return self.outcome.structure.unflatten(self.outcomes)

    def status_codes(self) -> np.ndarray:
        """The place of each run's status in `STATUSES`."""
        unfinished = np.where(self.pruned[:, None], np.int8(2), np.int8(3))
        codes = np.where(self.reached == self.steps, np.int8(0), unfinished)
        codes[self.ends()["diverged"] & (codes != 3)] = 1
        return codes

    def absorb(self, checkpoint: Checkpoint) -> None:
        """Write down a checkpoint, in place of what was known of its runs."""
        runs = compact(checkpoint.configs * self.seed_count + checkpoint.seeds)
        taken = self.taken(checkpoint.step)
        is_whole = isinstance(runs, slice) and len(checkpoint.configs) == self.reached.size
        if is_whole and checkpoint.step == self.steps:  # As from a store: it needs no copy.
            self.history = [
                np.require(x, history_dtype(x.dtype), ["C", "W"]).reshape(
                    self.reached.shape + x.shape[1:]
                )
                for x in checkpoint.history
            ]
        else:
            for mine, new in zip(self.history, checkpoint.history, strict=True):
                _by_run(mine)[runs, :taken] = new[:, :taken]
        for mine, new in zip(self.outcomes, checkpoint.outcome, strict=True):
            _by_run(mine)[runs] = new
        _by_run(self.reached)[runs] = checkpoint.step
        if checkpoint.carry or self._parked:
            self._park(runs, checkpoint)

    def checkpoint(self, configs: np.ndarray, seeds: np.ndarray) -> Checkpoint:
        """Read back runs that have all reached one step, with their carries if all have one."""
        runs = compact(configs * self.seed_count + seeds)
        step = int(self.reached[configs[0], seeds[0]])
        history = [_by_run(array)[runs, : self.taken(step)] for array in self.history]
        outcome = [_by_run(array)[runs] for array in self.outcomes]
        carry = self._carry(runs) if self._parked else []
        return Checkpoint(step, configs, seeds, history, outcome, carry)

    def checkpoints(self, wanted: np.ndarray) -> Iterator[Checkpoint]:
        """Read back the wanted runs that have begun."""
        left = wanted & (self.reached >= 0)
        while left.any():
            runs = np.flatnonzero(left & (self.reached == self.reached.flat[left.argmax()]))
            left.flat[compact(runs)] = False
            yield self.checkpoint(*np.divmod(runs, self.seed_count))

    def blocks(self, wanted: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """Cover the wanted runs with rectangles of configurations and seeds.

        The runs of a rectangle can all go on from one step, or must all start afresh (-1).
        """
        starts = np.where(self._parked_in < 0, -1, self.reached)
        for start in np.unique(starts[wanted]):
            here = wanted & (starts == start)
            patterns = np.ascontiguousarray(np.packbits(here, axis=0).T)
            kinds = np.unique(patterns.view(f"V{patterns.shape[1]}")[:, 0], return_inverse=True)[1]
            for seeds in rows_by_label(kinds):
                if here[:, seeds[0]].any():
                    yield np.flatnonzero(here[:, seeds[0]]), seeds, int(start)

    def subset(self, configs: np.ndarray, seeds: np.ndarray) -> "GroupRuns":
        """Some of the runs, in order."""
        if (len(configs), len(seeds)) == self.reached.shape:
            return self
        group_runs = dataclasses.replace(
            self, points=self.points.subset(configs), seed_count=len(seeds)
        )
        runs = np.ix_(configs, seeds)
        group_runs.history, group_runs.outcomes = (
            [x[runs] for x in part] for part in (self.history, self.outcomes)
        )
        group_runs.reached, group_runs.pruned = self.reached[runs], self.pruned[configs]
        group_runs.ids = self.ids[configs]
        group_runs._parked_in, group_runs._parked_row = (
            self._parked_in[runs],
            self._parked_row[runs],
        )
        keys = np.flatnonzero(np.bincount(group_runs._parked_in.ravel() + 1)[1:]).tolist()
        group_runs._parked = {key: self._parked[key] for key in keys}
        return group_runs

    def drop_carries(self) -> None:
        # Carries stay in the arrays in which they came, since most are never read again.
        self._parked: dict[int, _Parked] = {}
        self._parked_in, self._parked_row = np.full((2, *self.reached.shape), -1, np.int32)

    def _park(self, runs: np.ndarray | slice, checkpoint: Checkpoint) -> None:
        keys, count = _by_run(self._parked_in), len(checkpoint.configs)
        replaced, key = keys[runs], next(reversed(self._parked), -1) + 1
        for old, lost in zip(*np.unique(replaced[replaced >= 0], return_counts=True), strict=True):
            self._parked[old].users -= lost
            if not self._parked[old].users:
                del self._parked[old]
        keys[runs], _by_run(self._parked_row)[runs] = (
            key if checkpoint.carry else -1,
            np.arange(count),
        )
        if checkpoint.carry:
            self._parked[key] = _Parked(checkpoint.carry, count, count)

    def _carry(self, runs: np.ndarray | slice) -> list[np.ndarray]:
        keys, rows = _by_run(self._parked_in)[runs], _by_run(self._parked_row)[runs]
        if keys.min() < 0:
            return []
        order = np.argsort(keys, kind="stable")
        carry = [np.empty((len(keys), *leaf.shape), leaf.dtype) for leaf in self.carry.leaves]
        for part in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
            parked, here, there = self._parked[keys[part[0]]], compact(part), compact(rows[part])
            is_in_order = isinstance(there, slice)
            for mine, array in zip(carry, parked.arrays, strict=True):
                if isinstance(here, slice) and len(part) == parked.size and is_in_order:
                    mine[here].reshape(array.shape)[...] = array  # A tile's reshape would copy.
                else:
                    mine[here] = array.reshape(parked.size, *mine.shape[1:])[there]
        return carry


@dataclasses.dataclass
class _Parked:
    """The carries of `size` runs, of which `users` have not gone further since."""

    arrays: list[np.ndarray]
    size: int
    users: int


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
