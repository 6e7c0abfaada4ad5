"""A function and its gradient as the gradient check calls them: on a list of named arrays."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsgd.diagnostics.point import Point, call
from jaxsgd.training.cache import cached
from jaxsgd.training.data import PyTree, take_rows
from jaxsgd.training.problem import is_traced

_ROWS = 64
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class Objective:
    """`fn(params, *args)` as a function of the floating-point leaves of `params`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        params: PyTree,
        gradient: Callable[[PyTree], PyTree] | None,
        args: tuple[PyTree, ...] = (),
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
        self._gradient, self._args = gradient, args

    @classmethod
    def of_problem(cls, point: Point, gradient: Callable[[PyTree], PyTree] | None) -> Self:
        """The loss at a fixed batch, key and state. A user's gradient is that of all the rows."""
        batch = call(_batch, point, most=None if gradient else _ROWS)
        return cls(_loss, point.params, gradient, (point._replace(params=None), batch))

    @contextlib.contextmanager
    def compiled(self) -> Iterator[tuple[Callable[..., Any], Callable[..., list[np.ndarray]]]]:
        """Yield the value and the gradient as functions of the leaves, compiled if they trace."""
        plain = self._value, jax.grad(self._value)
        leaves, structure = jax.tree.flatten(self._args)

        def build() -> list[Callable[..., Any]]:
            return [jax.jit(functools.partial(_with_args, f, structure)) for f in plain]

        def run(which: int, point: list[Any]) -> Any:
            if programs[which] is not None:
                try:
                    return programs[which](point, leaves)
                except _NEEDS_VALUES:  # It branches in Python, or computes in NumPy.
                    programs[which] = None
            return plain[which](jax.device_put(point), *self._args)

        def gradient(point: list[Any]) -> list[np.ndarray]:
            if self._gradient is None:
                return [np.asarray(leaf) for leaf in run(1, point)]
            return self._match(self._gradient(self._build(jax.device_put(point))))

        with (
            jax.default_matmul_precision("highest"),
            cached((self._value, structure), build) as (known, _),
        ):
            programs = list(known)
            yield functools.partial(run, 0), gradient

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


def _build(structure: Any, fixed: list[Any], places: list[int], leaves: list[Any]) -> PyTree:
    free = dict(zip(places, leaves, strict=True))
    return structure.unflatten(free.get(index, leaf) for index, leaf in enumerate(fixed))


def _value(fn: Callable[..., Any], build: Callable[..., Any], leaves: list[Any], *args: Any) -> Any:
    value = fn(build(leaves), *args)
    is_number = isinstance(value, jax.Array | np.ndarray | np.generic | int | float)
    if not is_number or jnp.ndim(value) or jnp.iscomplexobj(value):
        got = jax.typeof(value).str_short() if is_number else f"a {type(value).__name__}"
        raise ValueError(f"fn must return a real scalar, got {got}. Return its sum or its mean.")
    return value


def _with_args(function: Callable[..., Any], structure: Any, point: Any, leaves: Any) -> Any:
    return function(point, *structure.unflatten(leaves))


def _batch(point: Point, most: int | None) -> PyTree:
    problem = point.problem
    if callable(problem.data):
        return problem.draw(jax.random.fold_in(point.key, 1), point.step)
    if most and problem.rows and problem.rows > most:
        return take_rows(problem.data, jax.random.choice(point.key, problem.rows, (most,)))
    return problem.data


def _loss(params: PyTree, point: Point, batch: PyTree) -> jax.Array:
    return point.problem.objective(params, point.state, batch, point.key)[0]
