"""A running average of an optimizer's iterates."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxsgd.core.trees import PyTree, like
from jaxsgd.optimizers.hyperparameters import Bounds, below_one
from jaxsgd.optimizers.solutions import AveragedState, solution

_step = Bounds("a step, not a fraction of the run: 0, or at least 1", lambda x: (x == 0) | (x >= 1))


def averaged(
    optimizer: optax.GradientTransformation,
    decay: ArrayLike | None = None,
    *,
    start: ArrayLike = 0,
) -> optax.GradientTransformationExtraArgs:
    """Train as `optimizer` does, and evaluate and return the average of its iterates.

    A model's state, such as its batch statistics, is computed again for the averaged parameters.
    In a loop of your own the average is `opt_state.average`.

    Args:
        decay: With none, all iterates count equally, as in Polyak averaging and SWA. Otherwise
            each counts `decay` times as much as the next, and the weights add up to 1.
        start: The number of first iterates to leave out. Until then the average is the iterate.

    >>> import jaxsgd as sg
    >>> problem = sg.Problem(lambda key: 0.0, lambda x, batch: -x)  # The iterates are 1, 2, 3, 4.
    >>> float(sg.train(problem, averaged(sg.sgd(1.0), start=2), steps=4).params)
    3.5
    """
    if not hasattr(optimizer, "update"):
        raise TypeError(f"averaged needs an optimizer, such as jaxsgd.sgd(0.1); got {optimizer!r}.")
    inner, start = optax.with_extra_args_support(optimizer), _step("start", start)
    decay = None if decay is None else below_one("decay", decay)

    def init(params: PyTree) -> AveragedState:
        return AveragedState(jnp.zeros((), jnp.int32), params, inner.init(params))

    def update(
        grads: PyTree, state: AveragedState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, AveragedState]:
        if params is None:
            raise ValueError("averaged needs the parameters: call update(grads, state, params).")
        updates, inner_state = inner.update(grads, state.inner_state, params, **extra)
        count = optax.safe_increment(state.count)
        terms = jnp.maximum(count - start, 1).astype(float)
        weight = 1 / terms
        if decay is not None:  # This is (1 − d) / (1 − dⁿ), in a form that keeps its digits.
            log = jnp.log1p(-(1 - decay))
            weight = jnp.expm1(log) / jnp.expm1(terms * log)

        def blend(old: jax.Array, new: jax.Array) -> jax.Array:
            return jnp.where(terms == 1, new, old + weight.astype(old.dtype) * (new - old))

        iterate = solution(inner_state, optax.apply_updates(params, updates))
        average = jax.tree.map(blend, state.average, iterate)
        return updates, AveragedState(count, like(average, state.average), inner_state)

    return optax.GradientTransformationExtraArgs(init, update)
