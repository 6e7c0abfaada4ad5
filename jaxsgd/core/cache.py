"""What is kept from one call to the next. `jax.clear_caches()` empties it."""

import collections
import contextlib
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.backend import register_backend_cache

Kept = TypeVar("Kept")

_CAPACITY = 1024  # A program takes an entry for itself and one for each function that it calls.
# Settings of JAX that change a trace. Each is a context manager, and local to a thread.
MODES: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.threefry_partitionable,
)


def modes() -> tuple[Hashable, ...]:
    """The current value of each of `MODES`."""
    return tuple(mode.value for mode in MODES)


@contextlib.contextmanager
def in_modes(values: Sequence[Hashable]) -> Iterator[None]:
    """Give each of `MODES` the value that it had when `modes` was called."""
    with contextlib.ExitStack() as stack:
        for mode, value in zip(MODES, values, strict=True):
            if mode.value != value:
                stack.enter_context(mode(value))
        yield


class _Cache:
    """Keeps the entries that were used last, apart for each combination of the modes."""

    def __init__(self) -> None:
        self._entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self._lock = threading.RLock()

    def get(self, key: Hashable) -> Any:
        """What is kept under `key`, or `None`."""
        with self._lock:
            found = self._entries.get((key, modes()))
            return None if found is None else self.setdefault(key, found)

    def setdefault(self, key: Hashable, value: Kept) -> Kept:
        """What is kept under `key`, which is `value` if there was nothing."""
        key = key, modes()
        with self._lock:
            value = self._entries.setdefault(key, value)
            self._entries.move_to_end(key)
            if len(self._entries) > _CAPACITY:
                self._entries.popitem(last=False)
        return value

    def cache_clear(self) -> None:
        with self._lock:
            self._entries.clear()


CACHE = _Cache()
register_backend_cache(CACHE, "jaxsgd's programs")
