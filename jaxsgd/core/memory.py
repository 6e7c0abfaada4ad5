"""How much memory is free."""

import math

import jax
import psutil


def free_bytes(device: jax.Device | None = None) -> int:
    """The memory that is free on an accelerator, or else on the host."""
    stats = device and device.platform != "cpu" and device.memory_stats()
    if stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return psutil.virtual_memory().available


def show_bytes(count: float) -> str:
    """Write a size for people.

    >>> show_bytes(2_500_000)
    '2.5 MB'
    """
    power = min(int(math.log10(max(count, 1))) // 3, 5)
    return f"{count / 1000**power:,.1f} {['B', 'kB', 'MB', 'GB', 'TB', 'PB'][power]}"
