"""One number for each run of a group, such that a run that went wrong can neither win nor hide."""

import numbers
from typing import NamedTuple

import numpy as np

from jaxsgd.core.checks import as_count
from jaxsgd.storage.table import STATUSES, GroupRuns
from jaxsgd.training.metrics import reaching

OK, DIVERGED, PRUNED, PENDING = range(len(STATUSES))


At = str | int | tuple[str, int]


class Criterion(NamedTuple):
    """A metric where it is scored, as `Result.scores` describes. `sign` turns it into a cost.

    With a `judge`, the best record is the judge's, so that a test metric never picks its own.
    """

    metric: str
    sign: int
    at: At = "last"
    judge: "Criterion | None" = None

    def costs(self, group_runs: GroupRuns) -> np.ndarray:
        """Lower is better. A run that failed costs infinity, and one with no such record NaN."""
        metrics, codes = group_runs.metrics(), group_runs.status_codes()
        if self.metric not in metrics:
            return np.full(codes.shape, np.nan)
        records = metrics[self.metric].real
        failed, is_unknown = codes == DIVERGED, (codes == PRUNED) | (codes == PENDING)
        match self.at:
            case "last":
                values = records[..., -1]
            case "best":
                judge = self.judge or self
                group_runs.require_history(judge.metric, "it has no best record")
                judged = judge.sign * metrics[judge.metric].real
                best = np.where(np.isfinite(judged), judged, np.inf).argmin(axis=-1, keepdims=True)
                values = np.take_along_axis(records, best, axis=-1)[..., 0]
            case (_, count):
                with np.errstate(invalid="ignore"):
                    values = records[..., -_checked_count(group_runs, count) :].mean(
                        -1, dtype=float
                    )
            case int(step):
                values = records[..., (place := _record_of(group_runs, step))]
                if step != group_runs.steps:  # What happened later does not count.
                    failed = ~np.isfinite(metrics["train_loss"][..., place])
                    is_unknown = group_runs.reached < step
        if self.at != "last" and np.isnan(values[codes == OK]).any():
            group_runs.require_history(self.metric, f"it has no score with at={self.at!r}")
        costs = np.multiply(values, self.sign, dtype=float)
        costs[failed | ~np.isfinite(costs)] = np.inf
        costs[is_unknown] = np.nan
        return costs

    def first_step(self, group_runs: GroupRuns, target: float) -> np.ndarray:
        """The first step at which the metric is as good as `target`, or infinity."""
        if self.metric not in group_runs.metrics():
            return np.full(group_runs.reached.shape, np.nan)
        group_runs.require_history(self.metric, "the steps to a target are unknown")
        values, codes = group_runs.metrics()[self.metric].real, group_runs.status_codes()
        hits = np.isfinite(values) & (
            self.sign * values <= reaching(self.sign * target, values.dtype)
        )
        never = (codes == DIVERGED) | ~hits.any(axis=-1)
        return np.select(
            [codes == PENDING, never], [np.nan, np.inf], group_runs.records[hits.argmax(-1)]
        )


def as_at(at: object) -> At:
    """Check where a run is to be scored."""
    match at:
        case "last" | "best":
            return str(at)
        case ("last", count):
            return "last", as_count("the number of last records", count)
        case numbers.Real() if not isinstance(at, bool) and at >= 0 and at == int(float(at)):  # type: ignore[operator]
            return int(float(at))
    raise ValueError(
        f'at must be "last" or "best", a step, or ("last", 5) for the mean of the last five '
        f"records; got {at!r}."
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


def _record_of(group_runs: GroupRuns, step: int) -> int:
    place = group_runs.taken(step) - 1
    if group_runs.records[place] != step:
        raise ValueError(
            f"the runs of {group_runs.space!r} took no record at step {step}. The nearest are at "
            f"{group_runs.records[place : place + 2].tolist()}. Choose one, or use record_at."
        )
    return place


def _checked_count(group_runs: GroupRuns, count: int) -> int:
    if count >= len(group_runs.records):
        raise ValueError(
            f"the runs of {group_runs.space!r} have {len(group_runs.records) - 1} records after "
            f"step 0, so not the last {count}. Ask for fewer, or record more often."
        )
    return count
