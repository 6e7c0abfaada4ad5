"""Train one model."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsgd.core.tracing import Tracing
from jaxsgd.training.data import PyTree, is_loader
from jaxsgd.training.driver import drive
from jaxsgd.training.loader import Loader
from jaxsgd.training.loop import advance
from jaxsgd.training.monitors import Best
from jaxsgd.training.optimizer import Optimizer, as_optimizer
from jaxsgd.training.problem import Problem, require_evaluation, with_batch_size, with_handles
from jaxsgd.training.records import Record, outcome, settle, with_probe_handles
from jaxsgd.training.rollout import rollout
from jaxsgd.training.sampling import Stream, as_seed, stream_key
from jaxsgd.training.settings import Settings, as_count, count_steps, resolve
from jaxsgd.training.step import Carry, Trial, begin
from jaxsgd.training.timeline import EqualLegs, record_steps


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Run:
    """The result of `train`, as a pytree.

    Attributes:
        params: The final parameters: the ones that the last record evaluated.
        state: The model's final state, or `None`.
        diverged: Whether the run ended with a loss that has blown up, or with NaN or infinity.
        history: `step`, `train_loss`, and each metric and probe, with one row for each record.
        best: With `keep_best`, the `params`, `state`, `step` and `value` of the best record.
        stopped_at: With `stop`, the step at which it fired, or -1. Later records repeat that one.
    """

    params: PyTree
    state: PyTree
    diverged: jax.Array
    history: dict[str, jax.Array]
    best: Best | None
    stopped_at: jax.Array | None
    seed: jax.Array
    carry: Carry
    settings: Settings = dataclasses.field(metadata={"static": True})
    steps: int = dataclasses.field(metadata={"static": True})

    @property
    def opt_state(self) -> optax.OptState:
        """The optimizer's final state."""
        return self.carry.opt_state

    def __repr__(self) -> str:
        if not isinstance(self.diverged, jax.Array) or _has_tracer(self) or self.diverged.shape:
            return f"Run({self.steps} steps, history of {', '.join(self.history)})"
        scalars = {name: x for name, x in self.history.items() if x.ndim == 1 and name != "step"}
        last = ", ".join(f"{name}={values[-1].item():.4g}" for name, values in scalars.items())
        return f"Run({self.steps} steps, {'diverged, ' if self.diverged else ''}{last})"


class OutOfData(ValueError):
    """A loader ended before the run did. `run` holds the steps that were taken."""

    def __init__(self, run: Run) -> None:
        super().__init__(
            f"the data ran out after {run.steps} steps. Ask for fewer, or pass an iterable that "
            "can be read again. This error's `run` attribute holds the run so far."
        )
        self.run = run


def train(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    sampling: str = "reshuffle",
    seed: int | jax.Array = 0,
    record_every: int | None = None,
    probes: Sequence[Callable[..., Any]] = (),
    **options: Any,
) -> Run:
    """Train one model. The function is pure: it works under `jit`, `vmap` and `grad`.

    Args:
        problem: What to optimize.
        optimizer: Any Optax transformation. Its `update` is passed `value`, `grad` and `value_fn`.
        steps: The number of updates. Give this or `epochs`.
        epochs: Passes over the rows: `ceil(epochs * rows / batch_size)` steps.
        batch_size: Rows in each batch; `None` for all of them.
        sampling: `"reshuffle"` (a new order each epoch), `"replacement"` or `"fixed"` (in order).
            The rows form one stream, so a batch may span two epochs and none is short.
        seed: Decides the initial parameters, the order of the rows and the keys of the steps.
        record_every: Steps between records. By default about an epoch, with at most 1,000 records.
        probes: Functions from `jaxsgd.probes`, or your own, to add to each record.

    Keyword Args:
        microbatch_size: Compute each batch's gradient in parts of this many rows, to save memory.
        eval_batch_size: The rows to evaluate at once (1,024). Neither size changes the result.
        compute_dtype: Compute the loss in this type, from float32 parameters. `"float16"` also
            scales the loss.
        keep_best: A metric, or `(metric, "min" | "max")`, by which to keep `run.best`.
        stop: A `Stop` that ends the run at a target or on a plateau.
        sharding: A `NamedSharding` for the rows of each batch, to train data-parallel.

    >>> import jaxsgd as sg
    >>> problem = Problem(lambda key: 0.0, lambda p, x: jnp.mean((x - p) ** 2), [1.0, 2.0, 6.0])
    >>> run = train(problem, sg.sgd(0.25), steps=30)
    >>> round(float(run.params), 4), bool(run.diverged)
    (3.0, False)
    """
    settings, steps = resolve(
        problem,
        steps=steps,
        epochs=epochs,
        batch_size=batch_size,
        sampling=sampling,
        record_every=record_every,
        probes=probes,
        **options,
    )
    return _train(problem, optimizer, settings, as_seed(seed), steps, None)


