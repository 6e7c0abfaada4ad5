"""Say which runs to advance next, and how far: all at once, or by successive halving."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from jaxsgd.core.checks import as_count
from jaxsgd.results.labels import ConfigTable
from jaxsgd.storage.table import GroupRuns, RunTable
from jaxsgd.training.metrics import direction


class Goal(NamedTuple):
    """Take the runs of a group that are `wanted`, over (config, seed), to step `stop`."""

    wanted: np.ndarray
    stop: int


class Strategy(Protocol):
    def rounds(self, groups: list[GroupRuns]) -> Iterator[list[Goal]]:
        """Yield a goal for each group. When it is resumed, the table shows those runs arrived."""

    def steps_left(self, group_runs: GroupRuns) -> float:
        """Estimate the steps that the single runs of a group have yet to take, in total."""


class AllAtOnce:
    """Take every run to its end."""

    def rounds(self, groups: list[GroupRuns]) -> Iterator[list[Goal]]:
        yield [Goal(np.ones(x.reached.shape, bool), x.steps) for x in groups]

    def steps_left(self, group_runs: GroupRuns) -> float:
        return float(np.sum(group_runs.steps - np.maximum(group_runs.reached, group_runs.start)))


@dataclasses.dataclass(frozen=True)
class Halving:
    """Keep the best `1 / factor` of each space's configurations at each of `rungs` records.

    The last rung is at `1 / factor` of the run, the one before at `1 / factor**2`, and so on, each
    moved up to the next record. Configurations are ranked within each condition by their mean over
    seeds, and pruned whole, so seeds stay paired. One with a diverged seed is always pruned.

    Args:
        metric: A recorded scalar, such as `"val_loss"`.
        mode: `"min"` or `"max"`, if the metric's name does not say.
    """

    metric: str
    _: dataclasses.KW_ONLY
    factor: int = 4
    rungs: int = 2
    mode: str | None = None

    def __post_init__(self) -> None:
        direction(self.metric, self.mode)
        as_count("rungs", self.rungs, 30)
        if as_count("factor", self.factor) < 2:
            raise ValueError(f"factor must be at least 2, got {self.factor}.")


class ByRungs:
    """Give the steps to the configurations that are ahead at each rung."""

    def __init__(self, halving: Halving) -> None:
        self._halving = halving

    def rounds(self, groups: list[GroupRuns]) -> Iterator[list[Goal]]:
        for rung in range(self._halving.rungs + 1):
            yield [Goal(~x.pruned[:, None], int(x.records[self._record(x, rung)])) for x in groups]
            if rung < self._halving.rungs:
                for space in {group_runs.space for group_runs in groups}:
                    self._prune([x for x in groups if x.space == space], rung)

    def steps_left(self, group_runs: GroupRuns) -> float:
        total, reached = 0.0, np.maximum(group_runs.reached, group_runs.start)
        for rung in range(self._halving.rungs + 1):
            further = np.maximum(reached, group_runs.records[self._record(group_runs, rung)])
            total, reached = total + np.sum(further - reached) / self._halving.factor**rung, further
        return total

    def _record(self, group_runs: GroupRuns, rung: int) -> int:
        """The number of the record at which a rung is judged. Rung `rungs` is the end."""
        share = self._halving.factor ** (self._halving.rungs - rung)
        step = group_runs.start + (group_runs.steps - group_runs.start) / share
        return int(np.searchsorted(group_runs.records, step))

    def _prune(self, groups: list[GroupRuns], rung: int) -> None:
        """Mark the configurations of one space that fall behind at a rung."""
        table = ConfigTable(RunTable(np.arange(groups[0].seed_count), groups))
        costs = table.join(lambda group_runs: self._costs(group_runs, rung))
        survives = np.zeros(len(costs), bool)
        for places in table.cells:
            count = math.ceil(len(places) / self._halving.factor ** (rung + 1))
            survives[places[np.argsort(costs[places], kind="stable")[:count]]] = True
        for group_runs, part in zip(
            groups, table.split(survives & np.isfinite(costs)), strict=True
        ):
            group_runs.pruned |= ~(part | _has_stopped(group_runs, self._record(group_runs, rung)))

    def _costs(self, group_runs: GroupRuns, rung: int) -> np.ndarray:
        metric, record = self._halving.metric, self._record(group_runs, rung)
        values = group_runs.metrics()[metric][:, :, record].astype(float)
        is_here = group_runs.reached == group_runs.records[record]
        blown_up = group_runs.ends()["diverged"] & is_here
        out = group_runs.pruned | (blown_up | ~np.isfinite(values)).any(axis=1)
        means = np.where(out[:, None], 0, values).mean(axis=1)
        return np.where(out, np.inf, direction(metric, self._halving.mode) * means)


def _has_stopped(group_runs: GroupRuns, record: int) -> np.ndarray:
    """The configurations whose runs `stop` had all ended by a record and so are complete."""
    if (stopped_at := group_runs.ends()["stopped_at"]) is None:
        return np.zeros_like(group_runs.pruned)
    return ((stopped_at >= 0) & (stopped_at <= group_runs.records[record])).all(axis=1)
