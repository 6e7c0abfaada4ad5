"""How one kernel uses its target: the runs in a vector, and the threads on a block."""

from typing import NamedTuple

from jaxsgd.engines.lanes.graph import Node
from jaxsgd.engines.lanes.target import Target

WIDTHS = (1, 2, 4, 8, 16, 32, 64)


class Mode(NamedTuple):
    """A block has `width` runs. Room that they leave in a vector goes to a chunk of an axis.

    Attributes:
        threads: The most that may share a nest.
    """

    target: Target
    width: int
    threads: int = 1

    def lanes_of(self, node: Node) -> int:
        return self.width if node.varying else 1

    def bytes_of(self, node: Node) -> int:
        """The size of one element of `node`, over all lanes."""
        return node.dtype.itemsize * self.lanes_of(node)

    def registers_of(self, node: Node, chunk: int = 1) -> int:
        return -(-self.bytes_of(node) * chunk // self.target.vector_bytes)

    def room(self, lanes: int) -> int:
        """How many elements one vector can hold, if each has so many lanes of 32 bits."""
        return max(1, self.target.vector_bytes // (4 * lanes))

    def room_of(self, node: Node) -> int:
        return self.room(self.lanes_of(node))

    def chunk_of(self, node: Node, size: int) -> int:
        """How many neighbours along an axis of `size` go into a vector that stays inside it."""
        return min(round_down(size), self.room_of(node))

    def padded_chunk_of(self, node: Node, size: int) -> int:
        """The same for a vector that may run on into padding, which only varying arrays have."""
        return self.chunk_of(node, 2 * size - 1 if node.varying else size)


def round_down(size: int) -> int:
    """The largest power of two that is at most `size`."""
    return 1 << size.bit_length() - 1
