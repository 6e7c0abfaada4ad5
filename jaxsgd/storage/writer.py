"""Open a store, refuse it if it is stale, and write checkpoints as they come."""

import contextlib
import json
import pathlib
import time
from collections.abc import Iterator
from typing import Any

import filelock
import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxsgd.core.fingerprint import digest
from jaxsgd.storage import files
from jaxsgd.storage.arrays import pack
from jaxsgd.storage.files import StoreError
from jaxsgd.storage.index import (
    StoreIndex,
    float_rows,
    index_of,
    read_index,
    read_manifest,
    write_index,
)
from jaxsgd.storage.reader import CheckpointFile, read_runs
from jaxsgd.storage.requests import merge, require_fresh, stored_ids
from jaxsgd.storage.table import Checkpoint, GroupRuns, RunTable

_FLUSH_SECONDS = 0.5
_WRITING_SHARE = 0.02  # Of the time. A slower disk is written to less often.


@contextlib.contextmanager
def open_store(folder: pathlib.Path, run_table: RunTable) -> Iterator["Writer"]:
    """Lock a store, fill `run_table` with what it holds, and yield a writer for the rest."""
    _require_own(folder)
    with contextlib.ExitStack() as stack:
        refusal = None
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if jax.process_index() == 0:
                stack.enter_context(filelock.FileLock(folder / files.LOCK, blocking=False))
        except filelock.Timeout:
            raise StoreError(
                f"another call is writing to {folder}. Wait for it, read it with jaxsgd.load, or "
                "give another folder."
            ) from None
        except OSError as error:  # That matters only if there is something to write.
            refusal = StoreError(f"cannot write to the store {folder}: {error.strerror}.")
        writer = Writer(folder, run_table, refusal)
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices("every process has read the store")
        if jax.process_index() == 0 and not refusal:
            for path in folder.iterdir():
                if files.PARTIAL_NAME.fullmatch(path.name):  # A killed process left it.
                    path.unlink()
        yield writer


def save(folder: pathlib.Path, run_table: RunTable) -> None:
    """Write a table to a new store."""
    if (folder / files.MANIFEST).exists():
        raise StoreError(f"{folder} already holds a store. Give a new or an empty folder.")
    with open_store(folder, run_table) as writer:
        writer.write_index(runs_follow=True)
        for group_runs in run_table.groups:
            writer.mark(group_runs, ...)
        writer.flush()


class Writer:
    """Writes the runs of a table that have gone further, a file at a time.

    Args:
        refusal: Why the store cannot be written to, if it cannot.
    """

    def __init__(
        self, folder: pathlib.Path, run_table: RunTable, refusal: StoreError | None
    ) -> None:
        self._folder, self._run_table, self._refusal = folder, run_table, refusal
        self._stored = StoreIndex(run_table.seeds, {})
        if (folder / files.MANIFEST).exists():
            try:
                self._stored = read_index(folder)
            except FileNotFoundError as error:
                raise StoreError(f"{error.filename} is missing. Restore it from a copy.") from error
        self._written = _state(self._stored)
        self._marked: dict[GroupRuns, np.ndarray] = {}
        self.take_in()
        self._due = time.monotonic() + _FLUSH_SECONDS

    def take_in(self) -> None:
        """Check the table's groups against the store, and fill in the runs that it has of them."""
        request = index_of(self._run_table)
        self._keys = dict(zip(self._run_table.groups, request.groups, strict=True))
        if self._stored.groups:
            require_fresh(self._folder, self._stored, request)
            ids = stored_ids(self._stored, request)
            for group_runs, key in self._keys.items():
                group_runs.ids = ids[key]
                if key in self._stored.groups:
                    group_runs.tiles = dict(self._stored.groups[key].about["tiles"])
        self._checkpoint_files = read_runs(self._folder, request, self._run_table)

    def write_index(self, *, runs_follow: bool) -> None:
        """Bring the manifest up to date, if it is not."""
        if self._refusal:
            if runs_follow:
                raise self._refusal
            return
        index = merge(self._stored, index_of(self._run_table))
        if jax.process_index() == 0 and (state := _state(index)) != self._written:
            write_index(self._folder, index)
            self._written = state

    def mark(self, group_runs: GroupRuns, runs: Any) -> None:
        """Note that the table has news of some runs, which `runs` indexes."""
        if group_runs not in self._marked:
            self._marked[group_runs] = np.zeros(group_runs.reached.shape, bool)
        self._marked[group_runs][runs] = True

    def flush_if_due(self) -> None:
        if time.monotonic() > self._due:
            self.flush()

    def flush(self) -> None:
        if not self._marked:
            return
        began = time.monotonic()
        files.in_parallel(self._write_marked, list(self._marked))
        for path, held in list(self._checkpoint_files.items()):
            if held.group_runs.reached[held.configs, held.seeds].min() > held.step:
                path.unlink(missing_ok=True)
                del self._checkpoint_files[path]
        now = time.monotonic()
        self._due = now + max(_FLUSH_SECONDS, (now - began) / _WRITING_SHARE)

    def _write_marked(self, group_runs: GroupRuns) -> None:
        for checkpoint in group_runs.checkpoints(self._marked[group_runs]):
            self._write(group_runs, checkpoint)
        del self._marked[group_runs]

    def _write(self, group_runs: GroupRuns, checkpoint: Checkpoint) -> None:
        kind = "runs" if checkpoint.step == group_runs.steps else "checkpoint"
        present = np.bincount(checkpoint.configs, minlength=len(group_runs.pruned)) > 0
        names = {
            "floats": float_rows(group_runs)[present],
            "points": (present.cumsum(dtype=np.int32) - 1)[checkpoint.configs],
            "seeds": self._run_table.seeds.astype(np.uint32)[checkpoint.seeds],
        }
        path = self._folder / files.new_name(kind, self._keys[group_runs])
        files.write_arrays(path, names | pack(group_runs, checkpoint))
        if kind == "checkpoint":
            self._checkpoint_files[path] = CheckpointFile(group_runs, *checkpoint[:3])


def _state(index: StoreIndex) -> str:
    """A digest of all that can change in an index."""
    return digest(
        index.seeds,
        [
            (
                key,
                json.dumps([about[x] for x in ("tiles", "lengths", "conditions")], sort_keys=True),
                configs,
            )
            for key, (about, _, configs) in index.groups.items()
        ],
    )


def _require_own(folder: pathlib.Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise StoreError(f"{folder} is a file, and a store is a folder. Give another path.")
    names = [path.name for path in folder.iterdir() if not path.name.startswith(".")]
    names = [name for name in names if name != files.SEARCH or not (folder / name).is_dir()]
    if files.MANIFEST in names:
        read_manifest(folder)
        return
    if any(
        name.startswith(("runs-", "checkpoint-")) and files.OWN_NAME.fullmatch(name)
        for name in names
    ):
        raise StoreError(
            f"{folder} holds runs but has lost its {files.MANIFEST}. Restore that file."
        )
    if others := [
        n for n in names if not (files.OWN_NAME.fullmatch(n) or files.PARTIAL_NAME.fullmatch(n))
    ]:
        raise StoreError(
            f"{folder} is not a jaxsgd store: it holds {others[0]!r}. Give a new or empty folder."
        )
