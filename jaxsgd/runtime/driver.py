"""Spread the tiles of a plan over threads, and tell the table and the observers what comes back."""

import concurrent.futures
import contextlib
import functools
import math
import queue
import signal
import statistics
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax

from jaxsgd.core.cache import in_modes, modes
from jaxsgd.engines.choice import Choice
from jaxsgd.engines.interface import Stage, TileFunction
from jaxsgd.runtime import distributed
from jaxsgd.runtime.groups import Group
from jaxsgd.runtime.observers import Observer
from jaxsgd.runtime.planner import Plan
from jaxsgd.runtime.strategies import Strategy
from jaxsgd.runtime.tasks import make_tasks
from jaxsgd.runtime.tiles import Stretch, Task, Worker, has_equal_intervals, run_task
from jaxsgd.storage.files import StoreError
from jaxsgd.storage.table import RunTable

Job = Callable[[jax.Device], Iterator[Stretch] | None]
_POLL_SECONDS = 0.1
_TRIAL_SECONDS = 0.4
_SPARE_THREADS = 3  # LLVM takes one stage at a time, and the next ones can be prepared meanwhile.


def drive(
    plan: Plan, run_table: RunTable, strategy: Strategy, observers: Sequence[Observer]
) -> None:
    """Advance the runs that the strategy asks for, round by round.

    After Ctrl-C or an error of an observer, each tile finishes its segment, and the error is raised
    once the table and the other observers have all the work so far.
    """
    driver, groups = _Driver(plan, run_table, observers), run_table.groups
    is_shared = jax.process_count() > 1 and not plan.groups[0].program.recipe.is_single
    if is_shared:
        distributed.require_same_progress(groups)
    with _on_ctrl_c(driver.halt):
        for number, goals in enumerate(strategy.rounds(groups)):
            tasks = list(
                make_tasks(plan, groups, goals, number, None if is_shared else driver.time)
            )
            mine = distributed.share(tasks) if is_shared else tasks
            driver.run_round(mine)
            if is_shared:
                distributed.exchange(groups, mine)
    if driver.error:
        raise driver.error


