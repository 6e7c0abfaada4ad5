"""The trace of one call into the user's code.

Our code never holds the user's functions and objects. It holds a `Handle` for each, which is only
a name, so nothing that is kept between calls can reach them.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from jaxsgd.core.cache import CACHE, in_modes, modes
from jaxsgd.core.fingerprint import RuleNeedsItsTrace, fingerprint
from jaxsgd.core.floats import Formulas, compute_the_same
from jaxsgd.core.jaxprs import Graph, Operation, Value, open_jaxpr
from jaxsgd.core.trees import PyTree
from jaxsgd.core.twins import are_twins

_ARRAYS = jax.Array, np.ndarray, np.generic, float, complex
_FEW = 4
_SPECIAL = 0.0, 1.0  # Code often has a shortcut for these.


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


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LibraryHandle(Handle):
    """Stands for a library's function that takes the floats of a call.

    Nobody edits it, so how it treats a real float needs checking only once.
    """


class Fixed(float):
    """A float that is part of a program, and not one of its inputs."""


class NeedsValues(Exception):
    """The user's code must see these floats, which differ by configuration, as Python floats.

    Attributes:
        only: The one value for which that is so, as when a weight decay of 0 skips a step.
    """

    def __init__(self, names: list[str], only: float | None = None) -> None:
        super().__init__(names)
        self.names, self.only = names, only


class Signature(NamedTuple):
    """A call with the numbers left out: for each leaf its type, or else the leaf itself."""

    function: Callable[..., PyTree]
    structure: PyTreeDef
    leaves: tuple[jax.core.ShapedArray | tuple[type, Hashable], ...]
    modes: tuple[Hashable, ...]

    @classmethod
    def of(
        cls, function: Callable[..., PyTree], args: Sequence[PyTree]
    ) -> tuple[Self, list[ArrayLike]]:
        """The signature of `function(*args)`, and the arrays among the arguments."""
        leaves, structure = jax.tree.flatten(tuple(args), lambda node: isinstance(node, Handle))
        kinds = tuple(jax.typeof(x) if _is_input(x) else (type(x), x) for x in leaves)
        arrays = list(filter(_is_input, leaves))
        return cls(function, structure, kinds, modes()), arrays

    @property
    def avals(self) -> list[jax.core.ShapedArray]:
        return [leaf for leaf in self.leaves if not isinstance(leaf, tuple)]

    @property
    def handles(self) -> list[Handle]:
        static = (leaf[1] for leaf in self.leaves if isinstance(leaf, tuple))
        return list(dict.fromkeys(leaf for leaf in static if isinstance(leaf, Handle)))

    def arguments(
        self, arrays: Sequence[object], objects: Mapping[str, object] | None = None
    ) -> tuple[PyTree, ...]:
        """Put the arguments together again, with `objects` in place of the handles."""
        given = iter(arrays)
        leaves = [leaf[1] if isinstance(leaf, tuple) else next(given) for leaf in self.leaves]
        if objects is not None:
            leaves = [objects[x.name] if isinstance(x, Handle) else x for x in leaves]
            leaves = [float(x) if isinstance(x, Fixed) else x for x in leaves]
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
    structure: PyTreeDef
    fingerprint: Hashable | None


def trace_call(signature: Signature, objects: Mapping[str, Any], *, differentiated: bool) -> Trace:
    """Trace a call, with as many of its floats as inputs as its code allows."""
    floats = {x.name: objects[x.name] for x in signature.handles if isinstance(x, FloatHandle)}
    first = {**objects, **_at(floats, 0)}

    def trace(traced: Sequence[str]) -> Trace:
        graph, structure = _graph(signature, first, traced)
        inputs = dict(zip(graph.inputs, traced, strict=False))
        names: dict[Value, Hashable] = {x: ("constant", k) for k, x in enumerate(graph.constants)}
        try:
            with in_modes(signature.modes):
                known = fingerprint(graph, names | inputs, differentiated=differentiated), structure
        except RuleNeedsItsTrace:
            known = None
        formulas, graph = Formulas.take(graph, inputs)
        return Trace(graph, formulas, structure, known)

    def agrees(found: Trace, values: dict[str, float]) -> bool:
        """Whether real floats give what `found` gives with these values."""
        graph, structure = _graph(signature, first | values, [])
        numbers = found.formulas.compute(values)
        with in_modes(signature.modes):
            is_same = compute_the_same(found.graph, numbers, graph, differentiated=differentiated)
        return is_same and found.structure == structure

    def faithful(traced: list[str]) -> Trace | None:
        """The trace with these floats as inputs, if real ones give the same."""
        try:
            found = trace(traced)
        except Exception:  # If real floats fail too, their error is the one to show.
            return None
        if len(floats) == len(signature.handles):  # Only our own code has run.
            return found
        if found.fingerprint is None:
            return None
        library = [objects[x.name] for x in signature.handles if isinstance(x, LibraryHandle)]
        chosen, verdicts = {name: floats[name] for name in traced}, []
        for values in (_at(chosen, config) for config in telling(chosen.values())):
            key = signature, found.fingerprint, *library, *values.items()
            if not library or (verdict := CACHE.get(key)) is None:
                verdict = agrees(found, values)
            verdicts.append((values, CACHE.setdefault(key, verdict) if library else verdict))
        failed = [values for values, verdict in verdicts if not verdict]
        for name, value in (item for values in failed for item in values.items()):
            if value in _SPECIAL and len(failed) < len(verdicts) and (floats[name] != value).any():
                raise NeedsValues([name], only=value)
        return None if failed else found

    if floats and (found := faithful(list(floats))):
        return found
    concrete = trace([])
    if not (swept := [name for name, values in floats.items() if values.ndim]):
        return concrete
    if len(swept) < len(floats) and (found := faithful(swept)):
        return found
    raise NeedsValues([name for name in swept if not faithful([name])] or swept)


def telling(floats: Iterable[np.ndarray]) -> list[int]:
    """Configurations that show the most of how code treats some floats. A plain grid needs two.

    They have the lowest, the highest and the least positive value of each, and any 0 or 1. Of
    a few configurations, all are taken.
    """
    found: list[int] = []
    swept = [x for x in floats if x.ndim and x.min() < x.max()]
    if swept and len(swept[0]) <= _FEW:
        return list(range(len(swept[0])))
    for x in swept:
        found += int(x.argmin()), len(x) - 1 - int(x[::-1].argmax())
    for x in swept:
        for value in (*_SPECIAL, x.min(where=x > 0, initial=np.inf)):
            if value not in x[found] and (places := np.flatnonzero(x == value)).size:
                found.append(int(places[0]))
    return sorted(set(found)) or [0]


def _graph(
    signature: Signature, objects: Mapping[str, object], traced: Sequence[str]
) -> tuple[Graph, PyTreeDef]:
    """A call's graph, whose first inputs are the `traced` floats, and its result's structure."""

    def call(floats: list[jax.Array], arrays: list[jax.Array]) -> PyTree:
        given = {**objects, **dict(zip(traced, floats, strict=True))}
        return signature.function(*signature.arguments(arrays, given))

    with in_modes(signature.modes):
        closed, shapes = jax.make_jaxpr(call, return_shape=True)(
            [0.0] * len(traced), signature.avals
        )
    structure: Any = jax.tree.structure(shapes)
    earlier = CACHE.setdefault(
        (_graph, signature, structure.num_nodes, *closed.out_avals), structure
    )
    structure = earlier if are_twins(earlier, structure) else structure
    return Graph.of(closed).inlined(_holds_constants), structure


def _is_input(leaf: object) -> bool:
    return isinstance(leaf, _ARRAYS) and not isinstance(leaf, Fixed)


def _holds_constants(node: Operation) -> bool:
    """Whether a node is a jitted function that closes over arrays, which must become inputs."""

    def holds(jaxpr: ClosedJaxpr) -> bool:
        inner = (x.params["jaxpr"] for x in open_jaxpr(jaxpr).eqns if x.primitive.name == "jit")
        return bool(jaxpr.consts) or any(map(holds, inner))

    return node.name == "jit" and holds(node.params["jaxpr"])


def _at(floats: Mapping[str, np.ndarray], config: int) -> dict[str, float]:
    return {name: float(x[config] if x.ndim else x) for name, x in floats.items()}
