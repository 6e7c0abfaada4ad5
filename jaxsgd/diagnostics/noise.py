"""Measure the variance of gradients: of one example, and against the batch size."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax

from jaxsgd import theory
from jaxsgd.core.checks import as_count
from jaxsgd.core.trees import PyTree
from jaxsgd.diagnostics.draws import check_batching, draw, drawn_gradient, over_keys, sized
from jaxsgd.diagnostics.point import Meter, Point
from jaxsgd.diagnostics.report import Columns, Report
from jaxsgd.probes import fixed_rows
from jaxsgd.probes.moments import (
    NoExamples,
    chunk_size,
    example_moments,
    is_mean,
    moments,
    require_examples,
)
from jaxsgd.training.problem import Problem, declared
from jaxsgd.training.settings import MAX_BATCH_SIZE

_EXAMPLES = 4096
_SAMPLE = 64  # The rows on which to check that the loss is a mean.


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class GradientNoise(Report):
    """The result of `gradient_noise`.

    Attributes:
        variances: Each leaf's share of tr Σ, by its path.
        squared_norms: Each leaf's share of ‖∇R‖². An estimate of one near 0 may be negative.
        examples: The number of gradients behind them.
        exact: Whether those were all the rows, as opposed to random draws.
    """

    variances: dict[str, float]
    squared_norms: dict[str, float]
    examples: int
    exact: bool

    @property
    def variance(self) -> float:
        """tr Σ: the mean squared distance of an example's gradient from the full gradient."""
        return sum(self.variances.values())

    @property
    def squared_norm(self) -> float:
        """‖∇R‖²: the squared norm of the full gradient."""
        return sum(self.squared_norms.values())

    @property
    def noise_scale(self) -> float:
        """tr Σ/‖∇R‖²: the batch size at which a gradient's noise is as large as its signal."""
        return _noise_scale(self.variance, self.squared_norm)

    def _summary(self) -> str:
        if not (self.variance or self.squared_norm):
            return "Every example's gradient is 0."
        return (
            f"Noise scale {self.noise_scale:.4g}: the per-example variance is {self.variance:.4g} "
            f"and the squared gradient norm {self.squared_norm:.4g}, over {self.examples} "
            f"{'rows' if self.exact else 'draws'}."
        )

    def _columns(self) -> Columns:
        variances, norms = list(self.variances.values()), list(self.squared_norms.values())
        return {
            "leaf": list(self.variances),
            "variance": variances,
            "squared_norm": norms,
            "noise_scale": list(map(_noise_scale, variances, norms)),
        }


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class BatchVariance(Report):
    """The result of `batch_variance`, with one entry of each array for each batch size.

    If the loss is not a mean of one term for each row, `noise` is `None` and `predicted` is NaN.
    """

    batch_size: np.ndarray
    measured: np.ndarray
    standard_error: np.ndarray
    predicted: np.ndarray
    sampling: str
    noise: GradientNoise | None

    def _summary(self) -> str:
        subject = f"The variance of a batch gradient with sampling={self.sampling!r}"
        if self.noise is None:
            return f"{subject}. The loss is not a mean over rows, so no formula predicts it."
        return f"{subject}, predicted from a per-example variance of {self.noise.variance:.4g}."

    def _columns(self) -> Columns:
        names = "batch_size", "measured", "standard_error", "predicted"
        return {name: getattr(self, name) for name in names}


def gradient_noise(
    problem: Problem,
    params: PyTree = None,
    *,
    state: PyTree = None,
    draws: int = _EXAMPLES,
    seed: int = 0,
) -> GradientNoise:
    """The variance of per-example gradients, the norm of their mean, and the noise scale.

    Memory does not grow with the number of rows. Each row counts once, with a key of its own.
    A loss that is not a mean of one term for each row, such as one with batch statistics, has no
    per-example gradients and is refused. `batch_variance` measures its noise.

    Args:
        problem: What to measure.
        params: The parameters, or a `Run` to measure at its end. By default the initial ones.
        state: The model's state, which is held fixed. By default the initial one.
        draws: The number of examples to draw, if the data is not a table. A data function that
            declares `batch_size` is asked for one at a time. From any other, each whole batch
            counts as one example.
        seed: Decides the draws, the keys and the initial parameters.

    >>> import jaxsgd as sg
    >>> noise = gradient_noise(sg.problems.study_hours("simple"))
    >>> round(noise.variance, 4), round(noise.noise_scale, 4)
    (0.3097, 1.6273)
    """
    point = Point.of(problem, params, state, seed)
    return _gradient_noise(Meter(point.problem), point, as_draws(draws))


