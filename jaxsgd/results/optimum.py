"""Interpolate the best value of one hyperparameter, with an interval over seeds.

Each seed gets a parabola through the values around the best one. The estimate is where their mean
slope is zero, and the interval holds the values at which a t test cannot tell it from zero
(Fieller's method).
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxsgd.results import intervals
from jaxsgd.results.labels import ConfigTable, index_of_rows
from jaxsgd.results.matching import best_of_each, factorize, is_logarithmic
from jaxsgd.results.scores import Criterion, lowest, paired, seed_mean

if TYPE_CHECKING:
    import pandas as pd

# A parabola is right only near the optimum, so weak signs suffice to end its window at a value
# that is worse, or to try a cubic.
_WINDOW, _CUBIC = 0.05, 0.8


class Optimum(NamedTuple):
    value: float
    low: float
    high: float
    bracketed: bool
    score: float


def optima(table: ConfigTable, criterion: Criterion, name: str, level: float) -> "pd.DataFrame":
    """A row for each optimizer and condition that has numbers as the hyperparameter's values."""
    import pandas as pd

    intervals.require_level(level)
    keys, found, is_log = [], [], False
    for places in table.places_by(names := ["optimizer", *table.conditions]):
        part = table.part(places)
        if name in _numeric(part) and criterion.metric in part.metrics:
            keys.append(table.values_at(places[0], names))
            found.append(_optimum(part, criterion, name, level))
            is_log |= is_logarithmic(part.axes[name][0])
    if not found:
        known = {x for places in table.places_by(names) for x in _numeric(table.part(places))}
        raise ValueError(
            f"optimum needs a hyperparameter with several numbers as values, and {name!r} is "
            f"{'a condition' if name in table.conditions else 'not one'}. Choose from "
            f"{sorted(known)}."
        )
    frame = pd.DataFrame(found, index_of_rows(keys))
    frame.attrs = {"hyperparam": name, "is_log": is_log}
    return frame


def _numeric(table: ConfigTable) -> list[str]:
    return [name for name, (values, _) in table.axes.items() if values.dtype.kind in "if"]


def _optimum(table: ConfigTable, criterion: Criterion, name: str, level: float) -> Optimum:
    """For one optimizer in one condition. Its other hyperparameters are tuned at each value."""
    costs, size = paired(table.join(criterion.costs)), len(table.configs)
    scattered = [x for x, (values, _) in table.axes.items() if len(values) == size]
    if name in scattered and len(scattered) > 1:
        scattered.remove(name)
        raise ValueError(
            f"each value of {name} was tried with another {scattered[0]}, so their effects cannot "
            f"be told apart. Sweep a grid of {name}."
        )
    # A value whose runs are pending says nothing yet. One that was pruned was worse.
    is_known = ~np.isnan(seed_mean(costs)) | table.join(lambda group_runs: group_runs.pruned)
    is_known &= ~np.isnan(table.columns[name])
    values, codes = factorize(table.columns[name][is_known].astype(float))
    costs = costs[is_known][best_of_each(codes, seed_mean(costs[is_known]))]
    if (best := lowest(seed_mean(costs))) is None:
        return Optimum(np.nan, np.nan, np.nan, False, np.nan)
    is_log = is_logarithmic(values) or (len(values) < 3 and values[0] > 0)
    with np.errstate(divide="ignore"):
        found = _locate(np.log(values) if is_log else values, costs, best, level)
    value, low, high = np.exp(found) if is_log else found
    if values[0] == 0:  # That is a natural limit, and not an end to be extended.
        low = found[1] = max(low, 0)
    bracketed = bool(np.isfinite(found[1:]).all())
    if costs.shape[1] == 1:
        low, high = np.nan, np.nan
    return Optimum(value, low, high, bracketed, criterion.sign * float(costs[best].mean()))


