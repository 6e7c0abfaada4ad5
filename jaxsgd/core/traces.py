"""The trace of one call into the user's code.

Our code never holds the user's functions and objects. It holds a `Handle` for each, which is only
a name, so nothing that is kept between calls can reach them.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxsgd.core.cache import MODES, modes
from jaxsgd.core.fingerprint import RuleNeedsItsTrace, fingerprint
from jaxsgd.core.floats import Formulas, compute_the_same
from jaxsgd.core.jaxprs import Graph, Node, Value, open_jaxpr

_ARRAYS = jax.Array, np.ndarray, np.generic, float, complex


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Handle:
    """Stands for an object of the user's. For a function, `parameters` are their names."""

    name: str
    parameters: tuple[str, ...] = ()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class FloatHandle(Handle):
    """Stands for a Python float, or for one in each configuration of a sweep."""


class NeedsValues(Exception):
    """The user's code must see these floats, which differ by configuration, as Python floats."""

    def __init__(self, names: list[str]) -> None:
        super().__init__(names)
        self.names = names


class Signature(NamedTuple):
    """A call with the numbers left out: for each leaf its type, or else the leaf itself."""

    function: Callable[..., Any]
    structure: Any
    leaves: tuple[Any, ...]
    modes: tuple[Hashable, ...]

    @classmethod
    def of(cls, function: Callable[..., Any], args: Sequence[Any]) -> tuple[Self, list[Any]]:
        """The signature of `function(*args)`, and the arrays among the arguments."""
        leaves, structure = jax.tree.flatten(tuple(args), lambda node: isinstance(node, Handle))
        kinds = tuple(jax.typeof(x) if isinstance(x, _ARRAYS) else (type(x), x) for x in leaves)
        arrays = [leaf for leaf in leaves if isinstance(leaf, _ARRAYS)]
        return cls(function, structure, kinds, modes()), arrays

    @property
    def avals(self) -> list[Any]:
        return [leaf for leaf in self.leaves if not isinstance(leaf, tuple)]

    @property
    def handles(self) -> list[Handle]:
        static = (leaf[1] for leaf in self.leaves if isinstance(leaf, tuple))
        return list(dict.fromkeys(leaf for leaf in static if isinstance(leaf, Handle)))

    def arguments(self, arrays: Sequence[Any], objects: Mapping[str, Any] | None = None) -> Any:
        """Put the arguments together again, with `objects` in place of the handles."""
        given = iter(arrays)
        leaves = [leaf[1] if isinstance(leaf, tuple) else next(given) for leaf in self.leaves]
        if objects is not None:
            leaves = [objects[x.name] if isinstance(x, Handle) else x for x in leaves]
        return self.structure.unflatten(leaves)


class Trace(NamedTuple):
    """What a call computes.

    Attributes:
        graph: A function of the call's arrays, of its constants and of the results of `formulas`.
        structure: That of the call's result.
        fingerprint: It leaves out the values of the constants and of the floats. It is `None` if
            the graph cannot stand in for the call.
    """

    graph: Graph
    formulas: Formulas
    structure: Any
    fingerprint: Hashable | None

    @classmethod
    def of(
        cls, signature: Signature, objects: Mapping[str, Any], *, differentiated: bool
    ) -> "Trace":
        """Trace a call, with as many of its floats as inputs as its code allows."""
        floats = {x.name: objects[x.name] for x in signature.handles if isinstance(x, FloatHandle)}

        def trace(traced: Sequence[str], config: int = 0) -> Trace:
            given = {**objects, **_at(floats, config)}
            return cls._of(signature, given, traced, differentiated=differentiated)

        def faithful(traced: list[str]) -> Trace | None:
            try:
                found = trace(traced)
            except Exception:  # If real floats fail too, their error is the one to show.
                return None
            if len(floats) == len(signature.handles):  # Only our own code has run.
                return found
            for config in _extremes([floats[name] for name in traced]):
                fixed = {n: x for n, x in _at(floats, config).items() if n in traced}
                real = cls._of(signature, {**objects, **_at(floats, 0), **fixed}, [])
                numbers = found.formulas.compute(fixed)
                if found.structure != real.structure or found.fingerprint is None:
                    return None
                if not compute_the_same(found.graph, numbers, real.graph):
                    return None
            return found

        if floats and (found := faithful(list(floats))):
            return found
        concrete = trace([])
        swept = [name for name, values in floats.items() if values.ndim]
        if not swept:
            return concrete
        if len(swept) < len(floats) and (found := faithful(swept)):
            return found
        raise NeedsValues([name for name in swept if not faithful([name])] or swept)

    @classmethod
    def _of(
        cls,
        signature: Signature,
        objects: Mapping[str, Any],
        traced: Sequence[str],
        *,
        differentiated: bool = False,
    ) -> Self:
        def call(floats: list[Any], arrays: list[Any]) -> Any:
            given = {**objects, **dict(zip(traced, floats, strict=True))}
            return signature.function(*signature.arguments(arrays, given))

        with _in_modes(signature.modes):
            closed, shapes = jax.make_jaxpr(call, return_shape=True)(
                [0.0] * len(traced), signature.avals
            )
            graph = Graph.of(closed).inlined(_holds_constants)
            floats = dict(zip(graph.inputs, traced, strict=False))
            names: dict[Value, Hashable] = {
                x: ("constant", k) for k, x in enumerate(graph.constants)
            }
            structure = jax.tree.structure(shapes)
            try:
                known = fingerprint(graph, names | floats, differentiated=differentiated), structure
            except RuleNeedsItsTrace:
                known = None
        formulas, graph = Formulas.take(graph, floats)
        return cls(graph, formulas, structure, known)


def _holds_constants(node: Node) -> bool:
    """Whether a node is a jitted function that closes over arrays, which must become inputs."""

    def holds(jaxpr: Any) -> bool:
        inner = (x.params["jaxpr"] for x in open_jaxpr(jaxpr).eqns if x.primitive.name == "jit")
        return bool(jaxpr.consts) or any(map(holds, inner))

    return node.name == "jit" and holds(node.params["jaxpr"])


def _at(floats: Mapping[str, np.ndarray], config: int) -> dict[str, float]:
    return {name: float(x[config] if x.ndim else x) for name, x in floats.items()}


def _extremes(floats: Sequence[np.ndarray]) -> list[int]:
    """Configurations that have the lowest and the highest of each float. A grid needs two."""
    swept = [values for values in floats if values.ndim and values.min() < values.max()]
    ends = {int(at) for x in swept for at in (x.argmin(), len(x) - 1 - x[::-1].argmax())}
    return sorted(ends) or [0]


@contextlib.contextmanager
def _in_modes(values: Sequence[Hashable]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for mode, value in zip(MODES, values, strict=True):
            if mode.value != value:
                stack.enter_context(mode(value))
        yield
