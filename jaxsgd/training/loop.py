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
from jaxsgd.training.step import Carry, Trial, fetch, step
from jaxsgd.training.timeline import EqualLegs, Legs

_TURNED_SIZE = 2**14  # A model with a larger matrix runs one configuration at a time.


def advance(
    trial: Trial,
    carry: Carry,
    feed: PyTree,
    legs: Legs | EqualLegs,
    *,
    unroll: int = 1,
    remat: bool = False,
    turned: bool = False,
) -> tuple[Carry, Record]:
    """Run one segment, and return its records stacked by leg.

    Args:
        feed: For each step of the segment, its rows or a loader's batch; or `None`.
        unroll: The steps in one iteration of a loop of `EqualLegs`. Their batches are gathered
            together, ahead of them.
        remat: Recompute each step in reverse mode, instead of keeping its intermediates.
        turned: Carry small, tall matrices transposed. Under `vmap`, XLA makes their gradients
            that way, and it vectorizes an update along the last axis only.
    """
    start, template = carry.step, (carry.params, carry.opt_state)

    def turn(carry: Carry) -> Carry:
        if not turned:
            return carry
        params, opt_state = jax.tree.map(_turn, (carry.params, carry.opt_state), template)
        return carry._replace(params=params, opt_state=opt_state)

    def batch_at(at: jax.Array) -> PyTree:
        pick = functools.partial(lax.dynamic_index_in_dim, index=at - start, keepdims=False)
        return fetch(trial, at, jax.tree.map(lambda x: pick(x, allow_negative_indices=False), feed))

    def one_step(carry: Carry) -> Carry:
        return turn(step(trial, turn(carry), batch_at(carry.step))[0])

    def several_steps(carry: Carry) -> Carry:
        batches = lax.optimization_barrier(jax.vmap(batch_at)(carry.step + lax.iota("i4", unroll)))
        carry, _ = lax.scan(
            lambda c, b: (step(trial, c, b)[0], None), turn(carry), batches, unroll=True
        )
        return turn(carry)

    def walk(carry: Carry, length: Any) -> Carry:
        if unroll > 1 and feed is not None and isinstance(length, int):
            carry, length = _repeat(several_steps, carry, length // unroll), length % unroll
        body = jax.checkpoint(one_step, prevent_cse=False) if remat else one_step
        return _repeat(body, carry, length, unroll=unroll if feed is None else 1)

    @functools.partial(jax.jit, inline=True)  # So that `blank` costs no second trace.
    def measure(carry: Carry) -> tuple[Carry, Record]:
        needs_batch = trial.settings.probes or trial.settings.has_loader
        batch = batch_at(carry.step) if needs_batch else None
        after, values = record(trial, turn(carry), batch)
        return carry._replace(tally=after.tally, best=after.best, plateau=after.plateau), values

    carry = turn(carry)
    blank = jax.eval_shape(measure, carry)[1]

    def skip(carry: Carry) -> tuple[Carry, Record]:
        return carry, optax.tree.zeros_like(blank)

    def leg(before: Carry, length: Any, recorded: Any) -> tuple[Carry, Record]:
        carry = walk(before, length)
        if isinstance(recorded, bool):
            carry, values = measure(carry) if recorded else skip(carry)
        else:
            carry, values = lax.cond(recorded, measure, skip, carry)
        if before.plateau is not None:  # A stopped run stands still while its neighbours go on.
            still = select(before.plateau.stopped_at < 0, carry, before)
            carry = still._replace(step=carry.step, guard=carry.guard)
        return carry, values

    if isinstance(legs, EqualLegs):
        carry, stacked = lax.scan(
            lambda c, _: leg(c, legs.length, legs.recorded), carry, length=legs.count
        )
        return turn(carry), stacked

    def next_leg(index: jax.Array, state: tuple[Carry, Record]) -> tuple[Carry, Record]:
        recorded = trial.settings.record_every == 1 or legs.recorded
        length = lax.dynamic_index_in_dim(legs.lengths, index, keepdims=False)
        carry, values = leg(state[0], length, recorded)
        put = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
        return carry, jax.tree.map(put, state[1], values)

    stacked = jax.tree.map(lambda x: jnp.zeros((len(legs.lengths), *x.shape), x.dtype), blank)
    carry, stacked = lax.fori_loop(jnp.int32(0), legs.count, next_leg, (carry, stacked))
    return turn(carry), stacked


def _turn(leaf: jax.Array, upright: jax.Array) -> jax.Array:
    is_tall = upright.ndim == 2 and upright.shape[0] >= upright.shape[1]
    return leaf.T if is_tall and upright.size <= _TURNED_SIZE else leaf


def _repeat(body: Callable[[Carry], Carry], carry: Carry, count: Any, unroll: int = 1) -> Carry:
    if isinstance(count, int):
        if not count:
            return carry
        return lax.scan(lambda c, _: (body(c), None), carry, length=count, unroll=unroll)[0]
    stop = carry.step + count
    return lax.while_loop(lambda carry: carry.step < stop, body, carry)
