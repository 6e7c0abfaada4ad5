"""Estimate the memory of a sweep, and refuse one that cannot fit."""

import math

import psutil

from jaxsgd.sweeps.ledger import history_dtype
from jaxsgd.sweeps.program import Program

_BOOKKEEPING = 16  # Bytes for each run, and for each hyperparameter of each configuration.


def kept_bytes(program: Program, configs: int, seeds: int, *, parked: bool) -> int:
    """What the results of a group take. With halving, every run's carry is `parked` too."""
    record = sum(
        math.prod(x.shape) * history_dtype(x.dtype).itemsize for x in program.record.leaves
    )
    run = len(program.records) * record + program.outcome.nbytes + parked * program.carry.nbytes
    return configs * (
        seeds * (run + _BOOKKEEPING) + _BOOKKEEPING * (2 + len(program.recipe.floats))
    )


def require_memory(needed: int, runs: int) -> None:
    if needed > (free := psutil.virtual_memory().available):
        raise MemoryError(
            f"{runs:,} runs need about {show_bytes(needed)} of memory, and {show_bytes(free)} is "
            "free. Use fewer points or seeds, a larger record_every, or keep_params=False."
        )


def show_bytes(count: float) -> str:
    """Write a size for people.

    >>> show_bytes(2_500_000)
    '2.5 MB'
    """
    power = min(int(math.log10(max(count, 1))) // 3, 5)
    return f"{count / 1000**power:,.1f} {['B', 'kB', 'MB', 'GB', 'TB', 'PB'][power]}"
