"""Trace functions of pytrees into stages, and see what their outputs depend on."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal

from jaxsgd.core.fingerprint import digest, fingerprint
from jaxsgd.core.jaxprs import Graph
from jaxsgd.engines.interface import Axes, Stage
from jaxsgd.storage.layout import Layout, to_plain


class Traced(NamedTuple):
    """A jaxpr over the plain leaves of its arguments, and the layout of each of its results."""

    jaxpr: ClosedJaxpr
    arguments: tuple[Layout, ...]
    results: tuple[Layout, ...]

    def stage(
        self,
        inputs: Sequence[Axes | list[Axes]],
        outputs: Sequence[Axes | list[Axes]],
        *,
        once: bool,
    ) -> Stage:
        """Attach the tile's axes: one `Axes` for a whole tree, or a list with one for each leaf."""
        return Stage(
            self.jaxpr, _per_leaf(inputs, self.arguments), _per_leaf(outputs, self.results), once
        )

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


def depends(jaxpr: ClosedJaxpr, marked: Sequence[bool]) -> list[bool]:
    """Which outputs may depend on the marked inputs. Any equation may mix all of its inputs."""
    reached = {var for var, mark in zip(jaxpr.jaxpr.invars, marked, strict=True) if mark}

    def is_reached(var: Any) -> bool:
        return not isinstance(var, Literal) and var in reached

    for equation in jaxpr.eqns:
        if any(map(is_reached, equation.invars)):
            reached.update(equation.outvars)
    return list(map(is_reached, jaxpr.jaxpr.outvars))


def _per_leaf(axes: Sequence[Axes | list[Axes]], layouts: Sequence[Layout]) -> tuple[Axes, ...]:
    return tuple(
        each
        for given, layout in zip(axes, layouts, strict=True)
        for each in (given if isinstance(given, list) else [given] * len(layout.leaves))
    )
