"""What some methods need beyond a gradient: more of the problem, noise, or each row's gradient."""

import collections
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxsgd.core.fingerprint import is_key
from jaxsgd.core.trees import PyTree
from jaxsgd.optimizers.solutions import AveragedState, find_states
from jaxsgd.training.sampling import mix


class Context(NamedTuple):
    """What the loop can tell an optimizer's `update` about a step.

    Attributes:
        loss_fn: A `Partial` that gives the loss of some parameters on some rows.
        data: The whole table, or `None`.
    """

    value: jax.Array
    loss_fn: Callable[[PyTree, PyTree], jax.Array]
    batch: PyTree
    data: PyTree
    key: jax.Array

    def arguments(self, grads: PyTree) -> dict[str, Any]:
        def value_fn(params: PyTree) -> jax.Array:
            return self.loss_fn(params, self.batch)

        def grad_fn(params: PyTree, index: int = 0) -> PyTree:
            return optax.tree.conj(jax.grad(value_fn)(params))

        functions = {"value_fn": value_fn, "obj_fn": value_fn, "grad_fn": grad_fn}
        return self._asdict() | functions | {"grad": grads}


def call_update(update: Callable[..., Any], *args: PyTree, **offered: Any) -> Any:
    """Call an optimizer's `update` with those of the offered arguments that it accepts.

    A wrapper such as `optax.chain` takes any, and hands them all to transformations that may not.
    Nothing but their `TypeError` says which those are.
    """
    declared = list(inspect.signature(update).parameters.values())
    if not any(x.kind == x.VAR_KEYWORD for x in declared):
        offered = {x.name: offered[x.name] for x in declared[len(args) :] if x.name in offered}
    while True:
        try:
            return update(*args, **offered)
        except TypeError as error:
            _, _, complaint = str(error).lower().partition("unexpected keyword argument")
            complaint = complaint.partition("did you mean")[0]
            if not (refused := [name for name in offered if repr(name) in complaint]):
                raise
            offered = {name: x for name, x in offered.items() if name not in refused}


def wants_example_gradients(opt_state: optax.OptState) -> bool:
    """Whether the optimizer clips the gradient of each row, and so must be given them all."""
    kind = optax.contrib.DifferentiallyPrivateAggregateState
    if not (found := find_states(opt_state, kind)):
        return False
    first = opt_state
    while True:
        if isinstance(first, AveragedState | optax.InjectStatefulHyperparamsState):
            first = first.inner_state
        elif type(first) in (tuple, collections.OrderedDict) and first:  # A chain, or a named one.
            first = first[0] if isinstance(first, tuple) else next(iter(first.values()))
        else:
            break
    if not isinstance(first, kind) or len(found) > 1:
        raise TypeError(
            "DP-SGD gets a gradient for each row, so it must be the first link of its chain, once, "
            f"and inside no wrapper. Here a {type(first).__name__} would see them first. Put other "
            "transformations after optax.contrib.differentially_private_aggregate."
        )
    return True


def with_own_noise(opt_state: optax.OptState, seed: Any) -> optax.OptState:
    """Mix a seed into the random keys of a state. Seed 0 changes nothing, and twice undoes it."""

    def is_hutchinson(node: object) -> bool:
        return isinstance(node, optax.contrib.HutchinsonState)

    def mixed(node: Any) -> Any:
        if is_hutchinson(node):  # Its default key is a plain array.
            key = node.key if is_key(node.key) else jax.random.wrap_key_data(node.key)
            return node._replace(key=mixed(key))
        if not is_key(node):
            return node
        words = jax.random.key_data(node) ^ mix(jnp.asarray(seed, jnp.uint32))
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(node))

    return jax.tree.map(mixed, opt_state, is_leaf=is_hutchinson)
