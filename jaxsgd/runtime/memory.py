"""Estimate the memory of a sweep, and refuse one that cannot fit."""

import math

from jaxsgd.core.memory import free_bytes, show_bytes
from jaxsgd.runtime.program import Program
from jaxsgd.storage.table import history_dtype

_BOOKKEEPING = 16  # Bytes for each run, and for each hyperparameter of each configuration.


def kept_bytes(program: Program, configs: int, seeds: int, *, parked: bool) -> int:
    """What the results of a group take. With halving, every run's carry is `parked` too."""
    record = sum(
        math.prod(x.shape) * history_dtype(x.dtype).itemsize for x in program.record.leaves
    )
    run = len(program.records) * record + program.outcome.nbytes + parked * program.carry.nbytes
    return configs * (
        seeds * (run + _BOOKKEEPING) + _BOOKKEEPING * (2 + 2 * len(program.constants))
    )


def require_memory(needed: int, runs: int) -> None:
    if needed > (free := free_bytes()):
        raise MemoryError(
            f"{runs:,} runs need about {show_bytes(needed)} of memory, and {show_bytes(free)} is "
            "free. Use fewer points or seeds, a larger record_every, or keep_params=False. "
            "If one run is too large, use fewer rows in a batch or an evaluation set."
        )
