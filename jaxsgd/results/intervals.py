"""Intervals for tuned costs that allow for the luck of tuning.

The best of `m` configurations looks better than it is on the seeds that chose it. So the bound that
this luck flatters gets only `1 / m` of its error rate (Bonferroni), and then holds whichever of the
`m` was picked. `m` counts the contenders: a configuration that is clearly worse had no chance to
be picked, and costs nothing.
"""

from typing import NamedTuple, Self

import numpy as np

METHOD = "paired t, Bonferroni-corrected for the pairs of optimizers and for tuning"
_SCREEN = 0.01  # A configuration is out of contention if it loses a one-sided test at this level.


class Estimate(NamedTuple):
    """A `mean`, with its interval from `low` to `high`."""

    mean: float
    low: float
    high: float

    def times(self, sign: int) -> Self:
        low, high = sorted((sign * self.low, sign * self.high))
        return type(self)(sign * self.mean + 0.0, low, high)

    def __str__(self) -> str:
        bounds = f" [{self.low:.4g}, {self.high:.4g}]" if np.isfinite(self.low) else ""
        return f"{self.mean:.4g}{bounds}"


class Sample(NamedTuple):
    """The costs of a tuned configuration, one for each seed.

    Attributes:
        contenders: The number of configurations that tuning could have picked.
        noise: Their typical standard deviation over seeds.
        rounding: The difference that floating-point rounding alone could make to a cost.
    """

    costs: np.ndarray
    contenders: int
    noise: float
    rounding: float


def in_contention(costs: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Which rows of finite `costs` a paired test cannot tell from the `chosen` costs."""
    seeds = len(chosen)
    if seeds == 1:
        return np.ones(len(costs), bool)
    gaps = costs - chosen
    return gaps.mean(axis=1) <= _margin(deviation(gaps), seeds, _SCREEN)


def mean_interval(sample: Sample, level: float) -> Estimate:
    """The mean cost of one tuned configuration."""
    tail = (1 - level) / 2
    return _interval(sample.costs, sample.noise, sample.rounding, tail, tail / sample.contenders)


def gap_interval(leader: Sample, rival: Sample, level: float, optimizers: int) -> Estimate:
    """How much higher the rival's cost is. The intervals of all pairs hold together at `level`."""
    tail = (1 - level) / (optimizers * (optimizers - 1))
    return _interval(
        rival.costs - leader.costs,
        np.hypot(leader.noise, rival.noise),
        leader.rounding + rival.rounding,
        tail / leader.contenders,
        tail / rival.contenders,
    )


def deviation(values: np.ndarray) -> np.ndarray:
    """The standard deviation over seeds; infinite for one seed, which says nothing about it."""
    if values.shape[-1] == 1:
        return np.full(values.shape[:-1], np.inf)
    with np.errstate(invalid="ignore", over="ignore"):
        return values.std(axis=-1, ddof=1)


def _interval(
    values: np.ndarray, noise: float, rounding: float, low_tail: float, high_tail: float
) -> Estimate:
    mean, spread = float(values.mean()), float(deviation(values))
    if spread <= rounding:  # A few seeds of a discrete metric can agree by chance.
        spread = max(spread, noise)
    below, above = _margin(np.array(spread), len(values), np.array([low_tail, high_tail]))
    return Estimate(mean, float(mean - below - rounding), float(mean + above + rounding))


def _margin(spread: np.ndarray, seeds: int, tail: float | np.ndarray) -> np.ndarray:
    from scipy.special import stdtrit

    return -stdtrit(max(seeds - 1, 1), tail) * spread / np.sqrt(seeds)
