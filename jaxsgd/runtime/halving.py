"""Successive halving: give the steps to the configurations that are ahead."""

import dataclasses
import math

import numpy as np

from jaxsgd.core.checks import as_count
from jaxsgd.storage.table import GroupRuns
from jaxsgd.training.metrics import direction


@dataclasses.dataclass(frozen=True)
class Halving:
    """Keep the best `1 / factor` of each space's configurations at each of `rungs` records.

    The last rung is at `1 / factor` of the run, the one before at `1 / factor**2`, and so on, each
    moved up to the next record. Configurations are ranked by their mean over seeds and pruned
    whole, so seeds stay paired. One with a diverged seed is always pruned.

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

    def record(self, records: np.ndarray, rung: int) -> int:
        """The number of the record at which a rung is judged. Rung `rungs` is the end."""
        return int(np.searchsorted(records, records[-1] / self.factor ** (self.rungs - rung)))

    def prune(self, groups: list[GroupRuns], rung: int) -> None:
        """Mark the configurations that fall behind at a rung."""
        for space in {group_runs.space for group_runs in groups}:
            own = [group_runs for group_runs in groups if group_runs.space == space]
            costs = np.concatenate([self._costs(group_runs, rung) for group_runs in own])
            count = math.ceil(len(costs) / self.factor ** (rung + 1))
            survives = np.zeros(len(costs), bool)
            survives[np.argsort(costs, kind="stable")[:count]] = True
            survives &= np.isfinite(costs)
            cuts = np.cumsum([len(group_runs.pruned) for group_runs in own])[:-1]
            for group_runs, part in zip(own, np.split(survives, cuts), strict=True):
                group_runs.pruned |= ~(
                    part | _has_stopped(group_runs, self.record(group_runs.records, rung))
                )

    def _costs(self, group_runs: GroupRuns, rung: int) -> np.ndarray:
        record = self.record(group_runs.records, rung)
        values = group_runs.metrics()[self.metric][:, :, record].astype(float)
        blown_up = group_runs.ends()["diverged"] & (
            group_runs.reached == group_runs.records[record]
        )
        out = group_runs.pruned | (blown_up | ~np.isfinite(values)).any(axis=1)
        means = np.where(out[:, None], 0, values).mean(axis=1)
        return np.where(out, np.inf, direction(self.metric, self.mode) * means)


def _has_stopped(group_runs: GroupRuns, record: int) -> np.ndarray:
    """The configurations whose runs `stop` had all ended by a record and so are complete."""
    if (stopped_at := group_runs.ends()["stopped_at"]) is None:
        return np.zeros_like(group_runs.pruned)
    return ((stopped_at >= 0) & (stopped_at <= group_runs.records[record])).all(axis=1)
