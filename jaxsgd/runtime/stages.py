"""Trace functions of pytrees into stages, and see what their outputs depend on."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal, Var

from jaxsgd.core.fingerprint import digest, fingerprint
from jaxsgd.core.jaxprs import Graph
from jaxsgd.engines.interface import Axes, Stage
from jaxsgd.storage.layout import Layout, to_plain

Mark = TypeVar("Mark")
# For each argument or result: one mark for the whole tree, or a list with one for each leaf.
Marks = Sequence[Mark | list[Mark]]


class Traced(NamedTuple):
    """A jaxpr over the plain leaves of its arguments, and the layout of each of its results.

    Attributes:
        read: The names of the program's constants that it reads.
    """

    jaxpr: ClosedJaxpr
    arguments: tuple[Layout, ...]
    results: tuple[Layout, ...]
    read: Collection[str] = ()

    def stage(self, inputs: Marks[Axes], outputs: Marks[Axes], *, once: bool) -> Stage:
        """Attach the tile's axes."""
        axes = _per_leaf(inputs, self.arguments), _per_leaf(outputs, self.results)
        return Stage(self.jaxpr, *axes, once)

    def depends(self, marked: Marks[bool]) -> list[bool]:
        """Which outputs may depend on the marked inputs. Any equation may mix all of its inputs."""
        jaxpr, marks = self.jaxpr.jaxpr, _per_leaf(marked, self.arguments)
        reached = {var for var, mark in zip(jaxpr.invars, marks, strict=True) if mark}

        def is_reached(var: Var | Literal) -> bool:
            return not isinstance(var, Literal) and var in reached

        for equation in jaxpr.eqns:
            if any(map(is_reached, equation.invars)):
                reached.update(equation.outvars)
        return list(map(is_reached, jaxpr.outvars))

    def digest(self) -> str:
        """What it computes, the same in every process. An input that it ignores does not count."""
        graph = Graph.of(self.jaxpr)
        names = [f"{i}{x.name}" for i, tree in enumerate(self.arguments) for x in tree.leaves]
        known = fingerprint(graph, dict(zip(graph.inputs, names, strict=True)))
        return digest(known, [leaf.name for tree in self.results for leaf in tree.leaves])


def trace(function: Callable[..., tuple[Any, ...]], *arguments: Layout) -> Traced:
    """Trace a function that takes pytrees and returns a tuple of them."""
    results: list[Layout] = []

    def flat(*groups: list[jax.Array]) -> list[jax.Array]:
        trees = function(*map(Layout.build, arguments, groups))
        trees = jax.tree.map(jnp.asarray, trees)
        results.extend(map(Layout.of, trees))
        return to_plain(trees)

    shapes = [
        [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in tree.leaves]
        for tree in arguments
    ]
    return Traced(jax.make_jaxpr(flat)(*shapes), arguments, tuple(results))


def _per_leaf(marks: Marks[Mark], layouts: Sequence[Layout]) -> tuple[Mark, ...]:
    return tuple(
        each
        for given, layout in zip(marks, layouts, strict=True)
        for each in (given if isinstance(given, list) else [given] * len(layout.leaves))
    )
