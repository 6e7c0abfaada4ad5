"""Cuts a large program into parts, each of which becomes an LLVM function.

LLVM's time for one function grows with the square of its size. A program or a loop that is small
enough stays whole, so a short step never pays for a call.
"""

import math
from collections.abc import Iterator

from jaxsgd.engines.lanes.fusion import Loop, Nest, Statement, reads, writes
from jaxsgd.engines.lanes.graph import Input, Node, Reduce

# The largest size of a part, where a node counts as 1 and a loop in the machine code as several.
_PART_SIZE = 1000
_LOOP_SIZE = 4
# Statements without loops join into one run of straight code, which LLVM is slower still to order.
_PART_STATEMENTS = 128

# Statements that make one function, or a loop that is too large to be in one.
Part = list[Statement] | Loop


def is_small(statements: list[Statement]) -> bool:
    return sum(map(_size, statements)) <= _PART_SIZE


def split(statements: list[Statement]) -> list[Part]:
    """The statements in order. The body of each loop that stands alone needs splitting in turn."""
    parts: list[Part] = []
    room = 0
    part: list[Statement] = []
    for statement in statements:
        size = _size(statement)
        if isinstance(statement, Loop) and size > _PART_SIZE:
            parts.append(statement)
            room = 0
        elif size <= room and len(part) < _PART_STATEMENTS:
            part.append(statement)
            room -= size
        else:
            parts.append(part := [statement])
            room = _PART_SIZE - size
    return parts


def passed_scalars(statements: list[Statement]) -> list[list[Node]]:
    """The nodes without axes that go from one part to another, in groups that share memory."""
    groups: dict[Node, list[Node]] = {}
    for part in () if is_small(statements) else _all_parts(statements):
        if isinstance(part, Loop):
            late = _read_late(part)
            for carry in (carry for carry in part.carries if not carry.shape):
                group = [carry, carry.first] if carry in late else [carry, carry.first, carry.next]
                groups[carry.next] = [carry.next]
                groups |= dict.fromkeys(group, group)
            for final in (final for final in part.finals if not final.shape):
                groups[final] = groups[final.carry]
                groups[final].append(final)
        else:
            own = {node for statement in part for node in writes(statement)}
            for node in (node for statement in part for node in reads(statement)):
                if not (node.shape or node in own or isinstance(node, Input)):
                    groups.setdefault(node, [node])
    return [group for node, group in groups.items() if node is group[0]]


def _read_late(loop: Loop) -> set[Node]:
    """The carries that are still read after their next values are made, as in a swap."""
    made = {node: k for k, statement in enumerate(loop.body) for node in writes(statement)}
    read = {node: k for k, statement in enumerate(loop.body) for node in reads(statement)}
    return {c for c in loop.carries if not c.shape and read.get(c, 0) > made[c.next]}


def _all_parts(statements: list[Statement]) -> Iterator[Part]:
    for part in split(statements):
        yield part
        if isinstance(part, Loop):
            yield from _all_parts(part.body)


def _size(statement: Statement) -> int:
    """A rough measure of the code that a statement becomes."""
    if isinstance(statement, Loop):
        return _LOOP_SIZE + len(statement.carries) + sum(map(_size, statement.body))
    if not isinstance(statement, Nest):
        return 1 + _LOOP_SIZE * len(statement.extent)
    if statement.split:  # Other threads call it, so it must be a function of its own.
        return _PART_SIZE + 1
    loops = len(statement.shape) + sum(size > 1 for size in statement.tile)
    loops += sum(len(node.extent) for node in statement.members if isinstance(node, Reduce))
    tiled = len(statement.tiled) * math.prod(statement.tile)
    return len(statement.members) + tiled + _LOOP_SIZE * loops
