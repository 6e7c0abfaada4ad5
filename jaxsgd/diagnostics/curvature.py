"""The sharpness of a problem at a point, and the learning rates that it allows."""

import dataclasses
import math

import jax

from jaxsgd import theory
from jaxsgd.core.checks import as_count
from jaxsgd.core.trees import PyTree
from jaxsgd.diagnostics.point import Meter, Point
from jaxsgd.diagnostics.report import Columns, Report
from jaxsgd.probes.lanczos import Eigenvalue, hessian_sharpness
from jaxsgd.training.problem import Problem, draws_batches
from jaxsgd.training.run import Run


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Sharpness(Report):
    """The largest eigenvalue of the Hessian.

    Attributes:
        value: The estimate, which approaches the eigenvalue from below.
        residual: Some eigenvalue lies within this distance of `value`.
        converged: Whether the residual met the tolerance.
        iterations: The Hessian-vector products that were spent.
        momentum: The β for which the table gives its rates.
    """

    value: float
    residual: float
    converged: bool
    iterations: int
    momentum: float

    def stable_rate(self, method: str = "gd", momentum: float | None = None) -> float:
        """The largest learning rate at which `method` is stable at this curvature.

        `method` is `"gd"`, `"heavy_ball"` (`sgd` with momentum), `"nesterov"` (`nag`) or
        `"averaged"` (`momentum`). With no positive curvature there is no limit.
        """
        limit = theory.stability_limit(method, self.momentum if momentum is None else momentum)
        return math.inf if self.value <= 0 else float(limit) / self.value

    def _summary(self) -> str:
        if not math.isfinite(self.value):
            return "The Hessian is not finite here. Check the parameters and the data for NaN."
        if not self.converged:
            return (
                f"Sharpness at least {self.value:.4g}: not converged in {self.iterations} "
                f"iterations (residual {self.residual:.2g}), so these rates may be too large."
            )
        return f"Sharpness {self.value:.4g}, converged in {self.iterations} iterations."

    def _columns(self) -> Columns:
        return {
            "method": theory.METHODS,
            "momentum": [0.0 if method == "gd" else self.momentum for method in theory.METHODS],
            "stable_rate": [self.stable_rate(method) for method in theory.METHODS],
        }


def sharpness(
    problem: Problem,
    params: PyTree | Run = None,
    *,
    state: PyTree = None,
    seed: int = 0,
    momentum: float = 0.9,
    iterations: int = 100,
    tolerance: float = 1e-4,
    chunk_size: int = 1024,
) -> Sharpness:
    """The largest eigenvalue of the Hessian of the training loss, and the stable learning rates.

    It is the largest, not the largest in size: at a saddle the two can differ. Memory holds a few
    copies of the parameters and one chunk of rows. A data function is measured on one batch.

    Args:
        problem: Whose loss to measure.
        params: Parameters, or a `Run` for its final ones. By default those that `seed` starts at.
        state: The model's state, which is held fixed. By default the run's, or the initial one.
        seed: Decides the default parameters, the loss's key and a data function's batch.
        momentum: The β for the table of stable rates.
        iterations: The most Hessian-vector products to spend.
        tolerance: The relative residual that counts as converged.
        chunk_size: The rows to differentiate at once. It does not change the result.

    >>> import jaxsgd as sg
    >>> report = sharpness(sg.problems.quadratic([1.0, 4.0]))
    >>> round(report.value, 4), round(report.stable_rate("heavy_ball", 0.9), 4)
    (4.0, 0.95)
    """
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance must lie between 0 and 1, such as 1e-4; got {tolerance}.")
    theory.stability_limit("heavy_ball", momentum)  # Refuses a bad momentum before the work.
    point = Point.of(problem, params, state, seed)
    sizes = as_count("iterations", iterations), as_count("chunk_size", chunk_size)
    top = Meter(point.problem)(_measure, point, float(tolerance), *sizes)
    value, residual, converged, spent = (part.item() for part in top)
    return Sharpness(value, residual, converged, spent, momentum)


def _measure(point: Point, tolerance: jax.Array, iterations: int, chunk_size: int) -> Eigenvalue:
    problem, params, state, key, step = point
    data_key, key = jax.random.split(key)
    batch = problem.draw(data_key, step) if draws_batches(problem) else problem.data
    return hessian_sharpness(
        problem,
        params,
        state,
        batch,
        key,
        tolerance=tolerance,
        iterations=iterations,
        chunk_size=chunk_size,
    )
