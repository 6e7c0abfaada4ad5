"""What `train` returns."""

import dataclasses
from typing import Any

import jax
import optax

from jaxsgd.core.trees import PyTree, has_tracer
from jaxsgd.training.monitors import Best
from jaxsgd.training.problem import Problem
from jaxsgd.training.settings import Settings
from jaxsgd.training.step import Carry


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Run:
    """One run, as a pytree: what `train`, `resume` and `Result.run` return.

    Attributes:
        params: The final parameters: the ones that the last record evaluated.
        state: The model's final state, or `None`.
        diverged: Whether the run ended with a loss that has blown up, or with NaN or infinity.
        history: `step`, `train_loss`, and each metric and probe, with one row for each record.
        best: With `keep_best`, the `params`, `state`, `step` and `value` of the best record.
        stopped_at: With `stop`, the step at which it fired, or -1. Later records repeat that one.
        steps: The length of the run.
        seed: Its seed.
        flops: The mean floating-point operations of a step. It is 0 under `jit`, `vmap` and `grad`.
    """

    params: PyTree
    state: PyTree
    diverged: jax.Array
    history: dict[str, jax.Array]
    best: Best | None
    stopped_at: jax.Array | None
    seed: jax.Array
    flops: jax.Array
    # The rest is for `resume`. A run that kept no parameters has no carry.
    carry: Carry | None
    settings: Settings = dataclasses.field(metadata={"static": True})
    steps: int = dataclasses.field(metadata={"static": True})
    swept: tuple[tuple[str, Any], ...] = dataclasses.field(default=(), metadata={"static": True})

    @property
    def opt_state(self) -> optax.OptState:
        """The optimizer's final state."""
        return require_carry(self).opt_state

    def __repr__(self) -> str:
        if not isinstance(self.diverged, jax.Array) or has_tracer(self) or self.diverged.shape:
            return f"Run({self.steps} steps, history of {', '.join(self.history)})"
        scalars = {name: x for name, x in self.history.items() if x.ndim == 1 and name != "step"}
        last = ", ".join(f"{name}={values[-1].item():.4g}" for name, values in scalars.items())
        length = f"{self.steps} steps"
        if has_stopped(self):
            length = f"stopped at step {self.stopped_at} of {self.steps}"
        return f"Run({length}, {'diverged, ' if self.diverged else ''}{last})"


def has_stopped(run: Run) -> bool:
    """Whether `stop` is known to have ended a single run. Under a transformation it is not."""
    at = run.stopped_at
    return at is not None and not has_tracer(at) and int(at) >= 0


def swept_values(run: Run, problem: Problem) -> dict[str, Any]:
    """What a sweep gave the run's problem, apart from what the user has bound in this one."""
    unbound = problem.accepts - {*problem.hyperparams, "batch_size"} if run.swept else ()
    return {name: value for name, value in run.swept if name in unbound}


def require_params(run: Run) -> PyTree:
    if run.params is None:
        raise ValueError("this run has no parameters, since its sweep had keep_params=False.")
    return run.params


def require_carry(run: Run) -> Carry:
    if run.carry is None:
        raise ValueError(
            "this run has no optimizer state, since its sweep had keep_params=False or its store "
            "is of format 1. Train it again to go on from it."
        )
    return run.carry


class OutOfData(ValueError):
    """A loader ended before the run did. `run` holds the steps that were taken."""

    def __init__(self, run: Run) -> None:
        super().__init__(
            f"the data ran out after {run.steps} steps. Ask for fewer, or pass an iterable that "
            "can be read again. This error's `run` attribute holds the run so far."
        )
        self.run = run
