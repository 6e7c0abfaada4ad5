"""Intervals for tuned costs that allow for the luck of tuning.

The best of `m` configurations looks better than it is on the seeds that chose it. So the bound that
this luck flatters gets only `1 / m` of its error rate (Bonferroni), and then holds whichever of the
`m` was picked. `m` counts the contenders: a configuration that is clearly worse had no chance to
be picked, and costs nothing.
"""

from typing import NamedTuple, Self

import numpy as np

METHOD = "paired t, Bonferroni-corrected for the pairs of optimizers and for tuning"
OVERALL_METHOD = (
    "paired t over seeds on the mean standardized gap, corrected for the pairs of optimizers and "
    "for tuning"
)
_SCREEN = 0.01  # A configuration is out of contention if it loses a one-sided test at this level.


class Estimate(NamedTuple):
    """A `mean`, with its interval from `low` to `high`."""

    mean: float
    low: float
    high: float

    def times(self, sign: int) -> Self:
        low, high = sorted((sign * self.low, sign * self.high))
        return type(self)(sign * self.mean + 0.0, low, high)

    def __format__(self, form: str) -> str:
        mean, low, high = (format(x, form or ".4g") for x in self)
        return f"{mean} [{low}, {high}]" if np.isfinite(self.low) else mean

    def __str__(self) -> str:
        return format(self)


class Sample(NamedTuple):
    """The costs of a tuned configuration, one for each seed.

    Attributes:
        contenders: The number of configurations that tuning could have picked.
        noise: Their typical standard deviation over seeds.
        rounding: The difference that floating-point rounding alone could make to a cost.
        luck: A bound on how much too good tuning is expected to make its mean.
    """

    costs: np.ndarray
    contenders: int
    noise: float
    rounding: float
    luck: float


def require_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95; got {level}.")


def in_contention(costs: np.ndarray, chosen: np.ndarray, tail: float = _SCREEN) -> np.ndarray:
    """Which rows of finite `costs` a paired test cannot tell from the `chosen` costs."""
    seeds = len(chosen)
    if seeds == 1:
        return np.ones(len(costs), bool)
    gaps = costs - chosen
    return gaps.mean(axis=1) <= margin(deviation(gaps), seeds, tail)


def tuning_luck(close: np.ndarray, contenders: int) -> float:
    """The best of m means is expected to be at most √(2 ln m) standard errors too good.

    `close` are the costs of the contenders that finished. What a seed does to all of them alike
    favours none.
    """
    count, seeds = close.shape
    if seeds == 1:
        return np.inf
    if count > 1:
        close = (close - close.mean(axis=0)) * np.sqrt(count / (count - 1))
    return float(np.sqrt(2 * np.log(contenders) * np.mean(deviation(close) ** 2) / seeds))


def mean_interval(sample: Sample, level: float) -> Estimate:
    """The mean cost of one tuned configuration."""
    tail = (1 - level) / 2
    return _interval(sample.costs, sample.noise, sample.rounding, tail, tail / sample.contenders)


def gap_interval(leader: Sample, rival: Sample, tail: float) -> Estimate:
    """How much higher the rival's cost is. Each end is wrong with a chance of at most `tail`."""
    return _interval(
        rival.costs - leader.costs,
        np.hypot(leader.noise, rival.noise),
        leader.rounding + rival.rounding,
        tail / leader.contenders,
        tail / rival.contenders,
    )


class Lead(NamedTuple):
    """How far one optimizer is ahead of another in one condition, on a scale that all share.

    Attributes:
        gaps: One for each seed, divided by their root mean square. So their mean is near 1 for a
            clear lead, whatever the units of the metric.
        luck: How much of that mean the first optimizer may owe to tuning, and the second.
        noise: The standard deviation that the gaps would typically have.
    """

    gaps: np.ndarray
    luck: tuple[float, float] = (0, 0)
    noise: float = 0


def lead(first: Sample, second: Sample) -> Lead:
    gaps, rounding = second.costs - first.costs, first.rounding + second.rounding
    gaps -= gaps.clip(-rounding, rounding)
    if not (scale := np.sqrt(np.mean(gaps**2))) or len(gaps) == 1:
        return Lead(np.sign(gaps))
    noise = np.hypot(first.noise, second.noise)
    ahead, behind = (min(x.luck / scale, 2) for x in (first, second))
    return Lead(gaps / scale, (ahead, behind), noise / scale)


def forfeit(side: int, is_certain: bool, seeds: int) -> Lead:
    """A condition that goes to the first optimizer (1), the second (-1) or neither, by failure."""
    luck = (0, 0) if is_certain else (max(side, 0), max(-side, 0))
    return Lead(np.full(seeds, float(side)), luck)


def overall_interval(leads: list[Lead], tail: float) -> Estimate:
    """The mean lead over conditions.

    Conditions share their seeds, and so are not independent. The seeds are, so each seed's mean
    over the conditions is one observation. A few such means can agree by chance, so they are taken
    to vary at least as much as independent conditions would make them.
    """
    gaps, luck, noise = (np.array(part) for part in zip(*leads, strict=True))
    mean, seeds = float(gaps.mean()), gaps.shape[1]
    if seeds == 1:
        return Estimate(mean, np.nan, np.nan)
    each = np.where((spreads := deviation(gaps)) > 0, spreads, noise)
    spread = np.maximum(deviation(gaps.mean(axis=0)), np.linalg.norm(each) / len(each))
    below, above = margin(spread, seeds, tail) + luck.mean(axis=0)
    return Estimate(mean, max(mean - below, -1), min(mean + above, 1))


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
    below, above = margin(np.array(spread), len(values), np.array([low_tail, high_tail]))
    return Estimate(mean, float(mean - below - rounding), float(mean + above + rounding))


def margin(spread: np.ndarray, seeds: int, tail: float | np.ndarray) -> np.ndarray:
    from scipy.special import stdtrit

    return -stdtrit(max(seeds - 1, 1), tail) * spread / np.sqrt(seeds)
