"""What a run reports: a record every few steps, and its outcome at the end."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsgd.core.chunks import in_chunks
from jaxsgd.core.tracing import Tracing, boundary
from jaxsgd.core.trees import PyTree, all_finite, like, select
from jaxsgd.optimizers.solutions import find_states
from jaxsgd.training.metrics import require_metric
from jaxsgd.training.monitors import Best, better, is_sound, reaches_target
from jaxsgd.training.precision import LOWEST_SCALE, LossScale
from jaxsgd.training.problem import Problem, at_step, parameters
from jaxsgd.training.sampling import Stream, stream_key
from jaxsgd.training.settings import Settings
from jaxsgd.training.step import (
    Carry,
    RunSpec,
    Snapshot,
    batch_outputs,
    epoch_loss,
    gradient,
    over_sample,
    sample_outputs,
    step,
)

Record = dict[str, jax.Array]
_NAMES = "__module__", "__name__", "__qualname__", "__doc__"


@dataclasses.dataclass(frozen=True, repr=False)
class Probe:
    """One of our own probes, with its options. Calling it with more options gives another."""

    measure: Callable[..., Record]
    options: tuple[tuple[str, Any], ...] = ()

    def __post_init__(self) -> None:
        vars(self).update({name: getattr(self.measure, name) for name in _NAMES})
        vars(self)["__wrapped__"] = self.measure

    def __call__(self, *snapshot: Snapshot, **options: Any) -> Any:
        name, known = self.measure.__name__, list(parameters(self.measure))[1:]
        wrong = [repr(x) for x in snapshot if not isinstance(x, Snapshot)]
        if wrong := wrong + [f"{option}=" for option in options if option not in known]:
            allowed = f"the keyword options {', '.join(known)}" if known else "no options"
            raise TypeError(
                f"{name} got {', '.join(wrong)}, but takes {allowed}. Pass it to train or sweep, "
                f"as in probes=[jaxsgd.probes.{name}]."
            )
        options = dict(self.options) | options
        if snapshot:
            return self.measure(*snapshot, **options)
        return Probe(self.measure, tuple((n, _hashable(x)) for n, x in sorted(options.items())))

    def __reduce__(self) -> Any:
        """Pickle by name, which the probe has taken over from its function."""
        if not self.options:
            return self.measure.__name__
        plain = getattr(importlib.import_module(self.measure.__module__), self.measure.__name__)
        return functools.partial(plain, **dict(self.options)), ()

    def __repr__(self) -> str:
        return f"{self.measure.__name__}({', '.join(f'{n}={x!r}' for n, x in self.options)})"


class Outcome(NamedTuple):
    """The end of a run, apart from its optimizer's state."""

    params: PyTree
    state: PyTree
    best: Best | None
    diverged: jax.Array
    stopped_at: jax.Array | None


def with_probe_handles(settings: Settings, tracing: Tracing) -> Settings:
    """The settings with a handle in place of each of the user's own probes."""
    probes = (
        probe if isinstance(probe, Probe) else tracing.refer_to_object(f"<probe {index}>", probe)
        for index, probe in enumerate(settings.probes)
    )
    return dataclasses.replace(settings, probes=tuple(probes))


def outcome(spec: RunSpec, carry: Carry, batch: PyTree = None) -> Outcome:
    """Judge a run as it stands. `batch` is the last one, if they come from a loader."""
    (params, state), best, latest = eval_model(spec, carry), carry.best, carry.latest
    stopped_at = None if carry.plateau is None else carry.plateau.stopped_at
    if latest is not None:
        is_recorded = latest.step == carry.step
        if best is not None and spec.settings.keep_best:
            last = Best(params, state, carry.step, latest.value)
            best = select(is_recorded, better(best, last, spec.settings.keep_best[1]), best)
        if stopped_at is not None:
            stopped_at = jnp.where(is_recorded & latest.stops, carry.step, stopped_at)
            carry = carry._replace(step=jnp.where(stopped_at < 0, carry.step, stopped_at))
    loss, _ = sample_outputs(spec, carry, carry.params, batch)
    diverged = ~is_sound(carry.params, carry.state) | carry.guard.has_blown_up(loss, carry.step)
    if carry.loss_scale is not None or find_states(carry.opt_state, optax.ApplyIfFiniteState):
        diverged |= _is_stuck(spec, carry, batch)
    return Outcome(params, state, best, diverged, stopped_at)


def record(spec: RunSpec, carry: Carry, batch: PyTree) -> tuple[Carry, Record]:
    """Measure the run, and let the monitors see the result. `batch` is the next step's."""
    settings, (params, state) = spec.settings, eval_model(spec, carry)
    # At step 0 there is no loss yet. `settle` puts the first batch's there.
    loss, losses = carry.losses.close(carry.step, settings)
    values = {"train_loss": loss}
    if carry.metrics:
        carry, means = _close_metrics(spec, carry, batch)
        _add(values, {f"train_{name}": value for name, value in means.items()})
    problem, size = at_step(spec.problem, carry.step), settings.eval_batch_size
    _add(values, evaluate_sets(problem, params, state, spec.seed, size))
    if settings.probes:
        _, snapshot = step(spec, carry, batch)
        for probe in settings.probes:
            _add(values, probe(snapshot) if isinstance(probe, Probe) else _probe(probe, snapshot))

    def watched(metric: str) -> jax.Array:
        """The metric, or NaN for a broken model, whose accuracy can look fine."""
        require_metric(metric, [name for name, value in values.items() if not value.shape])
        held_out = [values.get(f"{name}_loss", 0) for name in spec.problem.eval_data]
        sound = is_sound(params, state) & ~jnp.isnan(jnp.asarray(held_out, loss.dtype)).any()
        return jnp.where(sound, values[metric].astype(loss.dtype), jnp.nan)

    best, plateau, latest = carry.best, carry.plateau, carry.latest
    if latest is None:
        return carry._replace(losses=losses), values
    is_regular, latest = settings.is_regular(carry.step), latest._replace(step=carry.step)
    if best is not None and settings.keep_best:
        metric, sign = settings.keep_best
        if metric == "train_loss":  # That is a mean over earlier parameters, not these.
            value = _current_loss(spec, carry, params, batch).astype(loss.dtype)
            value = jnp.where(is_sound(params, state), value, jnp.nan)
        else:
            value = watched(metric)
        counted = jnp.where(is_regular, value, jnp.nan)
        best = better(best, Best(params, state, carry.step, counted), sign)
        latest = latest._replace(value=value)
    if plateau is not None and settings.stop:
        known = settings.stop.metric != "train_loss" or carry.step > 0
        value = watched(settings.stop.metric)
        seen = plateau.observe(settings.stop, value, carry.step)
        plateau = select(known & is_regular, seen, plateau)
        latest = latest._replace(stops=known & reaches_target(settings.stop, value))
    return carry._replace(losses=losses, best=best, plateau=plateau, latest=latest), values


