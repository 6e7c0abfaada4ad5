"""How the loop calls an optimizer, and which parameters it evaluates."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self, TypeVar

import jax
import numpy as np
import optax
from jax.tree_util import Partial

from jaxsgd.core.traces import LibraryHandle
from jaxsgd.core.tracing import Tracing, boundary, invoke
from jaxsgd.core.trees import PyTree
from jaxsgd.optimizers.rule import is_built_in

State = TypeVar("State")
_Make = Callable[[], optax.GradientTransformation]  # A factory with its arguments bound.


class _Evaluated(NamedTuple):
    init: optax.TransformInitFn
    update: optax.TransformUpdateExtraArgsFn
    eval_params: Callable[[optax.OptState, PyTree], PyTree]


def with_eval_params(
    optimizer: optax.GradientTransformation,
    eval_params: Callable[[optax.OptState, PyTree], PyTree],
) -> _Evaluated:
    """Evaluate and return `eval_params(opt_state, params)` instead of the iterate itself.

    Use it for iterate averaging, as the outermost wrapper. Optax's schedule-free optimizers need
    no wrapper: their evaluation parameters are used by default.
    """
    checked = as_optimizer(optimizer)
    return _Evaluated(checked.init, checked.update, eval_params)


def as_optimizer(optimizer: object) -> optax.GradientTransformationExtraArgs | _Evaluated:
    """Check an optimizer, and make its `update` accept extra arguments."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"expected an Optax transformation, such as jaxsgd.adam(1e-3); got {optimizer!r}."
        )
    keep = isinstance(optimizer, _Evaluated)
    return optimizer if keep else optax.with_extra_args_support(optimizer)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An optimizer as a program holds it: a way to make it, with handles for the user's objects.

    One of ours that holds only numbers is held itself, and so need not be traced in every call.

    Attributes:
        is_evaluated: Whether it may come from `with_eval_params`.
    """

    make: Partial
    is_evaluated: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, optimizer: optax.GradientTransformation, tracing: Tracing) -> Self:
        """From a transformation. If it is a pytree, its floats and arrays become inputs."""
        as_optimizer(optimizer)
        leaves, structure = jax.tree.flatten(optimizer)
        leaves = [_refer(f"optimizer[{i}]", leaf, tracing) for i, leaf in enumerate(leaves)]
        assemble = functools.partial(jax.tree.unflatten, structure)
        if is_built_in(optimizer):
            return cls(Partial(_itself, assemble(leaves)))
        make = Partial(invoke, tracing.refer("<optimizer>", assemble), leaves)
        return cls(make, isinstance(optimizer, _Evaluated))

    @classmethod
    def from_factory(
        cls,
        factory: Callable[..., optax.GradientTransformation],
        arguments: Mapping[str, object],
        tracing: Tracing,
    ) -> Self:
        """From a factory and its keyword arguments, with handles for its floats."""
        handle = tracing.refer_to_object("<factory>", factory)
        if any(
            factory is known for module in (optax, optax.contrib) for known in vars(module).values()
        ):
            handle = LibraryHandle(handle.name)
        make = Partial(invoke, handle, **arguments)
        built_in, is_evaluated = tracing.evaluate(_inspect, make) or (None, True)
        return cls(make, is_evaluated) if built_in is None else cls(Partial(_itself, built_in))

    def init(self, params: PyTree) -> optax.OptState:
        return _init(self.make, params)

    def update(
        self, grads: PyTree, opt_state: optax.OptState, params: PyTree, **extra: object
    ) -> tuple[PyTree, optax.OptState]:
        """The updates and the next state. Functions among `extra` must be `Partial`s."""
        extra = extra if self.make.func is invoke else {}  # Ours read none of it.
        return _update(self.make, grads, opt_state, params, extra)

    def eval_params(self, opt_state: optax.OptState, params: PyTree) -> PyTree:
        """The parameters that are evaluated and returned."""
        if self.is_evaluated:
            return _eval_params(self.make, opt_state, params)
        return _schedule_free_params(opt_state, params)


def find_states(opt_state: optax.OptState, kind: type[State]) -> list[State]:
    """The states of one kind, however deep in chains and wrappers they lie."""

    def is_wanted(node: object) -> bool:
        return isinstance(node, kind)

    return list(filter(is_wanted, jax.tree.leaves(opt_state, is_leaf=is_wanted)))


def _refer(name: str, value: object, tracing: Tracing) -> object:
    is_plain = type(value) in (bool, int)
    return value if is_plain else tracing.refer(name, value)


def _itself(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    return optimizer


def _inspect(make: _Make) -> tuple[optax.GradientTransformation | None, bool]:
    """The optimizer if it is one of ours, and whether it comes from `with_eval_params`."""
    optimizer = make()
    return optimizer if is_built_in(optimizer) else None, isinstance(optimizer, _Evaluated)


@boundary()
def _init(make: _Make, params: PyTree) -> optax.OptState:
    opt_state = as_optimizer(make()).init(params)
    if isinstance(opt_state, optax.LookaheadState) != isinstance(params, optax.LookaheadParams):
        raise TypeError(
            "optax.lookahead and optax.LookaheadParams go together. Have init return "
            "LookaheadParams.init_synced(params), and have the loss read params.fast."
        )
    if find_states(opt_state, optax.contrib.DifferentiallyPrivateAggregateState):
        raise TypeError(
            "optax.contrib.dpsgd needs a gradient for each example, and the loop gives an "
            "optimizer the gradient of the batch. Train with it in a loop of your own."
        )
    return opt_state


@boundary()
def _update(
    make: _Make,
    grads: PyTree,
    opt_state: optax.OptState,
    params: PyTree,
    extra: dict[str, object],
) -> tuple[PyTree, optax.OptState]:
    updates, opt_state = as_optimizer(make()).update(grads, opt_state, params, **extra)
    given = dict(jax.tree.leaves_with_path(updates))
    for path, param in jax.tree.leaves_with_path(params):
        if (shape := np.shape(given.get(path, param))) != param.shape:
            raise ValueError(
                f"the optimizer gave an update of shape {shape} for params"
                f"{jax.tree_util.keystr(path)}, which has shape {param.shape}. It gets the "
                "gradient of the batch, not one for each example, and must keep that shape."
            )
    return updates, opt_state


@boundary()
def _eval_params(make: _Make, opt_state: optax.OptState, params: PyTree) -> PyTree:
    if isinstance(optimizer := make(), _Evaluated):
        return optimizer.eval_params(opt_state, params)
    return _schedule_free_params(opt_state, params)


def _schedule_free_params(opt_state: optax.OptState, params: PyTree) -> PyTree:
    if not (states := find_states(opt_state, optax.contrib.ScheduleFreeState)):
        return params
    if len(states) > 1 or len(jax.tree.leaves(states[0].z)) != len(jax.tree.leaves(params)):
        raise ValueError(
            "a schedule-free optimizer covers only some of the parameters. Say how to evaluate "
            "them with jaxsgd.with_eval_params."
        )
    return optax.contrib.schedule_free_eval_params(states[0], params)
