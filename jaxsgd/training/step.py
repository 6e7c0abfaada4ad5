"""The training step. `train`, every engine and every probe share this one function."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxsgd.core.chunks import in_chunks
from jaxsgd.core.rows import coupling
from jaxsgd.core.trees import Numeric, PyTree, Tree, all_finite, like, select
from jaxsgd.training.data import count_rows, shared_rows, take_rows
from jaxsgd.training.monitors import Best, Guard, Latest, Plateau
from jaxsgd.training.optimizer import Optimizer
from jaxsgd.training.precision import Dtypes, LossScale, cast_floats, widen
from jaxsgd.training.problem import Problem, draws_batches
from jaxsgd.training.sampling import Stream, stream_key
from jaxsgd.training.settings import Settings

_USUAL_BATCH = 16  # The rows that a batch from a data function is taken to have.
_SAMPLE_ROWS, _SAMPLE_BATCHES = 256, 128
_PLAIN_SUM = 1024  # Float32 adds this many losses accurately with no compensation.


class RunSpec(NamedTuple):
    """What stays fixed during a run."""

    problem: Problem
    optimizer: Optimizer
    settings: Settings
    seed: ArrayLike


class LossAccumulator(NamedTuple):
    """The batch losses since the record at step `since`.

    Attributes:
        error: What rounding has lost from `total`.
        rows: With a loader, the rows so far, by which the losses are weighted.
        before: The total and the weight of the interval before.
    """

    total: jax.Array
    error: jax.Array
    since: Numeric
    rows: jax.Array | None
    before: tuple[jax.Array, jax.Array]

    def add(self, loss: jax.Array, batch: PyTree, *, compensated: bool) -> "LossAccumulator":
        losses = self
        if self.rows is not None:
            losses, loss = (
                self._replace(rows=self.rows + count_rows(batch)),
                loss * count_rows(batch),
            )
        if not compensated:
            return losses._replace(total=self.total + loss)
        term = loss - self.error  # Kahan summation.
        total = self.total + term
        return losses._replace(total=total, error=(total - self.total) - term)

    def close(self, step: jax.Array, settings: Settings) -> tuple[jax.Array, "LossAccumulator"]:
        """The mean loss at a record, and the accumulator that goes on from there."""
        steps, zero = step - self.since, jnp.zeros_like(self.total)
        weight = steps.astype(zero.dtype) if self.rows is None else self.rows
        total, count = (
            jnp.where(steps < settings.shortest_interval, now + before, now)
            for now, before in zip((self.total, weight), self.before, strict=True)
        )
        rows = None if self.rows is None else zero
        fresh = LossAccumulator(zero, zero, step, rows, (self.total, weight))
        # A run that ends between two records may be resumed, and must then finish the interval.
        is_regular = (step % settings.record_every == 0) & (steps > 0)
        return total / jnp.maximum(count, 1), select(is_regular, fresh, self)


class Carry(NamedTuple):
    """What changes during a run. With the `RunSpec`, it is all that the run needs to go on."""

    params: PyTree
    state: PyTree
    opt_state: optax.OptState
    step: jax.Array
    losses: LossAccumulator
    guard: Guard
    dtypes: Dtypes
    loss_scale: LossScale | None
    best: Best | None
    plateau: Plateau | None
    latest: Latest | None


class Snapshot(NamedTuple):
    """What a probe sees at a record: the step that the run is about to take.

    Attributes:
        step: The number of steps taken so far.
        params, state, opt_state: The run as it stands.
        batch, key: What the loss gets in this step.
        loss, grads: The loss of that batch, and its gradient.
        updates, next_opt_state: What the optimizer makes of the gradient.
        problem: The problem, for a probe that computes more of the loss.
    """

    step: jax.Array
    params: PyTree
    state: PyTree
    opt_state: optax.OptState
    batch: PyTree
    key: jax.Array
    loss: jax.Array
    grads: PyTree
    updates: PyTree
    next_opt_state: optax.OptState
    problem: Problem


def begin(spec: RunSpec, params: PyTree, state: PyTree) -> Carry:
    """The carry at step 0."""
    settings, dtypes, master = spec.settings, Dtypes.of(params), widen(params)
    zero = jnp.zeros((), float)
    half = np.float16 in ((settings.compute_dtype,) if settings.compute_dtype else dtypes.leaves)
    carry = Carry(
        params=master,
        state=state,
        opt_state=spec.optimizer.init(master),
        step=jnp.int32(0),
        losses=LossAccumulator(
            zero, zero, np.int32(0), zero if settings.has_loader else None, (zero, zero)
        ),
        guard=Guard(zero, zero, zero, zero, zero),
        dtypes=dtypes,
        loss_scale=LossScale() if half else None,
        best=settings.keep_best
        and Best(params, state, jnp.int32(0), zero + settings.keep_best[1] * np.inf),
        plateau=Plateau.start(zero.dtype) if settings.stop else None,
        latest=Latest(np.int32(-1), zero, np.False_)
        if settings.keep_best or settings.stop
        else None,
    )
    if settings.sampler:  # The first batch may be far from the rows that the end is judged on.
        reference = abs(sample_loss(spec, carry, carry.params)).astype(float)
        return carry._replace(guard=carry.guard._replace(reference=reference))
    return carry


def sample_loss(spec: RunSpec, carry: Carry, params: PyTree, batch: PyTree = None) -> jax.Array:
    """The mean loss of the batches of `over_sample`."""
    carry, params = jax.lax.stop_gradient((carry, params))
    loss = functools.partial(batch_loss, spec, carry, params)
    return jax.lax.stop_gradient(over_sample(spec, carry, batch, loss).mean())


def over_sample(
    spec: RunSpec, carry: Carry, batch: PyTree, measure: Callable[[PyTree, jax.Array], jax.Array]
) -> jax.Array:
    """`measure(batch, key)` for some batches that are just like those that the run trains on.

    They come from all over the table, or are the latest of a data function, or else are `batch`.
    """
    sampler, size = spec.settings.sampler, spec.settings.batch_size
    count = int(np.clip(_SAMPLE_ROWS // (size or _USUAL_BATCH), 1, _SAMPLE_BATCHES))
    key = stream_key(spec.seed, Stream.EVALUATION)
    if sampler:
        return jax.lax.map(lambda x: measure(fetch(spec, None, x), key), sampler.sample(count))
    if draws_batches(spec.problem):
        steps = jnp.maximum(carry.step - 1 - np.arange(count, dtype=np.int32), 0)
        return jax.lax.map(lambda step: measure(fetch(spec, step, None), key), steps)
    return measure(fetch(spec, None, batch), key)


def fetch(spec: RunSpec, step: Any, item: PyTree) -> PyTree:
    """The batch of a step. `item` is its rows, or a loader's batch, or `None`."""
    problem = spec.problem
    if spec.settings.sampler:
        return take_rows(problem.data, item)
    if draws_batches(problem):
        return problem.draw(stream_key(spec.seed, Stream.DATA, step), step)
    return problem.data if item is None else item


