"""Places arrays in the scratch memory, so that those which are never alive together share it."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jaxsgd.engines.lanes.fusion import Loop, Nest, Statement, reads
from jaxsgd.engines.lanes.graph import Node
from jaxsgd.engines.lanes.partition import passed_scalars

ALIGNMENT = 64


@dataclass(eq=False)
class Buffer:
    """Memory for an array, in bytes, at `offset` in one of the arguments or else in the scratch.

    Neighbours along the `dense` axis lie side by side.
    """

    strides: tuple[int, ...]
    size: int
    argument: int | None = None
    offset: int = 0
    dense: int = 0


def events(statements: list[Statement]) -> Iterator[tuple[Statement, list[Node]]]:
    """Each statement with the nodes that it touches. A loop appears at both of its ends."""
    for s in statements:
        if isinstance(s, Loop):
            yield s, s.reads
            yield from events(s.body)
            yield s, s.reads
        else:
            yield s, [*reads(s), *(s.stored if isinstance(s, Nest) else ())]


def allocate(
    statements: list[Statement], buffers: dict[Node, Buffer], bytes_of: Callable[[Node], int]
) -> int:
    """Places `buffers`, and adds one for each scalar that leaves its part. Returns the total."""
    end = _place_arrays(statements, buffers)
    for nodes in passed_scalars(statements):
        size = bytes_of(nodes[0])
        buffer = Buffer((), size, offset=_round_up(end, min(size, ALIGNMENT)))
        buffers |= dict.fromkeys(nodes, buffer)
        end = buffer.offset + size
    return end


def _place_arrays(statements: list[Statement], buffers: dict[Node, Buffer]) -> int:
    """Gives each buffer the lowest offset that is free throughout its life. Returns the total."""
    lives: dict[Buffer, list[int]] = {}
    for time, (_, nodes) in enumerate(events(statements)):
        for buffer in (buffers[node] for node in nodes if node.shape):
            if buffer.argument is None:
                lives.setdefault(buffer, [time, time])[1] = time
    memory = _Memory(max((death for _, death in lives.values()), default=0))
    for buffer in sorted(lives, key=lambda buffer: -buffer.size):
        buffer.offset = memory.claim(_round_up(buffer.size, ALIGNMENT), *lives[buffer])
    return max((buffer.offset + buffer.size for buffer in lives), default=0)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class _Ranges:
    """A set of bytes, as the sorted starts and ends of ranges that do not touch."""

    def __init__(self) -> None:
        self._edges: list[int] = []

    def add(self, start: int, end: int) -> None:
        i, j = bisect.bisect_left(self._edges, start), bisect.bisect_right(self._edges, end)
        # An odd position is inside a range, which then reaches further than the new one.
        self._edges[i:j] = [start] * (i % 2 == 0) + [end] * (j % 2 == 0)

    def skip(self, start: int, size: int) -> int:
        """The end of the last range that overlaps `size` bytes at `start`, or else `start`."""
        k = bisect.bisect_left(self._edges, start + size)
        return max(start, self._edges[k if k % 2 else k - 1]) if k else start


class _Memory:
    """Which bytes are taken at which times, as a segment tree over the times from 0 to `last`.

    Period 1 is all of time, and the halves of period `k` are `2 k` and `2 k + 1`. Neighbouring
    buffers merge into one range, so a search steps over thousands of them at once.
    """

    def __init__(self, last: int) -> None:
        self._leaves = 1 << last.bit_length()
        self._throughout: defaultdict[int, _Ranges] = defaultdict(_Ranges)
        self._sometime: defaultdict[int, _Ranges] = defaultdict(_Ranges)

    def claim(self, size: int, birth: int, death: int) -> int:
        """Takes the lowest `size` bytes that are free from `birth` to `death`, both included."""
        inside, around = self._periods(birth, death)
        taken = [self._sometime[k] for k in inside if k in self._sometime]
        taken += [self._throughout[k] for k in around if k in self._throughout]
        offset, tried = 0, None
        while offset != tried:
            tried = offset
            for ranges in taken:
                offset = ranges.skip(offset, size)
        for k in inside:
            self._throughout[k].add(offset, offset + size)
        for k in (*inside, *around):
            self._sometime[k].add(offset, offset + size)
        return offset

    def _periods(self, birth: int, death: int) -> tuple[list[int], set[int]]:
        """The fewest periods that make up a life, and the longer ones that contain any of them."""
        inside: list[int] = []
        around: set[int] = set()
        start, stop = self._leaves + birth, self._leaves + death + 1
        while start < stop:
            inside += [start] * (start % 2) + [stop - 1] * (stop % 2)
            start, stop = (start + 1) // 2, stop // 2
        for k in inside:
            while (k := k // 2) and k not in around:
                around.add(k)
        return inside, around