def settle(
    history: Mapping[str, Any], steps: Any, first_loss: Any, stopped_at: Any, xp: Any = np
) -> dict[str, Any]:
    """Fill in the loss at step 0, and repeat the record at which a run ended.

    The history is shorter than `steps` if every run has stopped or become NaN. The axes of
    `first_loss` and `stopped_at` count runs, and lead those of the history.
    """
    values = {name: x for name, x in history.items() if name != "step"}
    first_loss, loss = xp.asarray(first_loss)[..., None], values["train_loss"]
    values["train_loss"] = xp.where(steps[: loss.shape[-1]] == 0, first_loss, loss)
    if stopped_at is None and loss.shape[-1] == len(steps):
        return values
    last = xp.full(first_loss.shape, loss.shape[-1] - 1)
    if stopped_at is not None:
        stopped_at = xp.asarray(stopped_at)[..., None]
        last = xp.where(stopped_at < 0, last, xp.searchsorted(steps, stopped_at))
    index = xp.minimum(xp.arange(len(steps)), last)
    return {
        name: xp.take_along_axis(
            x, index.reshape(index.shape + (1,) * (x.ndim - index.ndim)), index.ndim - 1
        )
        for name, x in values.items()
    }


def eval_model(spec: RunSpec, carry: Carry) -> tuple[PyTree, PyTree]:
    """The parameters and the state that are evaluated and returned."""
    params = carry.dtypes.restore(spec.optimizer.eval_params(carry.opt_state, carry.params))
    return params, carry.state if carry.eval_state is None else carry.eval_state


def evaluate_sets(problem: Problem, params: PyTree, state: PyTree, seed: Any, size: int) -> Record:
    """The metrics of a model on each of the problem's sets, taken `size` rows at a time."""
    values: Record = {}
    for name, rows in problem.eval_data.items():
        key = stream_key(seed, Stream.EVALUATION)
        measure = functools.partial(problem.metrics, params, state, key=key)
        metrics = in_chunks(measure, rows, size, name=f"the evaluation of {name!r}")
        _add(values, {f"{name}_{metric}": value for metric, value in metrics.items()})
    return values


def _close_metrics(spec: RunSpec, carry: Carry, batch: PyTree) -> tuple[Carry, Record]:
    """The means of the loss's further metrics. At step 0 they are those of the first batch."""
    closed = {name: x.close(carry.step, spec.settings) for name, x in carry.metrics.items()}
    means = {name: mean for name, (mean, _) in closed.items()}

    def first() -> Record:
        key = stream_key(spec.seed, Stream.LOSS, carry.step)
        return like(batch_outputs(spec, carry, carry.params, batch, key)[1], means)

    carry = carry._replace(metrics={name: after for name, (_, after) in closed.items()})
    return carry, jax.lax.cond(carry.step == 0, first, lambda: means)


def _current_loss(spec: RunSpec, carry: Carry, params: PyTree, batch: PyTree) -> jax.Array:
    if spec.settings.sampler:
        return epoch_loss(spec, carry, params)
    return sample_outputs(spec, carry, params, batch)[0]


def _is_stuck(spec: RunSpec, carry: Carry, batch: PyTree) -> jax.Array:
    """Whether a run that skips steps with no finite gradient would skip every one from here."""
    carry = jax.lax.stop_gradient(carry)
    if carry.loss_scale is not None:
        carry = carry._replace(loss_scale=LossScale(np.float32(LOWEST_SCALE)))

    def can_step(batch: PyTree, key: jax.Array) -> jax.Array:
        return all_finite(gradient(spec, carry, batch, key)[1])

    return ~over_sample(spec, carry, batch, can_step).any()


def _hashable(option: Any) -> Any:
    plain = np.asarray(option).tolist() if hasattr(option, "__array__") else option
    return tuple(map(_hashable, plain)) if isinstance(plain, list | tuple) else plain


@boundary()
def _probe(probe: Callable[[Snapshot], Any], snapshot: Snapshot) -> Mapping[str, Any]:
    values = probe(snapshot)
    if isinstance(values, Mapping):
        return dict(values)
    name = getattr(probe, "__name__", "")
    if not name.isidentifier():
        raise ValueError('a probe with no name must return a dict, as in {"name": value}.')
    return {name: values}


def _add(values: Record, more: Mapping[str, Any]) -> None:
    if taken := more.keys() & {"step", "seed", "config", "optimizer", *values}:
        raise ValueError(f"the name {taken.pop()!r} is taken in the history. Choose another.")
    values.update({name: jnp.asarray(value) for name, value in more.items()})
