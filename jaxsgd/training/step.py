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
from jaxsgd.core.flops import metered
from jaxsgd.core.rows import coupling
from jaxsgd.core.trees import PyTree, Tree, all_finite, like, select
from jaxsgd.training.accumulator import LossAccumulator, add_exactly
from jaxsgd.training.data import shared_rows, take_rows
from jaxsgd.training.methods import Context, wants_example_gradients, with_own_noise
from jaxsgd.training.monitors import Best, Guard, Latest, Plateau
from jaxsgd.training.optimizer import Optimizer
from jaxsgd.training.precision import Dtypes, LossScale, cast_floats, widen
from jaxsgd.training.problem import (
    Problem,
    at_step,
    draws_batches,
    loss_outputs,
    unweighted,
    with_batch_size,
)
from jaxsgd.training.sampling import Stream, stream_key
from jaxsgd.training.settings import Settings

_USUAL_BATCH = 16  # The rows that a batch from a data function is taken to have.
_SAMPLE_ROWS, _SAMPLE_BATCHES = 256, 128


class RunSpec(NamedTuple):
    """What stays fixed during a run. If it `is_metered`, it counts its updates' operations."""

    problem: Problem
    optimizer: Optimizer
    settings: Settings
    seed: ArrayLike
    is_metered: bool = False


class Carry(NamedTuple):
    """What changes during a run. With the `RunSpec`, it is all that the run needs to go on.

    Attributes:
        metrics: The further ones that the loss returns.
        eval_state: The model's state for the evaluated parameters, if those are not `params`.
        flops: The operations so far beyond those that every step takes, and the rounding error of
            that sum.
    """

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
    metrics: dict[str, LossAccumulator]
    eval_state: PyTree
    flops: tuple[Any, Any]


class Gradient(NamedTuple):
    """What a batch gives. `grads` has a first axis of rows if the optimizer wants that."""

    loss: jax.Array
    grads: PyTree
    state: PyTree
    metrics: dict[str, jax.Array]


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


def begin(spec: RunSpec, params: PyTree, state: PyTree, batch: PyTree = None) -> Carry:
    """The carry at step 0. Of a loader's `batch`, only the shapes count."""
    settings, dtypes, master = spec.settings, Dtypes.of(params), widen(params)
    zero = jnp.zeros((), float)
    half = np.float16 in ((settings.compute_dtype,) if settings.compute_dtype else dtypes.leaves)
    carry = Carry(
        params=master,
        state=state,
        opt_state=with_own_noise(spec.optimizer.init(master), spec.seed),
        step=jnp.int32(0),
        losses=LossAccumulator.start(settings),
        guard=Guard(zero, zero, zero, zero, zero),
        dtypes=dtypes,
        loss_scale=LossScale() if half else None,
        best=settings.keep_best
        and Best(params, state, jnp.int32(0), zero + settings.keep_best[1] * np.inf),
        plateau=Plateau.start(zero.dtype) if settings.stop else None,
        latest=Latest(np.int32(-1), zero, np.False_)
        if settings.keep_best or settings.stop
        else None,
        metrics={},
        eval_state=None,
        flops=(np.float32(0), np.float32(0)),
    )
    if settings.sampler:  # The first batch may be far from the rows that the end is judged on.
        loss, metrics = sample_outputs(spec, carry, master)
        carry = carry._replace(guard=carry.guard._replace(reference=abs(loss).astype(float)))
    else:
        metrics = jax.eval_shape(lambda: sample_outputs(spec, carry, master, batch)[1])
    if jax.tree.leaves(state) and not spec.optimizer.evaluates_iterate(carry.opt_state, master):
        carry = carry._replace(eval_state=state)
    return carry._replace(metrics=dict.fromkeys(metrics, carry.losses))


