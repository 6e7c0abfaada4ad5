"""Reuse compiled programs between calls, and never a stale one.

`jax.jit` knows a function by its identity. That misses a lambda that is written again, and it
hits when a notebook has changed a global that the function reads. Here a function is known by its
code and by the values that it can reach.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax

from jaxsgd.training.contents import Same, describe

_CAPACITY = 128
# Settings of JAX that change a trace. Each is a context manager, and local to a thread.
MODES = jax.enable_x64, jax.default_matmul_precision, jax.threefry_partitionable
_programs: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_lock = threading.Lock()


@contextlib.contextmanager
def cached(source: object, build: Callable[[], Any]) -> Iterator[tuple[Any, bool]]:
    """Yield what `build` makes of `source`, and whether `source` closes over a tracer."""
    before = describe(source)
    if any(isinstance(x, Same) and isinstance(x.value, jax.core.Tracer) for x in before):
        yield build(), True
        return
    known = _programs.get(_in_mode(before))
    program = build() if known is None else known
    yield program, False
    remember(before, program)
    if known is None:
        # Tracing may touch what a function reaches, such as a count of calls. That is no change.
        remember(describe(source), program)


def remember(key: Hashable, program: Any) -> Any:
    """Return the program that is known under `key`, which is `program` if there was none."""
    key = _in_mode(key)
    with _lock:
        program = _programs.setdefault(key, program)
        _programs.move_to_end(key)
        if len(_programs) > _CAPACITY:
            _programs.popitem(last=False)
    return program


def _in_mode(key: Hashable) -> Hashable:
    return key, *(mode.value for mode in MODES)
