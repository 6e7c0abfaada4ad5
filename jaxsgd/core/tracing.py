"""Reuse compiled programs between calls, and never a stale one.

A program reaches the user's code only through functions marked `@boundary`. While it is built,
each such call is traced by itself, and the program gets a copy of that trace. The cache remembers
the signatures of those calls, in order. A later call of `train` or `sweep` traces them afresh, and
takes the program only if every fingerprint is the same.

What a trace closes over is not part of its fingerprint. Those arrays, and the numbers that are
worked out from hyperparameters, are the program's **constants**: inputs that each call supplies.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxsgd.core.cache import CACHE
from jaxsgd.core.convolutions import for_cpu
from jaxsgd.core.jaxprs import Value
from jaxsgd.core.traces import Fixed, FloatHandle, Handle, Signature, Trace, trace_call

Built = TypeVar("Built")
Function = TypeVar("Function", bound=Callable[..., Any])


class Call(NamedTuple):
    """A call of a boundary. It is `differentiated` if a program may take its derivative."""

    signature: Signature
    differentiated: bool


class Tracing:
    """The user's objects in one call of a public function, and the traces made of them.

    Args:
        like: Another `Tracing` of the same call, with which to share traces and arrays.
    """

    def __init__(self, like: "Tracing | None" = None) -> None:
        self.objects: dict[str, Any] = {}
        self._traces: dict[Hashable, tuple[Trace, list[Any]]] = like._traces if like else {}
        self._copies: dict[int, tuple[Any, Any]] = like._copies if like else {}
        self._compiled: dict[Hashable, Compiled] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        # JAX reuses its conversion of a NumPy array while that is alive, even if the array has
        # changed. A `Tracing` can outlive its call, in a plan or in a traceback.
        self._copies.clear()

    def refer(self, name: str, value: Any) -> Any:
        """A handle for a function, a float or any other object. Arrays need none."""
        if isinstance(value, float):
            return self.refer_to_floats(name, np.float64(value))
        if isinstance(value, jax.Array | np.ndarray | np.generic) and value.dtype.kind not in "OSU":
            return value
        return self.refer_to_object(name, value)

    def refer_to_object(self, name: str, value: Any, parameters: Iterable[str] = ()) -> Any:
        """A handle for a value that the user's code must get just as it is."""
        self.objects[name] = value
        return Handle(name, tuple(parameters))

    def refer_to_floats(self, name: str, values: Any) -> Handle:
        """A handle for a float that has one of `values` in each configuration."""
        self.objects[name] = values
        return FloatHandle(name)

    def trace(self, call: Call) -> Trace:
        """The trace of a call, made once in this call of the public function."""
        handles = call.signature.handles
        objects = [self.objects[handle.name] for handle in handles]
        key = call, *(x.tobytes() if isinstance(x, np.float64) else id(x) for x in objects)
        if key not in self._traces:
            # With no object of the user's in it, the call is our own code, which does not change.
            is_ours = all(isinstance(handle, FloatHandle) for handle in handles)
            if (trace := CACHE.get(call) if is_ours else None) is None:
                with _supplying(None):
                    trace = trace_call(call.signature, self.objects, differentiated=call[1])
                arrays = {value: self._own(x) for value, x in trace.graph.constants.items()}
                trace = trace._replace(graph=trace.graph._replace(constants=arrays))
                if is_ours and len(trace.formulas.floats) == len(handles):
                    CACHE.setdefault(call, trace)
            self._traces[key] = trace, objects  # While they are alive, their ids stay theirs.
        return self._traces[key][0]

    def evaluate(self, function: Callable[..., Any], *args: Any) -> Any:
        """The result of a call on handles, with a handle for each float that comes from theirs.

        It is `None` unless every leaf is a plain number, or Python's arithmetic on those floats.
        """
        trace = self.trace(Call(Signature.of(function, args)[0], differentiated=False))
        numbers = trace.formulas.compute(self.objects)
        leaves: list[Any] = []
        for value in trace.graph.outputs:
            if value in numbers:
                leaves.append(
                    self.refer_to_floats(trace.formulas.results[value], numbers[value][()])
                )
            elif value.literal is not None and (value.aval.weak_type or value.aval.dtype == bool):
                number = np.asarray(value.literal).item()
                leaves.append(Fixed(value.literal) if isinstance(number, float) else number)
            else:
                return None
        return trace.structure.unflatten(leaves)

    def build(
        self, key: Hashable, make: Callable[["Scope"], Built], *, differentiated: bool = False
    ) -> tuple[Built, "Scope"]:
        """What `make` builds, from the cache if the user's functions still compute the same.

        Args:
            key: All that decides what `make` does, apart from the traces of boundaries.
            differentiated: Whether the user may differentiate the whole program.
        """
        scope = Scope(self, differentiated)
        while isinstance(found := CACHE.get(key), _Next):
            key = found, scope.add(found.call)
        if found is not None:
            return found, scope
        walked = len(scope.calls)
        while True:
            with contextlib.suppress(_MoreConstants):  # Start again, with those as inputs too.
                built = make(scope)
                break
        if scope.is_replayed:
            for call, outcome in list(scope.calls.items())[walked:]:
                if (entry := CACHE.setdefault(key, _Next(call))).call != call:
                    return built, scope  # Another thread got here first, by another way.
                key = entry, outcome
            CACHE.setdefault(key, built)
        return built, scope

    def compile(
        self, function: Callable[..., Any], *args: Any, differentiated: bool = False
    ) -> tuple["Compiled", list[Any]]:
        """The program for `function(*args)`, and the arrays among the arguments."""
        signature, arrays = Signature.of(function, args)
        key = signature, differentiated
        if key not in self._compiled:
            make = functools.partial(_jit, signature)
            built, scope = self.build(key, make, differentiated=differentiated)
            self._compiled[key] = Compiled(*built, scope.arguments())
        return self._compiled[key], arrays

    def call(self, function: Callable[..., Any], *args: Any, differentiated: bool = False) -> Any:
        """`jax.jit(function)(*args)`, where every argument that is not an array is static."""
        compiled, arrays = self.compile(function, *args, differentiated=differentiated)
        return compiled(arrays)

    def _own(self, array: Any) -> Any:
        """A closed-over array as it is now. Functions that share an array share its copy."""
        if not isinstance(array, np.ndarray):
            return array
        if id(array) not in self._copies:
            self._copies[id(array)] = array, np.array(array)
        return self._copies[id(array)][1]


