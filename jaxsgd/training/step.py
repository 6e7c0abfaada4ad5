"""The training step. `train`, every engine and every probe share this one function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsgd.training.data import PyTree, take_rows
from jaxsgd.training.monitors import Best, Guard, Plateau
from jaxsgd.training.precision import Dtypes, LossScale, cast_floats, widen
from jaxsgd.training.problem import Problem
from jaxsgd.training.sampling import Stream, stream_key
from jaxsgd.training.settings import Settings
from jaxsgd.training.trees import all_finite, like, mean_over_rows, select

_SMALL_BATCH = 16  # The loss of fewer rows says little about its usual size.
_SAMPLE_ROWS, _SAMPLE_BATCHES = 256, 128
_PLAIN_SUM = 1024  # Float32 adds this many losses accurately with no compensation.


class Trial(NamedTuple):
    """What stays fixed during a run."""

    problem: Problem
    optimizer: optax.GradientTransformationExtraArgs
    settings: Settings
    seed: Any


class Tally(NamedTuple):
    """The batch losses since the last record."""

    total: Any
    error: Any
    since: Any

    def add(self, loss: jax.Array, *, compensated: bool) -> "Tally":
        if not compensated:
            return self._replace(total=self.total + loss)
        term = loss - self.error  # Kahan summation.
        total = self.total + term
        return self._replace(total=total, error=(total - self.total) - term)


class Carry(NamedTuple):
    """What changes during a run. With the `Trial`, it is all that the run needs to go on."""

    params: PyTree
    state: PyTree
    opt_state: optax.OptState
    step: Any
    tally: Tally
    guard: Guard
    dtypes: Dtypes
    loss_scale: LossScale | None
    best: Best | None
    plateau: Plateau | None


class Snapshot(NamedTuple):
    """What a probe sees at a record: the step that the run is about to take."""

    step: jax.Array
    params: PyTree
    state: PyTree
    opt_state: optax.OptState
    batch: PyTree
    key: jax.Array
    loss: jax.Array
    grads: PyTree
    updates: PyTree
    problem: Problem


def begin(trial: Trial, params: PyTree, state: PyTree) -> Carry:
    """The carry at step 0."""
    settings, dtypes, master = trial.settings, Dtypes.of(params), widen(params)
    zero = jnp.zeros((), float)
    half = np.float16 in ((settings.compute_dtype,) if settings.compute_dtype else dtypes.leaves)
    opt_state = trial.optimizer.init(master)
    if isinstance(opt_state, optax.LookaheadState) != isinstance(params, optax.LookaheadParams):
        raise TypeError(
            "optax.lookahead and optax.LookaheadParams go together. Have init return "
            "LookaheadParams.init_synced(params), and have the loss read params.fast."
        )
    carry = Carry(
        params=master,
        state=state,
        opt_state=jax.tree.map(jnp.asarray, opt_state),
        step=jnp.int32(0),
        tally=Tally(zero, zero, np.int32(0)),
        guard=Guard(zero, zero),
        dtypes=dtypes,
        loss_scale=LossScale() if half else None,
        best=settings.keep_best
        and Best(params, state, jnp.int32(0), zero + settings.keep_best[1] * np.inf),
        plateau=Plateau.start(zero.dtype) if settings.stop else None,
    )
    if settings.sampler and settings.sampler.batch_size < _SMALL_BATCH:
        return carry._replace(guard=Guard(zero, abs(sample_loss(trial, carry)).astype(float)))
    return carry


def sample_loss(trial: Trial, carry: Carry, batch: PyTree = None) -> jax.Array:
    """The loss on rows from all over the table, on the latest fresh batches, or on `batch`."""
    sampler, size = trial.settings.sampler, trial.settings.batch_size
    count = int(np.clip(_SAMPLE_ROWS // (size or _SMALL_BATCH), 1, _SAMPLE_BATCHES))
    carry, key = jax.lax.stop_gradient(carry), stream_key(trial.seed, Stream.EVALUATION)

    def loss(step: Any, item: PyTree) -> jax.Array:
        return _loss(trial, carry, carry.params, fetch(trial, step, item), key)

    if sampler:
        shape = min(count, -(-sampler.rows // sampler.batch_size)), sampler.batch_size
        rows = np.arange(np.prod(shape)) * sampler.rows // np.prod(shape)
        losses = jax.lax.map(lambda x: loss(None, x), rows.astype(np.int32).reshape(shape))
    elif callable(trial.problem.data):
        steps = jnp.maximum(carry.step - 1 - np.arange(count, dtype=np.int32), 0)
        losses = jax.lax.map(lambda step: loss(step, None), steps)
    else:
        losses = loss(None, batch)
    return jax.lax.stop_gradient(losses.mean())


def fetch(trial: Trial, step: Any, item: PyTree) -> PyTree:
    """The batch of a step. `item` is its rows, or a loader's batch, or `None`."""
    problem = trial.problem
    if trial.settings.sampler:
        return take_rows(problem.data, item)
    if callable(problem.data):
        return problem.draw(stream_key(trial.seed, Stream.DATA, step), step)
    return problem.data if item is None else item


