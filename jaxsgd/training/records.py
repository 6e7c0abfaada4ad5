"""What a run reports: a record every few steps, and its outcome at the end."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsgd.training.data import PyTree, count_rows
from jaxsgd.training.metrics import require_metric
from jaxsgd.training.monitors import Best
from jaxsgd.training.sampling import Stream, stream_key
from jaxsgd.training.step import Carry, Snapshot, Tally, Trial, sample_loss, step
from jaxsgd.training.trees import even_size, mean_over_rows, select

Record = dict[str, jax.Array]


class _Evaluated(NamedTuple):
    init: optax.TransformInitFn
    update: optax.TransformUpdateExtraArgsFn
    eval_params: Callable[[optax.OptState, PyTree], PyTree]


def with_eval_params(
    optimizer: optax.GradientTransformation,
    eval_params: Callable[[optax.OptState, PyTree], PyTree],
) -> _Evaluated:
    """Evaluate and return `eval_params(opt_state, params)` instead of the iterate itself.

    Use it for iterate averaging, as the outermost wrapper. Optax's schedule-free optimizers need
    no wrapper: their evaluation parameters are used by default.
    """
    checked = as_optimizer(optimizer)
    return _Evaluated(checked.init, checked.update, eval_params)


class Outcome(NamedTuple):
    """The end of a run, apart from its optimizer's state."""

    params: PyTree
    state: PyTree
    best: Best | None
    diverged: jax.Array
    stopped_at: jax.Array | None


def as_optimizer(optimizer: Any) -> Any:
    """Check an optimizer, and make its `update` accept extra arguments."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"expected an Optax transformation, such as jaxsgd.adam(1e-3); got {optimizer!r}."
        )
    keep = isinstance(optimizer, _Evaluated)
    return optimizer if keep else optax.with_extra_args_support(optimizer)


def outcome(trial: Trial, carry: Carry, batch: PyTree = None) -> Outcome:
    """Judge a run as it stands. `batch` is the last one, if they come from a loader."""
    return Outcome(
        params=eval_params(trial, carry),
        state=carry.state,
        best=carry.best,
        diverged=carry.guard.diverged(carry.params, carry.state, sample_loss(trial, carry, batch)),
        stopped_at=None if carry.plateau is None else carry.plateau.stopped_at,
    )


def record(trial: Trial, carry: Carry, batch: PyTree) -> tuple[Carry, Record]:
    """Measure the run, and let the monitors see the result. `batch` is the next step's."""
    settings, tally, params = trial.settings, carry.tally, eval_params(trial, carry)
    count = jnp.maximum(carry.step - tally.since, 1).astype(tally.total.dtype)
    # At step 0 there is no loss yet. `settle` puts the first batch's there.
    values = {"train_loss": tally.total / count}
    for name, rows in trial.problem.eval_data.items():
        metrics = _evaluate(trial, params, carry.state, rows)
        _add(values, {f"{name}_{metric}": value for metric, value in metrics.items()})
    if settings.probes:
        _, snapshot = step(trial, carry, batch)
        for probe in settings.probes:
            _add(values, _run_probe(probe, snapshot))

    def watched(metric: str) -> tuple[jax.Array, Any]:
        require_metric(metric, [name for name, value in values.items() if not value.shape])
        return values[metric].astype(count.dtype), metric != "train_loss" or carry.step > 0

    best, plateau = carry.best, carry.plateau
    if best is not None and settings.keep_best:
        value, known = watched(settings.keep_best[0])
        now = Best(params, carry.state, carry.step, jnp.where(known, value, best.value))
        best = best.observe(now, sign=settings.keep_best[1])
    if plateau is not None and settings.stop:
        value, known = watched(settings.stop.metric)
        plateau = select(known, plateau.observe(settings.stop, value, carry.step), plateau)
    zero = jnp.zeros_like(tally.total)
    return carry._replace(tally=Tally(zero, zero, carry.step), best=best, plateau=plateau), values


def settle(
    history: Mapping[str, Any], steps: Any, first_loss: Any, stopped_at: Any, xp: Any = np
) -> dict[str, Any]:
    """Fill in the loss at step 0, and repeat the record at which a run stopped.

    The history may end early if every run has stopped. The axes of `first_loss` and `stopped_at`
    count runs, and lead those of the history.
    """
    first_loss = xp.asarray(first_loss)[..., None]
    values = {name: x for name, x in history.items() if name != "step"}
    loss = values["train_loss"]
    values["train_loss"] = xp.where(steps[: loss.shape[-1]] == 0, first_loss, loss)
    if stopped_at is None:
        return values
    stopped_at = xp.asarray(stopped_at)[..., None]
    last = xp.where(stopped_at < 0, len(steps), xp.searchsorted(steps, stopped_at))
    index = xp.minimum(xp.arange(len(steps)), last)
    return {
        name: xp.take_along_axis(
            x, index.reshape(index.shape + (1,) * (x.ndim - index.ndim)), index.ndim - 1
        )
        for name, x in values.items()
    }


def eval_params(trial: Trial, carry: Carry) -> PyTree:
    """The parameters that are evaluated and returned."""

    def is_schedule_free(node: object) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState)

    params = carry.params
    if isinstance(trial.optimizer, _Evaluated):
        params = trial.optimizer.eval_params(carry.opt_state, params)
    elif states := [
        *filter(is_schedule_free, jax.tree.leaves(carry.opt_state, is_leaf=is_schedule_free))
    ]:
        if len(states) > 1 or len(jax.tree.leaves(states[0].z)) != len(jax.tree.leaves(params)):
            raise ValueError(
                "a schedule-free optimizer covers only some of the parameters. Say how to evaluate "
                "them with jaxsgd.with_eval_params."
            )
        params = optax.contrib.schedule_free_eval_params(states[0], params)
    return carry.dtypes.restore(params)


def _evaluate(trial: Trial, params: PyTree, state: PyTree, rows: PyTree) -> Record:
    def chunk_means(_: None, chunk: PyTree, index: Any) -> tuple[Record, None]:
        key = stream_key(trial.seed, Stream.EVALUATION, index)
        return trial.problem.metrics(params, state, chunk, key), None

    size = even_size(count_rows(rows), trial.settings.eval_batch_size)
    return mean_over_rows(chunk_means, None, rows, size)[0]


def _run_probe(probe: Callable[[Snapshot], Any], snapshot: Snapshot) -> Mapping[str, Any]:
    values = probe(snapshot)
    if isinstance(values, Mapping):
        return values
    name = getattr(probe, "__name__", "")
    if not name.isidentifier():
        raise ValueError('a probe with no name must return a dict, as in {"name": value}.')
    return {name: values}


def _add(values: Record, more: Mapping[str, Any]) -> None:
    if taken := more.keys() & {"step", "seed", "config", "optimizer", *values}:
        raise ValueError(f"the name {taken.pop()!r} is taken in the history. Choose another.")
    values.update({name: jnp.asarray(value) for name, value in more.items()})
