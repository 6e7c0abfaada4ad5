"""The compiled loop: an inner loop over steps inside an outer loop over records."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxsgd.core.trees import PyTree, select
from jaxsgd.training.records import Record, record
from jaxsgd.training.step import Carry, RunSpec, fetch, step
from jaxsgd.training.timeline import EqualIntervals, Intervals

_TRANSPOSED_SIZE = 2**14  # A model with a larger matrix runs one configuration at a time.


def advance(
    spec: RunSpec,
    carry: Carry,
    feed: PyTree,
    intervals: Intervals | EqualIntervals,
    *,
    unroll: int = 1,
    remat: bool = False,
    transposed: bool = False,
) -> tuple[Carry, Record]:
    """Run one segment, and return its records stacked by interval.

    Args:
        feed: For each step of the segment, its rows or a loader's batch; or `None`.
        unroll: The steps in one iteration of a loop of `EqualIntervals`. Their batches are gathered
            together, ahead of them.
        remat: Recompute each step in reverse mode, instead of keeping its intermediates.
        transposed: Carry small, tall matrices transposed. Under `vmap`, XLA makes their gradients
            that way, and it vectorizes an update along the last axis only.
    """
    start, template = carry.step, (carry.params, carry.opt_state)

    def transpose(carry: Carry) -> Carry:
        if not transposed:
            return carry
        params, opt_state = jax.tree.map(_transpose, (carry.params, carry.opt_state), template)
        return carry._replace(params=params, opt_state=opt_state)

    def batch_at(at: jax.Array) -> PyTree:
        return fetch(spec, at, jax.tree.map(lambda x: _take(x, at - start), feed))

    def one_step(carry: Carry) -> Carry:
        return transpose(step(spec, transpose(carry), batch_at(carry.step))[0])

    def several_steps(carry: Carry) -> Carry:
        batches = lax.optimization_barrier(jax.vmap(batch_at)(carry.step + lax.iota("i4", unroll)))
        carry, _ = lax.scan(
            lambda c, b: (step(spec, c, b)[0], None), transpose(carry), batches, unroll=True
        )
        return transpose(carry)

    def walk(carry: Carry, length: Any) -> Carry:
        if unroll > 1 and feed is not None and isinstance(length, int):
            carry, length = _repeat(several_steps, carry, length // unroll), length % unroll
        body = jax.checkpoint(one_step, prevent_cse=False) if remat else one_step
        return _repeat(body, carry, length, unroll=unroll if feed is None else 1)

    @functools.partial(jax.jit, inline=True)  # So that `blank` costs no second trace.
    def measure(carry: Carry) -> tuple[Carry, Record]:
        needs_batch = spec.settings.probes or spec.settings.has_loader or carry.metrics
        batch = batch_at(carry.step) if needs_batch else None
        after, values = record(spec, transpose(carry), batch)
        return after._replace(params=carry.params, opt_state=carry.opt_state), values

    carry = transpose(carry)
    blank = jax.eval_shape(measure, carry)[1]

    def skip(carry: Carry) -> tuple[Carry, Record]:
        return carry, optax.tree.zeros_like(blank)

    def interval(before: Carry, length: Any, recorded: Any) -> tuple[Carry, Record]:
        carry = walk(before, length)
        if isinstance(recorded, bool):
            carry, values = measure(carry) if recorded else skip(carry)
        else:
            carry, values = lax.cond(recorded, measure, skip, carry)
        if before.plateau is not None:  # A stopped run stands still while its neighbours go on.
            still = select(before.plateau.stopped_at < 0, carry, before)
            # One that stopped at step 0 has yet to learn the loss that its record shows.
            guard = still.guard._replace(first_loss=carry.guard.first_loss)
            carry = still._replace(step=carry.step, guard=guard)
        return carry, values

    if isinstance(intervals, EqualIntervals):
        carry, stacked = lax.scan(
            lambda c, _: interval(c, intervals.length, intervals.recorded),
            carry,
            length=intervals.count,
        )
        return transpose(carry), stacked

    def next_interval(index: jax.Array, state: tuple[Carry, Record]) -> tuple[Carry, Record]:
        is_certain = spec.settings.record_every == 1 and spec.settings.record_at is None
        recorded = is_certain or intervals.recorded
        carry, values = interval(state[0], _take(intervals.lengths, index), recorded)
        put = functools.partial(
            lax.dynamic_update_index_in_dim, index=index, axis=0, allow_negative_indices=False
        )
        return carry, jax.tree.map(put, state[1], values)

    stacked = jax.tree.map(lambda x: jnp.zeros((len(intervals.lengths), *x.shape), x.dtype), blank)
    carry, stacked = lax.fori_loop(jnp.int32(0), intervals.count, next_interval, (carry, stacked))
    return transpose(carry), stacked


def _take(array: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def _transpose(leaf: jax.Array, upright: jax.Array) -> jax.Array:
    is_tall = upright.ndim == 2 and upright.shape[0] >= upright.shape[1]
    return leaf.T if is_tall and upright.size <= _TRANSPOSED_SIZE else leaf


def _repeat(body: Callable[[Carry], Carry], carry: Carry, count: Any, unroll: int = 1) -> Carry:
    if isinstance(count, int):
        if not count:
            return carry
        return lax.scan(lambda c, _: (body(c), None), carry, length=count, unroll=unroll)[0]
    stop = carry.step + count
    return lax.while_loop(lambda carry: carry.step < stop, body, carry)
