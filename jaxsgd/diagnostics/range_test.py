"""The learning-rate range test (Smith, 2017): one short run at a rate that keeps rising."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxsgd.api import train
from jaxsgd.core.checks import as_count
from jaxsgd.core.trees import PyTree
from jaxsgd.diagnostics.draws import check_batching
from jaxsgd.diagnostics.point import Meter
from jaxsgd.diagnostics.report import Columns, Report
from jaxsgd.diagnostics.series import jitter, running_median
from jaxsgd.optimizers import sgd
from jaxsgd.probes import Snapshot, fixed_rows
from jaxsgd.spaces import Factory
from jaxsgd.training.optimizer import as_optimizer, with_eval_params
from jaxsgd.training.problem import Problem, with_batch_size
from jaxsgd.training.records import Record

_ROWS = 512
_WINDOW = 9
_MARGIN = 10  # The loss turns up only some steps after the rate has become too large.


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class RangeTest(Report):
    """The loss against a rising learning rate.

    Attributes:
        learning_rates: The rate of each step.
        losses: The loss after each step.
        smoothed: Its running median, which is infinite where the loss is not finite.
        initial_loss: The loss before the first step.
        turning_rate: The rate at which the smoothed loss is lowest; NaN if it never fell.
        suggestion: A tenth of `turning_rate`.
        bracketed: Whether the loss fell, and stopped falling before the end of the range.
    """

    learning_rates: np.ndarray
    losses: np.ndarray
    smoothed: np.ndarray
    initial_loss: float
    turning_rate: float
    suggestion: float
    bracketed: bool

    def _summary(self) -> str:
        low, high = self.learning_rates[[0, -1]]
        if math.isnan(self.suggestion):
            return (
                f"No rate from {low:.3g} to {high:.3g} lowered the loss from "
                f"{self.initial_loss:.4g}. Widen the range, and try check_gradient."
            )
        ending = "." if self.bracketed else ", the end of the range: raise `high` to find the turn."
        return (
            f"Suggested learning rate: {self.suggestion:.3g}. The loss fell from "
            f"{self.initial_loss:.4g} to {self.smoothed.min():.4g} at a rate of "
            f"{self.turning_rate:.3g}{ending}"
        )

    def __repr__(self) -> str:
        return self._summary()  # The first rows of the table are rates too small to matter.

    def _columns(self) -> Columns:
        return {
            "learning_rate": self.learning_rates,
            "loss": self.losses,
            "smoothed": self.smoothed,
        }


def range_test(
    problem: Problem,
    factory: Factory = sgd,
    *,
    low: float = 1e-6,
    high: float = 1e2,
    steps: int = 300,
    **options: Any,
) -> RangeTest:
    """Raise the learning rate geometrically during one run, and suggest a rate from the loss.

    The loss is measured on 512 fixed rows, so that a lucky batch cannot pass for a good rate.
    Streamed data is measured on each step's batch. The suggestion is the centre for a sweep, not
    a substitute for one.

    Args:
        problem: What to optimize.
        factory: Makes the optimizer from a schedule, passed as `learning_rate`. Fix its other
            arguments with `functools.partial`.
        low: The first rate.
        high: The last rate.
        steps: The length of the run.
        **options: Options of `train`, such as `batch_size` and `seed`.

    >>> problem = Problem(lambda key: 1.0, lambda x, batch: 50 * x**2)  # Stable below 0.02.
    >>> 0.0005 < range_test(problem).suggestion < 0.02
    True
    """
    if not callable(factory):
        raise TypeError(
            f"factory is a {type(factory).__name__}, but must be a function of learning_rate. Pass "
            "jaxsgd.adam, not jaxsgd.adam(1e-3)."
        )
    if not 0 < low < high < math.inf:
        raise ValueError(f"the rates need 0 < low < high < inf, got low={low} and high={high}.")
    if (steps := as_count("steps", steps)) < 3 * _WINDOW:
        raise ValueError(f"a range test needs at least {3 * _WINDOW} steps, got {steps}.")
    if taken := sorted(options.keys() & {"epochs", "record_every", "record_at", "probes", "stop"}):
        raise TypeError(f"range_test decides {', '.join(taken)} itself. Set its length by steps.")
    problem = with_batch_size(problem, check_batching(problem, options.get("batch_size"), "fixed"))
    # The problem's own sets would be evaluated at every step, for nothing.
    sets = {"fixed": Meter(problem)(fixed_rows, problem, _ROWS)} if problem.rows else {}
    problem = dataclasses.replace(problem, eval_data=sets, evaluate=_training_loss(problem))
    optimizer = _ramped(factory, math.log(low), math.log(high / low) / (steps - 1))
    probes = [] if sets else [_batch_loss]
    with jax.default_matmul_precision("highest"):
        run = train(problem, optimizer, steps=steps, record_every=1, probes=probes, **options)
    return _read(np.geomspace(low, high, steps), np.asarray(run.history["fixed_loss"], float))


def _ramped(factory: Factory, log_low: float, growth: float) -> optax.GradientTransformation:
    """The factory's optimizer, with a rate that follows the steps of the run.

    The optimizer's own count may not: under `optax.MultiSteps` it moves only now and then.
    """

    def at(
        log_low: ArrayLike, growth: ArrayLike, step: ArrayLike
    ) -> optax.GradientTransformationExtraArgs:
        return as_optimizer(factory(learning_rate=lambda _: jnp.exp(log_low + growth * step)))

    def init(log_low: ArrayLike, growth: ArrayLike, params: PyTree) -> optax.OptState:
        return jnp.int32(0), at(log_low, growth, 0).init(params)

    def update(
        log_low: ArrayLike,
        growth: ArrayLike,
        grads: PyTree,
        state: tuple[jax.Array, optax.OptState],
        *args: object,
        **kw: object,
    ) -> tuple[PyTree, optax.OptState]:
        updates, inner = at(log_low, growth, state[0]).update(grads, state[1], *args, **kw)
        return updates, (state[0] + 1, inner)

    # As a pytree of the two numbers, it compiles once for every range.
    ramped = optax.GradientTransformationExtraArgs(
        *(Partial(f, log_low, growth) for f in (init, update))
    )
    if eval_params := getattr(at(log_low, growth, 0), "eval_params", None):
        return with_eval_params(ramped, lambda state, params: eval_params(state[1], params))
    return ramped


def _training_loss(problem: Problem) -> Callable[..., Record]:
    """An `evaluate` that gives the loss as training sees it, with its dropout and penalties."""

    def evaluate(params: PyTree, state: PyTree, batch: PyTree, key: jax.Array) -> Record:
        return {"loss": problem.objective(params, state, batch, key)[0]}

    return evaluate if problem.has_state else lambda p, batch, key: evaluate(p, None, batch, key)


def _batch_loss(snapshot: Snapshot) -> Record:
    return {"fixed_loss": snapshot.loss}


def _read(rates: np.ndarray, losses: np.ndarray) -> RangeTest:
    initial, losses = float(losses[0]), losses[1:]
    if not math.isfinite(initial):
        raise ValueError(f"the loss is {initial} before any step. Check the data and `init`.")
    smoothed = running_median(np.where(np.isfinite(losses), losses, np.inf), _WINDOW)
    lowest = int(smoothed.argmin())
    # The first rates hardly move the parameters, so what moves the loss there is noise.
    quiet = np.append(initial, losses[: min(max(lowest, 3 * _WINDOW), len(losses) // 4)])
    quiet = quiet[np.isfinite(quiet)]
    noise = jitter(quiet) + 1e-6 * abs(initial)
    start = min(np.median(quiet[:_WINDOW]), initial + 3 * noise)  # Not a level that blew up.
    fell = start - smoothed[lowest] > 3 * noise
    turn = float(rates[lowest]) if fell else math.nan
    bracketed = bool(fell and lowest < len(rates) - _WINDOW)
    return RangeTest(rates, losses, smoothed, initial, turn, turn / _MARGIN, bracketed)
