"""Digests of what a function computes, which are the same in every process."""

import hashlib
import re
import types
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxsgd.sweeps.layout import to_plain
from jaxsgd.sweeps.tracing import Traced
from jaxsgd.training.contents import Same, describe

_ADDRESS = re.compile(r"(?: at )?0x[0-9a-f]{6,}")
_DIFFERENTIATION = "custom_jvp", "custom_vjp", "remat"


def digest(*values: Any) -> str:
    """Hash arrays, jaxprs with their constants, and plain values.

    A jaxpr counts by the equations that its outputs need. The names of functions and variables do
    not matter, and neither does an input that it does not read.
    """
    state = hashlib.sha256()
    for part in _parts(values):
        state.update(part.encode() if isinstance(part, str) else part)
        state.update(b"\0")
    return state.hexdigest()[:32]


def label(value: Any) -> str:
    """A short text for a value that is the same in every process."""
    return getattr(value, "__name__", None) or _ADDRESS.sub("", repr(value))


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Traced):
        names = [f"{i}{x.name}" for i, tree in enumerate(value.arguments) for x in tree.leaves]
        yield from _equations(value.jaxpr, names)
        yield from (leaf.name for tree in value.results for leaf in tree.leaves)
    elif isinstance(value, ClosedJaxpr | Jaxpr):
        yield from _equations(value, None)
    elif isinstance(value, tuple | list):
        yield str(len(value))
        for item in value:
            yield from _parts(item)
    elif isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.asarray(to_plain(value)[0] if isinstance(value, jax.Array) else value)
        yield f"{array.dtype}{array.shape}"
        yield array.ravel().view(np.uint8)
    elif isinstance(value, types.CodeType):
        yield from _parts((value.co_code, value.co_consts, value.co_names))
    elif isinstance(value, Same):
        yield from _parts(value.value if isinstance(value.value, jax.Array) else label(value.value))
    else:
        yield _ADDRESS.sub("", repr(value))


def _parameter(primitive: str, value: Any) -> Any:
    """A callback counts by its code. A rule of differentiation shows in the gradient's jaxpr."""
    if primitive.startswith(_DIFFERENTIATION) and not isinstance(value, ClosedJaxpr | Jaxpr):
        return None
    return describe(value) if callable(value) else value


def _equations(closed: Any, names: Sequence[str] | None) -> Iterator[Any]:
    jaxpr = getattr(closed, "jaxpr", closed)
    constants = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False))
    inputs = [*jaxpr.invars, *jaxpr.constvars]
    known: dict[Any, Any] = {var: f"input {index}" for index, var in enumerate(inputs)}
    known |= dict(zip(jaxpr.invars, names or (), strict=False))

    def read(variables: Sequence[Any]) -> Iterator[Any]:
        for var in variables:
            yield var.aval.str_short()
            if isinstance(var, Literal):
                yield from _parts(np.asarray(var.val))
            elif var in constants:
                value = constants[var]
                yield from _parts(value if isinstance(value, jax.Array) else np.asarray(value))
            else:
                yield known[var]

    for number, equation in enumerate(_needed(jaxpr)):
        yield equation.primitive.name
        yield from read(equation.invars)
        for name, value in sorted(equation.params.items()):
            if name != "name":
                yield from _parts((name, _parameter(equation.primitive.name, value)))
        known |= {var: f"{number}.{index}" for index, var in enumerate(equation.outvars)}
    yield from read(jaxpr.outvars)


def _needed(jaxpr: Jaxpr) -> list[Any]:
    live = {id(var) for var in jaxpr.outvars}
    equations = []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or live.intersection(map(id, equation.outvars)):
            live.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]
