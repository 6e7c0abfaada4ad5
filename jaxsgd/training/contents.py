"""Describe a Python value by all that it holds, and a function by all that it can reach."""

import contextlib
import dataclasses
import functools
import hashlib
import sys
import types
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

_ATOMS = types.NoneType, bool, int, float, complex, str, bytes
# These do not change, or have their own idea of when they do.
_SEALED = (
    jax.Array,
    jax.core.Tracer,
    jax.Device,
    types.ModuleType,
    types.BuiltinFunctionType,
    type(jax.jit(abs)),
)


@dataclasses.dataclass(frozen=True)
class Same:
    """Equal only for the same object, which it keeps alive so that its id is not used again."""

    value: Any = dataclasses.field(compare=False)
    identity: int


def describe(source: object) -> tuple[Any, ...]:
    """A hashable sequence that is equal for two values only if they would trace alike."""
    tokens: list[Any] = []
    seen: dict[int, tuple[int, object]] = {}
    pending = [source]
    while pending:
        value = pending.pop()
        if type(value) in _ATOMS:
            tokens.append(repr(value))
        elif id(value) in seen:
            tokens.append(seen[id(value)][0])
        else:
            seen[id(value)] = len(seen), value
            token, parts = _open(value)
            tokens += token, len(parts)
            pending += parts
    return tuple(tokens)


def _open(value: Any) -> tuple[Any, list[Any]]:
    """A token for `value`, and the values that it holds."""
    kind = type(value)
    if kind in (tuple, list, set, frozenset):
        return kind, list(value)
    if kind is dict:
        return kind, [*value, *value.values()]
    match value:
        case types.FunctionType():
            cells = [x for cell in value.__closure__ or () for x in _held(cell)]
            held = [value.__defaults__, value.__kwdefaults__, *cells]
            return value.__code__, held + _reached(value, cells)
        case type():
            own = [base for base in value.__mro__ if not _is_library(base.__module__)]
            members = (item for base in own for item in vars(base).items())
            return Same(value, id(value)), [x for n, x in members if callable(x) or n[:2] != "__"]
        case types.MethodType():
            return kind, [value.__func__, value.__self__]
        case staticmethod() | classmethod():
            return kind, [value.__func__]
        case property():
            return kind, [value.fget]
        case jax.tree_util.PyTreeDef():
            return kind, [value.node_data(), *value.children()]
        case np.dtype() | jax.sharding.Sharding():
            return value, []
        case np.ndarray() if value.dtype != object:
            # A trace refers to the array itself, so another with the same numbers will not do.
            numbers = hashlib.sha1(np.ascontiguousarray(value).ravel().view(np.uint8).data).digest()
            return Same(value, id(value)), [value.shape, value.dtype, numbers]
    if not isinstance(value, _SEALED):
        # What `copy` would use to make another: the attributes, slots and items of any class.
        with contextlib.suppress(Exception):
            if isinstance(recipe := value.__reduce_ex__(4), tuple):
                return None, [*recipe[:3], *(list(items or ()) for items in recipe[3:5])]
    return Same(value, id(value)), []


def _held(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # The variable is not assigned yet.
        return []


def _reached(function: types.FunctionType, cells: list[Any]) -> list[Any]:
    """The globals that a user's function reads, also as attributes of the user's modules."""
    if _is_library(function.__globals__.get("__name__", "")):
        return []
    names, found = _names(function.__code__), []
    spaces = [function.__globals__, *_user_modules(cells)]
    for space in spaces:
        found += (values := [space[name] for name in names if name in space])
        spaces += [x for x in _user_modules(values) if not any(x is known for known in spaces)]
    return found


def _user_modules(values: Iterable[Any]) -> list[dict[str, Any]]:
    modules = (value for value in values if isinstance(value, types.ModuleType))
    return [vars(module) for module in modules if not _is_library(module.__name__)]


@functools.lru_cache(1024)
def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = (_names(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return sum(inner, code.co_names)


@functools.cache
def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in {"jaxsgd", *sys.stdlib_module_names} or "-packages" in file