class Compiled(NamedTuple):
    """A jitted program with the constants of this call."""

    function: Callable[..., Any]
    structure: Any
    constants: list[Any]

    def __call__(self, arrays: Sequence[Any]) -> Any:
        return self.structure.unflatten(self.function(*self.constants, *arrays))


class Scope:
    """The calls of boundaries that one program makes, and the constants that they need.

    Attributes:
        calls: For each call, all that the program depends on.
        arrays: The closed-over arrays, by name.
        numbers: What is worked out from hyperparameters, in float64, by its formula. Each is a
            scalar, or has one value for each configuration.
        is_replayed: Whether the program is made of traces alone, and so may be kept.
    """

    def __init__(self, tracing: Tracing, differentiated: bool) -> None:
        self.tracing, self.differentiated, self.is_replayed = tracing, differentiated, True
        self.calls: dict[Call, tuple[Any, ...]] = {}
        self.arrays: dict[str, Any] = {}
        self.numbers: dict[str, np.ndarray] = {}
        self._names: dict[Call, dict[Value, str]] = {}

    def add(self, call: Call) -> Hashable:
        """Trace a call, take in its constants, and return all that a program depends on."""
        if call not in self.calls:
            trace = self.tracing.trace(call)
            names = dict(trace.formulas.results)
            for value, numbers in trace.formulas.compute(self.tracing.objects).items():
                self.numbers[names[value]] = numbers
            for value, array in trace.graph.constants.items():
                known = (name for name, other in self.arrays.items() if other is array)
                names[value] = next(known, f"array {len(self.arrays)}")
                self.arrays[names[value]] = array
            self._names[call] = names
            self.is_replayed &= trace.fingerprint is not None
            swept = [self.numbers[name].ndim for name in trace.formulas.results.values()]
            self.calls[call] = trace.fingerprint, *names.values(), *swept
        return self.calls[call]

    def arguments(self) -> list[Any]:
        """The constants in the order of `names`, if none differs by configuration."""
        return [*map(float, self.numbers.values()), *self.arrays.values()]

    @property
    def names(self) -> list[str]:
        return [*self.numbers, *self.arrays]

    def supplying(
        self, constants: Mapping[str, Any], read: set[str]
    ) -> contextlib.AbstractContextManager[None]:
        """Let boundaries be called with these tracers as constants, and note those `read`."""
        return _supplying(_Supply(self, constants, read))

    def replay(self, call: Call, arrays: list[Any], supply: "_Supply", check: Any) -> Any:
        self.add(call)
        trace, names = self.tracing.trace(call), self._names[call]
        if check:
            check(trace.graph, *call.signature.arguments(trace.graph.inputs))
        if trace.fingerprint is None:
            objects = self.tracing.objects
            floats = (x.name for x in call.signature.handles if isinstance(x, FloatHandle))
            given = objects | {name: float(objects[name]) for name in floats}
            with _supplying(None):
                return call.signature.function(*call.signature.arguments(arrays, given))
        if not supply.constants.keys() >= set(names.values()):
            raise _MoreConstants
        supply.read.update(names.values())
        constants = {value: supply.constants[name] for value, name in names.items()}
        results = trace.graph.run(arrays, constants)
        return trace.structure.unflatten(
            x if isinstance(x, jax.Array) else jnp.asarray(x) for x in results
        )