def step(spec: RunSpec, carry: Carry, batch: PyTree) -> tuple[Carry, Snapshot]:
    """Take one step on `batch`."""
    settings = spec.settings
    if settings.sharding is not None:
        batch = jax.lax.with_sharding_constraint(batch, settings.sharding)
    key = stream_key(spec.seed, Stream.LOSS, carry.step)
    loss, grads, state = gradient(spec, carry, batch, key)
    updates, opt_state = update(spec, carry, loss, grads, batch, key)
    old = carry.params, carry.state, carry.opt_state
    new = like((optax.apply_updates(carry.params, updates), state, opt_state), old)
    loss_scale = carry.loss_scale
    if loss_scale is not None:
        finite = all_finite(grads)
        new, loss_scale = select(finite, new, old), loss_scale.adjust(finite)
    seen = jax.lax.convert_element_type(loss, carry.losses.total.dtype)
    after = carry._replace(
        params=new[0],
        state=new[1],
        opt_state=new[2],
        step=carry.step + 1,
        losses=carry.losses.add(seen, batch, compensated=settings.record_every > _PLAIN_SUM),
        guard=carry.guard.observe(seen, carry.step),
        loss_scale=loss_scale,
    )
    return after, Snapshot(carry.step, *old, batch, key, loss, grads, updates, new[2], spec.problem)


