"""The progress bar."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

_DELAY_SECONDS = 2.0


@contextlib.contextmanager
def progress_bar(show: bool | None, total: Callable[[], int]) -> Iterator[Callable[[int], Any]]:
    """Yield a function that counts steps. By default a long sweep shows them if someone watches."""
    watched = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
    if not (watched if show is None else show):
        yield lambda steps: None
        return
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # Otherwise tqdm starts a thread that outlives the sweep.

    with Bar(
        total=total(),
        desc="sweep",
        unit=" steps",
        unit_scale=True,
        smoothing=0.05,
        delay=0 if show else _DELAY_SECONDS,
    ) as bar:
        yield bar.update
