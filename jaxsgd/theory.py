"""Closed forms for SGD, to draw over measurements and to test against.

They are plain NumPy in float64, and their numeric arguments broadcast. In the formulas η is the
learning rate, β the momentum, h a curvature, m the batch size and n the number of rows.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

METHODS = ("gd", "heavy_ball", "nesterov", "averaged")

Floats = np.float64 | np.ndarray  # A scalar if every argument is one.


class Tuning(NamedTuple):
    """The best settings on a quadratic, and the factor by which each step shrinks the error."""

    learning_rate: Floats
    momentum: Floats
    contraction: Floats


def stability_limit(method: str = "gd", momentum: ArrayLike = 0.0) -> Floats:
    """The value of ηh above which `method` diverges on a quadratic.

    It is 2 for `"gd"`, which has no momentum; 2 + 2β for `"heavy_ball"`; (2 + 2β)/(1 + 2β) for
    `"nesterov"`; and 2(1 + β)/(1 − β) for `"averaged"`.

    >>> [round(float(stability_limit(method, 0.9)), 3) for method in METHODS]
    [2.0, 3.8, 1.357, 38.0]
    """
    _require_one_of("method", method, METHODS)
    beta = _momentum(momentum)
    divisor = {"gd": 1 + beta, "heavy_ball": 1, "nesterov": 1 + 2 * beta, "averaged": 1 - beta}
    return 2 * (1 + beta) / divisor[method]


def batch_variance(
    variance: ArrayLike, batch_size: ArrayLike, rows: ArrayLike | None = None
) -> Any:
    """The variance of a batch gradient, given the variance tr Σ of one example's.

    It is tr Σ/m with replacement, and (n − m)/(n − 1) times that for distinct rows out of `rows`.

    >>> float(batch_variance(6.0, 2)), float(batch_variance(6.0, 2, rows=5))
    (3.0, 2.25)
    """
    m = _positive("batch_size", batch_size)
    if rows is None:
        return np.asarray(variance, float) / m
    n = _positive("rows", rows)
    if np.any(m > n):
        raise ValueError(
            f"a batch of {batch_size!r} distinct rows cannot be drawn from {rows!r}. Leave rows "
            "out to draw with replacement, or see reshuffled_variance."
        )
    return np.asarray(variance, float) / m * (n - m) / np.maximum(n - 1, 1)


def reshuffled_variance(variance: ArrayLike, batch_size: ArrayLike, rows: ArrayLike) -> Any:
    """The variance of a batch gradient under `sampling="reshuffle"`, averaged over the steps.

    Where m divides n it equals `batch_variance` for distinct rows. Otherwise some batches span two
    epochs and may hold a row twice, which adds a little.

    >>> float(reshuffled_variance(6.0, 2, 4)), round(float(reshuffled_variance(6.0, 2, 5)), 6)
    (2.0, 2.4)
    """
    m = _positive("batch_size", batch_size).astype(np.int64)
    n = _positive("rows", rows).astype(np.int64)
    # The sum of k distinct rows has the variance tr Σ k(n − k)/(n − 1), and a whole epoch has none.
    # Batches start at each multiple of gcd(m, n) equally often. Averaging the two partial epochs
    # of a batch over those starts gives a cubic in k = min(m, n).
    k, stride = np.minimum(m, n).astype(float), np.gcd(m, n).astype(float)
    spread = k * (n - k) + k * (k**2 - stride**2) / (3 * n)
    return np.asarray(variance, float) * spread / (np.maximum(n - 1, 1) * m.astype(float) ** 2)


def noise_floor(
    learning_rate: ArrayLike,
    *,
    curvature: ArrayLike = 1.0,
    noise: ArrayLike = 1.0,
    batch_size: ArrayLike = 1,
    momentum: ArrayLike = 0.0,
) -> Floats:
    """The stationary E θ² of heavy ball on hθ²/2, when the gradient's noise has the variance c/m.

    It is (1 + β)ηc / (mh(1 − β)(2 + 2β − ηh)), and infinite from the stability limit on. For
    averaged momentum, pass η(1 − β) as the rate.

    >>> noise_floor(0.1, momentum=[0.0, 0.9]).round(6).tolist()
    [0.052632, 0.513514]
    """
    eta, h = _positive("learning_rate", learning_rate), _positive("curvature", curvature)
    beta, spread = _momentum(momentum), batch_variance(noise, batch_size)
    margin = stability_limit("heavy_ball", beta) - eta * h
    floor = (1 + beta) * eta * spread / (h * (1 - beta) * np.where(margin > 0, margin, 1))
    return np.where(margin > 0, floor, np.inf)[()]


def optimal_tuning(method: str, smallest: ArrayLike, largest: ArrayLike) -> Tuning:
    """The fastest settings of `"gd"` or `"heavy_ball"` for curvatures in the given range.

    With κ = largest/smallest, the error shrinks by (κ − 1)/(κ + 1) in each step of gradient
    descent, and in the long run by (√κ − 1)/(√κ + 1) with heavy ball.

    >>> [round(float(value), 7) for value in optimal_tuning("heavy_ball", 1, 100)]
    [0.0330579, 0.6694215, 0.8181818]
    """
    _require_one_of("method", method, METHODS[:2])
    low, high = _positive("smallest", smallest), _positive("largest", largest)
    if np.any(low > high):
        raise ValueError(f"smallest={smallest!r} is above largest={largest!r}. Swap them.")
    if method == "gd":
        return Tuning(2 / (low + high), 0 * (low + high), (high - low) / (high + low))
    low, high = np.sqrt(low), np.sqrt(high)
    contraction = (high - low) / (high + low)
    return Tuning(4 / (low + high) ** 2, contraction**2, contraction)


def descent_path(learning_rates: ArrayLike, curvature: ArrayLike = 1.0) -> np.ndarray:
    """θ_t/θ_0 = Π(1 − η_s h) for gradient descent on hθ²/2, from step 0 on.

    The steps are on the last axis. If the rates have a finite sum, the path stalls above 0.

    >>> round(float(descent_path(0.1 * 0.95 ** np.arange(1000))[-1]), 6)
    0.128251
    """
    factors = 1 - np.asarray(learning_rates, float) * np.asarray(curvature, float)[..., None]
    return np.cumulative_prod(factors, axis=-1, include_initial=True)


def steps_to_target(
    batch_size: ArrayLike, critical_batch_size: ArrayLike, fewest_steps: ArrayLike = 1.0
) -> Floats:
    """The steps that a tuned run needs: S(1 + B/m), which falls as 1/m below B and then levels off.

    The gradient noise scale tr Σ/‖∇R‖² is an estimate of the critical batch size B.

    >>> steps_to_target([1, 8, 64], critical_batch_size=8, fewest_steps=100).tolist()
    [900.0, 200.0, 112.5]
    """
    ratio = np.asarray(critical_batch_size, float) / _positive("batch_size", batch_size)
    return np.asarray(fewest_steps, float) * (1 + ratio)


def _momentum(value: ArrayLike) -> np.ndarray:
    beta = np.asarray(value, float)
    if not np.all((beta >= 0) & (beta < 1)):
        raise ValueError(f"momentum must be from 0 to below 1, got {value!r}.")
    return beta


def _positive(name: str, value: ArrayLike) -> np.ndarray:
    array = np.asarray(value, float)
    if not np.all(array > 0):
        raise ValueError(f"{name} must be above 0, got {value!r}.")
    return array


def _require_one_of(name: str, value: str, known: tuple[str, ...]) -> None:
    if value not in known:
        raise ValueError(f"{name} must be one of {known}, got {value!r}.")
