"""Tune each optimizer of a sweep, and set the leader against the others."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxsgd.results import edges, intervals
from jaxsgd.results.comparison import Comparison, Entry
from jaxsgd.results.intervals import Estimate, Sample
from jaxsgd.results.labels import ConfigTable
from jaxsgd.results.scores import (
    DIVERGED,
    PENDING,
    Criterion,
    lowest,
    on_seeds,
    seed_mean,
    shared_seeds,
)
from jaxsgd.storage.table import GroupRuns

_ULPS = 8  # Two implementations of one rule may differ by this much on every seed.


class _Tuned(NamedTuple):
    entry: Entry
    sample: Sample | None


def compare(table: ConfigTable, tuning: Criterion, report: Criterion, level: float) -> Comparison:
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95; got {level}.")
    shared = shared_seeds(table.join(tuning.costs))
    field = [_tune(*space, shared, tuning, report, level) for space in table.by_space().items()]
    field.sort(key=lambda tuned: tuned.sample.costs.mean() if tuned.sample else np.inf)
    (leader, lead), *rivals = field
    if lead is None:
        raise table.nothing_finished(" and ".join(dict.fromkeys([tuning.metric, report.metric])))
    seeds, measured = len(lead.costs), sum(tuned.sample is not None for tuned in field)

    def against_leader(entry: Entry, sample: Sample | None) -> Entry:
        if sample is None:
            gap = Estimate(abs(entry.score.mean), np.nan, np.nan)
            separated = seeds > 1 and entry.diverged == entry.runs
        else:
            gap = intervals.gap_interval(lead, sample, level, measured)
            separated = gap.low > 0
        return dataclasses.replace(entry, gap=gap, separated=separated)

    entries = (leader, *(against_leader(*rival) for rival in rivals))
    mode = "min" if report.sign > 0 else "max"
    return Comparison(tuning.metric, report.metric, mode, level, seeds, entries)


def _tune(
    name: str,
    table: ConfigTable,
    seeds: np.ndarray,
    tuning: Criterion,
    report: Criterion,
    level: float,
) -> _Tuned:
    costs, reported = (on_seeds(table.join(x.costs), seeds) for x in (tuning, report))
    codes = table.join(GroupRuns.status_codes)
    means = np.where(np.isinf(reported).any(axis=1), np.inf, seed_mean(costs))
    failure = report.sign * np.inf if np.isinf(means).all() else np.nan
    entry = Entry(
        optimizer=name,
        config=None,
        hyperparams={},
        scores=np.full(costs.shape[1], failure),
        score=Estimate(failure, np.nan, np.nan),
        configs=len(costs),
        runs=codes.size,
        steps=int(table.join(_steps_taken).sum(dtype=np.int64)),
        diverged=int((codes == DIVERGED).sum()),
        pending=int((codes == PENDING).sum()),
    )
    if (place := lowest(means)) is None:
        return _Tuned(entry, None)

    config = int(table.configs[place])
    group_runs, row = table.find(config)
    finished = np.isfinite(means)
    close = intervals.in_contention(costs[finished], costs[place])
    eps = np.finfo(group_runs.metrics()[report.metric].dtype).eps
    sample = Sample(
        reported[place],
        # A pruned configuration may have lost by luck, and there is no final score to screen it by.
        contenders=int(close.sum() + np.isnan(means).sum()),
        noise=float(intervals.deviation(reported[finished][close]).mean()),
        rounding=_ULPS * float(eps) * float(np.abs(reported[place]).mean()),
    )
    entry = dataclasses.replace(
        entry,
        config=config,
        hyperparams=group_runs.points.at(row),
        scores=report.sign * sample.costs,
        score=intervals.mean_interval(sample, level).times(report.sign),
        contenders=sample.contenders,
        edges=edges.edges(table, place),
        near_divergence=bool((codes[edges.neighbours(table, place)] == DIVERGED).any()),
    )
    return _Tuned(entry, sample)


def _steps_taken(group_runs: GroupRuns) -> np.ndarray:
    steps, stopped_at = group_runs.reached.clip(min=0), group_runs.ends()["stopped_at"]
    return steps if stopped_at is None else np.where(stopped_at >= 0, stopped_at, steps)
