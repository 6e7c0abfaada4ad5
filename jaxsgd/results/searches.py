"""What a search or a sampled sweep says about tuning: what it buys, and which axes matter."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsgd.results.labels import ConfigTable, index_of_rows
from jaxsgd.results.scores import Criterion, on_seeds, seed_mean, shared_seeds
from jaxsgd.results.surrogate import Surrogate

if TYPE_CHECKING:
    import pandas as pd

_ORDERS, _BUDGETS = 200, 60
_FEWEST_POINTS, _MOST_POINTS = 8, 300


def budget_curve(table: ConfigTable, criterion: Criterion, band: float) -> "pd.DataFrame":
    import pandas as pd

    if not 0 <= band <= 1:
        raise ValueError(f"band must be a share from 0 to 1, such as 0.8; got {band}.")
    keys, rows, rng = [], [], np.random.default_rng(0)
    for where, part, costs, seeds in _searches(table, criterion):
        spent = part.join(lambda x, seeds=seeds: x.steps_taken()[:, seeds].sum(axis=1) / x.steps)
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
        known = np.flatnonzero(~np.isnan(costs))
        known = np.random.default_rng(0).permutation(known)[:_MOST_POINTS]
        # Each value stands at its rank, so a logarithmic axis needs no special care.
        ranks = {n: np.unique(x[known], return_inverse=True)[1] for n, (_, x) in part.axes.items()}
        axes = {name: x / x.max() for name, x in ranks.items() if x.any()}
        if axes and len(known) >= _FEWEST_POINTS:
            keys.append(where)
            rows.append(_losses(axes, costs[known]))
    if not rows:
        raise ValueError(
            f"importance needs an optimizer with {_FEWEST_POINTS} finished configurations or more."
        )
    return pd.DataFrame(rows, index_of_rows(keys))


def _searches(
    table: ConfigTable, criterion: Criterion
) -> Iterator[tuple[dict[str, Any], ConfigTable, np.ndarray, np.ndarray]]:
    """Each optimizer in each condition, with its mean costs and the seeds that they are of."""
    for places in table.places_by(names := ["optimizer", *table.conditions]):
        if criterion.metric in (part := table.part(places)).metrics:
            seeds = shared_seeds(costs := part.join(criterion.costs))
            yield table.values_at(places[0], names), part, seed_mean(on_seeds(costs, seeds)), seeds


def _losses(axes: dict[str, np.ndarray], costs: np.ndarray) -> dict[str, float]:
    """How much less a surrogate explains without each axis. Those that do not help go first."""

    def explained(names: list[str]) -> float:
        points = np.transpose([axes[name] for name in names])
        return max(Surrogate.fit(points, costs).explained, 0) if names else 0

    kept = list(axes)
    while kept:
        whole = explained(kept)
        losses = {name: whole - explained([x for x in kept if x != name]) for name in kept}
        if min(losses.values()) > 0:
            return dict.fromkeys(axes, 0.0) | losses
        kept.remove(min(kept, key=losses.__getitem__))
    return dict.fromkeys(axes, 0.0)
