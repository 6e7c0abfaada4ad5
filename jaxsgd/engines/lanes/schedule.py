"""Stage two: from a program to loop nests, register tiles and places in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxsgd.engines.lanes import tiling
from jaxsgd.engines.lanes.allocation import ALIGNMENT, Buffer, allocate, events
from jaxsgd.engines.lanes.fusion import Fusion, Loop, Nest, Statement, reads
from jaxsgd.engines.lanes.graph import Input, LaneProgram, Node, Scatter
from jaxsgd.engines.lanes.layouts import Layouts, is_dense
from jaxsgd.engines.lanes.mode import Mode

# How far a read may go past the last array: by a padded chunk of 64-bit numbers, along both a
# nest's axis and a folded one.
_OVERRUN = 2 * 16 * 8


@dataclass(frozen=True)
class KernelSchedule:
    """`arguments` are the nodes that live in the caller's memory: inputs, constants, outputs."""

    mode: Mode
    statements: list[Statement]
    arguments: list[Node]
    buffers: dict[Node, Buffer]
    scratch_bytes: int
    scatter_chunks: dict[Scatter, tuple[int, int]]


def schedule(program: LaneProgram, mode: Mode) -> KernelSchedule:
    outputs = [port.node for port in program.outputs]
    arguments = [*(node for node in program.nodes if isinstance(node, Input)), *outputs]
    fusion = Fusion(program.nodes, outputs)
    statements = fusion.arrange(program.block)

    def owner(node: Node) -> Node:
        while node in fusion.shares:
            node = fusion.shares[node]
        return node

    layouts = Layouts(program.nodes, owner, arguments, mode)

    def prepare(nest: Nest) -> list[Nest]:
        """Plans a nest, and returns the packed copies that must be made before it.

        Each step needs the one before. The chunk starts as wide as padding allows, and is narrowed
        only if some array still lacks padding once the operands have been packed.
        """
        layouts.orient(nest)
        nest.order = tuple(range(len(nest.shape)))
        nest.tile = nest.group = (1,) * len(nest.shape)
        nest.chunk = tiling.widest_chunk(nest, mode, layouts)
        tiling.find_gathers(nest, mode)
        copies = [Nest.of(node, stored=[node]) for node in layouts.adapt(nest)]
        layouts.pad(nest)
        nest.in_place = not {*map(owner, nest.stored)}.isdisjoint(map(owner, reads(nest)))
        tiling.cut(nest, mode, layouts)
        for copy in copies:
            prepare(copy)
        return copies

    def prepare_block(block: list[Statement], depth: int) -> list[Nest]:
        """Puts each copy in the outermost loop that it can be in, and returns those that leave."""
        leaving, planned = list[Nest](), list[Statement]()
        for statement in block:
            copies = prepare(statement) if isinstance(statement, Nest) else []
            if isinstance(statement, Loop):
                copies = prepare_block(statement.body, depth + 1)
                # A copy from outside the loop has to last through all its passes.
                outer = (x for s in statement.body for x in reads(s) if x.block.depth <= depth)
                statement.reads = list(dict.fromkeys([*statement.reads, *outer]))
            for copy in copies:
                (leaving if copy.stored[0].block.depth < depth else planned).append(copy)
            planned.append(statement)
        block[:] = planned
        return leaving

    prepare_block(statements, 0)

    # An array lies in the order that its busiest writer visits it, apart from its dense axis.
    orders: dict[Node, Sequence[int]] = {}
    nests = [s for s, _ in events(statements) if isinstance(s, Nest)]
    for nest in sorted(nests, key=lambda nest: next(iter(nest.members)).block.depth):
        for node in nest.stored:
            visited = [nest.members[node].index(k) for k in nest.order]
            if nest.split:  # Each thread then writes one stretch of memory.
                visited.sort(key=nest.members[node].index(nest.split.axis).__ne__)
            if mode.room_of(node) > 1:
                visited.sort(key=layouts.dense(node).__eq__)
            orders[owner(node)] = visited if node.varying else sorted(visited)

    buffers = {node: _buffer(node, order, mode) for node, order in orders.items()}
    buffers |= {x: _buffer(x, range(len(x.shape)), mode, k) for k, x in enumerate(arguments)}
    buffers |= {node: buffers[owner(node)] for node in fusion.shares if node.shape}
    scatters = {
        s: _scatter_chunk(s, mode, layouts) for s, _ in events(statements) if isinstance(s, Scatter)
    }
    scratch_bytes = allocate(statements, buffers, mode.bytes_of)
    scratch_bytes += _OVERRUN if mode.room(mode.width) > 1 else 0
    return KernelSchedule(mode, statements, arguments, buffers, scratch_bytes, scatters)


def _scatter_chunk(node: Scatter, mode: Mode, layouts: Layouts) -> tuple[int, int]:
    """How many elements of a row a scatter writes at a time, and the row's length with padding.

    It may write chunks only if each element reads no place but its own.
    """
    if not node.extent:
        return 1, 1
    last, size = len(node.extent) - 1, node.extent[-1]
    own = [load for load in node.body.loads if load.param is node.target]
    if any(x.args != node.index for x in own) or not is_dense(
        node.index, last, len(node.shape) - 1
    ):
        return 1, size
    is_whole_row = node.varying and size == node.shape[-1]
    if is_whole_row and all(layouts.may_overrun(load, last) for load in node.loads):
        chunk = mode.padded_chunk_of(node, size)
        return chunk, -(-size // chunk) * chunk
    # The last chunk overlaps the one before, which would add to some elements twice.
    return mode.chunk_of(node, size & -size if own else size), size


def _buffer(node: Node, order: Sequence[int], mode: Mode, argument: int | None = None) -> Buffer:
    strides, size = [0] * len(node.shape), mode.bytes_of(node)
    for k in reversed(order):
        if argument is None and size % mode.target.tuning.conflict_stride == 0:
            size += max(mode.bytes_of(node), ALIGNMENT)
        strides[k] = size
        is_padded = argument is None and node.varying and k == order[-1]
        chunk = mode.padded_chunk_of(node, node.shape[k]) if is_padded else 1
        size *= -(-node.shape[k] // chunk) * chunk
    return Buffer(tuple(strides), size, argument, dense=order[-1] if order else 0)