def gradient(
    spec: RunSpec, carry: Carry, batch: PyTree, key: jax.Array
) -> tuple[jax.Array, PyTree, PyTree]:
    """The loss of a batch, its gradient, and the model's next state."""

    def of_batch(batch: PyTree) -> tuple[jax.Array, PyTree, PyTree]:
        objective = functools.partial(_objective, spec, carry, batch, key)
        loss, pullback, state = jax.vjp(objective, carry.params, has_aux=True)
        if carry.loss_scale is None:
            (grads,) = pullback(np.ones((), loss.dtype))
        else:
            factor = carry.loss_scale.factor
            grads = optax.tree.scale(1 / factor, *pullback(factor.astype(loss.dtype)))
        # JAX's complex gradient is the conjugate of the direction of steepest ascent.
        return loss, optax.tree.conj(grads), state

    return _in_microbatches(spec, of_batch, batch)


def update(
    spec: RunSpec, carry: Carry, loss: jax.Array, grads: PyTree, batch: PyTree, key: jax.Array
) -> tuple[PyTree, optax.OptState]:
    """Ask the optimizer for its updates, with all that a line search or a plateau rule needs."""
    if isinstance(grads, optax.LookaheadParams):
        grads = grads.fast
    value_fn = Partial(_value, spec._replace(optimizer=None), carry, batch, key)  # type: ignore[arg-type]
    return spec.optimizer.update(
        grads, carry.opt_state, carry.params, value=loss, grad=grads, value_fn=value_fn
    )


def batch_loss(
    spec: RunSpec, carry: Carry, params: PyTree, batch: PyTree, key: jax.Array
) -> jax.Array:
    """The training loss of a batch at `params`."""
    return _in_microbatches(spec, lambda x: _objective(spec, carry, x, key, params)[0], batch)


def is_sum_over_rows(spec: RunSpec, carry: Carry, batch: PyTree) -> bool:
    """Whether the loss has one term for each row, and the state does not mix them either."""
    key = stream_key(spec.seed, Stream.LOSS, carry.step)
    return not coupling(lambda x: _objective(spec, carry, x, key, carry.params), batch)


def epoch_loss(spec: RunSpec, carry: Carry, params: PyTree) -> jax.Array:
    """The mean batch loss of one epoch, all at `params`. A loss may rely on the batch size."""
    sampler, key = spec.settings.sampler, stream_key(spec.seed, Stream.EVALUATION)
    assert sampler is not None
    sampler = sampler if sampler.mode == "fixed" else sampler._replace(mode="reshuffle")
    size, (count, rest) = sampler.batch_size, divmod(sampler.rows, sampler.batch_size)
    rows, weights = sampler.batches(0, sampler.cursor(0), count + bool(rest)), [size] * count
    loss = functools.partial(batch_loss, spec, carry, params, key=key)
    if rest:
        if coupling(
            lambda x: _objective(spec, carry, x, key, params)[0], fetch(spec, None, rows[0])
        ):
            weights += [rest]
        else:  # Fill the last batch with copies of one row, and take their share away again.
            filler = jnp.full(size, rows[0, 0])
            last = jnp.where(np.arange(size) < rest, rows[-1], filler)
            rows, weights = jnp.vstack([rows[:-1], last, filler]), [*weights, size, rest - size]
    losses = jax.lax.map(lambda x: loss(fetch(spec, None, x)), rows)
    return jnp.sum(losses * np.array(weights, losses.dtype)) / sampler.rows


def _value(spec: RunSpec, carry: Carry, batch: PyTree, key: jax.Array, params: PyTree) -> jax.Array:
    return batch_loss(spec, carry, params, batch, key)


def _objective(
    spec: RunSpec, carry: Carry, batch: PyTree, key: jax.Array, params: PyTree
) -> tuple[jax.Array, PyTree]:
    """The loss and the next state, in the precision that the model computes in."""
    if dtype := spec.settings.compute_dtype:
        params, batch = cast_floats((params, batch), dtype)
    else:
        params = carry.dtypes.restore(params)
    return spec.problem.objective(params, carry.state, batch, key)


def _in_microbatches(spec: RunSpec, function: Callable[[PyTree], Tree], batch: PyTree) -> Tree:
    if (size := spec.settings.microbatch_size) is None:
        return function(batch)
    if shared_rows(batch) is None:
        shapes = [leaf.shape for leaf in jax.tree.leaves(batch)]
        raise ValueError(
            f"microbatch_size needs a batch whose leaves share a first axis of rows, got shapes "
            f"{shapes}. Give each leaf that axis, or leave the option out."
        )
    return in_chunks(function, batch, size, name="a training step")
