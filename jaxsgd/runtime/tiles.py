"""Advance one tile, segment by segment. This is the only host loop of training."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsgd.engines.choice import Choice
from jaxsgd.engines.interface import BY_RUN, Stage, TileFunction
from jaxsgd.runtime.groups import BoundProgram, Group
from jaxsgd.storage.layout import to_plain
from jaxsgd.storage.table import Checkpoint
from jaxsgd.training.records import settle
from jaxsgd.training.timeline import EqualIntervals, next_segment

_SEGMENT_SECONDS = 0.25
_GROWTH = 16  # A segment has at most this many times the steps of the one before.
_NAN_RECORDS = 8
_CHECKPOINT_SECONDS = 1.0
_CHECKPOINT_BYTES_PER_SECOND = 4e6  # A larger checkpoint is made less often.


class Task(NamedTuple):
    """Take some runs of a group from step `start` (-1 if they have not begun) to step `stop`."""

    group: int
    choice: Choice
    configs: np.ndarray
    seeds: np.ndarray
    start: int
    stop: int

    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The configuration and the seed of each run, in the order of a tile."""
        return np.tile(self.configs, len(self.seeds)), np.repeat(self.seeds, len(self.configs))


class NewRecords(NamedTuple):
    """The records of a stretch: `values` are over (run, record), up to each run's `last` step."""

    steps: np.ndarray
    values: dict[str, np.ndarray]
    last: np.ndarray


class Stretch(NamedTuple):
    """The runs of a task have taken some more `steps`. The rest is there if it was asked for."""

    task: Task
    steps: int
    records: NewRecords | None = None
    checkpoint: Checkpoint | None = None


class Worker(NamedTuple):
    """What the thread that runs a task needs from the driver."""

    device: jax.Device
    kernel: Callable[[Stage], TileFunction]
    place: Callable[[Any], Any]
    is_halted: Callable[[], bool]
    wants_checkpoints: bool
    wants_records: bool


def has_equal_intervals(group: Group, device: jax.Device) -> bool:
    """An accelerator asks the host before each iteration of a loop of unknown length.

    So it gets loops of known length, unless the run has to wait for the host anyway, or its
    records are so uneven that each interval would be compiled.
    """
    waits = group.loader or group.program.cost.work.is_open
    return device.platform != "cpu" and not waits and group.settings.record_at is None