def boundary(
    *, differentiated: bool = False, check: Callable[..., None] | None = None
) -> Callable[[Function], Function]:
    """Mark a function that calls the user's code. It gets the objects in place of their handles.

    Args:
        differentiated: Whether programs take its derivative.
        check: Is shown the graph, and the arguments with its inputs in place of their arrays,
            when a program is built. A call that finds its program in the cache pays nothing.
    """

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def call(*args: Any) -> Any:
            if (supply := _SUPPLY.get()) is None:
                return function(*args)
            signature, arrays = Signature.of(function, args)
            call = Call(signature, differentiated or supply.scope.differentiated)
            return supply.scope.replay(call, arrays, supply, check)

        return call  # type: ignore[return-value]

    return decorate


def invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function of the user's. As an argument of a `Partial`, it can be a handle."""
    # New containers, since a loss may change the ones that it is given, as Equinox does.
    return function(*jax.tree.map(lambda leaf: leaf, args), **kwargs)


apply = boundary()(invoke)


@dataclasses.dataclass(frozen=True, eq=False)
class _Next:
    """An entry of the cache that says which call to trace next."""

    call: Call


class _Supply(NamedTuple):
    scope: Scope
    constants: Mapping[str, Any]
    read: set[str]


class _MoreConstants(Exception):
    """A call needs constants that the program being traced does not take."""


_SUPPLY: contextvars.ContextVar[_Supply | None] = contextvars.ContextVar("supply", default=None)


@contextlib.contextmanager
def _supplying(supply: _Supply | None) -> Iterator[None]:
    token = _SUPPLY.set(supply)
    try:
        yield
    finally:
        _SUPPLY.reset(token)


def _jit(signature: Signature, scope: Scope) -> tuple[Callable[..., Any], Any]:
    names = scope.names

    def program(constants: list[Any], arrays: list[Any]) -> Any:
        with scope.supplying(dict(zip(names, constants, strict=True)), set()):
            return signature.function(*signature.arguments(arrays))

    avals = list(map(jax.typeof, scope.arguments()))
    closed, shapes = jax.make_jaxpr(program, return_shape=True)(avals, signature.avals)
    closed = for_cpu(closed) if jax.default_backend() == "cpu" else closed
    return jax.jit(jaxpr_as_fun(closed)), jax.tree.structure(shapes)