def _locate(x: np.ndarray, costs: np.ndarray, best: int, level: float) -> np.ndarray:
    """The optimum and its interval, which is infinite on a side that nothing closes."""
    is_finite = np.isfinite(costs).all(axis=1)

    def bracket(tail: float) -> np.ndarray:
        """The nearest values on either side that seem worse, have failed or are beyond the grid."""
        is_close = is_finite & (np.arange(len(x)) == best)
        if costs.shape[1] > 1:
            is_close[is_finite] = intervals.in_contention(costs[is_finite], costs[best], tail)
        worse = np.flatnonzero(~np.pad(is_close, 1)) - 1
        return np.array([worse[worse < best][-1], worse[worse > best][0]])

    bounds = np.pad(x, 1, constant_values=(-np.inf, np.inf))[bracket((1 - level) / 2) + 1]
    left, right = bracket(_WINDOW)
    usable = np.flatnonzero(is_finite & np.isfinite(x)).tolist()  # A log scale has no place for 0.
    window = [k for k in usable if left <= k <= right]
    if len(window) < 3 or best not in window:
        return np.array([x[best], *bounds])

    unit, ends = np.ptp(x[window]), x[[window[0], window[-1]]]
    places = (x - x[best]) / unit

    def slopes(rows: list[int], degree: int) -> np.ndarray:
        """The coefficients of each seed's slope, highest first."""
        fit = np.polyfit(places[rows], costs[rows] - costs[best], degree)
        return fit[:-1] * np.arange(degree, 0, -1)[:, None]

    def flat(slope: np.ndarray) -> np.ndarray | None:
        found = _flat_stretch(slope, (ends - x[best]) / unit, level)
        return None if found is None else x[best] + unit * found

    if (found := flat(slopes(window, 2))) is None:
        return np.array([x[best], *bounds])
    # The curve is seldom a parabola. Where these values or the next show that, allow for a cubic.
    beyond = [k for k in (window[0] - 1, window[-1] + 1) if k in usable]
    for rows in [[*window, k] for k in beyond] + [window] * (len(window) > 3):
        cubic = slopes(rows, 3)
        if _test(cubic[:1], _CUBIC)[0, 0] > 0 and (other := flat(cubic)) is not None:
            found[1:] = min(found[1], other[1]), max(found[2], other[2])
    # An interval that reaches the end of the window may go on beyond it.
    found[1:] = np.where([found[1] <= ends[0], found[2] >= ends[1]], bounds, found[1:])
    return found


def _flat_stretch(slope: np.ndarray, ends: np.ndarray, level: float) -> np.ndarray | None:
    """Where the mean slope rises through zero, and how far around that it is not significant."""
    mean = slope.mean(axis=1)
    zeros = [x for x in _roots(mean) if np.polyval(np.polyder(mean), x) > 0]
    if not zeros or not ends[0] <= zeros[0] <= ends[1]:
        return None
    # As a polynomial in the place, this is positive where the slope is significant.
    test = np.fliplr(_test(slope, level))
    limits = _roots([test.trace(k) for k in range(len(test) - 1, -len(test), -1)])
    if (slope == slope[:, :1]).all():  # With no noise, rounding could split the double root.
        limits = np.array(zeros)
    low, high = limits[limits <= zeros[0]], limits[limits >= zeros[0]]
    return np.array([zeros[0], low.max(initial=-np.inf), high.min(initial=np.inf)])


def _test(coefficients: np.ndarray, level: float) -> np.ndarray:
    """The quadratic form that is positive for combinations of them whose mean is not zero."""
    seeds, mean = coefficients.shape[1], coefficients.mean(axis=1)
    centred = coefficients - mean[:, None]
    scale = intervals.margin(np.ones(()), seeds, (1 - level) / 2) ** 2 / max(seeds - 1, 1)
    return np.outer(mean, mean) - scale * centred @ centred.T


def _roots(polynomial: Any) -> np.ndarray:
    roots = np.roots(polynomial)
    return roots.real[np.abs(roots.imag) <= 1e-7]
