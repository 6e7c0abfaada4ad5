"""The forms a learning rate can take: a number, a schedule, or one of those for each leaf."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial, keystr
from jax.typing import ArrayLike, DTypeLike

from jaxsgd.core.trees import PyTree
from jaxsgd.optimizers.hyperparameters import Parameterized, as_pytree, as_scalar, non_negative


def number_or_schedule(name: str, value: object) -> optax.ScalarOrSchedule:
    """Returns `value` if it is a function of the step or a valid constant rate."""
    return as_pytree(value) if callable(value) else non_negative(name, value)


def _is_schedule(node: object) -> bool:
    # `callable` would not do: the nodes of an Equinox model are callable too.
    return isinstance(node, Parameterized | Partial)


def _tree_of_rates(name: str, tree: PyTree) -> PyTree:
    return jax.tree.map_with_path(
        lambda path, rate: number_or_schedule(name + keystr(path), rate), tree, is_leaf=_is_schedule
    )


class per_leaf(Parameterized):
    """A learning rate for each leaf or subtree of the parameters.

    Args:
        rates: a pytree with the structure of the parameters, or a prefix of it, whose leaves are
            numbers or schedules.

    >>> from jaxsgd.optimizers import sgd
    >>> params = {"body": jnp.ones(()), "head": jnp.ones(())}
    >>> optimizer = sgd(per_leaf({"body": 0.25, "head": 0.5}))
    >>> updates, _ = optimizer.update(params, optimizer.init(params))
    >>> print(updates["body"], updates["head"])
    -0.25 -0.5
    """

    rates: Annotated[PyTree, _tree_of_rates]


def _learning_rate(name: str, value: object) -> optax.ScalarOrSchedule | per_leaf:
    if isinstance(value, dict | list | tuple):
        raise TypeError(
            f"{name} is a {type(value).__name__}, but it must be a number or a schedule. For a "
            "rate per leaf, wrap it in per_leaf. To try several rates, use a sweep."
        )
    return value if isinstance(value, per_leaf) else number_or_schedule(name, value)


Rate = Annotated[Any, number_or_schedule]
LearningRate = Annotated[Any, _learning_rate]


def evaluate(learning_rate: LearningRate, step: ArrayLike) -> PyTree:
    """The rate at `step`: a number, or for `per_leaf` a tree of numbers."""
    if isinstance(learning_rate, per_leaf):
        return jax.tree.map(
            lambda rate: evaluate(rate, step), learning_rate.rates, is_leaf=_is_schedule
        )
    return learning_rate(step) if callable(learning_rate) else learning_rate


def as_arrays(rates: PyTree, dtype: DTypeLike) -> PyTree:
    """Evaluated rates as scalar arrays of one dtype, fit to be kept in an optimizer's state."""
    return jax.tree.map(lambda rate: jnp.asarray(as_scalar("learning_rate", rate, dtype)), rates)
