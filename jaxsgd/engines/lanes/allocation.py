"""Places arrays in the scratch memory, so that those which are never alive together share it."""

from collections.abc import Iterator
from dataclasses import dataclass

from jaxsgd.engines.lanes import tuning
from jaxsgd.engines.lanes.fusion import Loop, Nest, Statement, reads
from jaxsgd.engines.lanes.graph import Node


@dataclass(eq=False)
class Buffer:
    """Memory for an array, in bytes, at `offset` in one of the arguments or else in the scratch."""

    strides: tuple[int, ...]
    size: int
    argument: int | None = None
    offset: int = 0


def events(statements: list[Statement]) -> Iterator[tuple[Statement, list[Node]]]:
    """Each statement with the nodes that it touches. A loop appears at both of its ends."""
    for s in statements:
        if isinstance(s, Loop):
            yield s, s.reads
            yield from events(s.body)
            yield s, s.reads
        else:
            yield s, [*reads(s), *(s.stored if isinstance(s, Nest) else ())]


def allocate(statements: list[Statement], buffers: dict[Node, Buffer]) -> int:
    """Gives each buffer the lowest offset that is free throughout its life. Returns the total."""
    lives: dict[Buffer, list[int]] = {}
    for time, (_, nodes) in enumerate(events(statements)):
        for buffer in (buffers[node] for node in nodes if node.shape):
            if buffer.argument is None:
                lives.setdefault(buffer, [time, time])[1] = time
    placed: list[Buffer] = []
    for buffer in sorted(lives, key=lambda buffer: -buffer.size):
        birth, death = lives[buffer]
        rivals = [b for b in placed if lives[b][0] <= death and birth <= lives[b][1]]
        for rival in sorted(rivals, key=lambda b: b.offset):
            if buffer.offset + buffer.size > rival.offset:
                end = -(-(rival.offset + rival.size) // tuning.ALIGNMENT) * tuning.ALIGNMENT
                buffer.offset = max(buffer.offset, end)
        placed.append(buffer)
    return max((buffer.offset + buffer.size for buffer in placed), default=0)
