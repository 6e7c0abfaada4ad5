"""The files of a store, and how to write and read them safely."""

import concurrent.futures
import contextlib
import os
import pathlib
import re
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np

MANIFEST = "manifest.json"
LOCK = "writer.lock"
SEARCH = "search"  # The folder, inside the store of `tune`, that has the store of its search.
OWN_NAME = re.compile(r"manifest\.json|writer\.lock|(index|runs|checkpoint)-[0-9a-f-]+\.npz")
PARTIAL_NAME = re.compile(r"[0-9a-f]{32}\.partial")
_THREADS = 4


class StoreError(RuntimeError):
    """A store cannot be used as asked. It has been left as it was, or holds all that was done.

    Attributes:
        result: If a sweep was under way, what it had finished.
        run: If `train` or `resume` was, the run so far.
    """

    result: Any = None
    run: Any = None


def new_name(*parts: str) -> str:
    return "-".join([*parts, uuid.uuid4().hex[:16]]) + ".npz"


@contextlib.contextmanager
def writing(path: pathlib.Path) -> Iterator[IO[bytes]]:
    """Write a file so that, whenever the process or the machine dies, it is whole or absent."""
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise StoreError(
            f"cannot write to the store {path.parent}: {error.strerror or error}. What it holds is "
            "intact. Fix that, and make the same call again to go on."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def write_arrays(path: pathlib.Path, arrays: dict[str, Any]) -> None:
    with writing(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


@contextlib.contextmanager
def reading(path: pathlib.Path, remedy: str) -> Iterator[IO[bytes]]:
    """Open a file, and blame it for whatever goes wrong in making sense of it."""
    with open(path, "rb") as file:
        try:
            yield file
        except (
            zipfile.BadZipFile,
            EOFError,
            LookupError,
            NotImplementedError,
            OSError,
            TypeError,
            ValueError,
        ) as error:
            raise StoreError(f"{path} is truncated or corrupt ({error!r}). {remedy}") from error


def in_parallel(function: Callable[..., None], *columns: Iterable[Any]) -> None:
    """Call a function for each group. Checksums and the disk release the GIL, so threads pay."""
    with concurrent.futures.ThreadPoolExecutor(_THREADS, "jaxsgd") as pool:
        list(pool.map(function, *columns))
