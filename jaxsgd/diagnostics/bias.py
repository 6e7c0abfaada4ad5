"""Test whether the mean batch gradient is the full gradient."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsgd.core.chunks import in_chunks
from jaxsgd.core.tracing import apply
from jaxsgd.core.trees import PyTree
from jaxsgd.diagnostics.draws import check_batching, drawn_gradient, over_keys, sized
from jaxsgd.diagnostics.noise import as_draws
from jaxsgd.diagnostics.point import Meter, Point
from jaxsgd.diagnostics.report import Columns, Report
from jaxsgd.probes.moments import batch_gradient, chunk_size, moments
from jaxsgd.training.problem import Problem, declared

_LARGE = 16  # The reference's batches are this many times as large as those under test.
_REFERENCE_ROWS = 4096
_REFERENCE_DRAWS = 64


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Unbiasedness(Report):
    """The result of `check_unbiasedness`.

    Attributes:
        bias: The mean batch gradient less the full gradient, along the most suspect direction.
        standard_error: The sampling and rounding error of `bias`.
        gradient_norm: The norm of the full gradient, for scale.
        p_value: The chance of so large a `bias` from an unbiased gradient.
        significance: The `p_value` below which the test fails.
    """

    bias: float
    standard_error: float
    gradient_norm: float
    p_value: float
    significance: float

    @property
    def ok(self) -> bool:
        """Whether the gradients were finite and showed no bias."""
        return self.p_value >= self.significance

    def __bool__(self) -> bool:
        return self.ok

    def _summary(self) -> str:
        if math.isnan(self.p_value):
            return "Failed: some gradients are NaN or infinite."
        if self.ok:
            return "Passed: the mean batch gradient is the full gradient, within sampling error."
        return (
            "Failed: the batch gradient is biased. The usual causes are a loss that is not a mean "
            "over rows, statistics of the batch, clipping, and rows in a fixed order."
        )

    def _columns(self) -> Columns:
        return {name: [value] for name, value in dataclasses.asdict(self).items()}


def check_unbiasedness(
    problem: Problem,
    params: PyTree = None,
    *,
    batch_size: int = 1,
    sampling: str = "reshuffle",
    transform: Callable[[PyTree], PyTree] | None = None,
    state: PyTree = None,
    draws: int = 1000,
    significance: float = 1e-3,
    seed: int = 0,
) -> Unbiasedness:
    """Test whether a step's batch gradient, averaged over seeds, is the full gradient.

    One set of batches finds the direction in which their mean is furthest off, and a t-test on a
    second set asks whether it is off along that direction. So it takes one test, with no
    correction, however many parameters there are.

    Args:
        batch_size: As for `train`. For a data function, batches 16 times as large stand in for
            the full data.
        sampling: As for `train`. Under `"fixed"` every seed has the same batch, which is biased.
        transform: A function of each batch gradient whose result is tested, such as clipping.
        draws: The number of batches in each set.
        significance: The chance that an unbiased gradient fails.

    The other arguments are those of `gradient_noise`.

    >>> import jaxsgd as sg
    >>> problem = sg.problems.study_hours("simple")
    >>> check_unbiasedness(problem, batch_size=4).ok
    True
    >>> check_unbiasedness(problem, batch_size=4, sampling="fixed").ok
    False
    """
    from scipy.special import stdtr

    point, draws = Point.of(problem, params, state, seed), as_draws(draws)
    size = check_batching(problem, batch_size, sampling)
    if not 0 < significance < 1:
        raise ValueError(f"significance must be between 0 and 1, got {significance!r}.")
    meter = Meter(point.problem)
    handle = None if transform is None else meter.tracing.refer_to_object("<transform>", transform)
    *sets, norm, rounding = meter(_projections, point, size, sampling, handle, draws)
    batches, full = (np.asarray(values, float) for values in sets)
    with np.errstate(invalid="ignore"):
        bias = float(batches.mean() - full.mean())
        variance = sum(x.var(ddof=1) / len(x) for x in (batches, full) if len(x) > 1)
    error = math.sqrt(variance + float(rounding) ** 2)
    freedom = min(len(x) for x in (batches, full) if len(x) > 1) - 1
    p_value = float(stdtr(freedom, -bias / error)) if error else 1.0
    return Unbiasedness(bias, error, float(norm), p_value, significance)


def _projections(
    point: Point,
    batch_size: int,
    sampling: str,
    transform: Callable[[PyTree], PyTree] | None,
    draws: int,
) -> tuple[jax.Array, ...]:
    """Batch and full gradients along the suspect direction, the full norm, and the rounding."""
    problem = point.problem
    large = max(_LARGE * batch_size, _REFERENCE_ROWS if problem.rows else 0)
    is_random = not problem.rows or "key" in declared(problem, "loss")
    counts, rows = (draws, _REFERENCE_DRAWS if is_random else 1), (batch_size, large)

    def sampled(key: jax.Array) -> PyTree:
        grads = drawn_gradient(point, key, batch_size, sampling)
        return apply(transform, grads) if transform else grads

    sources: list[Callable[..., PyTree]] = [sampled, functools.partial(_reference, point, large)]
    keys = iter(jax.random.split(point.key, 4))
    pilot, full = (
        moments(source, jax.random.split(next(keys), count), chunk_size(point.params, size))
        for source, count, size in zip(sources, counts, rows, strict=True)
    )
    gap = optax.tree.sub(pilot.mean, full.mean)
    length = optax.tree.norm(gap)
    direction = optax.tree.scale(1 / jnp.where(length > 0, length, 1), gap)

    def along(source: Callable[[jax.Array], PyTree], key: jax.Array) -> jax.Array:
        return optax.tree.vdot(direction, source(key)).real

    projections = [
        over_keys(
            functools.partial(along, source), jax.random.split(next(keys), count), point, size
        )
        if count > 1
        else optax.tree.vdot(direction, full.mean).real[None]  # An exact gradient is known by now.
        for source, count, size in zip(sources, counts, rows, strict=True)
    ]
    eps = max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(point.params))
    typical = jnp.sqrt(pilot.variance + pilot.squared_norm)
    if problem.rows and batch_size >= problem.rows:  # Whole epochs hide the size of their terms.
        typical += optax.tree.norm(drawn_gradient(point, point.key, 1, sampling))
    return *projections, jnp.sqrt(full.squared_norm), 4 * eps * typical


def _reference(point: Point, size: int, key: jax.Array) -> PyTree:
    """The gradient over all rows, `size` at a time, or else that of a fresh batch of `size`."""
    if not (rows := point.problem.rows):
        return drawn_gradient(point, key, size, "replacement")
    problem = sized(point, rows).problem
    gradient = functools.partial(batch_gradient, problem, point.params, point.state, key=key)
    return in_chunks(gradient, problem.data, size, name="the full gradient")
