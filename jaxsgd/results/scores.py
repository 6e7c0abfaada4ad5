"""One number for each run of a group, such that a run that went wrong can neither win nor hide."""

from typing import NamedTuple

import numpy as np

from jaxsgd.storage.table import STATUSES, GroupRuns
from jaxsgd.training.metrics import reaching

OK, DIVERGED, PRUNED, PENDING = range(len(STATUSES))


class Criterion(NamedTuple):
    """A metric at its `"last"` or `"best"` record. `sign` turns it into a cost.

    With a `judge`, the best record is the judge's, so that a test metric never picks its own.
    """

    metric: str
    sign: int
    at: str = "last"
    judge: "Criterion | None" = None

    def costs(self, group_runs: GroupRuns) -> np.ndarray:
        """Lower is better. A run that failed costs infinity, and an unfinished one NaN."""
        records, codes = group_runs.metrics()[self.metric].real, group_runs.status_codes()
        if self.at == "last":
            values = records[..., -1]
        else:
            judge = self.judge or self
            judged = judge.sign * group_runs.metrics()[judge.metric].real
            best = np.where(np.isfinite(judged), judged, np.inf).argmin(axis=-1, keepdims=True)
            values = np.take_along_axis(records, best, axis=-1)[..., 0]
        costs = np.multiply(values, self.sign, dtype=float)
        costs[(codes == DIVERGED) | ~np.isfinite(costs)] = np.inf
        costs[(codes == PRUNED) | (codes == PENDING)] = np.nan
        return costs

    def first_step(self, group_runs: GroupRuns, target: float) -> np.ndarray:
        """The first step at which the metric is as good as `target`, or infinity."""
        values, codes = group_runs.metrics()[self.metric].real, group_runs.status_codes()
        hits = np.isfinite(values) & (
            self.sign * values <= reaching(self.sign * target, values.dtype)
        )
        never = (codes == DIVERGED) | ~hits.any(axis=-1)
        return np.select(
            [codes == PENDING, never], [np.nan, np.inf], group_runs.records[hits.argmax(-1)]
        )


def shared_seeds(costs: np.ndarray) -> np.ndarray:
    """Which seeds every configuration in the running has finished. Others are not paired.

    A configuration is in the running once it has finished a seed, unless it has failed on one.
    """
    unknown = np.isnan(costs)
    if not unknown.any():
        return np.ones(costs.shape[1], bool)
    running = ~unknown.all(axis=1) & ~np.isinf(costs).any(axis=1)
    return ~unknown[running].any(axis=0)


def on_seeds(costs: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """The costs of some seeds, or NaN if there are none. A failure on another seed still counts."""
    if seeds.all():
        return costs
    kept = costs[:, seeds] if seeds.any() else np.full((len(costs), 1), np.nan)
    return np.where(np.isinf(costs[:, ~seeds]).any(axis=1, keepdims=True), np.inf, kept)


def paired(costs: np.ndarray) -> np.ndarray:
    """The costs of the shared seeds."""
    return on_seeds(costs, shared_seeds(costs))


def seed_mean(costs: np.ndarray) -> np.ndarray:
    """The mean over seeds. One failed run decides it, even beside runs that are unfinished."""
    means = np.einsum("cs->c", costs) / costs.shape[1]  # Faster than `mean` along a short axis.
    unknown = np.flatnonzero(np.isnan(means))
    means[unknown[np.isinf(costs[unknown]).any(axis=1)]] = np.inf
    return means


def lowest(costs: np.ndarray) -> int | None:
    """The place of the lowest finite cost, the first among ties; `None` if there is none."""
    finite = np.isfinite(costs)
    return int(np.argmin(np.where(finite, costs, np.inf))) if finite.any() else None
