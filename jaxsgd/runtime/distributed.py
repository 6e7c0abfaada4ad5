"""Share a sweep among the processes of `jax.distributed`.

Every process makes the same plan and runs its share of the tiles. Then all exchange what they
have, so each ends with the whole result.
"""

import io
import zlib

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxsgd.engines.interface import Tile
from jaxsgd.runtime.tiles import Task
from jaxsgd.storage.arrays import pack, unpack
from jaxsgd.storage.table import Checkpoint, GroupRuns


def share(tasks: list[Task]) -> list[Task]:
    return tasks[jax.process_index() :: jax.process_count()]


def agree(tile: Tile) -> Tile:
    """The first process's tile, since hosts may differ in their cores and caches."""
    return Tile(*multihost_utils.broadcast_one_to_all(np.array(tile, np.int32)).tolist())


def require_same_progress(groups: list[GroupRuns]) -> None:
    state = b"".join(x.tobytes() for b in groups for x in (b.reached, *b.points.floats.values()))
    if len(np.unique(multihost_utils.process_allgather(np.uint32(zlib.crc32(state))))) > 1:
        raise ValueError(
            "the processes disagree on the runs to do. Give each the same spaces and seeds, and "
            "put the store on a file system that they share."
        )


def exchange(groups: list[GroupRuns], tasks: list[Task]) -> None:
    """Give the runs of this process's `tasks` to the others, and write down theirs."""
    for index, group_runs in enumerate(groups):
        mine = np.zeros(group_runs.reached.shape, bool)
        for task in tasks:
            if task.group == index:
                mine[task.runs()] = True
        checkpoints = list(group_runs.checkpoints(mine))
        for turn in range(multihost_utils.process_allgather(np.int32(len(checkpoints))).max()):
            sent = _encode(group_runs, checkpoints[turn]) if turn < len(checkpoints) else b""
            for message in _from_others(sent):
                with np.load(io.BytesIO(message)) as arrays:
                    checkpoint = unpack(group_runs, arrays, arrays["configs"], arrays["seeds"])
                group_runs.absorb(checkpoint)


def _encode(group_runs: GroupRuns, checkpoint: Checkpoint) -> bytes:
    buffer, arrays = io.BytesIO(), pack(group_runs, checkpoint)
    np.savez(buffer, configs=checkpoint.configs, seeds=checkpoint.seeds, **arrays)
    return buffer.getvalue()


def _from_others(message: bytes) -> list[bytes]:
    sizes = multihost_utils.process_allgather(np.uint32(len(message)))
    rows = multihost_utils.process_allgather(np.frombuffer(message.ljust(sizes.max()), np.uint8))
    sizes = np.where(np.arange(len(sizes)) == jax.process_index(), 0, sizes)
    return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True) if size]
