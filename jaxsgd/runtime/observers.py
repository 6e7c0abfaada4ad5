"""Those who hear of each finished stretch of steps: the store, the bar and the user's callback."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from jaxsgd.runtime.tiles import Stretch, Task
from jaxsgd.storage.table import Checkpoint, GroupRuns
from jaxsgd.storage.writer import Writer

_DELAY_SECONDS = 2.0


class Observer(Protocol):
    """It is called on the thread that made the public call, and between segments only.

    Attributes:
        wants_checkpoints: Whether it needs them on the way, and not just at the end of a task.
        wants_records: Whether it needs the records of each stretch.
    """

    wants_checkpoints: bool = False
    wants_records: bool = False

    def observe(self, group_runs: GroupRuns, stretch: Stretch) -> None:
        """The table has the stretch's checkpoint already."""

    def begin_round(self, tasks: list[Task]) -> None:
        return

    def end_round(self) -> None:
        return


class Saver(Observer):
    """Keeps a store up to date."""

    wants_checkpoints = True

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def begin_round(self, tasks: list[Task]) -> None:
        self._writer.write_index(runs_follow=bool(tasks))

    def observe(self, group_runs: GroupRuns, stretch: Stretch) -> None:
        if stretch.checkpoint:
            self._writer.mark(group_runs, stretch.task.runs())
        self._writer.flush_if_due()

    def end_round(self) -> None:
        self._writer.flush()


class Callback(Observer):
    """Gives each record to a function of the user's. With `seeds`, it also says whose it is."""

    wants_records = True

    def __init__(self, function: Callable[[dict[str, Any]], Any], seeds: np.ndarray | None) -> None:
        if not callable(function):
            raise TypeError(f"callback must be a function of one record, got {function!r}.")
        self._function, self._seeds = function, seeds

    def observe(self, group_runs: GroupRuns, stretch: Stretch) -> None:
        if stretch.records is None:
            return
        steps, values, last = stretch.records
        scalars = {name: x for name, x in values.items() if x.ndim == 2}
        for run, (config, seed) in enumerate(zip(*stretch.task.runs(), strict=True)):
            whose = {}
            if self._seeds is not None:
                whose = {"config": int(group_runs.ids[config]), "seed": int(self._seeds[seed])}
            columns = {"step": steps[steps <= last[run]], **{n: x[run] for n, x in scalars.items()}}
            for row in zip(*(column.tolist() for column in columns.values()), strict=False):
                self._function(whose | dict(zip(columns, row, strict=True)))


class LastCheckpoint(Observer):
    """Keeps the end of a single run, with the record that closes one that was cut short."""

    checkpoint: Checkpoint | None = None

    def observe(self, group_runs: GroupRuns, stretch: Stretch) -> None:
        self.checkpoint = stretch.checkpoint or self.checkpoint


class _Progress(Observer):
    def __init__(self, bar: Any) -> None:
        self._bar = bar

    def observe(self, group_runs: GroupRuns, stretch: Stretch) -> None:
        self._bar.update(stretch.steps * len(stretch.task.configs) * len(stretch.task.seeds))


@contextlib.contextmanager
def progress_bar(
    show: bool | None, name: str, total: Callable[[], float]
) -> Iterator[list[Observer]]:
    """Yield the observer of a bar, if one is shown. By default it is, if someone watches."""
    watched = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
    if not (watched if show is None else show):
        yield []
        return
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # Otherwise tqdm starts a thread that outlives the call.

    with Bar(
        total=int(total()),
        desc=name,
        unit=" steps",
        unit_scale=True,
        smoothing=0.05,
        delay=0 if show else _DELAY_SECONDS,
    ) as bar:
        yield [_Progress(bar)]
