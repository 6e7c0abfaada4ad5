"""The description of what is optimized, and one way to call its functions."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxsgd.core.broadcasting import accidental_pairs
from jaxsgd.core.jaxprs import Graph
from jaxsgd.core.traces import Handle
from jaxsgd.core.tracing import Tracing, boundary, invoke
from jaxsgd.core.trees import PyTree
from jaxsgd.training.data import (
    count_rows,
    is_loader,
    shared_rows,
    take_rows,
    to_device,
    with_columns_of,
)
from jaxsgd.training.loader import Loader
from jaxsgd.training.sampling import Weights

ROLES = "init", "loss", "evaluate", "data"
_GIVEN = {"key", "training", "step"}  # The loop gives these to the functions that declare them.


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """A model, its loss and its data.

    A problem is a pytree whose leaves are its data, so it can be an argument of `jax.jit`.

    Args:
        init: `init(key) -> params`, any pytree of floating-point arrays.
        loss: `loss(params, batch) -> scalar`, the mean over the batch. If it also declares a
            parameter `key`, it gets a fresh one each step. If it declares `training`, that is
            false in evaluation, where the loss should leave out dropout and penalties. If it
            declares `step`, it gets the number of steps so far. It may return `(value, metrics)`,
            with a dict of scalars that are recorded as `train_<metric>`.
        data: A pytree of arrays that share a first axis of rows; `None` for a function with no
            data; a function `(key, step) -> batch`; or, for `train`, an iterable of batches.
        eval_data: Named sets of rows, evaluated at each record.
        evaluate: `evaluate(params, batch) -> dict` of any scalars of a whole set, recorded as
            `<set>_<metric>`. The default gives the loss and its metrics, with `training=False`.
        has_state: If true, `init` returns `(params, state)`, `loss(params, state, batch)` returns
            `(value, state)` or `(value, state, metrics)`, and the evaluation is
            `evaluate(params, state, batch)`.
        weights: A number for each row. Batches then hold each row in proportion to its weight.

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

    init: Callable[..., PyTree]
    loss: Callable[..., ArrayLike | tuple[ArrayLike, PyTree]]
    data: Any = None
    eval_data: Mapping[str, PyTree] = dataclasses.field(default_factory=dict)
    evaluate: Callable[..., Mapping[str, ArrayLike]] | None = None
    has_state: bool = False
    hyperparams: Mapping[str, Any] = dataclasses.field(default_factory=dict, kw_only=True)
    weights: Any = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for name, function in {"init": self.init, "loss": self.loss}.items():
            if not callable(function):
                raise TypeError(f"{name} must be a function, got {type(function).__name__}.")
        for name in {"key", "training"} & {*list(parameters(self.loss))[: 2 + self.has_state]}:
            raise TypeError(
                f"loss must declare `{name}` after the batch: loss(params, batch, {name})."
            )
        for role in (role for role in ("loss", "evaluate") if "step" in declared(self, role)):
            step = parameters(getattr(self, role))["step"]
            if step.default not in (step.empty, None, 0):
                raise TypeError(
                    f"a parameter named `step` is given the number of steps so far, and this one "
                    f"has the default {step.default!r}. If it means something else, rename it."
                )
        sets = {} if self.eval_data is None else self.eval_data
        if not isinstance(sets, Mapping) or not all(isinstance(name, str) for name in sets):
            raise TypeError('eval_data must name its sets, as in eval_data={"val": (x, y)}.')
        if "train" in sets:
            raise ValueError(
                'eval_data cannot name a set "train": train_loss is the mean batch loss. Call it '
                '"full", for example.'
            )
        vars(self)["eval_data"] = {
            name: to_device(with_columns_of(self.data, rows), f"eval_data[{name!r}]")
            for name, rows in sets.items()
        }
        if self._holds_rows:
            vars(self)["data"] = to_device(self.data, "data")
        elif is_loader(self.data):
            vars(self)["_loader"] = Loader(self.data)
        if self.weights is not None and not isinstance(self.weights, Weights):
            if not self.rows:
                raise TypeError("weights needs a table as data, whose rows it can weight.")
            vars(self)["weights"] = Weights.of(self.weights, self.rows)
        elif self.weights is not None and len(self.weights.ends) != self.rows:
            raise ValueError(f"the weights are those of other data than {self}. Give new ones.")

    @property
    def rows(self) -> int | None:
        """The number of training rows, or `None` if the data is not a table."""
        return count_rows(self.data) if self._holds_rows else None

    @property
    def accepts(self) -> set[str]:
        """The names of the hyperparameters that the problem's functions declare."""
        return {name for role in ROLES for name in declared(self, role)} - _GIVEN

    def bind(self, **hyperparams: object) -> Self:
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
        return _initialize(self._bound("init"), self.has_state, key)

    def objective(
        self, params: PyTree, state: PyTree, batch: PyTree, key: jax.Array, *, training: bool = True
    ) -> tuple[jax.Array, PyTree]:
        """Return the loss of a batch, in float32 or wider, and the next state."""
        return loss_outputs(self, params, state, batch, key, training=training)[:2]

    def metrics(
        self, params: PyTree, state: PyTree, batch: PyTree, key: jax.Array
    ) -> dict[str, jax.Array]:
        """Return the evaluation metrics of a batch."""
        if self.evaluate is None:
            loss, _, more = loss_outputs(self, params, state, batch, key, training=False)
            return {"loss": loss, **more}
        evaluate = self._bound("evaluate", key=key, training=False)
        return _metrics(evaluate, self._model(params, state), batch)

    def draw(self, key: jax.Array, step: ArrayLike) -> PyTree:
        """Return a batch from a data function."""
        return _draw(self._bound("data"), key, step)

    def prepare(self, rows: PyTree) -> PyTree:
        """Return new rows in the form in which the problem's functions take them."""
        return rows

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        fields = {role: getattr(self, role) for role in ROLES}
        table = fields.pop("data") if self._holds_rows else None
        traced = {n: x for n, x in self.hyperparams.items() if _is_child(x) or n == "step"}
        handles = {role: x for role, x in fields.items() if isinstance(x, Handle)}
        functions = tuple(item for item in fields.items() if item[0] not in handles)
        fixed = tuple(item for item in self.hyperparams.items() if item[0] not in traced)
        children = table, self.eval_data, traced, handles, self.weights
        return children, (functions, self.has_state, fixed)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: tuple[Any, ...]) -> Self:
        table, eval_data, traced, handles, weights = children
        functions, has_state, fixed = static
        problem = object.__new__(cls)  # Leaves may be placeholders, so nothing is validated.
        vars(problem).update(
            {"data": table, **dict(functions), **handles},
            eval_data=eval_data,
            has_state=has_state,
            weights=weights,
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
        return not (self.data is None or draws_batches(self) or is_loader(self.data))

    def _model(self, params: PyTree, state: PyTree) -> tuple[PyTree, ...]:
        return (params, state) if self.has_state else (params,)

    def _bound(self, role: str, **extra: object) -> Partial:
        """One of the functions, with the hyperparameters that it declares."""
        known = {"step": np.int32(0), **self.hyperparams, **extra}
        chosen = {name: known[name] for name in declared(self, role) if name in known}
        return Partial(invoke, getattr(self, role), **chosen)


def with_handles(problem: Problem, tracing: Tracing) -> Problem:
    """A plain `Problem` with handles in place of the user's functions and values."""
    for name in ("initialize", "objective", "metrics", "draw"):
        if getattr(type(problem), name) is not getattr(Problem, name):
            raise TypeError(
                f"{type(problem).__name__} overrides Problem.{name}, which compiled programs do "
                "not call. Put that code in the problem's init, loss, evaluate or data function."
            )
    referred = Problem.tree_unflatten(*reversed(problem.tree_flatten()))
    fields = vars(referred)
    for role in ROLES:
        if callable(function := fields[role]):
            fields[role] = tracing.refer_to_object(f"<{role}>", function, parameters(function))
    fields["hyperparams"] = {
        name: value if isinstance(value, Handle) else tracing.refer(name, value)
        for name, value in problem.hyperparams.items()
    }
    return referred


def loss_outputs(
    problem: Problem,
    params: PyTree,
    state: PyTree,
    batch: PyTree,
    key: jax.Array,
    *,
    training: bool = True,
) -> tuple[jax.Array, PyTree, dict[str, jax.Array]]:
    """All that the loss returns: its value, the next state, and its further metrics."""
    loss = problem._bound("loss", key=key, training=training)
    call = _training_loss if training else _evaluation_loss
    return call(loss, problem._model(params, state), batch)


def at_step(problem: Problem, step: ArrayLike) -> Problem:
    """Tell the number of steps so far to the problem's functions that declare it."""
    if not any("step" in declared(problem, role) for role in ("loss", "evaluate")):
        return problem
    told = copy.copy(problem)
    vars(told)["hyperparams"] = {**problem.hyperparams, "step": step}
    return told


def unweighted(problem: Problem) -> Problem:
    """The problem with a table that repeats each row about as often as training draws it."""
    if problem.weights is None:
        return problem
    even = copy.copy(problem)
    vars(even).update(data=take_rows(problem.data, problem.weights.typical_rows()), weights=None)
    return even


def open_loader(problem: Problem, step: int) -> Loader:
    """The problem's batches for a run that has taken `step` steps in earlier calls."""
    loader = vars(problem).get("_loader") or Loader(problem.data)
    loader.open(step)
    return loader


def with_batch_size(problem: Problem, batch_size: int | None) -> Problem:
    """Tell the batch size to the problem's functions that declare it."""
    takes_it = batch_size and "batch_size" in problem.accepts
    return problem.bind(batch_size=batch_size) if takes_it else problem


def declared(problem: Problem, role: str) -> list[str]:
    """The parameters that one of a problem's functions has beyond those of its role."""
    function = getattr(problem, role)
    leading = {"init": 1, "data": 2}.get(role, 2 + problem.has_state)
    if isinstance(function, Handle):
        return list(function.parameters[leading:])
    return list(parameters(function))[leading:] if callable(function) else []


def draws_batches(problem: Problem) -> bool:
    """Whether the problem's data is a function."""
    return callable(problem.data) or isinstance(problem.data, Handle)


def require_evaluation(problem: Problem, swept: Collection[str] = ()) -> None:
    """Refuse to validate with a loss that cannot be told that it is not training."""
    takes = declared(problem, "loss")
    if not problem.eval_data or problem.evaluate is not None or "training" in takes:
        return
    reasons = {
        "takes a key, so its dropout would stay on": "key" in takes,
        "has state, so it would use the statistics of the evaluation rows": problem.has_state,
    } | {
        f"takes {name}, which is swept, so its penalty would count in the ranking": name in takes
        for name in swept
    }
    for reason in (reason for reason, applies in reasons.items() if applies):
        raise TypeError(
            f"the problem has eval_data and no evaluate, and its loss {reason}. Add a parameter "
            "`training` to the loss, which is false in evaluation, or give the problem an evaluate."
        )


def parameters(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    """The named parameters of `function`, in order."""
    return {
        name: parameter
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def takes_any_keyword(function: Callable[..., object]) -> bool:
    """Whether `function` has `**kwargs`."""
    return any(x.kind == x.VAR_KEYWORD for x in inspect.signature(function).parameters.values())


def is_traced(value: Any) -> bool:
    """Whether a hyperparameter is an input of the compiled program instead of a part of it."""
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
    return isinstance(value, float) or (is_array and jnp.issubdtype(value.dtype, jnp.inexact))


def _is_child(value: object) -> bool:
    is_table = isinstance(value, np.ndarray | jax.Array) and value.ndim > 0
    return is_table or is_traced(value) or isinstance(value, Handle)


def _refuse_accidental_pairs(graph: Graph, function: object, model: object, batch: PyTree) -> None:
    rows = shared_rows(batch) or 0
    if rows > 1 and (shapes := accidental_pairs(graph, jax.tree.leaves(batch), rows)):
        raise ValueError(
            f"the loss or a metric combines arrays of shapes {shapes[0]} and {shapes[1]}, which "
            f"broadcasting turns into all {rows} x {rows} pairs of the batch's rows. Give both one "
            "shape, with .squeeze(-1) for example. If you mean all pairs, write a[:, None] and "
            "b[None, :]."
        )


@boundary()
def _initialize(
    init: Callable[[jax.Array], PyTree], has_state: bool, key: jax.Array
) -> tuple[PyTree, PyTree]:
    model = init(key)
    if has_state and not (isinstance(model, tuple) and len(model) == 2):
        raise TypeError("with has_state=True, init must return the pair (params, state).")
    params, state = model if has_state else (model, None)
    if not jax.tree.leaves(params):
        raise ValueError(f"init returned no parameters ({params!r}). Return a tree of arrays.")
    return jax.tree.map_with_path(_as_parameter, params), jax.tree.map(_as_array, state)


def _objective(
    loss: Callable[..., object], model: tuple[PyTree, ...], batch: PyTree
) -> tuple[jax.Array, PyTree, dict[str, jax.Array]]:
    value: Any = loss(*model, batch)
    state = None
    if len(model) > 1:
        if not (isinstance(value, tuple) and len(value) in (2, 3)):
            raise TypeError("with has_state=True, loss must return the pair (value, state).")
        value, state = (value[::2] if len(value) == 3 else value[0]), value[1]
        if len(structures := {jax.tree.structure(tree) for tree in (model[1], state)}) > 1:
            raise TypeError(
                f"loss must return a state with the structure that init gave it, got "
                f"{' and '.join(map(str, structures))}. Have init return all of it."
            )
    value, more = value if isinstance(value, tuple) and len(value) == 2 else (value, {})
    if not isinstance(more, Mapping):
        raise TypeError(
            f"loss returned a {type(more).__name__} beside its value. Further numbers go in a "
            'dict, as in (value, {"accuracy": accuracy}), and a state needs has_state=True.'
        )
    if "loss" in more:
        raise ValueError('the loss cannot name a further metric "loss". Choose another name.')
    return _as_scalar(value, "loss"), state, _as_metrics(more)


_training_loss = boundary(differentiated=True, check=_refuse_accidental_pairs)(_objective)
_evaluation_loss = boundary(check=_refuse_accidental_pairs)(_objective)


@boundary(check=_refuse_accidental_pairs)
def _metrics(
    evaluate: Callable[..., object], model: tuple[PyTree, ...], batch: PyTree
) -> dict[str, jax.Array]:
    values = evaluate(*model, batch)
    if not isinstance(values, Mapping):
        raise TypeError('evaluate must return a dict of scalars, as in {"loss": value}.')
    return _as_metrics(values)


@boundary()
def _draw(data: Callable[..., PyTree], key: jax.Array, step: ArrayLike) -> PyTree:
    return data(key, step)


def _as_array(leaf: ArrayLike) -> jax.Array:
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def _as_parameter(path: jax.tree_util.KeyPath, leaf: ArrayLike) -> jax.Array:
    if not (is_traced(leaf) or isinstance(leaf, complex)):
        kind = getattr(leaf, "dtype", type(leaf).__name__)
        raise TypeError(
            f"params{jax.tree_util.keystr(path)} is of type {kind}, which has no gradient. Make it "
            "a floating-point array, or move it to the state (has_state=True) or out of the tree."
        )
    return _as_array(leaf)


def _as_metrics(values: Mapping[str, Any]) -> dict[str, jax.Array]:
    return {name: _as_scalar(value, f"metric {name!r}") for name, value in values.items()}


def _as_scalar(value: Any, name: str) -> jax.Array:
    is_number = isinstance(value, jax.Array | np.ndarray | np.generic | int | float)
    if not is_number or jnp.ndim(value) or jnp.iscomplexobj(value):
        got = jax.typeof(value).str_short() if is_number else f"a {type(value).__name__}"
        raise ValueError(f"{name} must be a real scalar, got {got}. Return the mean of the batch.")
    return jnp.asarray(value, jnp.promote_types(jnp.result_type(value), jnp.float32))
