"""Tune each optimizer of a sweep, and set the leader against the others, in each condition."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxsgd.core.display import show_where
from jaxsgd.results import edges, intervals
from jaxsgd.results.comparison import Comparison, Entry
from jaxsgd.results.intervals import Estimate, Sample
from jaxsgd.results.labels import ConfigTable
from jaxsgd.results.overall import OverallComparison, Standing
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

# For a condition and its runs: the criterion to tune on, the one to compare on, and others to show.
Criteria = Callable[[dict[str, Any], ConfigTable], list[Criterion]]


class _Tuned(NamedTuple):
    entry: Entry
    sample: Sample | None

    @property
    def cost(self) -> float:
        return float(self.sample.costs.mean()) if self.sample else np.inf

    @property
    def is_hopeless(self) -> bool:
        """Whether every run diverged. To fail on only some seeds could be bad luck."""
        return self.entry.diverged == self.entry.runs


def compare(
    table: ConfigTable, criteria: Criteria, level: float, baseline: str | None
) -> Comparison | OverallComparison:
    intervals.require_level(level)
    names = list(table.by_space())
    if baseline not in (None, *names):
        raise KeyError(f"the baseline {baseline!r} is not among the optimizers, {names}.")
    parts = [(where, part, criteria(where, part)) for where, part in table.by_condition()]
    shared = np.all([shared_seeds(part.join(x[0].costs)) for _, part, x in parts], axis=0)
    looks = max(group_runs.looks for group_runs in table.groups)
    fields, comparisons = [], []
    for where, part, own in parts:
        spaces = part.by_space()
        if missing := [name for name in names if name not in spaces]:
            raise ValueError(
                f"{missing[0]} has no runs{show_where(table.varying(where))}, so it has no rank "
                "there. Use sel to choose optimizers and conditions that all go together."
            )
        fields.append({name: _tune(name, spaces[name], shared, own, level) for name in names})
        comparisons.append(_comparison(fields[-1], own, level, looks, baseline))
    if not any(tuned.sample for field in fields for tuned in field.values()):
        raise table.nothing_finished(" and ".join(dict.fromkeys(x.metric for x in own[:2])))
    if len(parts) == 1:
        return comparisons[0]
    return OverallComparison(
        conditions=tuple(table.varying(where) for where, _, _ in parts),
        comparisons=tuple(comparisons),
        standings=_standings(fields, comparisons[0].seeds, (1 - level) / looks, baseline),
        baseline=baseline,
    )


def _comparison(
    field: dict[str, _Tuned],
    criteria: list[Criterion],
    level: float,
    looks: int,
    baseline: str | None,
) -> Comparison:
    leader, *rivals = ranked = sorted(field.values(), key=lambda tuned: tuned.cost)
    seeds, measured = len(leader.entry.scores), sum(tuned.sample is not None for tuned in ranked)

    def gap(ahead: _Tuned, behind: _Tuned, tails: int) -> Estimate:
        if ahead.sample and behind.sample:
            return intervals.gap_interval(ahead.sample, behind.sample, (1 - level) / looks / tails)
        failed = ahead if behind.sample else behind
        size = abs(failed.entry.score.mean) if ahead.sample or behind.sample else np.nan
        bound = size if seeds > 1 and failed.is_hopeless else np.nan
        return Estimate(size, bound, bound).times(-1 if behind.sample else 1)

    entries = []
    for tuned in ranked:
        found: dict[str, Any] = {}
        if tuned is not leader:
            found["gap"] = gap(leader, tuned, measured * (measured - 1))
            found["separated"] = found["gap"].low > 0
        if baseline not in (None, tuned.entry.optimizer):
            found["versus"] = gap(field[str(baseline)], tuned, 2 * len(rivals))
        entries.append(dataclasses.replace(tuned.entry, **found))
    tuning, report, *_ = criteria
    mode = "min" if report.sign > 0 else "max"
    return Comparison(tuning.metric, report.metric, mode, level, seeds, tuple(entries), baseline)


def _standings(
    fields: list[dict[str, _Tuned]], seeds: int, error: float, baseline: str | None
) -> tuple[Standing, ...]:
    names = list(fields[0])
    costs = np.array([[field[name].cost for name in names] for field in fields])
    beaten_by, tied_with = (
        is_so(costs[:, None, :], costs[:, :, None]).sum(axis=2) for is_so in (np.less, np.equal)
    )
    ranks = (beaten_by + (tied_with + 1) / 2).mean(axis=0)

    def gap(ahead: str, behind: str, tails: int) -> Estimate:
        pairs = [(field[ahead], field[behind]) for field in fields]
        leads = [
            intervals.lead(a.sample, b.sample)
            if a.sample and b.sample
            else intervals.forfeit(
                bool(a.sample) - bool(b.sample), a.is_hopeless or b.is_hopeless, seeds
            )
            for a, b in pairs
        ]
        return intervals.overall_interval(leads, error / tails)

    tied = [name for name, rank in zip(names, ranks, strict=True) if rank == ranks.min()]
    leads = [sum(gap(a, b, 2).mean for b in tied if b != a) if a in tied else 0 for a in names]
    order, others = np.lexsort((np.negative(leads), ranks)), len(names) - 1
    leader, standings = names[order[0]], []
    for place in order:
        name = names[place]
        standings.append(
            Standing(
                optimizer=name,
                mean_rank=float(ranks[place]),
                firsts=int(((beaten_by[:, place] == 0) & np.isfinite(costs[:, place])).sum()),
                gap=None if name == leader else gap(leader, name, others * len(names)),
                versus=None if baseline in (None, name) else gap(str(baseline), name, 2 * others),
            )
        )
    return tuple(standings)


def _tune(
    name: str, table: ConfigTable, seeds: np.ndarray, criteria: list[Criterion], level: float
) -> _Tuned:
    _, report, *others = criteria
    costs, reported, *shown = (on_seeds(table.join(x.costs), seeds) for x in criteria)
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
        steps=int(table.join(GroupRuns.steps_taken).sum(dtype=np.int64)),
        diverged=int((codes == DIVERGED).sum()),
        pending=int((codes == PENDING).sum()),
        others={x.metric: np.full(costs.shape[1], np.nan) for x in others},
    )
    if (place := lowest(means)) is None:
        return _Tuned(entry, None)

    config = int(table.configs[place])
    finished = np.isfinite(means)
    close = intervals.in_contention(costs[finished], costs[place])
    eps = np.finfo(table.find(config)[0].metrics()[report.metric].dtype).eps
    # A pruned configuration may have lost by luck, and there is no final score to screen it by.
    contenders = int(close.sum() + np.isnan(means).sum())
    sample = Sample(
        reported[place],
        contenders=contenders,
        luck=intervals.tuning_luck(reported[finished][close], contenders),
        noise=float(intervals.deviation(reported[finished][close]).mean()),
        rounding=_ULPS * float(eps) * float(np.abs(reported[place]).mean()),
    )
    entry = dataclasses.replace(
        entry,
        config=config,
        hyperparams=table.hyperparams(config),
        scores=report.sign * sample.costs,
        score=intervals.mean_interval(sample, level).times(report.sign),
        contenders=sample.contenders,
        edges=edges.edges(table, place),
        near_divergence=bool((codes[edges.neighbours(table, place)] == DIVERGED).any()),
        others={x.metric: x.sign * values[place] for x, values in zip(others, shown, strict=True)},
    )
    return _Tuned(entry, sample)
