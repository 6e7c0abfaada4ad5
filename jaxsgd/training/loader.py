"""Stack the batches of a host iterable into the feeds of segments."""

from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from jaxsgd.core.trees import PyTree
from jaxsgd.training.data import to_host

_MAX_BATCHES = 32
_FEED_BYTES = 2**25


def feed_length(batch_bytes: int) -> int:
    """The batches in a feed: one for each step of a segment, and one for the record after it."""
    return int(np.clip(_FEED_BYTES // max(batch_bytes, 1), 1, _MAX_BATCHES)) + 1


class Loader:
    """Reads batches in order, and starts again at the end of each pass.

    A problem keeps its loader between calls, so a run that is resumed goes on in the same pass.

    Attributes:
        step: The step that the next batch is for.
        first, last: The first batch, and that of the step before.
        error: What the user's iterable raised. It ends the batches, so the run so far is kept.
        is_halted: Says when to read no further.
    """

    def __init__(self, batches: Iterable[PyTree]) -> None:
        self._source = batches
        self._restart()

    def _restart(self) -> None:
        self._batches: Iterator[PyTree] = iter(())
        self._held: list[PyTree] = []
        self.step = self._unread = 0
        self.first: PyTree = None
        self.last: PyTree = None
        self.error: BaseException | None = None
        self.is_halted: Callable[[], bool] = bool

    def __reduce__(self) -> tuple[type, tuple[Iterable[PyTree]]]:
        return Loader, (self._source,)

    def open(self, step: int) -> None:
        """Get ready for a run that has taken `step` steps in earlier calls."""
        if isinstance(self._source, Iterator):  # It is past the batches of those steps already.
            self.step = max(self.step, step)
        elif self.error or not 0 < self.step <= step:
            self._restart()
        self.error, self.is_halted = None, bool
        if self.first is None:
            if not self.read_ahead(1):
                raise self.error or ValueError(
                    "the data loader yields no batches. Pass one that is not used up."
                )
            self.first = self.last = self._held[0]

    def skip_to(self, step: int) -> None:
        """Pass over the batches of earlier steps, once another batch is needed.

        Each is read, since a loader that shuffles may draw its random numbers at any time.
        """
        self.drop(min(len(self._held), max(step - self.step, 0)))
        self._unread += max(step - self.step, 0)
        self.step = max(step, self.step)

    def feed(self, most: int, left: int) -> tuple[PyTree, int]:
        """A feed for up to `most` of the `left` steps of the run, and the steps that it is for.

        Its batches have one shape. It is padded to a length that depends on that shape alone, so
        the short batch at the end of a pass costs one more compilation and no others do.
        """
        first = self._held[0] if self.read_ahead(min(left, 1)) and left else self.last
        length = feed_length(sum(leaf.nbytes for leaf in jax.tree.leaves(first)))
        self.read_ahead(wanted := min(most + 1, length, left))
        batches = []
        for batch in self._held[:wanted]:
            if _shapes(batch) != _shapes(first):
                break
            batches.append(batch)
        padded = batches + (batches or [first])[-1:] * (length - len(batches))
        stack = jax.tree.map(lambda *leaves: np.stack(leaves), *padded)
        return stack, min(len(batches), most, length - 1)

    def drop(self, count: int) -> None:
        """Forget the batches of steps that have been taken."""
        if count:
            self.last, self.step = self._held[count - 1], self.step + count
            del self._held[:count]

    def read_ahead(self, count: int) -> bool:
        """Try to have `count` batches ready, and say whether there are that many."""
        while len(self._held) < count and (batch := self._next()) is not None:
            if self._unread:
                self._unread -= 1
            else:  # A copy, since a JAX array can share memory with a buffer that is refilled.
                self._held.append(jax.tree.map(_on_host, to_host(batch, "batch")))
        return len(self._held) >= count

    def _next(self) -> PyTree:
        if self.error or self.is_halted():
            return None
        try:
            if (batch := next(self._batches, None)) is None:
                self._batches = iter(self._source)
                batch = next(self._batches, None)
        except (Exception, KeyboardInterrupt) as error:
            self.error, batch = error, None
        return batch


def _on_host(leaf: jax.Array | np.ndarray) -> np.ndarray:
    return np.array(leaf) if isinstance(leaf, jax.Array) else leaf


def _shapes(batch: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), batch)
