"""The slope of a function of one variable from central differences, with its uncertainty.

No one step suits every function: a long one meets curvature and kinks, and a short one meets
rounding. So the steps go down a ladder, and the rung that agrees best with its neighbours is kept.
Most slopes are confirmed by the two rungs where a smooth function does best, so those come first.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_RATIO = 4.0
_SAFETY = 4.0
_MOST_RUNGS = 48


class Slope(NamedTuple):
    """A central difference.

    Attributes:
        value: The estimate, which at a kink is the mean of the slopes on its two sides.
        uncertainty: A bound on its error from truncation and rounding.
        kink: The part of the gap between the two sides that curvature does not explain.
        negligible: A slope too small to matter beside the function's value and its variation.
    """

    value: float
    uncertainty: float
    kink: float
    negligible: float


def slope(
    line: Callable[[float], float],
    centre: float,
    *,
    scale: float,
    eps: float,
    expected: float,
    rtol: float,
) -> Slope:
    """Differentiate `line` at 0, where its value is `centre`.

    Args:
        line: The function.
        centre: `line(0)`.
        scale: The size of the parameters that the line moves. The steps span both it and 1.
        eps: The relative rounding error of the parameters and the values.
        expected: The slope that is being checked. The descent ends once it is confirmed.
        rtol: The relative error at which it counts as confirmed.
    """
    # Powers of two add to the parameters with little or no rounding.
    longest = 2.0 ** math.floor(math.log2(max(scale, 1) / 8))
    shortest = min(scale, 1) * eps ** (2 / 3)
    count = min(_MOST_RUNGS, max(4, math.ceil(math.log(longest / shortest, _RATIO))))
    likely = round(math.log(longest / eps ** (1 / 3), _RATIO) - math.log(scale, _RATIO))
    likely, room = min(max(likely, 0), count - 2), rtol * abs(expected)

    @functools.cache
    def rung(index: int) -> tuple[float, float, float]:
        step = longest / _RATIO**index
        return step, line(step) - centre, centre - line(-step)

    for indices in (range(likely, likely + 2), *map(range, range(3, count))):
        rungs = [*map(rung, indices)]
        # The estimate is one of these differences, so it cannot confirm a slope that none is near.
        if any(abs((right + left) / (2 * h) - expected) < room for h, right, left in rungs[:-1]):
            best = _best(rungs, centre, scale, eps, expected)
            if abs(best.value - expected) + best.uncertainty + best.kink < room:
                return best
    return _best([*map(rung, range(count))], centre, scale, eps, expected)


@np.errstate(all="ignore")
def _best(
    rungs: list[tuple[float, float, float]],
    centre: float,
    scale: float,
    eps: float,
    expected: float,
) -> Slope:
    """The most trustworthy rung. Each is a step, and the rise over it on the right and left."""
    steps, right, left = np.transpose(rungs)
    central, gap = (right + left) / (2 * steps), (right - left) / steps
    change = np.abs(np.diff(central))
    # Curvature's share of the gap shrinks with the step, and a kink's does not.
    kink = np.abs(gap[:-1] - _RATIO * gap[1:]) / (_RATIO - 1)
    # A function may round more coarsely than its dtype, as the shorter steps then show.
    seen = np.fmax.accumulate((change * steps[1:])[::-1])[::-1]
    # Rounding the parameters moves the value by the slope, and the slope by the curvature.
    moved = scale * (np.abs(central) + np.abs(gap))
    rounding = eps * (abs(centre) + np.abs(right) + np.abs(left) + moved) / steps
    # Two rungs may agree by chance, so every shorter step must too, as far as its noise allows.
    flat, rises = (right == 0) & (left == 0), np.abs([right, left])
    quantum = rises.min(where=rises > 0, initial=np.inf) if flat.any() else 0
    noise = rounding + (np.append(seen, seen[-1]) + _SAFETY * quantum) / steps
    drift = np.triu(np.fmax(np.abs(central - central[:-1, None]) - noise, 0)).max(axis=1)
    uncertainty = _SAFETY * (np.max([change, seen / steps[:-1], drift], axis=0) + rounding[1:])
    if expected and not flat.all():  # Steps too short to change the value prove nothing.
        uncertainty[flat[:-1]] = np.inf
    total = np.fmin(uncertainty + kink, np.inf)  # NaN becomes infinity.
    # Long steps over fine detail give small slopes with small errors, so prefer a sharp estimate.
    relative = np.fmin(total / np.abs(central[:-1]), np.inf)
    rung = relative.argmin() if relative.min() < 0.01 else total.argmin()
    if np.isinf(total[rung]):
        return Slope(math.nan, math.inf, 0.0, 0.0)
    rise = abs(right[0]) + abs(left[0])
    variation = rise / steps[0] if math.isfinite(rise) else 0.0
    negligible = 1e-4 * variation + 1e3 * eps * abs(centre) / max(scale, 1)
    return Slope(*map(float, (central[rung], uncertainty[rung], kink[rung], negligible)))
