"""A function and its gradient as the gradient check calls them: on a list of named arrays."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from jaxsgd.core.tracing import Compiled, Tracing, boundary
from jaxsgd.core.trees import Numeric, PyTree
from jaxsgd.diagnostics.point import Meter, Point
from jaxsgd.training.data import take_rows
from jaxsgd.training.problem import draws_batches, is_traced

Leaves = Sequence[Numeric]

_ROWS = 64
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class Objective:
    """`fn(params)` as a function of the floating-point leaves of `params`."""

    def __init__(
        self,
        fn: Callable[[PyTree], ArrayLike],
        params: PyTree,
        gradient: Callable[[PyTree], PyTree] | None,
    ) -> None:
        named, structure = jax.tree.flatten_with_path(params)
        free = {
            index: (path, leaf)
            for index, (path, leaf) in enumerate(named)
            if is_traced(leaf) or isinstance(leaf, complex)
        }
        if not free:
            raise ValueError(
                f"params has no floating-point leaves, got {params!r}. Write 1 as 1.0."
            )
        self.names = [jax.tree_util.keystr(path) for path, _ in free.values()]
        self.leaves = [jnp.asarray(leaf) for _, leaf in free.values()]
        fixed = [None if index in free else leaf for index, (_, leaf) in enumerate(named)]
        self._build = functools.partial(_build, structure, fixed, list(free))
        self._value = functools.partial(_value, fn, self._build)
        self._gradient = gradient

    @classmethod
    def of_problem(cls, point: Point, gradient: Callable[[PyTree], PyTree] | None) -> Self:
        """The loss at a fixed batch, key and state. A user's gradient is that of all the rows."""
        batch = Meter(point.problem)(_batch, point, None if gradient else _ROWS)
        return cls(functools.partial(_loss, point, batch), point.params, gradient)

    @contextlib.contextmanager
    def compiled(
        self,
    ) -> Iterator[tuple[Callable[[Leaves], ArrayLike], Callable[[Leaves], list[np.ndarray]]]]:
        """Yield the value and the gradient as functions of the leaves, compiled if they trace."""
        tracing = Tracing()
        handle = tracing.refer_to_object("<fn>", self._value)
        programs: dict[Callable[..., object], Compiled | None] = {}

        def run(function: Callable[..., Any], point: Leaves) -> Any:
            if function not in programs:
                try:
                    programs[function] = tracing.compile(function, handle, point)[0]
                except _NEEDS_VALUES:  # It branches in Python, or computes in NumPy.
                    programs[function] = None
            program = programs[function]
            return program(point) if program else function(self._value, jax.device_put(point))

        def gradient(point: Leaves) -> list[np.ndarray]:
            if self._gradient is None:
                return [np.asarray(leaf) for leaf in run(_gradient_of, point)]
            return self._match(self._gradient(self._build(jax.device_put(point))))

        with tracing, jax.default_matmul_precision("highest"):
            yield functools.partial(run, _value_of), gradient

    def _match(self, grads: PyTree) -> list[np.ndarray]:
        found = {jax.tree_util.keystr(path): g for path, g in jax.tree.leaves_with_path(grads)}
        for name, leaf in zip(self.names, self.leaves, strict=True):
            if name not in found or np.shape(found[name]) != leaf.shape:
                got = f"shape {np.shape(found[name])}" if name in found else "nothing"
                raise ValueError(
                    f"gradient gave {got} for params{name}, which has shape {leaf.shape}. Return "
                    "a tree with the structure and the shapes of params."
                )
        return [np.asarray(found[name]) for name in self.names]


def _build(structure: PyTreeDef, fixed: list[object], places: list[int], leaves: Leaves) -> PyTree:
    free = dict(zip(places, leaves, strict=True))
    return structure.unflatten(free.get(index, leaf) for index, leaf in enumerate(fixed))


def _value(
    fn: Callable[[PyTree], ArrayLike], build: Callable[[Leaves], PyTree], leaves: Leaves
) -> ArrayLike:
    value = fn(build(leaves))
    is_number = isinstance(value, jax.Array | np.ndarray | np.generic | int | float)
    if not is_number or jnp.ndim(value) or jnp.iscomplexobj(value):
        got = jax.typeof(value).str_short() if is_number else f"a {type(value).__name__}"
        raise ValueError(f"fn must return a real scalar, got {got}. Return its sum or its mean.")
    return value


@boundary(differentiated=True)
def _value_of(function: Callable[[Leaves], ArrayLike], leaves: Leaves) -> ArrayLike:
    return function(leaves)


def _gradient_of(function: Callable[[Leaves], ArrayLike], leaves: Leaves) -> list[jax.Array]:
    return jax.grad(_value_of, 1)(function, leaves)


def _batch(point: Point, most: int | None) -> PyTree:
    problem = point.problem
    if draws_batches(problem):
        return problem.draw(jax.random.fold_in(point.key, 1), point.step)
    if most and problem.rows and problem.rows > most:
        return take_rows(problem.data, jax.random.choice(point.key, problem.rows, (most,)))
    return problem.data


def _loss(point: Point, batch: PyTree, params: PyTree) -> jax.Array:
    return point.problem.objective(params, point.state, batch, point.key)[0]
