"""The cores and caches of this machine."""

import functools
import os
import pathlib

_L2_SIZE = pathlib.Path("/sys/devices/system/cpu/cpu0/cache/index2/size")


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def cache_bytes() -> int:
    """The size of a core's level 2 cache; 1 MiB where the system does not say."""
    return 1024 * int(_L2_SIZE.read_text().rstrip("K\n")) if _L2_SIZE.exists() else 2**20
