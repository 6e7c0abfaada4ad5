"""How the loop calls an optimizer, and which parameters it evaluates."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import optax
from jax.tree_util import Partial

from jaxsgd.core.traces import LibraryHandle
from jaxsgd.core.tracing import Tracing, boundary, invoke
from jaxsgd.core.trees import PyTree
from jaxsgd.optimizers.rule import is_built_in
from jaxsgd.optimizers.solutions import solution
from jaxsgd.training.methods import Context, call_update
from jaxsgd.training.sampling import Stream, stream_key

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

    It must be the outermost wrapper. A model's state is computed again for those parameters.
    `averaged`, SAM and Optax's schedule-free optimizers need no wrapper.
    """
    checked = as_optimizer(optimizer)
    return _Evaluated(checked.init, checked.update, eval_params)


def as_optimizer(optimizer: object) -> optax.GradientTransformationExtraArgs | _Evaluated:
    """Check an optimizer, and make its `update` accept extra arguments."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"expected an Optax transformation, such as jaxsgd.adam(1e-3); got {optimizer!r}."
        )
    if isinstance(optimizer, _Evaluated | optax.GradientTransformationExtraArgs):
        return optimizer
    update = functools.partial(call_update, optimizer.update)
    return optax.GradientTransformationExtraArgs(optimizer.init, update)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An optimizer as a program holds it: a way to make it, with handles for the user's objects.

    One of ours that holds only numbers is held itself, and so need not be traced in every call.

    Attributes:
        is_evaluated: Whether it may come from `with_eval_params`.
        takes_key: Whether its factory is to be given each run's key.
    """

    make: Partial
    is_evaluated: bool = dataclasses.field(default=False, metadata={"static": True})
    takes_key: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def is_ours(self) -> bool:
        return self.make.func is not invoke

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
        takes_key: bool,
    ) -> Self:
        """From a factory and its keyword arguments, with handles for its floats."""
        handle = tracing.refer_to_object("<factory>", factory)
        if any(
            factory is known for module in (optax, optax.contrib) for known in vars(module).values()
        ):
            handle = LibraryHandle(handle.name)
        optimizer = cls(Partial(invoke, handle, **arguments), takes_key=takes_key)
        built_in, is_evaluated = tracing.evaluate(_inspect, optimizer.of_run(0).make) or (
            None,
            True,
        )
        if built_in is None:
            return dataclasses.replace(optimizer, is_evaluated=is_evaluated)
        return cls(Partial(_itself, built_in))

    def of_run(self, seed: Any) -> Self:
        """The optimizer of the run with this seed."""
        if not self.takes_key:
            return self
        key = stream_key(seed, Stream.FACTORY)
        make = Partial(invoke, *self.make.args, **self.make.keywords, key=key)
        return dataclasses.replace(self, make=make, takes_key=False)

    def init(self, params: PyTree) -> optax.OptState:
        return _init(self.make, params)

    def update(
        self, grads: PyTree, opt_state: optax.OptState, params: PyTree, ask: Callable[[], Context]
    ) -> tuple[PyTree, optax.OptState]:
        """The updates and the next state. Our own optimizers never `ask` for the context."""
        return _update(self.make, grads, opt_state, params, None if self.is_ours else ask())

    def eval_params(self, opt_state: optax.OptState, params: PyTree) -> PyTree:
        """The parameters that are evaluated and returned."""
        if self.is_evaluated:
            return _eval_params(self.make, opt_state, params)
        return solution(opt_state, params)

    def evaluates_iterate(self, opt_state: optax.OptState, params: PyTree) -> bool:
        """Whether `eval_params` gives the parameters just as they are."""
        jaxpr = jax.make_jaxpr(self.eval_params)(opt_state, params).jaxpr
        return list(jaxpr.outvars) == list(jaxpr.invars[len(jax.tree.leaves(opt_state)) :])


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
    return opt_state


@boundary()
def _update(
    make: _Make,
    grads: PyTree,
    opt_state: optax.OptState,
    params: PyTree,
    context: Context | None,
) -> tuple[PyTree, optax.OptState]:
    optimizer, extra = make(), context.arguments(grads) if context else {}
    updates, opt_state = call_update(optimizer.update, grads, opt_state, params, **extra)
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
    return solution(opt_state, params)
