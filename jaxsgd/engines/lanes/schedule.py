"""Stage two: from a program to loop nests, register tiles and places in memory."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes import tuning
from jaxsgd.engines.lanes.allocation import Buffer, allocate, events
from jaxsgd.engines.lanes.expr import Expr
from jaxsgd.engines.lanes.fusion import Fusion, Nest, Statement, reads
from jaxsgd.engines.lanes.graph import Input, LaneProgram, Node, Reduce, Scatter, Shape


class Target(NamedTuple):
    """What the schedule needs to know of the machine."""

    width: int
    vector_bytes: int
    registers: int

    def bytes_of(self, node: Node) -> int:
        """The size of one element of `node`, over all lanes."""
        return node.dtype.itemsize * (self.width if node.varying else 1)

    def registers_of(self, node: Node, chunk: int = 1) -> int:
        return -(-self.bytes_of(node) * chunk // self.vector_bytes)

    def chunk_of(self, node: Node, size: int) -> int:
        """How many of `size` elements of `node` go into one vector, with all their lanes."""
        lanes = self.width if node.varying else 1
        return max(1, min(_round_down(size), self.vector_bytes // (4 * lanes)))


@dataclass(frozen=True)
class KernelSchedule:
    """`arguments` are the nodes that live in the caller's memory: inputs, constants, outputs."""

    target: Target
    statements: list[Statement]
    arguments: list[Node]
    buffers: dict[Node, Buffer]
    scratch_bytes: int
    scatter_chunks: dict[Scatter, int]


def schedule(program: LaneProgram, target: Target) -> KernelSchedule:
    outputs = [port.node for port in program.outputs]
    fusion = Fusion(program.nodes, outputs)
    statements = fusion.arrange(program.block)

    def owner(node: Node) -> Node:
        while node in fusion.shares:
            node = fusion.shares[node]
        return node

    # An array is laid out in the order that its busiest writer visits it.
    layouts: dict[Node, Sequence[int]] = {}
    nests = [s for s, _ in events(statements) if isinstance(s, Nest)]
    for nest in sorted(nests, key=lambda nest: next(iter(nest.members)).block.depth):
        _choose_last_axis(nest, target)
        nest.order, nest.tile = tuple(range(len(nest.shape))), (1,) * len(nest.shape)
        nest.in_place = not {*map(owner, nest.stored)}.isdisjoint(map(owner, reads(nest)))
        if any(isinstance(node, Reduce) for node in nest.members):
            _tile_reductions(nest, target)
        else:
            _tile_gathers(nest, target)
            nest.chunk = 1 if nest.tiled else _widest_chunk(nest, target)
        for node in nest.stored:
            at, last = nest.members[node], len(node.shape) - 1
            visited = [at.index(k) for k in nest.order]
            if target.chunk_of(node, 2) > 1:  # Chunks are read from the last axis.
                visited.sort(key=lambda k: k == last)
            layouts[owner(node)] = visited if node.varying else sorted(visited)

    arguments = [*(node for node in program.nodes if isinstance(node, Input)), *outputs]
    buffers = {node: _buffer(node, order, target) for node, order in layouts.items()}
    buffers |= {x: _buffer(x, range(len(x.shape)), target, k) for k, x in enumerate(arguments)}
    buffers |= {node: buffers[owner(node)] for node in fusion.shares if node.shape}
    scatters = {
        s: _scatter_chunk(s, target) for s, _ in events(statements) if isinstance(s, Scatter)
    }
    scratch_bytes = allocate(statements, buffers, target.bytes_of)
    return KernelSchedule(target, statements, arguments, buffers, scratch_bytes, scatters)


