"""Spread the tiles of a plan over threads, and write down what comes back."""

import concurrent.futures
import contextlib
import functools
import itertools
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxsgd.core.cache import MODES
from jaxsgd.engines.interface import Kernel, Stage, Tile
from jaxsgd.runtime import distributed
from jaxsgd.runtime.planner import Plan
from jaxsgd.runtime.progress import progress_bar
from jaxsgd.runtime.tiles import Task, Worker, has_equal_intervals, run_task
from jaxsgd.storage.table import GroupRuns, RunTable
from jaxsgd.storage.writer import Writer

_POLL_SECONDS = 0.1


def run(plan: Plan, run_table: RunTable, writer: Writer | None, progress: bool | None) -> None:
    """Finish every run that the table lacks. What is done by an interruption is in the table."""
    halving, groups = plan.halving, run_table.groups
    distributed.require_same_progress(groups)
    with progress_bar(progress, lambda: _work_left(plan, groups)) as report:
        for rung in range(halving.rungs + 1 if halving else 1):
            tasks = [
                task
                for index, group_runs in enumerate(groups)
                for task in _tasks(plan, index, group_runs, rung, writer)
            ]
            if writer:
                writer.write_index()
            mine = distributed.share(tasks)
            if mine:
                _Round(plan, run_table, writer, report).run(mine)
            distributed.exchange(groups, mine)
            if halving and rung < halving.rungs:
                halving.prune(groups, rung)


def _stop(plan: Plan, group_runs: GroupRuns, rung: int) -> int:
    return int(
        group_runs.records[plan.halving.record(group_runs.records, rung) if plan.halving else -1]
    )


def _tasks(
    plan: Plan, index: int, group_runs: GroupRuns, rung: int, writer: Writer | None
) -> Iterator[Task]:
    """Pack the runs that still have to reach a rung into tiles."""
    group, stop = plan.groups[index], _stop(plan, group_runs, rung)
    wanted = (group_runs.reached < stop) & ~group_runs.pruned[:, None]
    if not wanted.any():
        return
    grid = int(wanted.any(axis=0).sum()), int(wanted.any(axis=1).sum())
    tile = group.tile if grid == wanted.T.shape else group.engine.tile(group.program.cost, *grid)
    tile = distributed.agree(tile)
    if writer:  # Rounding can depend on the tile's shape, so a resumed sweep keeps the one it had.
        tile = writer.keep_tile(f"{index} {rung} {group.engine.name}", tile)
    for configs, seeds, start in group_runs.blocks(wanted):
        corners = itertools.product(
            range(0, len(seeds), tile.seeds), range(0, len(configs), tile.configs)
        )
        for s, c in corners:
            yield Task(
                index, tile, configs[c : c + tile.configs], seeds[s : s + tile.seeds], start, stop
            )


def _work_left(plan: Plan, groups: list[GroupRuns]) -> int:
    """The steps of single runs that this process expects to take."""
    total = 0.0
    for group_runs in groups:
        reached = np.maximum(group_runs.reached, 0)
        for rung in range(plan.halving.rungs + 1 if plan.halving else 1):
            stop, share = (
                _stop(plan, group_runs, rung),
                plan.halving.factor**-rung if plan.halving else 1,
            )
            total += share * np.maximum(stop - reached, 0).sum()
            reached = np.maximum(reached, stop)
    return int(total / jax.process_count())


class _Round:
    """One pass over a list of tasks. The calling thread only waits, so Ctrl-C breaks nothing."""

    def __init__(
        self, plan: Plan, run_table: RunTable, writer: Writer | None, report: Callable[[int], Any]
    ) -> None:
        self._plan, self._groups, self._writer, self._report = (
            plan,
            run_table.groups,
            writer,
            report,
        )
        # Lanes run on whichever thread calls them, so XLA's devices decide where there are any.
        engines = sorted((group.engine for group in plan.groups), key=lambda e: e.name == "xla")
        self._devices = engines[-1].workers
        self._modes = [(mode, mode.value) for mode in MODES]
        self._halt, self._lock = threading.Event(), threading.Lock()
        self._begun = threading.Event()
        self._jobs: queue.SimpleQueue[Callable[[jax.Device], Any]] = queue.SimpleQueue()
        self._made: dict[Any, tuple[threading.Lock, list[Any]]] = {}

    def run(self, tasks: list[Task]) -> None:
        for group, tile in dict.fromkeys(task[:2] for task in tasks):
            program = self._plan.groups[group].program
            hot = None if has_equal_intervals(self._devices[0]) else program.advance
            for stage in filter(
                None, (hot, program.initialize, program.order, program.begin, program.finish)
            ):
                self._jobs.put(functools.partial(self._kernel, group, tile, stage=stage))
        for task in tasks:
            self._jobs.put(functools.partial(self._run_task, task))
        try:
            with concurrent.futures.ThreadPoolExecutor(len(self._devices), "jaxsgd") as pool:
                try:
                    workers = [pool.submit(self._work, device) for device in self._devices]
                    # Only now: the pool would not wait for a thread that Ctrl-C caught starting.
                    self._begun.set()
                    # A wait with no timeout misses a signal that comes just as it begins.
                    while concurrent.futures.wait(workers, _POLL_SECONDS).not_done:
                        pass
                    for worker in workers:
                        worker.result()
                finally:
                    self._halt.set()
                    self._begun.set()
        finally:
            if self._writer:
                self._writer.flush()

    def _work(self, device: jax.Device) -> None:
        self._begun.wait()
        try:
            with contextlib.ExitStack() as stack, contextlib.suppress(queue.Empty):
                for mode, value in self._modes:
                    stack.enter_context(mode(value))
                while not self._halt.is_set():
                    self._jobs.get_nowait()(device)
        except BaseException:
            self._halt.set()
            raise

    def _run_task(self, task: Task, device: jax.Device) -> None:
        group, group_runs = self._plan.groups[task.group], self._groups[task.group]

        def place(array: Any) -> Any:
            key = id(array), group.engine.name, device
            return self._once(key, lambda: group.engine.place(array, device))

        data = list(map(place, group.arrays))
        kernel = functools.partial(self._kernel, task.group, task.tile, device)
        worker = Worker(device, kernel, data, self._halt, self._tick, self._writer is not None)
        with self._lock:
            past = group_runs.checkpoint(*task.runs()) if task.start >= 0 else None
        for checkpoint in run_task(task, group, self._plan.seeds, past, worker):
            with self._lock:
                group_runs.absorb(checkpoint)
                if self._writer:
                    self._writer.add(group_runs, checkpoint)

    def _tick(self, steps: int) -> None:
        with self._lock:
            self._report(steps)
            if self._writer:
                self._writer.flush_if_due()

    def _kernel(self, group: int, tile: Tile, device: jax.Device, stage: Stage) -> Kernel:
        engine = self._plan.groups[group].engine
        key = stage, engine.name, tile, device
        return self._once(key, lambda: engine.compile(stage, tile, device))

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        """Make a thing in the first thread that asks, while the others wait for it."""
        lock, made = self._made.setdefault(key, (threading.Lock(), []))
        with lock:
            if not made:
                made.append(make())
        return made[0]
