"""What a search or a sampled sweep says about tuning: what it buys, and which axes matter."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsgd.results.labels import ConfigTable, index_of_rows
from jaxsgd.results.matching import is_logarithmic
from jaxsgd.results.scores import Criterion, on_seeds, seed_mean, shared_seeds
from jaxsgd.results.surrogate import Surrogate

if TYPE_CHECKING:
    import pandas as pd

_ORDERS, _BUDGETS = 200, 60
_FEWEST_POINTS, _MOST_POINTS = 8, 200
_FAIR_TRY = 1 / 8  # Of a run.
_SAMPLES, _STRETCHES, _FAINT = 2000, (0, 0.25, 0.5, 2), 0.1


def budget_curve(table: ConfigTable, criterion: Criterion, band: float) -> "pd.DataFrame":
    import pandas as pd

    if not 0 <= band <= 1:
        raise ValueError(f"band must be a share from 0 to 1, such as 0.8; got {band}.")
    keys, rows, rng = [], [], np.random.default_rng(0)
    for where, part, costs, seeds in _searches(table, criterion):
        spent = _shares(part)[:, seeds].sum(axis=1)
        rounds = np.searchsorted(part.groups[0].rounds, part.configs, "right")
        budgets = np.unique(np.geomspace(1, max(spent.sum(), 1), _BUDGETS).round(1))
        curves = []
        for _ in range(_ORDERS):  # The trials of a round could have come in any order.
            order = np.argsort(rounds + rng.random(len(costs)))
            best = np.append(np.inf, np.fmin.accumulate(np.fmin(costs[order], np.inf)))
            curves.append(best[np.searchsorted(spent[order].cumsum(), budgets + 0.05, "right")])
        shares = 0.5 + criterion.sign * band / 2 * np.array([0, -1, 1])
        rows.append(criterion.sign * np.quantile(curves, shares, axis=0, method="nearest").T)
        keys += [where | {"runs": budget} for budget in budgets.tolist()]
    frame = pd.DataFrame(np.concatenate(rows), index_of_rows(keys), ["score", "low", "high"])
    frame.attrs = {"metric": criterion.metric, "band": band}
    return frame


def importance(table: ConfigTable, criterion: Criterion) -> "pd.DataFrame":
    import pandas as pd

    keys, rows = [], []
    for where, part, costs, _ in _searches(table, criterion):
        # A trial that was stopped after a fair try was worse than those that went on.
        is_fair = _shares(part).max(axis=1) > _FAIR_TRY
        was_stopped = np.isnan(costs) & part.join(lambda x: x.pruned)
        costs = np.where(is_fair, np.where(was_stopped, np.finfo(float).max, costs), np.nan)
        known = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(costs)))[
            :_MOST_POINTS
        ]
        places = {name: _places(*axis, known) for name, axis in part.axes.items()}
        axes = {name: (x - x.min()) / np.ptp(x) for name, x in places.items() if len(set(x)) > 1}
        if axes and len(known) >= _FEWEST_POINTS:
            keys.append(where)
            rows.append(_effects(axes, costs[known], is_crowded=bool(part.groups[0].rounds)))
    if not rows:
        raise ValueError(
            f"importance needs an optimizer with {_FEWEST_POINTS} finished configurations or more."
        )
    return pd.DataFrame(rows, index_of_rows(keys))


def _searches(
    table: ConfigTable, criterion: Criterion
) -> Iterator[tuple[dict[str, Any], ConfigTable, np.ndarray, np.ndarray]]:
    """Each optimizer in each condition, with its mean costs and the seeds that they are of."""
    parts = table.places_by(names := ["optimizer", *table.conditions])
    if max(map(len, parts)) == 1:
        raise ValueError(
            "each optimizer has one configuration here, so there is no search to describe. That of "
            'a store of tune is in its folder "search".'
        )
    for places in parts:
        if criterion.metric in (part := table.part(places)).metrics:
            seeds = shared_seeds(costs := part.join(criterion.costs))
            yield table.values_at(places[0], names), part, seed_mean(on_seeds(costs, seeds)), seeds


def _shares(table: ConfigTable) -> np.ndarray:
    """How much of a full-length run each run has had."""
    return table.join(lambda group_runs: group_runs.steps_taken() / group_runs.steps)


def _places(values: np.ndarray, codes: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Where some configurations lie on an axis, on the scale that suits its values."""
    if values.dtype.kind not in "if" or not np.isfinite(values).all():
        return codes[rows]
    if is_logarithmic(values):
        return np.log(values[codes[rows]]) if values[0] > 0 else codes[rows]
    return values[codes[rows]]


def _effects(axes: dict[str, np.ndarray], costs: np.ndarray, is_crowded: bool) -> dict[str, float]:
    """Sobol's total effects in a surrogate, with each axis spread evenly over its range.

    A search crowds its points near the best, where their ranks would drown what made them the best.
    So they are thinned out. Each axis is first stretched or shrunk, down to nothing, if that makes
    the costs likelier.
    """
    points, scales = np.transpose(list(axes.values())), np.ones(len(axes))
    if is_crowded:
        kept = [int(costs.argmin())]
        while len(kept) < min(len(costs), max(len(costs) // 3, 2 * _FEWEST_POINTS)):
            distances = np.linalg.norm(points[:, None] - points[kept], axis=2).min(axis=1)
            kept.append(int(distances.argmax()))
        points, costs = points[kept], costs[kept]
    model = Surrogate.fit(points, costs)
    for axis, factor in itertools.product(range(len(axes)), _STRETCHES):
        tried = np.where(np.arange(len(axes)) == axis, factor, scales)
        if (other := Surrogate.fit(points * tried, costs)).misfit < model.misfit:
            model, scales = other, tried
    rng = np.random.default_rng(0)
    first, second = rng.random((2, _SAMPLES, len(axes)))
    for axis, places in enumerate(axes.values()):
        if len(levels := np.unique(places)) < _FEWEST_POINTS:
            first[:, axis], second[:, axis] = rng.choice(levels, (2, _SAMPLES))
    scores, effects = model.mean(first * scales), {}
    for axis, name in enumerate(axes):
        moved = model.mean(np.where(np.arange(len(axes)) == axis, second, first) * scales)
        # If the model explains little, what little it does must not count for everything.
        effects[name] = min(np.mean((moved - scores) ** 2) / (2 * max(scores.var(), _FAINT)), 1)
    return effects
