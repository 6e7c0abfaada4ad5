"""Know a function by what its jaxpr computes.

A fingerprint is compared within one process. Its digest is a text that is the same in every
process. Neither depends on the names of functions and variables, or on code that is never used.
"""

import dataclasses
import hashlib
import inspect
import re
import types
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

from jaxsgd.core.jaxprs import Graph, Operation, Value, open_jaxpr

_ADDRESS = re.compile(r"(?: at )?0x[0-9a-f]{6,}")
CUSTOM_RULES = "custom_jvp_call", "custom_vjp_call"
_inner: weakref.WeakKeyDictionary[Any, dict[bool, "Fingerprint"]] = weakref.WeakKeyDictionary()


class Fingerprint:
    """Equal for two graphs only if they compute the same."""

    __slots__ = ("_hash", "tokens")

    def __init__(self, tokens: tuple[Hashable, ...]) -> None:
        self.tokens, self._hash = tokens, hash(tokens)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self.tokens == other.tokens


class RuleNeedsItsTrace(Exception):
    """A custom derivative closes over a tracer, so it cannot be used once the trace has ended."""


@dataclasses.dataclass(frozen=True)
class _Callback:
    """A function that runs on the host. It has no jaxpr, so it is equal only to itself."""

    function: Any
    has_results: bool


def fingerprint(
    graph: Graph, names: Mapping[Value, Hashable] | None = None, *, differentiated: bool = False
) -> Fingerprint:
    """The fingerprint of a graph.

    Args:
        names: What to know inputs and constants by, in place of their positions and contents.
        differentiated: Whether custom derivatives count too. They are Python functions that a
            jaxpr holds and has not called, so each is traced here.
    """
    known: dict[Value, Hashable] = {value: ("input", i) for i, value in enumerate(graph.inputs)}
    known.update(names or {})
    known.update({value: digest(x) for value, x in graph.constants.items() if value not in known})

    def read(value: Value) -> Hashable:
        name = known[value] if value.literal is None else np.asarray(value.literal).tobytes()
        return name, value.aval

    tokens: list[Hashable] = []
    for number, node in enumerate(graph.nodes):
        params = parameters(node, differentiated=differentiated)
        tokens.append((node.name, params, *map(read, node.inputs)))
        known.update((value, (number, place)) for place, value in enumerate(node.outputs))
    return Fingerprint((*tokens, *map(read, graph.outputs)))


