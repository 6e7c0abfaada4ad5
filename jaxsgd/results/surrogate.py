"""A Gaussian process over hyperparameters, fitted to the ranks of their costs.

Ranks make it indifferent to the units of a metric, and give a run that diverged a place: the last.
"""

from typing import NamedTuple, Self

import numpy as np

_LENGTHS, _NOISES = (0.15, 0.3, 0.6, 1.2), (0.003, 0.03, 0.3)


class Surrogate(NamedTuple):
    """Points `x`, in coordinates whose ranges are about 1, and their normal scores `y`.

    Attributes:
        inverse: That of the points' covariance.
        misfit: The negative log-likelihood, up to a constant.
    """

    x: np.ndarray
    y: np.ndarray
    length: float
    inverse: np.ndarray
    misfit: float

    @classmethod
    def fit(cls, x: np.ndarray, costs: np.ndarray) -> Self:
        """The likeliest of a few length scales and noise levels. A cost may be infinite."""
        from scipy import linalg, special

        ordered = np.sort(costs)
        ranks = np.searchsorted(ordered, costs) + np.searchsorted(ordered, costs, "right")
        y, fits = special.ndtri(ranks / (2 * len(costs))), []
        for length in _LENGTHS:
            signal = _covariance(x, x, length)
            for noise in _NOISES:
                factor = linalg.cho_factor(signal + noise * np.eye(len(x)), check_finite=False)
                misfit = y @ linalg.cho_solve(factor, y) / 2 + np.log(factor[0].diagonal()).sum()
                fits.append((misfit, length, factor))
        misfit, length, factor = min(fits, key=lambda fit: fit[0])
        return cls(x, y, length, linalg.cho_solve(factor, np.eye(len(x))), misfit)

    def mean(self, points: np.ndarray) -> np.ndarray:
        return _covariance(points, self.x, self.length) @ (self.inverse @ self.y)

    def promising(self, points: np.ndarray, count: int, daring: float) -> list[int]:
        """The points with the lowest bounds, `daring` deviations below their means.

        Each is taken to have been tried before the next is chosen, so they spread out.
        """
        across = _covariance(points, self.x, self.length)
        weights = across @ self.inverse
        means, variances = weights @ self.y, 1 - np.sum(weights * across, axis=1)
        chosen, explained = list[int](), np.empty((0, len(points)))
        for _ in range(count):
            bounds = means - daring * np.sqrt(variances.clip(0))
            bounds[chosen] = np.inf
            chosen.append(k := int(bounds.argmin()))
            shared = _covariance(points, points[[k]], self.length)[:, 0] - weights @ across[k]
            shared = (shared - explained[:, k] @ explained) / np.sqrt(abs(variances[k]) + 1e-3)
            explained, variances = np.vstack([explained, shared]), variances - shared**2
        return chosen


def _covariance(a: np.ndarray, b: np.ndarray, length: float) -> np.ndarray:
    """Matérn's, with ν = 5/2."""
    squares = np.sum(a**2, axis=1)[:, None] + np.sum(b**2, axis=1) - 2 * a @ b.T
    distances = np.sqrt(5 * squares.clip(0)) / length
    return (1 + distances + distances**2 / 3) * np.exp(-distances)