def batch_variance(
    problem: Problem,
    params: PyTree = None,
    *,
    batch_sizes: Sequence[int] | None = None,
    sampling: str = "reshuffle",
    state: PyTree = None,
    draws: int = 1000,
    seed: int = 0,
) -> BatchVariance:
    """Measure the variance of a batch gradient at each batch size, beside the formula for it.

    The batches are the loop's own, from random seeds and steps. The formula is tr Σ/m with
    replacement and for a data function, and `theory.reshuffled_variance` otherwise. Under
    `"fixed"` that holds only if the rows are in random order, so a gap shows that they are not.

    Args:
        batch_sizes: By default 1, 4, 16, 64 and 256, as far as there are rows.
        sampling: As for `train`.
        draws: The number of independent pairs of batches at each size.

    The other arguments are those of `gradient_noise`.

    >>> import jaxsgd as sg
    >>> problem = sg.problems.study_hours("simple")
    >>> found = batch_variance(problem, batch_sizes=[4], sampling="replacement")
    >>> found.predicted.round(4).tolist(), found.measured.round(2).tolist()
    ([0.0774], [0.08])
    """
    point, draws = Point.of(problem, params, state, seed), as_draws(draws)
    if batch_sizes is None:
        batch_sizes = [size for size in (1, 4, 16, 64, 256) if size <= (problem.rows or size)]
    sizes = [as_count("a batch size", m, MAX_BATCH_SIZE) for m in np.ravel(batch_sizes).tolist()]
    if not sizes:
        raise ValueError("batch_sizes is empty. Give one or more sizes, or leave it out.")
    check_batching(problem, sizes[0], sampling)
    meter, noise = Meter(point.problem), None
    with contextlib.suppress(NoExamples):
        noise = _gradient_noise(meter, point, max(_EXAMPLES, draws))
    samples = np.array([meter(_spreads, point, m, sampling, draws) for m in sizes], float)
    sampling = sampling if problem.rows else "replacement"
    if noise is None:
        predicted = np.full(len(sizes), np.nan)
    elif problem.rows and sampling != "replacement":
        predicted = theory.reshuffled_variance(noise.variance, sizes, problem.rows)
    else:
        predicted = theory.batch_variance(noise.variance, sizes)
    error = samples.std(axis=1, ddof=1) / math.sqrt(draws)
    return BatchVariance(np.array(sizes), samples.mean(axis=1), error, predicted, sampling, noise)


def as_draws(draws: int) -> int:
    if (draws := as_count("draws", draws)) < 2:
        raise ValueError("draws=1 shows no variance. Ask for 2 or more, and better hundreds.")
    return draws


def _gradient_noise(meter: Meter, point: Point, draws: int) -> GradientNoise:
    rows = point.problem.rows
    is_scaled, variances, norms = meter(_leaf_moments, point, None if rows else draws)
    if not is_scaled:
        raise NoExamples(
            "the loss is not a mean of one term for each row: it changes with their number, as a "
            "sum does. Divide it by the number of rows in the batch."
        )
    names = [f"params{jax.tree_util.keystr(p)}" for p, _ in jax.tree.leaves_with_path(point.params)]
    by_name = (dict(zip(names, map(float, x), strict=True)) for x in (variances, norms))
    return GradientNoise(next(by_name), next(by_name), rows or draws, bool(rows))


def _leaf_moments(point: Point, draws: int | None) -> tuple[Any, ...]:
    """Whether the loss is a mean, and each leaf's variance and squared norm.

    They are exact over a table, or else estimated from draws.
    """
    is_scaled: bool | jax.Array = True
    if draws is None or "batch_size" in declared(point.problem, "data"):
        several = sized(point, _SAMPLE)
        batch = fixed_rows(point.problem, _SAMPLE, draw(several, point.key, None, "replacement"))
        at = point.params, point.state, batch, point.key
        require_examples(point.problem, *at)
        is_scaled = is_mean(point.problem, *at) if point.problem.rows else True
    point = sized(point, 1)
    problem, params, state, key, _ = point
    if draws is None:
        found = example_moments(problem, params, state, problem.data, key)
    else:
        keys, most = jax.random.split(key, draws), chunk_size(params)
        found = moments(lambda key: drawn_gradient(point, key, None, "replacement"), keys, most)
    pairs = zip(jax.tree.leaves(found.mean), jax.tree.leaves(found.variances), strict=True)
    leaves = [found._replace(mean=mean, variances=variance) for mean, variance in pairs]
    values = (leaf.estimates() if draws else (leaf.variance, leaf.squared_norm) for leaf in leaves)
    return is_scaled, *zip(*values, strict=True)


def _spreads(point: Point, batch_size: int, sampling: str, draws: int) -> jax.Array:
    """Half the squared distance between two independent gradients, whose mean is the variance."""

    def spread(key: jax.Array) -> jax.Array:
        pair = jax.vmap(
            lambda key: drawn_gradient(point, key, batch_size, sampling, any_step=True)
        )(jax.random.split(key))
        return optax.tree.norm(jax.tree.map(lambda x: x[0] - x[1], pair), squared=True) / 2

    keys = jax.random.split(jax.random.fold_in(point.key, batch_size), draws)
    return over_keys(spread, keys, point, 2 * batch_size)


def _noise_scale(variance: float, squared_norm: float) -> float:
    if squared_norm <= 0:
        return math.inf if variance else 0.0
    return variance / squared_norm