def sample_outputs(
    spec: RunSpec, carry: Carry, params: PyTree, batch: PyTree = None
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The mean loss and metrics of the batches of `over_sample`."""
    carry, params = jax.lax.stop_gradient((carry, params))
    outputs = over_sample(spec, carry, batch, functools.partial(batch_outputs, spec, carry, params))
    return jax.lax.stop_gradient(jax.tree.map(jnp.mean, outputs))


def over_sample(
    spec: RunSpec, carry: Carry, batch: PyTree, measure: Callable[[PyTree, jax.Array], Tree]
) -> Tree:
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
        return take_rows(problem.data, problem.weights.rows(item) if problem.weights else item)
    if draws_batches(problem):
        return problem.draw(stream_key(spec.seed, Stream.DATA, step), step)
    return problem.data if item is None else item


def step(spec: RunSpec, carry: Carry, batch: PyTree) -> tuple[Carry, Snapshot]:
    """Take one step on `batch`."""
    settings = spec.settings
    if settings.sharding is not None:
        batch = jax.lax.with_sharding_constraint(batch, settings.sharding)
    key = stream_key(spec.seed, Stream.LOSS, carry.step)
    loss, grads, state, metrics = gradient(spec, carry, batch, key)
    ask, flops = functools.partial(update, spec, carry, loss, grads, batch, key), carry.flops
    if spec.is_metered:
        (updates, opt_state), spent = metered(ask)
        flops = add_exactly(*flops, spent)
    else:
        updates, opt_state = ask()
    params, eval_state = optax.apply_updates(carry.params, updates), carry.eval_state
    if eval_state is not None:
        evaluated = spec.optimizer.eval_params(opt_state, params)
        objective = functools.partial(_objective, spec, carry._replace(state=eval_state), key)
        eval_state = _in_microbatches(spec, lambda x: objective(x, evaluated)[1][0], batch)
    old = carry.params, carry.state, carry.opt_state, carry.eval_state
    new = like((params, state, opt_state, eval_state), old)
    loss_scale = carry.loss_scale
    if loss_scale is not None:
        finite = all_finite(grads)
        new, loss_scale = select(finite, new, old), loss_scale.adjust(finite)
    taken = carry.step + 1
    after = carry._replace(
        params=new[0],
        state=new[1],
        opt_state=new[2],
        eval_state=new[3],
        step=taken,
        losses=carry.losses.add(loss, batch, taken, settings),
        metrics={n: carry.metrics[n].add(x, batch, taken, settings) for n, x in metrics.items()},
        guard=carry.guard.observe(loss.astype(carry.losses.total.dtype), carry.step),
        loss_scale=loss_scale,
        flops=flops,
    )
    if wants_example_gradients(carry.opt_state):
        grads = jax.tree.map(lambda x: x.mean(axis=0), grads)
    problem = at_step(spec.problem, carry.step)
    return after, Snapshot(carry.step, *old[:3], batch, key, loss, grads, updates, new[2], problem)


def gradient(spec: RunSpec, carry: Carry, batch: PyTree, key: jax.Array) -> Gradient:
    """The loss of a batch, its gradient, the model's next state and the further metrics."""

    def of_batch(batch: PyTree, key: jax.Array = key) -> Gradient:
        objective = functools.partial(_objective, spec, carry, key, batch)
        loss, pullback, more = jax.vjp(objective, carry.params, has_aux=True)
        if carry.loss_scale is None:
            (grads,) = pullback(np.ones((), loss.dtype))
        else:
            factor = carry.loss_scale.factor
            grads = optax.tree.scale(1 / factor, *pullback(factor.astype(loss.dtype)))
        # JAX's complex gradient is the conjugate of the direction of steepest ascent.
        return Gradient(loss, optax.tree.conj(grads), *more)

    if not wants_example_gradients(carry.opt_state):
        return _in_microbatches(spec, of_batch, batch)
    if (rows := shared_rows(batch)) is None or spec.problem.has_state:
        raise TypeError(
            "DP-SGD clips the gradient of each row, so it needs batches of rows and a model with "
            "no state that mixes them. Use layer or group normalization, for example."
        )
    spec = spec._replace(problem=with_batch_size(spec.problem, 1))
    singles = jax.tree.map(lambda x: x[:, None], batch), jax.random.split(key, rows)
    size = spec.settings.microbatch_size or rows
    each = jax.lax.map(lambda x: of_batch(*x), singles, batch_size=size)
    return each._replace(loss=each.loss.mean(), metrics=jax.tree.map(jnp.mean, each.metrics))


def update(
    spec: RunSpec, carry: Carry, loss: jax.Array, grads: PyTree, batch: PyTree, key: jax.Array
) -> tuple[PyTree, optax.OptState]:
    """Ask the optimizer for its updates, and offer it all that the loop knows."""

    def context() -> Context:
        loss_fn = Partial(_loss, spec._replace(optimizer=None), carry, key)  # type: ignore[arg-type]
        data = unweighted(spec.problem).data if spec.problem.rows else None
        return Context(loss, loss_fn, batch, data, stream_key(spec.seed, Stream.UPDATE, carry.step))

    if isinstance(grads, optax.LookaheadParams):
        grads = grads.fast
    return spec.optimizer.update(grads, carry.opt_state, carry.params, context)


def batch_outputs(
    spec: RunSpec, carry: Carry, params: PyTree, batch: PyTree, key: jax.Array
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The training loss of a batch at `params`, and its further metrics."""

    def outputs(rows: PyTree) -> tuple[jax.Array, dict[str, jax.Array]]:
        loss, (_, metrics) = _objective(spec, carry, key, rows, params)
        return loss, metrics

    return _in_microbatches(spec, outputs, batch)


def is_sum_over_rows(spec: RunSpec, carry: Carry, batch: PyTree) -> bool:
    """Whether the loss has one term for each row, and the state does not mix them either."""
    if wants_example_gradients(carry.opt_state):
        return False  # Then all the rows' gradients are kept anyway.
    key = stream_key(spec.seed, Stream.LOSS, carry.step)
    return not coupling(lambda x: _objective(spec, carry, key, x, carry.params), batch)


def epoch_loss(spec: RunSpec, carry: Carry, params: PyTree) -> jax.Array:
    """The mean batch loss of one epoch, all at `params`. A loss may rely on the batch size."""
    sampler, key = spec.settings.sampler, stream_key(spec.seed, Stream.EVALUATION)
    assert sampler is not None
    sampler = sampler if sampler.mode == "fixed" else sampler._replace(mode="reshuffle")
    size, (count, rest) = sampler.batch_size, divmod(sampler.rows, sampler.batch_size)
    rows, weights = sampler.batches(0, sampler.cursor(0), count + bool(rest)), [size] * count
    loss = functools.partial(_loss, spec, carry, key, params)
    if rest:
        if coupling(
            lambda x: _objective(spec, carry, key, x, params)[0], fetch(spec, None, rows[0])
        ):
            weights += [rest]
        else:  # Fill the last batch with copies of one row, and take their share away again.
            filler = jnp.full(size, rows[0, 0])
            last = jnp.where(np.arange(size) < rest, rows[-1], filler)
            rows, weights = jnp.vstack([rows[:-1], last, filler]), [*weights, size, rest - size]
    losses = jax.lax.map(lambda x: loss(fetch(spec, None, x)), rows)
    return jnp.sum(losses * np.array(weights, losses.dtype)) / sampler.rows


def _loss(spec: RunSpec, carry: Carry, key: jax.Array, params: PyTree, batch: PyTree) -> jax.Array:
    return batch_outputs(spec, carry, params, batch, key)[0]


def _objective(
    spec: RunSpec, carry: Carry, key: jax.Array, batch: PyTree, params: PyTree
) -> tuple[jax.Array, tuple[PyTree, dict[str, jax.Array]]]:
    """The loss, and the next state and the metrics, in the precision that the model uses."""
    if dtype := spec.settings.compute_dtype:
        params, batch = cast_floats((params, batch), dtype)
    else:
        params = carry.dtypes.restore(params)
    problem = at_step(spec.problem, carry.step)
    loss, state, metrics = loss_outputs(problem, params, carry.state, batch, key)
    return loss, (state, metrics)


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
