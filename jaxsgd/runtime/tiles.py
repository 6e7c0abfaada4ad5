"""Advance one tile, segment by segment. This is what a worker thread does."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsgd.engines.interface import BY_RUN, Kernel, Stage, Tile
from jaxsgd.runtime.planner import Group
from jaxsgd.storage.table import Checkpoint
from jaxsgd.training.records import settle
from jaxsgd.training.timeline import EqualIntervals, Segment, next_segment

_SEGMENT_SECONDS = 0.25
_CHECKPOINT_SECONDS = 1.0
_CHECKPOINT_BYTES_PER_SECOND = 4e6  # A larger checkpoint is made less often.


class Task(NamedTuple):
    """Take some runs of a group from step `start` (-1 if they have not begun) to step `stop`."""

    group: int
    tile: Tile
    configs: np.ndarray
    seeds: np.ndarray
    start: int
    stop: int

    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The configuration and the seed of each run, in the order of a tile."""
        return np.tile(self.configs, len(self.seeds)), np.repeat(self.seeds, len(self.configs))


class Worker(NamedTuple):
    """What the thread that runs a task needs from the driver."""

    device: jax.Device
    kernel: Callable[[Stage], Kernel]
    data: list[Any]
    halt: threading.Event
    report: Callable[[int], Any]
    has_store: bool


def has_equal_intervals(device: jax.Device) -> bool:
    """An accelerator asks the host before each iteration of a loop of unknown length."""
    return device.platform != "cpu"


def run_task(
    task: Task, group: Group, all_seeds: np.ndarray, past: Checkpoint | None, worker: Worker
) -> Iterator[Checkpoint]:
    """Yield checkpoints on the way, if asked to, and then the runs at the end or the halt."""
    program, runs = group.program, _Runs(task, group, all_seeds, past, worker)
    count = len(task.configs) * len(task.seeds)
    records = program.records[program.records <= task.stop]
    equal, key = has_equal_intervals(worker.device), (group.engine.name, task.tile)
    guess, saved_at = group.engine.pace(program.cost, task.tile), time.monotonic()
    while runs.step < task.stop and not (runs.step and worker.halt.is_set()):
        size = count * (program.carry.nbytes + runs.taken * program.record.nbytes)
        wait = max(_CHECKPOINT_SECONDS, size / _CHECKPOINT_BYTES_PER_SECOND)
        if (
            worker.has_store
            and runs.step > max(task.start, 0)
            and time.monotonic() > saved_at + wait
        ):
            yield runs.checkpoint()
            saved_at = time.monotonic()
        # On an accelerator each new segment length compiles again, so keep the estimated length
        # and do not adapt it to the measured time.
        pace = guess if equal else program.pace.get(key, guess)
        most = min(max(int(_SEGMENT_SECONDS / pace), 1), program.max_steps)
        segment = next_segment(
            records, runs.step, runs.taken, most, program.max_intervals, equal=equal
        )
        seconds = runs.advance(segment)
        if segment.stop > segment.start:
            program.pace[key] = max(seconds / (segment.stop - segment.start), pace / 16)
            if runs.have_stopped():
                runs.step, runs.taken = task.stop, len(records)
        worker.report((runs.step - segment.start) * count)
    yield runs.checkpoint()


class _Runs:
    """The runs of a task, as an engine holds them.

    A tile at the edge of the grid is filled up with copies of its last runs.
    """

    def __init__(
        self,
        task: Task,
        group: Group,
        all_seeds: np.ndarray,
        past: Checkpoint | None,
        worker: Worker,
    ) -> None:
        program, kernel = group.program, worker.kernel
        self._task, self._program, self._scope, self._kernel = task, program, group.scope, kernel
        configs = np.minimum(np.arange(task.tile.configs), len(task.configs) - 1)
        seeds = np.minimum(np.arange(task.tile.seeds), len(task.seeds) - 1)
        self._seeds = all_seeds[task.seeds[seeds]].astype(np.uint32)
        dtype, chosen = jax.dtypes.canonicalize_dtype(float), task.configs[configs]
        with np.errstate(over="ignore"):
            numbers = [
                (x[chosen] if x.ndim else x).astype(dtype) for x in group.scope.numbers.values()
            ]
        self._given = self._seeds, *numbers, *worker.data
        if past is None:
            constants = dict(zip(program.constants, self._given[1:], strict=False))
            model = kernel(program.initialize)(
                self._seeds,
                *(constants[name] for name in program.model_constants),
                *self._given[1 + len(constants) :],
            )
            self._carry = kernel(program.begin)(*self._given, *model)
        else:
            places = seeds[:, None] * len(task.configs) + configs
            parked = zip(past.carry, program.carry_axes, strict=True)
            self._carry = [x[places] if axes == BY_RUN else x[0] for x, axes in parked]
        self._history = [past.history] if past else []
        self.step: int = past.step if past else 0
        self.taken: int = past.history[0].shape[1] if past else 0

    def advance(self, segment: Segment) -> float:
        """Run a segment, and return the seconds that it took, apart from compiling."""
        program, intervals = self._program, segment.intervals
        stage = (
            program.advance_by(intervals, self._scope)
            if isinstance(intervals, EqualIntervals)
            else None
        )
        advance = self._kernel(stage or program.advance)
        order, sampler = (
            program.order and self._kernel(program.order),
            program.recipe.settings.sampler,
        )
        began = time.monotonic()
        rows = order(self._seeds, sampler.cursor(self.step)) if order and sampler else ()
        results = advance(*self._given, *self._carry, *rows, *jax.tree.leaves(intervals))
        self._carry, values = results[: len(self._carry)], results[len(self._carry) :]
        self._history.append([self._to_host(x)[:, : len(segment.records)] for x in values])
        self.step, self.taken = segment.stop, segment.records.stop
        return time.monotonic() - began

    def have_stopped(self) -> bool:
        if not self._program.recipe.settings.stop:
            return False
        carry = self._program.carry.structure.unflatten(self._carry)
        return bool(np.asarray(carry.plateau.stopped_at).min() >= 0)

    def checkpoint(self) -> Checkpoint:
        program, (configs, seeds) = self._program, self._task.runs()
        outcome = list(map(self._to_host, self._kernel(program.finish)(*self._given, *self._carry)))
        end = program.outcome.structure.unflatten(outcome)
        joined = [np.concatenate(parts, axis=1) for parts in zip(*self._history, strict=True)]
        values = program.record.structure.unflatten(joined)
        values = settle(values, program.records[: self.taken], end["first_loss"], end["stopped_at"])
        parked = []
        if self.step < program.recipe.steps:
            carry = program.carry.structure.unflatten(self._carry)._replace(
                step=np.int32(self.step)
            )
            parked = [
                self._to_host(x) if axes == BY_RUN else np.broadcast_to(x, (len(seeds), *x.shape))
                for x, axes in zip(jax.tree.leaves(carry), program.carry_axes, strict=True)
            ]
        return Checkpoint(self.step, configs, seeds, jax.tree.leaves(values), outcome, parked)

    def _to_host(self, array: Any) -> np.ndarray:
        own = np.asarray(array)[: len(self._task.seeds), : len(self._task.configs)]
        return own.reshape(own.shape[0] * own.shape[1], *own.shape[2:])
