"""The description of what is optimized, and one way to call its functions."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsgd.training.data import PyTree, count_rows, is_loader, to_device


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """A model, its loss and its data.

    A problem is a pytree whose leaves are its data, so it can be an argument of `jax.jit`.

    Args:
        init: `init(key) -> params`, any pytree of floating-point arrays.
        loss: `loss(params, batch) -> scalar`, the mean over the batch. If it also declares a
            parameter `key`, it gets a fresh one each step.
        data: A pytree of arrays that share a first axis of rows; `None` for a function with no
            data; a function `(key, step) -> batch`; or, for `train`, an iterable of batches.
        eval_data: Named sets of rows, evaluated at each record.
        evaluate: `evaluate(params, batch) -> dict` of batch means, recorded as `<set>_<metric>`.
            The default gives `{"loss": ...}`.
        has_state: If true, `init` returns `(params, state)`, `loss(params, state, batch)` returns
            `(value, state)`, and the evaluation is `evaluate(params, state, batch)`.

    Any further parameter of these functions is a hyperparameter. A sweep sets it by name, and so
    does `bind`.

    >>> problem = Problem(
    ...     init=lambda key: jnp.zeros(()),
    ...     loss=lambda mean, x: jnp.mean((x - mean) ** 2),
    ...     data=[1.0, 2.0, 6.0],
    ... )
    >>> problem
    Problem(3 rows)
    """

    init: Callable[..., Any]
    loss: Callable[..., Any]
    data: Any = None
    eval_data: Mapping[str, PyTree] = dataclasses.field(default_factory=dict)
    evaluate: Callable[..., Mapping[str, Any]] | None = None
    has_state: bool = False
    hyperparams: Mapping[str, Any] = dataclasses.field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        for name, function in {"init": self.init, "loss": self.loss}.items():
            if not callable(function):
                raise TypeError(f"{name} must be a function, got {type(function).__name__}.")
        if "key" in list(parameters(self.loss))[: 2 + self.has_state]:
            raise TypeError("loss must declare `key` after the batch: loss(params, batch, key).")
        sets = {} if self.eval_data is None else self.eval_data
        if not isinstance(sets, Mapping) or not all(isinstance(name, str) for name in sets):
            raise TypeError('eval_data must name its sets, as in eval_data={"val": (x, y)}.')
        if "train" in sets:
            raise ValueError(
                'eval_data cannot name a set "train": train_loss is the mean batch loss. Call it '
                '"full", for example.'
            )
        vars(self)["eval_data"] = {
            name: to_device(rows, f"eval_data[{name!r}]") for name, rows in sets.items()
        }
        if self._holds_rows:
            vars(self)["data"] = to_device(self.data, "data")

    @property
    def rows(self) -> int | None:
        """The number of training rows, or `None` if the data is not a table."""
        return count_rows(self.data) if self._holds_rows else None

    @property
    def accepts(self) -> set[str]:
        """The names of the hyperparameters that the problem's functions declare."""
        roles = ("init", "loss", "evaluate", "data")
        return {name for role in roles for name in self._declared(role)} - {"key"}

    def bind(self, **hyperparams: Any) -> Self:
        """Return the problem with these hyperparameters set. Floats may be tracers."""
        if unknown := hyperparams.keys() - self.accepts:
            raise TypeError(
                f"no function of the problem declares {sorted(unknown)}. They declare "
                f"{sorted(self.accepts)}."
            )
        bound = copy.copy(self)
        vars(bound)["hyperparams"] = {**self.hyperparams, **hyperparams}
        return bound

    def initialize(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """Return `(params, state)`; the state is `None` unless `has_state`."""
        model = self._call("init", key)
        if self.has_state and not (isinstance(model, tuple) and len(model) == 2):
            raise TypeError("with has_state=True, init must return the pair (params, state).")
        params, state = model if self.has_state else (model, None)
        if not jax.tree.leaves(params):
            raise ValueError(f"init returned no parameters ({params!r}). Return a tree of arrays.")
        return jax.tree.map_with_path(_as_parameter, params), jax.tree.map(_as_array, state)

    def objective(
        self, params: PyTree, state: PyTree, batch: PyTree, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        """Return the loss of a batch, in float32 or wider, and the next state."""
        value = self._call("loss", *self._model(params, state), batch, key=key)
        if self.has_state:
            if not (isinstance(value, tuple) and len(value) == 2):
                raise TypeError("with has_state=True, loss must return the pair (value, state).")
            value, after = value
            if len(structures := {jax.tree.structure(tree) for tree in (state, after)}) > 1:
                raise TypeError(
                    f"loss must return a state with the structure that init gave it, got "
                    f"{' and '.join(map(str, structures))}. Have init return all of it."
                )
            state = after
        return _as_mean(value, "loss"), state

    def metrics(
        self, params: PyTree, state: PyTree, batch: PyTree, key: jax.Array
    ) -> dict[str, jax.Array]:
        """Return the evaluation metrics of a batch."""
        if self.evaluate is None:
            return {"loss": self.objective(params, state, batch, key)[0]}
        values = self._call("evaluate", *self._model(params, state), batch, key=key)
        if not isinstance(values, Mapping):
            raise TypeError('evaluate must return a dict of batch means, as in {"loss": value}.')
        return {name: _as_mean(value, f"metric {name!r}") for name, value in values.items()}

    def draw(self, key: jax.Array, step: jax.Array) -> PyTree:
        """Return a batch from a data function."""
        return self._call("data", key, step)

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        table, source = (self.data, None) if self._holds_rows else (None, self.data)
        traced = {n: x for n, x in self.hyperparams.items() if is_traced(x) or _is_table(x)}
        static = tuple(item for item in self.hyperparams.items() if item[0] not in traced)
        functions = (self.init, self.loss, self.evaluate, source)
        return (table, self.eval_data, traced), (*functions, self.has_state, static)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: tuple[Any, ...]) -> Self:
        table, eval_data, traced = children
        init, loss, evaluate, source, has_state, fixed = static
        problem = object.__new__(cls)  # Leaves may be placeholders, so nothing is validated.
        vars(problem).update(
            init=init,
            loss=loss,
            data=table if source is None else source,
            eval_data=eval_data,
            evaluate=evaluate,
            has_state=has_state,
            hyperparams={**dict(fixed), **traced},
        )
        return problem

    def __repr__(self) -> str:
        source = "no data" if self.data is None else "streamed data"
        parts = [f"{self.rows} rows" if self.rows else source]
        parts += [f"{name}: {count_rows(rows)} rows" for name, rows in self.eval_data.items()]
        parts += [f"{name}={value!r}" for name, value in self.hyperparams.items()]
        return f"Problem({', '.join(parts)})"

    @property
    def _holds_rows(self) -> bool:
        return not (self.data is None or callable(self.data) or is_loader(self.data))

    def _model(self, params: PyTree, state: PyTree) -> tuple[PyTree, ...]:
        # New containers, since a loss may change the ones that it is given, as Equinox does.
        return jax.tree.map(lambda leaf: leaf, (params, state) if self.has_state else (params,))

    def _declared(self, role: str) -> list[str]:
        function = getattr(self, role)
        leading = {"init": 1, "data": 2}.get(role, 2 + self.has_state)
        return list(parameters(function))[leading:] if callable(function) else []

    def _call(self, role: str, *args: Any, **extra: Any) -> Any:
        known = {**self.hyperparams, **extra}
        chosen = {name: known[name] for name in self._declared(role) if name in known}
        return getattr(self, role)(*args, **chosen)


def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The named parameters of `function`, in order."""
    return {
        name: parameter
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def is_traced(value: Any) -> bool:
    """Whether a hyperparameter is an input of the compiled program instead of a part of it."""
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
    return isinstance(value, float) or (is_array and jnp.issubdtype(value.dtype, jnp.inexact))


def _is_table(value: object) -> bool:
    return isinstance(value, np.ndarray | jax.Array) and value.ndim > 0


def _as_array(leaf: Any) -> jax.Array:
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def _as_parameter(path: jax.tree_util.KeyPath, leaf: Any) -> jax.Array:
    if not (is_traced(leaf) or isinstance(leaf, complex)):
        kind = getattr(leaf, "dtype", type(leaf).__name__)
        raise TypeError(
            f"params{jax.tree_util.keystr(path)} is of type {kind}, which has no gradient. Make it "
            "a floating-point array, or move it to the state (has_state=True) or out of the tree."
        )
    return _as_array(leaf)


def _as_mean(value: Any, name: str) -> jax.Array:
    is_number = isinstance(value, jax.Array | np.ndarray | np.generic | int | float)
    if not is_number or jnp.ndim(value) or jnp.iscomplexobj(value):
        got = jax.typeof(value).str_short() if is_number else f"a {type(value).__name__}"
        raise ValueError(f"{name} must be a real scalar, got {got}. Return the mean of the batch.")
    return jnp.asarray(value, jnp.promote_types(jnp.result_type(value), jnp.float32))