def run_task(
    task: Task, group: Group, all_seeds: np.ndarray, past: Checkpoint | None, worker: Worker
) -> Iterator[Stretch]:
    """Yield after each segment. The last stretch has a checkpoint, also after a halt."""
    program, (engine, _, tile) = group.program, task.choice
    runs = _Runs(task, group, all_seeds, past, worker)
    first, saved_at, reported = runs.step, time.monotonic(), runs.taken
    first_record, key = runs.taken, (engine.name, tile)
    is_equal = has_equal_intervals(group, worker.device)
    # A step of unknown cost could take very long, so the first segment has just one.
    limit = 1 if program.cost.work.is_open or group.loader else math.inf
    guess = engine.pace(program.cost, tile)
    is_last = False
    while not is_last:
        before = runs.step
        if before == first or not worker.is_halted():  # A halt that came since takes no more steps.
            # On an accelerator each new segment length compiles again, so keep the estimated length
            # and do not adapt it to the measured time.
            pace = guess if is_equal else program.pace.get(key, _GROWTH * guess)
            steps = int(min(max(_SEGMENT_SECONDS / pace, 1), program.max_steps, limit))
            intervals = program.max_intervals
            if worker.wants_records and not is_equal:  # Early records are reported as they come.
                intervals = min(intervals, 1 + (runs.taken - first_record) // 4)
            seconds = runs.advance(steps, intervals)
            if runs.step > before:
                program.pace[key] = max(seconds / (runs.step - before), pace / _GROWTH)
                limit *= _GROWTH
            elif runs.step == first and not runs.is_out_of_data:
                continue  # It has only taken the record at step 0, whose loss is yet to be seen.

        has_ended = runs.step == task.stop or runs.have_ended()
        is_last = has_ended or runs.is_out_of_data or worker.is_halted()
        if is_last and not has_ended and program.recipe.is_single:
            runs.close()
        news = runs.records_from(reported) if worker.wants_records else None
        reported = runs.taken
        if has_ended:
            runs.step = task.stop
        size = len(task.configs) * len(task.seeds) * runs.checkpoint_bytes
        wait = max(_CHECKPOINT_SECONDS, size / _CHECKPOINT_BYTES_PER_SECOND)
        checkpoint = None
        if is_last or (worker.wants_checkpoints and time.monotonic() > saved_at + wait):
            checkpoint, saved_at = runs.checkpoint(), time.monotonic()
        yield Stretch(task, runs.step - before, news, checkpoint)


class _Runs:
    """The runs of a task, as an engine holds them.

    A tile at the edge of the grid is filled up with copies of its last runs.

    Attributes:
        taken: The number of records so far.
    """

    def __init__(
        self,
        task: Task,
        group: Group,
        all_seeds: np.ndarray,
        past: Checkpoint | None,
        worker: Worker,
    ) -> None:
        self._task, self._group, self._worker = task, group, worker
        self._records = group.records[group.records <= task.stop]
        program, tile = group.program, task.choice.tile
        configs = np.minimum(np.arange(tile.configs), len(task.configs) - 1)
        seeds = np.minimum(np.arange(tile.seeds), len(task.seeds) - 1)
        self._seeds = all_seeds[task.seeds[seeds]].astype(np.uint32)
        self._configs = task.configs[configs]
        self._bind(group.bound)

        if past is None and group.start:
            past = group.start.checkpoint(program, *task.runs())
        leaves: list[Any] = list(past.carry) if past else [None]
        self._carry = list(self._begin()) if any(x is None for x in leaves) else leaves.copy()
        if past:
            places = seeds[:, None] * len(task.configs) + configs
            # Runs that became NaN were left early, with counters that the others must not share.
            lead = np.argmin(_nan_counts(leaves[k] for k in jax.tree.leaves(program.places.params)))
            for place, (x, axes) in enumerate(zip(leaves, program.carry_axes, strict=True)):
                if x is not None:
                    self._carry[place] = x[places] if axes == BY_RUN else x[lead]
            self._carry[program.places.step] = np.int32(past.step)
        self._history = [past.history] if past else []
        self.step: int = past.step if past else 0
        self.taken: int = past.history[0].shape[1] if past else 0
        self.is_out_of_data = False
        if group.loader:
            group.loader.is_halted = worker.is_halted
            group.loader.skip_to(self.step)

    @property
    def checkpoint_bytes(self) -> int:
        return self._program.carry.nbytes + self.taken * self._program.record.nbytes

    def advance(self, steps: int, intervals: int) -> float:
        """Run a segment within these limits, and return its seconds apart from compiling."""
        began, loader, feed = time.monotonic(), self._group.loader, None
        if loader:
            feed, steps = loader.feed(steps, int(self._records[-1]) - self.step)
            if not steps and self.step < self._records[min(self.taken, len(self._records) - 1)]:
                self.is_out_of_data = True
                return 0.0
            self._bind(self._group.bound_for(jax.tree.map(lambda x: x[0], feed)))
        program = self._program
        segment = next_segment(
            self._records[: self.taken + intervals],
            self.step,
            self.taken,
            steps,
            program.max_intervals,
            equal=has_equal_intervals(self._group, self._worker.device),
        )
        reading = time.monotonic() - began
        equal = segment.intervals if isinstance(segment.intervals, EqualIntervals) else None
        stage = program.advance_for(equal, self._task.choice.tile, self._bound.scope)
        advance = self._worker.kernel(stage)
        order = program.order and self._worker.kernel(program.order)

        began, sampler, rows = time.monotonic(), program.recipe.settings.sampler, to_plain(feed)
        if order and sampler:
            rows = list(order(self._seeds, sampler.cursor(self.step)))
        results = advance(*self._given, *self._carry, *rows, *jax.tree.leaves(segment.intervals))
        if loader:  # JAX has returned before the segment has finished, so this overlaps with it.
            loader.read_ahead(min(segment.stop + steps + 1, int(self._records[-1])) - self.step)
        self._carry, values = list(results[: len(self._carry)]), results[len(self._carry) :]
        values = [self._by_run(x)[:, : len(segment.records)] for x in values]
        if segment.records or not self._history:
            self._history.append(values)
        if loader:  # The batches after a stop are left for a run that goes on from there.
            loader.drop(max(self._last_steps(segment.stop).item() - self.step, 0))
        self.step, self.taken = segment.stop, segment.records.stop
        return reading + time.monotonic() - began

    def close(self) -> None:
        """Take a record here, unless there is one, so that the history ends where the run does."""
        if self._records[self.taken - 1] < self.step:
            self._records = np.append(self._records[: self.taken], np.int32(self.step))
            self.advance(1, 1)

    def have_ended(self) -> bool:
        """Whether every run has been stopped, or has become NaN for good."""
        program = self._program
        ended, stop = self._last_steps(-1) >= 0, program.recipe.settings.stop
        place = program.record.places()["train_loss"]
        losses = np.concatenate([part[place] for part in self._history[-_NAN_RECORDS:]], axis=1)
        is_nan = np.isnan(losses[:, -_NAN_RECORDS:])
        if ended.all() or (stop and stop.patience) or not (ended | is_nan[:, -1]).all():
            return bool(ended.all())  # Patience runs out by itself.
        params = [self._by_run(self._carry[k]) for k in jax.tree.leaves(program.places.params)]
        share = _nan_counts(params) / sum(x[0].size for x in params)
        # NaN in a few parameters, such as a row of an embedding, may spare later batches.
        return bool((ended | (share > 0.5) | (share > 0) & (is_nan.sum(1) == _NAN_RECORDS)).all())

    def records_from(self, first: int) -> NewRecords:
        """The records from number `first` on."""
        parts: list[list[np.ndarray]] = []
        while sum(part[0].shape[1] for part in parts) < self.taken - first:
            parts.insert(0, self._history[-1 - len(parts)])
        steps, places = self._records[first : self.taken], self._program.places
        first_loss = self._by_run(self._carry[places.guard.first_loss])
        values = settle(self._joined(parts), steps, first_loss, None) if parts else {}
        return NewRecords(steps, values, self._last_steps(self.step))

    def checkpoint(self) -> Checkpoint:
        program, loader, (configs, seeds) = self._program, self._group.loader, self._task.runs()
        if loader:
            self._bind(self._group.bound_for(loader.last))
        batch = to_plain(loader and loader.last)
        finish = self._worker.kernel(self._program.finish)
        outcome = list(map(self._by_run, finish(*self._given, *self._carry, *batch)))
        end = program.outcome.structure.unflatten(outcome)
        steps = self._records[self._records <= self.step]
        values = settle(self._joined(self._history), steps, end["first_loss"], end["stopped_at"])
        carry = []
        if program.recipe.keep_params or self.step < self._group.records[-1]:
            carry = [
                self._own(x) if axes == BY_RUN else np.broadcast_to(x, (len(seeds), *x.shape))
                for x, axes in zip(self._carry, program.carry_axes, strict=True)
            ]
        return Checkpoint(self.step, configs, seeds, jax.tree.leaves(values), outcome, carry)

    def _bind(self, bound: BoundProgram) -> None:
        """Use this program, and get ready the arguments that each of its stages begins with."""
        dtype, numbers = jax.dtypes.canonicalize_dtype(float), bound.scope.numbers.values()
        with np.errstate(over="ignore"):
            floats = [(x[self._configs] if x.ndim else x).astype(dtype) for x in numbers]
        self._bound, self._program = bound, bound.program
        self._given = self._seeds, *floats, *map(self._worker.place, bound.arrays)

    def _begin(self) -> Sequence[Any]:
        program, kernel = self._program, self._worker.kernel
        constants = dict(zip(program.constants, self._given[1:], strict=False))
        model = kernel(program.initialize)(
            self._seeds,
            *(constants[name] for name in program.model_constants),
            *self._given[1 + len(constants) :],
        )
        return kernel(program.begin)(*self._given, *model)

    def _last_steps(self, otherwise: int) -> np.ndarray:
        """The step at which each run was stopped, if it was."""
        if (plateau := self._program.places.plateau) is None:
            return np.full(len(self._task.seeds) * len(self._task.configs), otherwise)
        stopped_at = self._by_run(self._carry[plateau.stopped_at])
        return np.where(stopped_at < 0, otherwise, stopped_at)

    def _joined(self, parts: list[list[np.ndarray]]) -> dict[str, np.ndarray]:
        joined = [np.concatenate(each, axis=1) for each in zip(*parts, strict=True)]
        return self._program.record.structure.unflatten(joined)

    def _own(self, array: Any) -> np.ndarray:
        """An array over the tile, on the host and without the runs that fill the tile up."""
        return np.asarray(array)[: len(self._task.seeds), : len(self._task.configs)]

    def _by_run(self, array: Any) -> np.ndarray:
        own = self._own(array)
        return own.reshape(own.shape[0] * own.shape[1], *own.shape[2:])


def _nan_counts(leaves: Iterable[np.ndarray]) -> np.ndarray:
    """How many elements are NaN in each run."""
    return np.sum([np.isnan(x).sum(axis=tuple(range(1, x.ndim))) for x in leaves], axis=0)
