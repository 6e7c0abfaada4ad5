"""Reading an optimizer's state, however deep in chains and wrappers it lies."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import keystr

from jaxsgd.core.trees import PyTree
from jaxsgd.optimizers import trees
from jaxsgd.optimizers.descent import NesterovState


def current_learning_rate(opt_state: optax.OptState) -> PyTree:
    """The learning rate that the next update will use: a scalar, or a tree for `per_leaf`.

    Looks through chains and wrappers, and includes the factor of a `reduce_on_plateau` that is
    chained after the optimizer. Under `inject_hyperparams` it is the injected value, which for an
    injected schedule is that of the last update.

    >>> from jaxsgd import optimizers, schedules
    >>> schedule = schedules.exponential(1.0, factor=0.5)
    >>> optimizer = optax.chain(optax.clip(1.0), optimizers.adam(schedule))
    >>> _, state = optimizer.update(1.0, optimizer.init(0.0))
    >>> print(current_learning_rate(state))
    0.5
    """
    return rate_of_step(opt_state, opt_state)


def rate_of_step(opt_state: optax.OptState, next_opt_state: optax.OptState) -> PyTree:
    """The rate of the update between two states. An injected one is known only afterwards."""
    found = list(_find(opt_state))
    if not found:
        raise ValueError(
            f"This {type(opt_state).__name__} holds no learning rate. Pass the state of a jaxsgd "
            "optimizer, alone or wrapped, or wrap another in optax.inject_hyperparams."
        )
    if len(found) > 1:
        raise ValueError(
            f"The state holds {len(found)} learning rates, but one is needed. Pass one of "
            f"{', '.join('opt_state' + where for where, _, _ in found)}."
        )
    ((_, state, scale),), ((_, after, _),) = found, _find(next_opt_state)
    rate = after.hyperparams["learning_rate"] if _is_injected(state) else state.next_rate
    return jax.tree.map(lambda leaf: jnp.asarray(leaf * scale), rate)


def nesterov_iterate(params: PyTree, opt_state: optax.OptState) -> PyTree:
    """The textbook iterate θ of `nag`, from the look-ahead point θ − ηβv held in `params`.

    η is the rate of the last update. Leaves that another optimizer of a `partition` owns are
    returned as they are.

    >>> from jaxsgd.optimizers import nag
    >>> optimizer, params = nag(0.1), 1.0
    >>> update, state = optimizer.update(params, optimizer.init(params))  # The gradient of θ²/2.
    >>> params += update
    >>> print(f"{params:.2f} {nesterov_iterate(params, state):.2f}")
    0.81 0.90
    """
    found = [
        (state, scale)
        for _, state, scale in _find(opt_state, injected=False)
        if isinstance(state, NesterovState)
    ]
    if not found:
        raise ValueError(
            f"This {type(opt_state).__name__} holds no Nesterov momentum. Pass the state of nag or "
            "of sgd(nesterov=True); other optimizers' parameters need no correction."
        )
    for state, scale in found:
        params = _step_back(params, state, scale)
    return params


def _step_back(params: PyTree, state: NesterovState, scale: float | jax.Array) -> PyTree:
    trace = jax.tree.map(lambda v: None if _is_masked(v) else v, state.trace, is_leaf=_is_masked)
    velocities, structure = trees.flatten(trace)
    distances = trees.spread("learning_rate", state.look_ahead, trace)
    return structure.unflatten(
        param if v is None else _shift(param, v * (distance * scale))
        for param, (_, v), distance in zip(
            structure.flatten_up_to(params), velocities, distances, strict=True
        )
    )


def _shift(param: PyTree, offset: jax.Array) -> PyTree:
    return jax.tree.map(lambda array: optax.apply_updates(array, offset), param)  # Keeps any box.


def _find(
    node: optax.OptState, where: str = "", scale: float | jax.Array = 1.0, *, injected: bool = True
) -> Iterator[tuple[str, optax.OptState, float | jax.Array]]:
    """Yields each state that holds a rate, with its path and the plateau factor that follows it."""
    if "next_rate" in getattr(node, "_fields", ()) or (injected and _is_injected(node)):
        yield where, jax.tree.map(_unbox, node, is_leaf=_is_box), scale
        return
    children, _ = jax.tree.flatten_with_path(node, lambda child: child is not node)
    for path, child in reversed(children):
        if isinstance(child, optax.contrib.ReduceLROnPlateauState):
            scale = scale * child.scale if type(node) is tuple else scale
        elif path:
            yield from _find(child, where + keystr(path), scale, injected=injected)


def _is_injected(node: optax.OptState) -> bool:
    return "hyperparams" in getattr(node, "_fields", ()) and "learning_rate" in node.hyperparams


def _is_box(node: object) -> bool:
    """Whether `node` stands in for an array, as the variables of Flax NNX do."""
    return callable(getattr(node, "__jax_array__", None))


def _unbox(node: Any) -> Any:
    return node.__jax_array__() if _is_box(node) else node


def _is_masked(node: object) -> bool:
    return isinstance(node, optax.MaskedNode)