def resume(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    run: Run,
    *,
    steps: int | None = None,
    epochs: float | None = None,
) -> Run:
    """Continue `run` for more `steps` or `epochs`, with its own seed and options.

    It sees the rows and keys that one longer run would, and its history includes the earlier one.
    """
    sampler = run.settings.sampler
    if sampler and sampler.rows != problem.rows:
        raise ValueError(f"the run was on {sampler.rows} rows, and this is {problem}.")
    expected = jax.eval_shape(lambda: as_optimizer(optimizer).init(run.carry.params))
    if len({jax.tree.structure(tree) for tree in (expected, run.opt_state)}) > 1:
        raise ValueError("the run's state is another optimizer's. Resume it with the same kind.")
    more = count_steps(problem, run.settings.batch_size, steps, epochs)
    return _train(
        problem, optimizer, run.settings, run.seed, as_count("steps", run.steps + more), run
    )


def _start(trial: Trial) -> Carry:
    carry = begin(trial, *trial.problem.initialize(stream_key(trial.seed, Stream.INIT)))
    sampler = trial.settings.sampler
    if not trial.settings.has_loader:  # Trace the user's other functions, to fail before compiling.
        rows = sampler and jnp.zeros((1, sampler.batch_size), jnp.int32)
        jax.eval_shape(lambda: advance(trial, carry, rows, EqualLegs(1, 1, True)))
    return carry


def _segment(trial: Trial, carry: Carry, feed: Any, legs: Any, room: int) -> tuple[Carry, Record]:
    if sampler := trial.settings.sampler:
        feed = sampler.batches(trial.seed, feed, room + 1)
    return advance(trial, carry, feed, legs)


def _whole(trial: Trial, carry: Carry, start: int, stop: int) -> tuple[Carry, Record]:
    return rollout(trial, carry, start, record_steps(start, stop, trial.settings.record_every))


def _train(
    problem: Problem, optimizer: Any, settings: Settings, seed: Any, stop: int, past: Run | None
) -> Run:
    require_evaluation(problem)
    problem = with_batch_size(problem, settings.batch_size)
    loader = Loader(problem.data) if is_loader(problem.data) else None
    if loader:
        problem = dataclasses.replace(problem, data=None)
    start = past.steps if past else 0
    records = record_steps(start, stop, settings.record_every)

    with Tracing() as tracing:
        trial = Trial(
            with_handles(problem, tracing),
            Optimizer.of(optimizer, tracing),
            with_probe_handles(settings, tracing),
            seed,
        )
        first, arrays = tracing.compile(_start, trial)
        carry = past.carry if past else first(arrays)
        traced = _has_tracer((first.constants, arrays, carry))

        def segment(*args: Any) -> Any:
            compiled, arrays = tracing.compile(_segment, trial, *args)
            if _has_tracer((compiled.constants, arrays)):
                raise TypeError("a data loader runs on the host, so not under jit, vmap or grad.")
            return compiled(arrays)

        if traced and not loader:
            carry, history = tracing.call(_whole, trial, carry, start, stop, differentiated=True)
        else:
            carry, history, records = drive(segment, settings, carry, start, records, loader)
        end = tracing.call(outcome, trial, carry, loader and loader.last, differentiated=traced)

    xp: Any = jnp if traced else np
    history = {"step": records, **history}
    if past:
        history = {name: xp.concatenate([past.history[name], x]) for name, x in history.items()}
    history |= settle(history, history["step"], carry.guard.first_loss, end.stopped_at, xp)
    run = Run(
        **end._asdict(),
        history={name: jax.device_put(values) for name, values in history.items()},
        seed=jax.device_put(seed),
        carry=carry,
        settings=settings,
        steps=int(records[-1]),
    )
    if run.steps < stop:
        raise OutOfData(run)
    return run


def _has_tracer(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