@contextlib.contextmanager
def _on_ctrl_c(halt: Callable[[BaseException], None]) -> Iterator[None]:
    """Let the first Ctrl-C call `halt`, so that it cannot land in the middle of a write."""

    def handler(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        halt(KeyboardInterrupt())

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


class _Driver:
    """Runs tasks on a thread for each core or device. Only the calling thread sees the results.

    Attributes:
        error: What has halted the runs, if anything has.
    """

    def __init__(self, plan: Plan, run_table: RunTable, observers: Sequence[Observer]) -> None:
        self._plan, self._groups, self._observers = plan, run_table.groups, list(observers)
        self._made: dict[Hashable, tuple[threading.Lock, list[Any]]] = {}
        self.error: BaseException | None = None

    def halt(self, error: BaseException) -> None:
        """The first error counts, except that nothing may hide a store that was not written."""
        self.error = error if isinstance(error, StoreError) else self.error or error

    def run_round(self, tasks: list[Task]) -> None:
        for observer in self._observers:
            observer.begin_round(tasks)
        # Lanes run on whichever thread calls them, so XLA's devices decide where there are any.
        engines = sorted((task.choice.engine for task in tasks), key=lambda x: x.name == "xla")
        devices = engines[-1].workers if tasks else []
        try:
            self._compile(tasks, devices)
            if len(tasks) > 1:
                self._in_threads([functools.partial(self._stretches, x) for x in tasks], devices)
            elif tasks:  # It runs here, since a loader or a mesh may belong to this thread.
                for stretch in self._stretches(tasks[0], devices[0]):
                    self._hear(stretch)
        except BaseException as error:
            self.halt(error)
        self._tell(lambda observer: observer.end_round())
        if self.error:
            raise self.error

    def time(self, tasks: list[Task]) -> float:
        """Run tasks of one choice for a moment, and return the seconds of one step of a tile."""
        paces: list[float] = []

        def briefly(task: Task, device: jax.Device) -> None:
            stretches, steps = self._stretches(task, device), 0
            next(stretches)  # The first has the cost of setting up.
            began = time.monotonic()
            while time.monotonic() < began + _TRIAL_SECONDS and (stretch := next(stretches, None)):
                steps += stretch.steps
            if steps:  # Runs that have all ended at once say nothing.
                paces.append((time.monotonic() - began) / steps)

        devices = tasks[0].choice.engine.workers
        self._compile(tasks, devices)
        self._in_threads([functools.partial(briefly, task) for task in tasks], devices)
        return statistics.fmean(paces) if paces else math.inf

    def _hear(self, stretch: Stretch) -> None:
        group_runs = self._groups[stretch.task.group]
        if stretch.checkpoint:
            group_runs.absorb(stretch.checkpoint)
        self._tell(lambda observer: observer.observe(group_runs, stretch))

    def _tell(self, message: Callable[[Observer], None]) -> None:
        for observer in list(self._observers):
            try:
                message(observer)
            except BaseException as error:
                self._observers.remove(observer)
                self.halt(error)

    def _in_threads(self, jobs: list[Job], devices: list[jax.Device]) -> None:
        """Do the jobs on a thread for each device, hear what they yield, and raise any error."""
        # It is bounded, so that workers wait for a slow observer. `None` says that one has ended.
        done: queue.Queue[Stretch | None] = queue.Queue(2 * len(devices))
        waiting, settings = iter(jobs), modes()

        def work(device: jax.Device) -> None:
            try:
                with in_modes(settings):
                    while not self.error and (job := next(waiting, None)):
                        for stretch in job(device) or ():
                            done.put(stretch)
            except BaseException as error:
                self.halt(error)
            finally:
                done.put(None)

        def received() -> Stretch | None:
            while True:
                # A wait with no timeout misses a signal that goes to another thread.
                with contextlib.suppress(queue.Empty):
                    return done.get(timeout=_POLL_SECONDS)

        if not jobs:
            return
        with concurrent.futures.ThreadPoolExecutor(len(devices), "jaxsgd") as pool:
            working = [pool.submit(work, device) for device in devices[: len(jobs)]]
            try:
                for _ in working:
                    while stretch := received():
                        self._hear(stretch)
            except BaseException as error:  # A second Ctrl-C. The workers must not be left waiting.
                self.halt(error)
                while concurrent.futures.wait(working, 0.01).not_done:
                    with contextlib.suppress(queue.Empty):
                        done.get_nowait()
        if self.error:
            raise self.error

    def _compile(self, tasks: list[Task], devices: list[jax.Device]) -> None:
        """Compile the stages of each program that has not run yet, all at once."""

        def advance(group: Group, choice: Choice, device: jax.Device) -> None:
            # The tile may need a trace of its own, during which the other stages can compile.
            other(choice, group.program.advance_for(None, choice.tile, group.bound.scope), device)

        def other(choice: Choice, stage: Stage, device: jax.Device) -> None:
            self._kernel(choice, device, stage)

        jobs: list[Job] = []
        for index, choice in dict.fromkeys(task[:2] for task in tasks):
            group = self._plan.groups[index]
            program = group.program
            if (choice.engine.name, choice.tile) not in program.pace:
                if not has_equal_intervals(group, devices[0]):
                    jobs.append(functools.partial(advance, group, choice))
                stages = program.initialize, program.order, program.begin, program.finish
                jobs += [functools.partial(other, choice, x) for x in stages if x]
        used = devices[: len(tasks)]
        self._in_threads(jobs, used + used[:1] * (len(devices) - len(used) + _SPARE_THREADS))

    def _stretches(self, task: Task, device: jax.Device) -> Iterator[Stretch]:
        engine, group = task.choice.engine, self._plan.groups[task.group]

        def place(array: Any) -> Any:
            return self._once((id(array), engine.name, device), lambda: engine.place(array, device))

        worker = Worker(
            device,
            functools.partial(self._kernel, task.choice, device),
            place,
            is_halted=lambda: self.error is not None,
            wants_checkpoints=any(observer.wants_checkpoints for observer in self._observers),
            wants_records=any(observer.wants_records for observer in self._observers),
        )
        past = self._groups[task.group].checkpoint(*task.runs()) if task.start >= 0 else None
        return run_task(task, group, self._plan.seeds, past, worker)

    def _kernel(self, choice: Choice, device: jax.Device, stage: Stage) -> TileFunction:
        key = stage, choice.engine.name, choice.tile, device
        return self._once(key, lambda: choice.engine.compile(stage, choice.tile, device))

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Make a thing in the first thread that asks, while the others wait for it."""
        lock, made = self._made.setdefault(key, (threading.Lock(), []))
        with lock:
            if not made:
                made.append(make())
        return made[0]
