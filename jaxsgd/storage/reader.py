"""Read the runs of a store into a table."""

import contextlib
import pathlib
from typing import Any, NamedTuple

import numpy as np

from jaxsgd.storage.arrays import unpack
from jaxsgd.storage.files import MANIFEST, StoreError, in_parallel, reading
from jaxsgd.storage.index import (
    StoreIndex,
    float_rows,
    matches,
    read_index,
    read_manifest,
    run_table_of,
)
from jaxsgd.storage.settings import settings_from_json
from jaxsgd.storage.table import GroupRuns, RunTable, compact
from jaxsgd.training.settings import Settings

_MOVE = "Restore it, or move it out of the store to have its runs computed again."
_ATTEMPTS = 20


class CheckpointFile(NamedTuple):
    """The runs that a file of checkpoints holds. Once all are past `step`, it is of no use."""

    group_runs: GroupRuns
    step: int
    configs: np.ndarray
    seeds: np.ndarray


def stored_settings(folder: pathlib.Path) -> list[tuple[dict[str, Any], Settings]]:
    """The static values, as JSON, and the settings of each group of a current store."""
    groups = read_manifest(folder)["groups"] if (folder / MANIFEST).is_file() else {}
    current = (about for about in groups.values() if "settings" in about)
    return [(about["static"], settings_from_json(about["settings"])) for about in current]


def read_store(folder: pathlib.Path) -> RunTable:
    """All that a store holds, even while a sweep is writing to it."""
    if not (folder / MANIFEST).is_file():
        raise StoreError(f"{folder} is not a jaxsgd store: it has no {MANIFEST}.")
    for _ in range(_ATTEMPTS):
        with contextlib.suppress(FileNotFoundError):  # The writer has just replaced that file.
            index = read_index(folder)
            run_table = run_table_of(index)
            read_runs(folder, index, run_table)
            return run_table
    raise StoreError(f"{folder} lacks the index that its {MANIFEST} names. Restore it from a copy.")


def read_runs(
    folder: pathlib.Path, index: StoreIndex, run_table: RunTable
) -> dict[pathlib.Path, CheckpointFile]:
    """Fill in the runs that `run_table` is for. Return the checkpoints that hold no others."""
    checkpoint_files = {}

    def read_group(key: str, group_runs: GroupRuns) -> None:
        floats = float_rows(group_runs)
        # Checkpoints go first: one that is replaced meanwhile is missed, or found among the runs.
        for kind in ("checkpoint", "runs"):
            for path in sorted(folder.glob(f"{kind}-{key}-*.npz")):
                with reading(path, _MOVE) as file, np.load(file) as arrays:
                    step = int(arrays["step"])
                    if step >= group_runs.steps + (kind == "runs"):
                        continue  # A longer request wrote it.
                    rows, configs, seeds = _locate(arrays, floats, run_table.seeds)
                    if kind == "checkpoint" and len(np.unique(rows)) == len(arrays["seeds"]):
                        checkpoint_files[path] = CheckpointFile(group_runs, step, configs, seeds)
                    if (news := group_runs.reached[configs, seeds] < step).any():
                        places = configs[news], seeds[news], compact(rows[news])
                        group_runs.absorb(unpack(group_runs, arrays, *places))

    in_parallel(read_group, index.groups, run_table.groups)
    return checkpoint_files


def _locate(
    arrays: np.lib.npyio.NpzFile, floats: np.ndarray, seeds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows of a file that a group has a place for, and their configurations and seeds there."""
    configs, points = matches(floats, arrays["floats"])
    own_points, own_seeds = arrays["points"], arrays["seeds"]
    grid = len(points), len(seeds)
    # The usual file has every seed of each of its points in order, and needs no search.
    if len(own_points) == grid[0] * grid[1] and (
        (own_points.reshape(grid) == points[:, None]).all()
        and (own_seeds.reshape(grid) == seeds).all()
    ):
        return np.arange(len(own_points)), configs.repeat(grid[1]), np.tile(range(grid[1]), grid[0])
    by_point, rows = matches(points, own_points)
    seed_places, kept = matches(seeds, own_seeds[rows])
    return rows[kept], configs[by_point[kept]], seed_places