def step(trial: Trial, carry: Carry, batch: PyTree) -> tuple[Carry, Snapshot]:
    """Take one step on `batch`."""
    settings = trial.settings
    if settings.sharding is not None:
        batch = jax.lax.with_sharding_constraint(batch, settings.sharding)
    key = stream_key(trial.seed, Stream.LOSS, carry.step)
    loss, grads, state = gradient(trial, carry, batch, key)
    updates, opt_state = update(
        trial, carry, loss, grads, lambda params: _loss(trial, carry, params, batch, key)
    )
    old = carry.params, carry.state, carry.opt_state
    new = like((optax.apply_updates(carry.params, updates), state, opt_state), old)
    loss_scale = carry.loss_scale
    if loss_scale is not None:
        finite = all_finite(grads)
        new, loss_scale = select(finite, new, old), loss_scale.adjust(finite)
    seen = jax.lax.convert_element_type(loss, carry.tally.total.dtype)
    after = carry._replace(
        params=new[0],
        state=new[1],
        opt_state=new[2],
        step=carry.step + 1,
        tally=carry.tally.add(seen, compensated=settings.record_every > _PLAIN_SUM),
        guard=carry.guard.observe(seen, carry.step),
        loss_scale=loss_scale,
    )
    return after, Snapshot(carry.step, *old, batch, key, loss, grads, updates, trial.problem)


def gradient(trial: Trial, carry: Carry, batch: PyTree, key: Any) -> tuple[Any, PyTree, PyTree]:
    """The loss of a batch, its gradient, and the model's next state."""
    params = carry.params

    def part(state: PyTree, chunk: PyTree, index: Any) -> tuple[PyTree, PyTree]:
        loss, pullback, state = jax.vjp(
            lambda p: _objective(trial, carry, p, state, chunk, key, index), params, has_aux=True
        )
        if carry.loss_scale is None:
            (grads,) = pullback(np.ones((), loss.dtype))
        else:
            factor = carry.loss_scale.factor
            grads = optax.tree.scale(1 / factor, *pullback(factor.astype(loss.dtype)))
        # JAX's complex gradient is the conjugate of the direction of steepest ascent.
        return (loss, optax.tree.conj(grads)), state

    (loss, grads), state = mean_over_rows(part, carry.state, batch, trial.settings.microbatch_size)
    return loss, grads, state


def update(
    trial: Trial, carry: Carry, loss: Any, grads: PyTree, value_fn: Callable[[PyTree], Any]
) -> tuple[PyTree, optax.OptState]:
    """Ask the optimizer for its updates, with all that a line search or a plateau rule needs."""
    if isinstance(grads, optax.LookaheadParams):
        grads = grads.fast
    return trial.optimizer.update(
        grads, carry.opt_state, carry.params, value=loss, grad=grads, value_fn=value_fn
    )


def _objective(
    trial: Trial, carry: Carry, params: PyTree, state: PyTree, chunk: PyTree, key: Any, index: Any
) -> tuple[jax.Array, PyTree]:
    """The loss of one microbatch, in the precision that the model computes in."""
    if dtype := trial.settings.compute_dtype:
        params, chunk = cast_floats((params, chunk), dtype)
    else:
        params = carry.dtypes.restore(params)
    key = key if index is None else jax.random.fold_in(key, index)
    return trial.problem.objective(params, state, chunk, key)


def _loss(trial: Trial, carry: Carry, params: PyTree, batch: PyTree, key: Any) -> jax.Array:
    def part(state: PyTree, chunk: PyTree, index: Any) -> tuple[jax.Array, PyTree]:
        return _objective(trial, carry, params, state, chunk, key, index)

    return mean_over_rows(part, carry.state, batch, trial.settings.microbatch_size)[0]
