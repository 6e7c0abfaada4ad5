"""The slope of a function of one variable from central differences, with its uncertainty.

No one step suits every function: a long one meets curvature and kinks, and a short one meets
rounding. So the steps go down a ladder, and the rung that agrees best with its neighbours is kept.
"""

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
    rungs = []
    for step in longest / _RATIO ** np.arange(count):
        rungs.append((step, line(step) - centre, centre - line(-step)))
        if len(rungs) >= 3:
            best = _best(rungs, centre, scale, eps, expected)
            if abs(best.value - expected) + best.uncertainty + best.kink < rtol * abs(expected):
                break
    return best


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
    total = np.nan_to_num(uncertainty + kink, nan=np.inf, posinf=np.inf)
    # Long steps over fine detail give small slopes with small errors, so prefer a sharp estimate.
    relative = np.nan_to_num(total / np.abs(central[:-1]), nan=np.inf, posinf=np.inf)
    rung = relative.argmin() if relative.min() < 0.01 else total.argmin()
    if np.isinf(total[rung]):
        return Slope(math.nan, math.inf, 0.0, 0.0)
    variation = np.nan_to_num(abs(right[0]) + abs(left[0]), posinf=0) / steps[0]
    negligible = 1e-4 * variation + 1e3 * eps * abs(centre) / max(scale, 1)
    return Slope(*map(float, (central[rung], uncertainty[rung], kink[rung], negligible)))
