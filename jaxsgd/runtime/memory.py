"""Estimate the memory of a sweep, and refuse one that cannot fit."""

import math

from jaxsgd.core.memory import free_bytes, show_bytes
from jaxsgd.runtime.groups import Group
from jaxsgd.storage.table import history_dtype

_BOOKKEEPING = 16  # Bytes for each run, and for each hyperparameter of each configuration.


def kept_bytes(group: Group, configs: int, seeds: int, *, parked: bool) -> int:
    """What the results of a group take. With halving, carries are `parked` even if none is kept."""
    program = group.program
    record = sum(
        math.prod(x.shape) * history_dtype(x.dtype).itemsize for x in program.record.leaves
    )
    carry = (parked or program.recipe.keep_params) * program.carry.nbytes
    run = len(group.records) * record + program.outcome.nbytes + carry
    return configs * (
        seeds * (run + _BOOKKEEPING) + _BOOKKEEPING * (2 + 2 * len(program.constants))
    )


def bytes_in_flight(group: Group) -> int:
    """What the tiles of a group take on the host while they run."""
    cost, tile = group.program.cost, group.tile
    each = tile.seeds * (tile.configs * cost.peak_bytes + cost.feed_bytes + cost.batch_bytes)
    return each * sum(device.platform == "cpu" for device in group.engine.workers)


def require_memory(needed: int, runs: int) -> None:
    if needed > (free := free_bytes()):
        raise MemoryError(
            f"{runs:,} runs need about {show_bytes(needed)} of memory, and {show_bytes(free)} is "
            "free. Use fewer points or seeds, a larger record_every, or keep_params=False. "
            "If one run is too large, use fewer rows in a batch or an evaluation set."
        )