def outline(jaxpr: ClosedJaxpr | Jaxpr) -> str:
    """The operations of a jaxpr, with their operands and numbers but without shapes.

    It is the same for a loop that only has room for more steps.
    """
    jaxpr = open_jaxpr(jaxpr)
    names = {var: f"x{place}" for place, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def show(atoms: Sequence[Any]) -> str:
        return " ".join(str(x.val) if isinstance(x, Literal) else names[x] for x in atoms)

    lines: list[str] = []
    for equation in jaxpr.eqns:
        if equation.primitive.name == "slice":  # JAX leaves out one that takes everything.
            names[equation.outvars[0]] = show(equation.invars)
            continue
        bodies = ", ".join(map(outline, jaxprs_in_params(equation.params)))
        numbers = [x for _, x in sorted(equation.params.items()) if type(x) in (int, float)]
        lines.append(f"{equation.primitive.name}{numbers} {show(equation.invars)} ({bodies})")
        names.update((var, f"{len(lines)}.{k}") for k, var in enumerate(equation.outvars))
    return "; ".join([*lines, show(jaxpr.outvars)])


def parameters(node: Operation, *, differentiated: bool = False) -> Hashable:
    """All that decides what a node makes of its operands."""

    def token(value: Any) -> Hashable:
        if isinstance(value, ClosedJaxpr | Jaxpr):
            # JAX reuses the jaxprs of jitted functions, and those are most of a model.
            known = _inner.setdefault(value, {})
            if differentiated not in known:
                known[differentiated] = fingerprint(Graph.of(value), differentiated=differentiated)
            return known[differentiated]
        return tuple(map(token, value)) if isinstance(value, tuple | list) else value

    if node.name in CUSTOM_RULES:
        body = fingerprint(Graph.of(node.params["call_jaxpr"]))
        return body, derivative(node) if differentiated else None
    given = node.params
    if "callback" in given:
        given = given | {"callback": _Callback(given["callback"], has_results=bool(node.outputs))}
    params = ((name, token(value)) for name, value in given.items() if name != "name")
    return *sorted(params), node.name.startswith("random_") and node.is_partitionable


def derivative(node: Operation) -> Hashable:
    """The fingerprint of a node's custom derivative."""
    node.derivative = node.derivative or _derivative(node)
    return node.derivative


def digest(*values: Any) -> str:
    """Hash fingerprints, arrays and plain values."""
    state = hashlib.sha256()
    for part in _parts(values):
        state.update(part.encode() if isinstance(part, str) else part)
        state.update(b"\0")
    return state.hexdigest()[:32]


def label(value: Any) -> str:
    """A short text for a value that is the same in every process."""
    return getattr(value, "__name__", None) or _ADDRESS.sub("", repr(value))


def is_key(array: Any) -> TypeGuard[jax.Array]:
    return isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _derivative(node: Operation, outer: tuple[str, ...] = ()) -> Hashable:
    """The fingerprint of a custom rule, and of the rules of the functions that it calls in turn."""
    fixed = node.params["num_consts"]
    free = [
        place
        for place, value in enumerate(node.inputs)
        if place >= fixed and jnp.issubdtype(value.aval.dtype, jnp.inexact)
    ]

    def both_passes(*arrays: Any) -> Any:
        def call(*chosen: Any) -> Any:
            given = dict(enumerate(arrays)) | dict(zip(free, chosen, strict=True))
            return [x for x in node.bind(*given.values()) if jnp.issubdtype(x.dtype, jnp.inexact)]

        primals = [arrays[place] for place in free]
        if node.name == "custom_jvp_call":
            return jax.jvp(call, primals, primals)
        results, pullback = jax.vjp(call, *primals)
        return results, pullback(results)

    try:
        graph = Graph.of(jax.make_jaxpr(both_passes)(*(value.aval for value in node.inputs)))
    except jax.errors.UnexpectedTracerError as error:
        raise RuleNeedsItsTrace from error
    except Exception as error:  # A rule may exist only to refuse, and never be reached.
        return type(error).__name__
    if any(isinstance(x, jax.core.Tracer) for x in graph.constants.values()):
        raise RuleNeedsItsTrace
    outer = *outer, _source(node)  # A rule usually calls its own function.
    called = (x for x in graph.nodes if x.name in CUSTOM_RULES and _source(x) not in outer)
    return fingerprint(graph), *(_derivative(inner, outer) for inner in called)


def _source(node: Operation) -> str:
    return next(iter(jaxprs_in_params(node.params))).debug_info.func_src_info


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Fingerprint):
        yield from _parts(value.tokens)
    elif isinstance(value, tuple | list):
        yield str(len(value))
        for item in value:
            yield from _parts(item)
    elif isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
        yield f"{array.dtype}{array.shape}"
        yield array.ravel().view(np.uint8)
    elif isinstance(value, jax.core.ShapedArray):
        yield f"{value.dtype}{value.shape}"
    elif isinstance(value, types.CodeType):
        yield from _parts((value.co_code, value.co_consts, value.co_names))
    elif isinstance(value, _Callback):
        if value.has_results:  # One that only logs cannot change a run.
            yield from _parts(_reach(getattr(value.function, "callback_func", value.function), []))
    else:
        yield _ADDRESS.sub("", repr(value))


def _reach(value: Any, seen: list[Any]) -> Any:
    """What a store knows a callback by: its code and the values that it names, and so on."""
    if isinstance(value, types.FunctionType | dict | list | tuple):
        if any(value is other for other in seen):
            return None
        seen.append(value)
    if isinstance(value, types.FunctionType) and value.__module__ == seen[0].__module__:
        named = inspect.getclosurevars(value)
        return value.__code__, _reach([value.__defaults__, named.nonlocals, named.globals], seen)
    if isinstance(value, dict):
        return [(label(name), _reach(value[name], seen)) for name in sorted(value, key=label)]
    if isinstance(value, list | tuple):
        return [_reach(item, seen) for item in value]
    return value.__name__ if isinstance(value, types.ModuleType) else value
