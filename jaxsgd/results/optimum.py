"""Interpolate the best value of one hyperparameter, with an interval over seeds.

Each seed gets a parabola through the values around the best one. The estimate is where their mean
slope is zero, and the interval holds the values at which a t test cannot tell it from zero
(Fieller's method).
"""

from typing import Any, NamedTuple

import numpy as np

from jaxsgd.results import intervals
from jaxsgd.results.labels import ConfigTable
from jaxsgd.results.matching import factorize, is_logarithmic
from jaxsgd.results.scores import Criterion, lowest, paired, seed_mean


class Optimum(NamedTuple):
    value: float
    low: float
    high: float
    bracketed: bool
    score: float


def optimum(table: ConfigTable, criterion: Criterion, name: str, level: float) -> Optimum:
    """For one optimizer in one condition. Its other hyperparameters are tuned at each value."""
    costs, known = paired(table.join(criterion.costs)), ~np.isnan(table.columns[name])
    values, codes = factorize(table.columns[name][known].astype(float))
    others = [x for x, (own, _) in table.axes.items() if x != name and len(own) == len(known)]
    if others and len(values) == len(known):
        raise ValueError(
            f"each value of {name} was tried with another {others[0]}, so their effects cannot be "
            f"told apart. Sweep a grid of {name}."
        )
    costs = costs[known]
    order = np.lexsort((seed_mean(costs), codes))
    costs = costs[order[np.unique(codes[order], return_index=True)[1]]]
    if (best := lowest(seed_mean(costs))) is None:
        return Optimum(np.nan, np.nan, np.nan, False, np.nan)
    is_log = values[0] > 0 and (is_logarithmic(values) or len(values) < 3)
    found = _locate(np.log(values) if is_log else values, costs, best, level)
    value, low, high = np.exp(found) if is_log else found
    bracketed = bool(np.isfinite(found[1:]).all())
    if costs.shape[1] == 1:
        low, high = np.nan, np.nan
    return Optimum(value, low, high, bracketed, criterion.sign * float(costs[best].mean()))


def _locate(x: np.ndarray, costs: np.ndarray, best: int, level: float) -> np.ndarray:
    """The optimum and its interval, which is infinite on a side that nothing closes."""
    is_finite = np.isfinite(costs).all(axis=1)
    is_close = is_finite & (np.arange(len(x)) == best)
    if costs.shape[1] > 1:
        is_close[is_finite] = intervals.in_contention(costs[is_finite], costs[best])
    # The nearest values on either side that are clearly worse, failed, or beyond the grid.
    worse = np.flatnonzero(~np.pad(is_close, 1)) - 1
    left, right = worse[worse < best][-1], worse[worse > best][0]
    bounds = np.pad(x, 1, constant_values=(-np.inf, np.inf))[[left + 1, right + 1]]
    window = [k for k in range(max(left, 0), min(right + 1, len(x))) if is_finite[k]]
    if len(window) < 3:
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
    beyond = [k for k in (window[0] - 1, window[-1] + 1) if 0 <= k < len(x) and is_finite[k]]
    for rows in [[*window, k] for k in beyond] + [window] * (len(window) > 3):
        cubic = slopes(rows, 3)
        if _test(cubic[:1], level)[0, 0] > 0 and (other := flat(cubic)) is not None:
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
