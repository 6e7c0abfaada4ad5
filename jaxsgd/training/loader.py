"""Stack the batches of a host iterable into the feeds of segments."""

from collections.abc import Iterable, Iterator, Sized

import jax
import numpy as np

from jaxsgd.core.trees import PyTree
from jaxsgd.training.data import to_host

MAX_BATCHES = 32
_FEED_BYTES = 2**25


class Loader:
    """Reads batches in order, and starts again at the end of each pass.

    Args:
        taken: The batches that the run has had. An iterator is past them already.
    """

    def __init__(self, batches: Iterable[PyTree], taken: int = 0) -> None:
        self._batches = _cycle(batches, 0 if isinstance(batches, Iterator) else taken)
        self._held: list[PyTree] = []
        self.last: PyTree = None

    def peek(self, most: int, *, more_needed: bool) -> tuple[PyTree, int, bool]:
        """Stack up to `most` of the next batches that have one shape.

        Also return their number, and whether more are needed but none follow. The stack is padded
        to a length that depends on the shape alone, so that the short batch at the end of a pass
        costs one more compilation and no others do.
        """
        if not self._hold(1):
            raise ValueError("the data loader yields no batches. Pass one that is not used up.")
        first = self._held[0]
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(first))
        room = int(np.clip(_FEED_BYTES // max(size, 1), 1, MAX_BATCHES))
        count = 1
        while count < min(most, room) and self._hold(count + 1):
            if _shapes(self._held[count]) != _shapes(first):
                break
            count += 1
        padded = self._held[:count] + [self._held[count - 1]] * (room - count)
        stack = jax.tree.map(lambda *leaves: np.stack(leaves), *padded)
        return stack, count, (count < most or more_needed) and not self._hold(count + 1)

    def drop(self, count: int) -> None:
        self.last = self._held[max(count - 1, 0)]
        del self._held[:count]

    def _hold(self, count: int) -> bool:
        if len(self._held) < count and (batch := next(self._batches, None)) is not None:
            self._held.append(batch)
        return len(self._held) >= count


def _cycle(batches: Iterable[PyTree], skip: int) -> Iterator[PyTree]:
    """The batches of one pass after another, without the first `skip`."""
    length = len(batches) if isinstance(batches, Sized) else None
    while length != 0:
        skip, length = skip % length if length else skip, 0
        for batch in batches:
            length += 1
            if length > skip:
                # A copy, since a JAX array can share memory with a buffer that the loader refills.
                yield jax.tree.map(_on_host, to_host(batch, "batch"))
        skip = max(skip - length, 0)


def _on_host(leaf: jax.Array | np.ndarray) -> np.ndarray:
    return np.array(leaf) if isinstance(leaf, jax.Array) else leaf


def _shapes(batch: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), batch)
