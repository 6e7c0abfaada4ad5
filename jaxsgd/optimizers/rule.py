"""What every optimizer shares: from a formula for one leaf to an Optax transformation."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath, Partial, keystr
from jax.typing import ArrayLike

from jaxsgd.core.trees import Numeric, PyTree
from jaxsgd.optimizers import rates, trees
from jaxsgd.optimizers.hyperparameters import Parameterized, as_scalar
from jaxsgd.optimizers.rates import LearningRate

LeafStep = Callable[..., tuple[jax.Array, ...]]

_SQUARED_MAGNITUDES = ("nu", "sum_of_squares")  # Slots that are real for a complex leaf too.


class Rule(Parameterized):
    """The hyperparameters and the formula of one optimizer.

    A subclass names its `State`, a NamedTuple that starts with `count` and `next_rate`, and gives
    its `formula`. Dtypes, schedules, `None` leaves and checks are handled here.
    """

    State: ClassVar[Any]
    slots: ClassVar[tuple[str, ...]] = ()  # The fields of `State` that mirror the parameters.

    learning_rate: LearningRate

    def accumulator(self, slot: str, param: ArrayLike) -> jax.Array:
        """The initial value of a slot for one leaf: zeros of at least float32, sharded like it."""
        precision = _real_dtype if slot in _SQUARED_MAGNITUDES else _working_dtype
        return jnp.zeros_like(param, precision(jnp.result_type(param)))

    def formula(self, rate: Numeric, count: jax.Array) -> LeafStep:
        """Does one step's scalar work and returns `(grad, *slots) -> (update, *slots)`.

        `count` includes this step. `rate` and the fields of `self` are in the working dtype.
        """
        raise NotImplementedError

    def operands(self, params: PyTree, grads: PyTree) -> list[list[ArrayLike | None]]:
        """Further arguments of the formula, each as a list over the leaves of `grads`."""
        return []

    def init(self, params: PyTree) -> optax.OptState:
        dtypes = {trees.float_dtype("params", *leaf) for leaf in jax.tree.leaves_with_path(params)}
        slots = {name: jax.tree.map(partial(self.accumulator, name), params) for name in self.slots}
        count = jnp.zeros((), jnp.int32)
        widest = np.result_type(np.float32, *map(_real_dtype, dtypes))
        return self.State(count, self._stored_rate(count, widest), **slots)

    def update(
        self, updates: PyTree, state: optax.OptState, params: PyTree
    ) -> tuple[PyTree, optax.OptState]:
        grads, structure = trees.flatten(updates)
        count = optax.safe_increment(state.count)
        # The rate comes from `self`, never from the state: injection and resuming replace it.
        leaf_rates = trees.spread(
            "learning_rate", rates.evaluate(self.learning_rate, state.count), updates
        )
        if params is not None:
            for leaf, param in zip(grads, trees.align("params", params, structure), strict=True):
                _check_against_param(*leaf, param)
        columns = [trees.align("the state", getattr(state, n), structure) for n in self.slots]
        operands = self.operands(params, updates)

        formulas: dict[tuple[int, np.dtype], LeafStep] = {}  # Leaves share their scalar work.

        def step(
            path: KeyPath, grad: ArrayLike | None, rate: Numeric | float | None, *arguments: Any
        ) -> tuple[jax.Array | None, ...]:
            slots = arguments[: len(columns)]
            if grad is None:
                return None, *slots
            if rate is None:
                raise ValueError(f"params{keystr(path)} has a gradient, but its rate is None.")
            dtype = trees.float_dtype("grads", path, grad)
            if slots:
                trees.check_shape(path, grad, slots[0])
            real = _real_dtype(slots[0].dtype if slots else dtype)
            if (key := (id(rate), real)) not in formulas:
                scalar = as_scalar("learning_rate", rate, real)
                formulas[key] = self.astype(real).formula(scalar, count)
            working = np.promote_types(real, np.complex64) if dtype.kind == "c" else real
            update, *new_slots = formulas[key](cast(grad, working), *arguments)
            return cast(update, dtype), *new_slots

        rows = [
            step(*leaf, *rest)
            for leaf, *rest in zip(grads, leaf_rates, *columns, *operands, strict=True)
        ]
        updates, *slots = (
            structure.unflatten(row[index] for row in rows) for index in range(1 + len(columns))
        )
        return updates, state._replace(
            count=count,
            next_rate=self._stored_rate(count, rate_dtype(state)),
            **dict(zip(self.slots, slots, strict=True)),
        )

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        """The rule as an Optax transformation, and a pytree of its hyperparameters."""
        return optax.GradientTransformationExtraArgs(Partial(_init, self), Partial(_update, self))

    def _stored_rate(self, count: jax.Array, dtype: np.dtype) -> PyTree:
        return rates.as_arrays(rates.evaluate(self.learning_rate, count), dtype)


def is_built_in(optimizer: optax.GradientTransformation) -> bool:
    """Whether a transformation is one of ours, and holds no function of anyone else's."""

    def is_ours(node: object) -> bool:
        if isinstance(node, Partial):
            return node.func in (_init, _update)
        return not isinstance(node, Parameterized) or type(node).__module__.startswith("jaxsgd.")

    is_plain = type(optimizer) is optax.GradientTransformationExtraArgs
    if not (is_plain and all(isinstance(function, Partial) for function in optimizer)):
        return False
    return all(map(is_ours, jax.tree.leaves(optimizer, lambda node: not is_ours(node))))


def _init(rule: Rule, params: PyTree) -> optax.OptState:
    return rule.init(params)


def _update(
    rule: Rule,
    /,
    updates: PyTree,
    state: optax.OptState,
    params: PyTree = None,
    **extra_args: object,
) -> tuple[PyTree, optax.OptState]:
    return rule.update(updates, state, params)


def rate_dtype(state: optax.OptState) -> np.dtype:
    """The dtype that `init` chose for the scalars of `state`."""
    return jnp.result_type(np.float32, *jax.tree.leaves(state.next_rate))


def cast(x: ArrayLike, dtype: np.dtype) -> jax.Array:
    """`x` as a JAX array of `dtype`, at no cost in tracing if it already is one."""
    return x if isinstance(x, jax.Array) and x.dtype == dtype else jnp.asarray(x, dtype)


def _working_dtype(dtype: np.dtype) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(dtype if dtype.itemsize >= 4 else np.float32)


def _real_dtype(dtype: np.dtype) -> np.dtype:
    return np.finfo(_working_dtype(dtype)).dtype


def _check_against_param(path: KeyPath, grad: ArrayLike | None, param: ArrayLike | None) -> None:
    if grad is None:
        return
    trees.check_shape(path, grad, param)
    given, needed = trees.float_dtype("grads", path, grad), trees.float_dtype("params", path, param)
    if (given.kind == "c") != (needed.kind == "c"):
        raise TypeError(
            f"grads{keystr(path)} is {given}, but its parameter is {needed}. Both need to be "
            "real, or both complex."
        )
