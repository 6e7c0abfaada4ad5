"""Reuse compiled programs between calls, and never a stale one.

`jax.jit` knows a function by its identity. That misses a lambda that is written again, and it
hits when a notebook has changed a global that the function reads. Here a function is known by its
code and by the values that it can reach.
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import hashlib
import sys
import threading
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np

_CAPACITY = 128
_programs: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_lock = threading.Lock()


@contextlib.contextmanager
def cached(source: object, build: Callable[[], Any]) -> Iterator[tuple[Any, bool]]:
    """Yield what `build` makes of `source`, and whether `source` closes over a tracer."""
    before = _Description(source)
    if before.has_tracer:
        yield build(), True
        return
    known = _programs.get(before.key)
    program = build() if known is None else known
    yield program, False
    remember(before.key, program)
    if known is None:
        # Tracing may touch what a function reaches, such as a count of calls. That is no change.
        remember(_Description(source).key, program)


def remember(key: Hashable, program: Any) -> Any:
    """Return the program that is known under `key`, which is `program` if there was none."""
    with _lock:
        program = _programs.setdefault(key, program)
        _programs.move_to_end(key)
        if len(_programs) > _CAPACITY:
            _programs.popitem(last=False)
    return program


@dataclasses.dataclass(frozen=True)
class _Same:
    """Equal only for the same object, which it keeps alive so that its id is not used again."""

    value: object = dataclasses.field(compare=False)
    identity: int


class _Description:
    def __init__(self, source: object) -> None:
        self.has_tracer = False
        self._seen: dict[int, tuple[int, object]] = {}
        config = jax.config.values
        modes = ("enable_x64", "default_matmul_precision", "threefry_partitionable")
        self.key = self._describe(source), tuple(config[f"jax_{mode}"] for mode in modes)

    def _describe(self, value: Any) -> Any:
        if isinstance(value, types.NoneType | int | float | complex | str | bytes | np.generic):
            return type(value), repr(value)
        if isinstance(value, np.dtype | jax.sharding.Sharding):
            return value
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, np.ndarray):
            return value.dtype, value.shape, hashlib.sha1(value.tobytes()).digest()
        self.has_tracer |= isinstance(value, jax.core.Tracer)
        label, parts = _parts(value)
        return label, *map(self._describe, parts)


def _parts(value: Any) -> tuple[Any, Any]:
    """A label for `value`, and the values that it holds."""
    same = _Same(value, id(value))
    match value:
        case tuple() | list() | set() | frozenset():
            return type(value), value
        case dict():
            return type(value), [*value, *value.values()]
        case functools.partial():
            return type(value), (value.func, *value.args, value.keywords)
        case types.MethodType():
            return type(value), (value.__func__, value.__self__)
        case types.CellType():
            with contextlib.suppress(ValueError):  # The variable is not assigned yet.
                return None, [value.cell_contents]
        case types.FunctionType():
            held = [value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ())]
            return value.__code__, held + _globals(value)
        case jax.tree_util.PyTreeDef():
            return type(value), (value.node_data(), *value.children())
        case type():
            own = () if _is_library(value.__module__) else vars(value).items()
            return same, [v for name, v in own if callable(v) or not name.startswith("_")]
        case _ if dataclasses.is_dataclass(value):
            return None, (
                type(value),
                *(getattr(value, f.name, None) for f in dataclasses.fields(value)),
            )
        case types.SimpleNamespace() | argparse.Namespace():
            return None, [vars(value)]
        case _ if not _is_library(type(value).__module__):
            return same, (type(value), getattr(value, "__dict__", None))
        case _ if not jax.tree_util.all_leaves([value]):
            return same, jax.tree.leaves(value)
    return same, ()


def _globals(function: types.FunctionType) -> list[Any]:
    """The globals that a user's function reads, also as attributes of the user's modules."""
    if _is_library(function.__globals__.get("__name__", "")):
        return []
    names = _names(function.__code__)
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [m for m in found if isinstance(m, types.ModuleType) and not _is_library(m.__name__)]
    return found + [vars(module).get(name) for module in modules for name in names]


@functools.lru_cache(1024)
def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = (_names(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return sum(inner, code.co_names)


@functools.cache
def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in {"jaxsgd", *sys.stdlib_module_names} or "-packages" in file
