"""Open a store for a sweep, refuse it if it is stale, and write checkpoints as they come."""

import collections
import contextlib
import pathlib
import time
from collections.abc import Iterator

import filelock
import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxsgd.core.fingerprint import digest
from jaxsgd.engines.interface import Tile
from jaxsgd.storage import files
from jaxsgd.storage.arrays import pack
from jaxsgd.storage.files import StoreError
from jaxsgd.storage.index import Index, index_of, read_index, read_manifest, write_index
from jaxsgd.storage.reader import read_runs
from jaxsgd.storage.requests import merge, require_fresh
from jaxsgd.storage.table import Checkpoint, GroupRuns, RunTable

_FLUSH_SECONDS = 0.5
_WRITING_SHARE = 0.02  # Of the time. A slower disk is written to less often.
_FLUSH_BYTES = 2**26


@contextlib.contextmanager
def open_store(folder: pathlib.Path, run_table: RunTable) -> Iterator["Writer"]:
    """Lock a store, fill `run_table` with what it holds, and yield a writer for the rest."""
    _require_own(folder)
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if jax.process_index() == 0:
                stack.enter_context(filelock.FileLock(folder / files.LOCK, blocking=False))
        except filelock.Timeout:
            raise StoreError(
                f"another sweep is writing to {folder}. Wait for it, read it with jaxsgd.load, or "
                "give another folder."
            ) from None
        except OSError as error:
            raise StoreError(f"cannot write to the store {folder}: {error.strerror}.") from error
        writer = Writer(folder, run_table)
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices("every process has read the store")
        writer.tidy()
        yield writer


def save(folder: pathlib.Path, run_table: RunTable) -> None:
    """Write a table to a new store."""
    if (folder / files.MANIFEST).exists():
        raise StoreError(f"{folder} already holds a store. Give a new or an empty folder.")
    with open_store(folder, run_table) as writer:
        writer.write_index()
        for group_runs in run_table.groups:
            for checkpoint in group_runs.checkpoints(np.ones(group_runs.reached.shape, bool)):
                writer.add(group_runs, checkpoint)
        writer.flush()


class Writer:
    """Gathers checkpoints and writes them a file at a time. Its caller keeps threads apart."""

    def __init__(self, folder: pathlib.Path, run_table: RunTable) -> None:
        self._folder, self._run_table, self._request = folder, run_table, index_of(run_table)
        self._keys = dict(zip(run_table.groups, self._request.entries, strict=True))
        self._stored = Index(run_table.seeds, {}, {})
        if (folder / files.MANIFEST).exists():
            try:
                self._stored = read_index(folder)
            except FileNotFoundError as error:
                raise StoreError(f"{error.filename} is missing. Restore it from a copy.") from error
            require_fresh(folder, self._stored, self._request)
        self._checkpoint_files = read_runs(folder, self._request, run_table)
        self._written = _state(self._stored)
        self._name = digest(
            run_table.seeds, [(k, e.floats) for k, e in self._request.entries.items()]
        )
        self._waiting: dict[tuple[GroupRuns, int], list[Checkpoint]] = collections.defaultdict(list)
        self._waiting_bytes, self._due = 0, time.monotonic() + _FLUSH_SECONDS

    def tidy(self) -> None:
        """Remove the half-written files of a process that was killed."""
        if jax.process_index() == 0:
            for path in self._folder.iterdir():
                if files.PARTIAL_NAME.fullmatch(path.name):
                    path.unlink()

    def keep_tile(self, name: str, tile: Tile) -> Tile:
        """The tile that this same request used before, which is `tile` if it has not run yet."""
        key = f"{self._name[:12]} {name}"
        self._request.tiles[key] = self._stored.tiles.get(key, list(tile))
        return Tile(*self._request.tiles[key])

    def write_index(self) -> None:
        """Bring the manifest up to date, if it is not."""
        index = merge(self._stored, self._request)
        if jax.process_index() == 0 and (state := _state(index)) != self._written:
            write_index(self._folder, index)
            self._written = state

    def add(self, group_runs: GroupRuns, checkpoint: Checkpoint) -> None:
        self._waiting[group_runs, checkpoint.step].append(checkpoint)
        self._waiting_bytes += sum(
            x.nbytes for x in (*checkpoint.history, *checkpoint.outcome, *checkpoint.carry)
        )
        self.flush_if_due()

    def flush_if_due(self) -> None:
        if self._waiting and (time.monotonic() > self._due or self._waiting_bytes > _FLUSH_BYTES):
            self.flush()

    def flush(self) -> None:
        began = time.monotonic()
        for (group_runs, step), checkpoints in list(self._waiting.items()):
            joined = jax.tree.map(_concatenate, *(checkpoint[1:] for checkpoint in checkpoints))
            self._write(group_runs, Checkpoint(step, *joined))
            del self._waiting[group_runs, step]
        self._waiting_bytes = 0
        for path, (group_runs, checkpoint) in list(self._checkpoint_files.items()):
            if group_runs.reached[checkpoint.configs, checkpoint.seeds].min() > checkpoint.step:
                path.unlink(missing_ok=True)
                del self._checkpoint_files[path]
        now = time.monotonic()
        self._due = now + max(_FLUSH_SECONDS, (now - began) / _WRITING_SHARE)

    def _write(self, group_runs: GroupRuns, checkpoint: Checkpoint) -> None:
        key, kind = (
            self._keys[group_runs],
            "runs" if checkpoint.step == group_runs.steps else "checkpoint",
        )
        present = np.bincount(checkpoint.configs, minlength=len(group_runs.pruned)) > 0
        names = {
            "floats": self._request.entries[key].floats[present],
            "points": (present.cumsum(dtype=np.int32) - 1)[checkpoint.configs],
            "seeds": self._run_table.seeds.astype(np.uint32)[checkpoint.seeds],
        }
        path = self._folder / files.new_name(kind, key)
        files.write_arrays(path, names | pack(group_runs, checkpoint))
        if kind == "checkpoint":
            self._checkpoint_files[path] = group_runs, Checkpoint(*checkpoint[:3], [], [], [])


def _concatenate(*arrays: np.ndarray) -> np.ndarray:
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]


def _state(index: Index) -> str:
    tables = [(key, *entry[1:]) for key, entry in index.entries.items()]
    return digest(index.seeds, tables, sorted(index.tiles.items()))


def _require_own(folder: pathlib.Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise StoreError(f"{folder} is a file, and a store is a folder. Give another path.")
    names = [path.name for path in folder.iterdir() if not path.name.startswith(".")]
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