def in_chunks(shape: Shape, chunk: int) -> Shape:
    """A shape whose last axis counts chunks."""
    return (*shape[:-1], -(-shape[-1] // chunk)) if shape else ()


def is_dense(index: Sequence[Expr], axis: int) -> bool:
    """Whether the elements along `axis` lie side by side, in the same place for every lane."""
    terms = [(k, *term) for k, i in enumerate(index) for term in ex.linear(i)[0]]
    moving = [(k, term.op, step) for k, term, step in terms if term.axes >> axis & 1]
    gathers = any(load.param.varying for i in index for load in i.loads)
    return moving == [(len(index) - 1, "axis", 1)] and not gathers


def _choose_last_axis(nest: Nest, target: Target) -> None:
    """Chunks run along a nest's last axis, so make that the one along which most is stored."""
    votes = collections.Counter(nest.members[node][-1] for node in nest.stored)
    if not votes or target.chunk_of(nest.stored[0], 2) == 1:
        return
    ((last, _),) = votes.most_common(1)
    order = sorted(range(len(nest.shape)), key=lambda k: k == last)
    nest.shape = tuple(nest.shape[k] for k in order)
    nest.members = {node: tuple(map(order.index, at)) for node, at in nest.members.items()}


def _tile_gathers(nest: Nest, target: Target) -> None:
    """Where each lane takes its own row of a uniform array, reads runs of them and transposes."""
    last = len(nest.shape) - 1
    for node, at in nest.members.items():
        load = node.body
        if (
            target.width < 4
            or load.op != "load"
            or not node.shape
            or at[-1] != last
            or load.param.varying
        ):
            continue
        along = ex.axes(node.shape)[-1]
        gathers = any(inner.param.varying for inner in load.loads)
        if gathers and [i for i in load.args if i.axes & along.axes] == [along] == [load.args[-1]]:
            nest.tiled.append(node)
            run = min(_round_down(nest.shape[-1]), target.width, target.vector_bytes // 4)
            nest.tile = (*nest.tile[:-1], run)


def _round_down(size: int) -> int:
    """The largest power of two that is at most `size`."""
    return 1 << size.bit_length() - 1


def _tile_reductions(nest: Nest, target: Target) -> None:
    """Picks the register tile with the fewest predicted cycles, and the order of the loops."""
    rank = len(nest.shape)
    reductions = [node for node in nest.members if isinstance(node, Reduce)]
    nest.tiled += reductions
    node = max(reductions, key=lambda node: math.prod(node.extent))
    at = nest.members[node]
    factors = [
        (load.param, [at[k] for k in range(rank) if load.axes >> k & 1]) for load in node.loads
    ]
    product = node.body.op == "mul" and len(factors) > 1
    # A factor whose elements along the last axis lie apart is loaded a piece at a time.
    is_scattered = [
        rank - 1 in ks and not is_dense(load.args, at.index(rank - 1))
        for load, (_, ks) in zip(node.loads, factors, strict=True)
    ]

    def cycles(choice: tuple[int, Shape]) -> float:
        chunk, tile = choice
        unit = target.registers_of(node, chunk)
        counts = [
            target.registers_of(x, chunk if x.varying else 1) * math.prod(tile[k] for k in ks)
            for x, ks in factors
        ]
        pieces = sum((chunk - 1) * n for n, flag in zip(counts, is_scattered, strict=True) if flag)
        accumulators = unit * math.prod(tile)
        # The smaller side of a product stays in registers while the other streams past it.
        if accumulators + min(counts, default=0) * product + unit > target.registers:
            return math.inf
        busiest = max(
            (accumulators + pieces) / tuning.OPERATIONS_PER_CYCLE,
            (sum(counts) + pieces) / tuning.LOADS_PER_CYCLE,
            tuning.ACCUMULATOR_LATENCY,
        )
        shape = in_chunks(nest.shape, chunk)
        passes = math.prod(-(-n // t) for n, t in zip(shape, tile, strict=True))
        return passes * (busiest + tuning.LOOP_CYCLES + tuning.LOAD_CYCLES * sum(counts))

    limit = tuning.PRODUCT_TILE if product else tuning.REDUCTION_TILE
    most = max(1, min(limit, target.registers // target.registers_of(node)))
    chunks = dict.fromkeys([1, _widest_chunk(nest, target)])
    choices = ((c, tile) for c in chunks for tile in _tiles(in_chunks(nest.shape, c), most))
    nest.chunk, nest.tile = min(choices, key=cycles)

    sizes = [size * (nest.chunk if k == rank - 1 else 1) for k, size in enumerate(nest.tile)]

    def traffic(axis: int) -> int:
        """The bytes that must be fetched anew at each step along `axis`."""
        moved = [(x, ks) for x, ks in factors if axis in ks]
        return sum(target.bytes_of(x) * math.prod(sizes[k] for k in ks) for x, ks in moved)

    nest.order = tuple(sorted(nest.order, key=traffic, reverse=True))


def _tiles(shape: Shape, most: int) -> Iterator[Shape]:
    """Every tile of at most `most` points, the single point first."""
    if not shape:
        yield ()
        return
    for size in range(1, min(shape[0], most) + 1):
        yield from ((size, *rest) for rest in _tiles(shape[1:], most // size))


def _widest_chunk(nest: Nest, target: Target) -> int:
    """Work that leaves some of a vector idle uses that for its own last axis."""
    if not nest.stored:
        return 1
    members, last = nest.members, len(nest.shape) - 1
    node = next(iter(members))
    if node.varying:
        # An index is worked out for one part of a chunk at a time, and a member only for all.
        indices = (i for member in members for load in member.loads for i in load.args)
        if any(load.param in members for i in indices for load in i.loads):
            return 1
    elif any(members[member][-1] != last for member in nest.stored):
        return 1
    return target.chunk_of(node, nest.shape[-1])


def _scatter_chunk(node: Scatter, target: Target) -> int:
    """A scatter of rows may write a chunk at a time, if each element reads only its own place."""
    last = len(node.extent) - 1
    own = [load for load in node.body.loads if load.param is node.target]
    if last < 0 or not is_dense(node.index, last) or any(x.args != node.index for x in own):
        return 1
    size = node.extent[last]
    # The last chunk overlaps the one before, which would add to some elements twice.
    return target.chunk_of(node, size & -size if own else size)


def _buffer(
    node: Node, order: Sequence[int], target: Target, argument: int | None = None
) -> Buffer:
    strides, size = [0] * len(node.shape), target.bytes_of(node)
    for k in reversed(order):
        if argument is None and size % tuning.CONFLICT_STRIDE == 0:
            size += max(target.bytes_of(node), tuning.ALIGNMENT)
        strides[k] = size
        size *= node.shape[k]
    return Buffer(tuple(strides), size, argument)
