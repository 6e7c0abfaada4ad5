"""Read the runs of a store into a ledger."""

import contextlib
import pathlib

import numpy as np

from jaxsgd.storage.arrays import unpack
from jaxsgd.storage.files import MANIFEST, StoreError, reading
from jaxsgd.storage.index import Index, float_rows, ledger_of, matches, read_index
from jaxsgd.storage.ledger import Book, Ledger, Piece, compact

_MOVE = "Restore it, or move it out of the store to have its runs computed again."
_ATTEMPTS = 20


def read_store(folder: pathlib.Path) -> Ledger:
    """All that a store holds, even while a sweep is writing to it."""
    if not (folder / MANIFEST).is_file():
        raise StoreError(f"{folder} is not a jaxsgd store: it has no {MANIFEST}.")
    for _ in range(_ATTEMPTS):
        with contextlib.suppress(FileNotFoundError):  # The writer has just replaced that file.
            index = read_index(folder)
            ledger = ledger_of(index)
            read_runs(folder, index, ledger)
            return ledger
    raise StoreError(f"{folder} lacks the index that its {MANIFEST} names. Restore it from a copy.")


def read_runs(
    folder: pathlib.Path, index: Index, ledger: Ledger
) -> dict[pathlib.Path, tuple[Book, Piece]]:
    """Fill in the runs that `ledger` is for. Return the checkpoints that hold no others."""
    checkpoints = {}
    # Checkpoints go first: one that is replaced meanwhile is missed here, or found among the runs.
    for kind in ("checkpoint", "runs"):
        for key, book in zip(index.entries, ledger.books, strict=True):
            floats = float_rows(book)
            for path in sorted(folder.glob(f"{kind}-{key}-*.npz")):
                with reading(path, _MOVE) as file, np.load(file) as arrays:
                    rows, configs, seeds = _locate(arrays, floats, ledger.seeds)
                    step = int(arrays["step"])
                    if kind == "checkpoint" and len(np.unique(rows)) == len(arrays["seeds"]):
                        checkpoints[path] = book, Piece(step, configs, seeds, [], [], [])
                    if (news := book.reached[configs, seeds] < step).any():
                        book.absorb(
                            unpack(book, arrays, configs[news], seeds[news], compact(rows[news]))
                        )
    return checkpoints


def _locate(
    arrays: np.lib.npyio.NpzFile, floats: np.ndarray, seeds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows of a file that a book has a place for, and their configurations and seeds there."""
    configs, points = matches(floats, arrays["floats"])
    by_point, rows = matches(points, arrays["points"])
    seed_places, kept = matches(seeds, arrays["seeds"][rows])
    return rows[kept], configs[by_point[kept]], seed_places
