"""Find out whether the schedule of any optimizer has ended, from how it steps down a slope."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from jaxsgd.core.tracing import Tracing
from jaxsgd.core.trees import PyTree, like
from jaxsgd.training.methods import Context, wants_example_gradients, with_own_noise
from jaxsgd.training.optimizer import Optimizer

_FEWEST_STEPS, _MOST_STEPS = 1000, 100_000  # To wait for a move: a schedule may only pause.
_ROUNDING = 1e-6  # Of its earlier rate, which is what rounding leaves of a rate of 0.
_STEADY = 0.8
_EARLIER = 31, 4, 2, 1  # The counters are shifted right by these, to give earlier steps.


def has_ended(
    optimizer: Any, params: PyTree, opt_state: optax.OptState, batch: PyTree, steps: int
) -> bool:
    """Whether the optimizer moved earlier, and will not in `steps` from the state's counters on.

    `batch` need only have the right shapes, for a method that asks for it.
    """
    if not any(map(is_counter, jax.tree.leaves(opt_state))):
        return False
    wait = np.int32(np.clip(steps, _FEWEST_STEPS, _MOST_STEPS))
    with Tracing() as tracing:
        given = Optimizer.of(optimizer, tracing), params, opt_state, batch, wait
        move, arrays = tracing.compile(_first_move, *given, np.int32(0), np.float32(0))

    def size(shift: int, least: float = 0.0) -> float:
        return move([*arrays[:-2], np.int32(shift), np.float32(least)]).item()

    least = _ROUNDING * max(map(size, _EARLIER))
    # A rate that has decayed this far is still falling, unlike what rounding leaves.
    return least > 0 and size(0, least) == 0 and size(-1) >= _STEADY * size(0)


def is_counter(leaf: Any) -> bool:
    return not leaf.shape and jnp.issubdtype(leaf.dtype, jnp.integer)


def _first_move(
    optimizer: Optimizer,
    params: PyTree,
    aged: optax.OptState,
    batch: PyTree,
    wait: Any,
    shift: Any,
    least: Any,
) -> jax.Array:
    """The size of the first update above `least`, or 0.

    The counters of `aged` are shifted right, or doubled if `shift` is -1. Only they advance,
    so the rest of it is always that of a new optimizer.
    """
    fresh = like(with_own_noise(optimizer.init(params), 0), aged)
    grads = optax.tree.ones_like(params)
    grads = grads.fast if isinstance(grads, optax.LookaheadParams) else grads
    if wants_example_gradients(aged):
        grads = jax.tree.map(lambda x: x[None], grads)
    context = Context(jnp.float32(1), Partial(_slope, params), batch, batch, jax.random.key(0))

    def with_counters(opt_state: optax.OptState, shift: Any = 0) -> optax.OptState:
        def choose(new: jax.Array, old: jax.Array) -> jax.Array:
            if not is_counter(new):
                return new
            return jnp.where(shift < 0, 2 * old, old >> jnp.asarray(abs(shift), old.dtype))

        return jax.tree.map(choose, fresh, like(opt_state, aged))

    def attempt(state: tuple[Any, Any, optax.OptState]) -> tuple[Any, Any, optax.OptState]:
        updates, opt_state = optimizer.update(grads, state[2], params, lambda: context)
        sizes = [jnp.abs(x).max(initial=0).astype(np.float32) for x in jax.tree.leaves(updates)]
        size = jnp.stack(sizes).max()
        return state[0] + 1, jnp.where(size <= least, 0, size), with_counters(opt_state)

    first = jnp.int32(0), jnp.float32(0), with_counters(aged, shift)
    return jax.lax.while_loop(lambda state: (state[0] < wait) & (state[1] == 0), attempt, first)[1]


def _slope(origin: PyTree, params: PyTree, rows: PyTree) -> jax.Array:
    return 1 + jnp.real(optax.tree.sum(optax.tree.sub(params, origin)))
