"""Stage two: from a program to loop nests, register tiles and places in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes import tuning
from jaxsgd.engines.lanes.allocation import Buffer, allocate, events
from jaxsgd.engines.lanes.fusion import Fusion, Nest, Statement, reads
from jaxsgd.engines.lanes.graph import Input, LaneProgram, Node, Reduce, Shape


class Target(NamedTuple):
    """What the schedule needs to know of the machine."""

    width: int
    vector_bytes: int
    registers: int

    def bytes_of(self, node: Node) -> int:
        """The size of one element of `node`, over all lanes."""
        return node.dtype.itemsize * (self.width if node.varying else 1)

    def registers_of(self, node: Node) -> int:
        return -(-self.bytes_of(node) // self.vector_bytes)


@dataclass(frozen=True)
class KernelSchedule:
    """`arguments` are the nodes that live in the caller's memory: inputs, constants, outputs."""

    target: Target
    statements: list[Statement]
    arguments: list[Node]
    buffers: dict[Node, Buffer]
    scratch_bytes: int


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
        nest.order, nest.tile = tuple(range(len(nest.shape))), (1,) * len(nest.shape)
        if any(isinstance(node, Reduce) for node in nest.members):
            _tile_reductions(nest, target)
        else:
            _tile_gathers(nest, target)
        for node in nest.stored:
            at = nest.members[node]
            visited = [at.index(k) for k in nest.order]
            layouts[owner(node)] = visited if node.varying else sorted(visited)
        if nest.stored and not nest.stored[0].varying:
            in_place = {*map(owner, nest.stored)} & {*map(owner, reads(nest))}
            nest.chunk = _chunk(nest, target, in_place=bool(in_place))

    arguments = [*(node for node in program.nodes if isinstance(node, Input)), *outputs]
    buffers = {node: _buffer(node, order, target) for node, order in layouts.items()}
    buffers |= {x: _buffer(x, range(len(x.shape)), target, k) for k, x in enumerate(arguments)}
    buffers |= {node: buffers[owner(node)] for node in fusion.shares if node.shape}
    scratch_bytes = allocate(statements, buffers, target.bytes_of)
    return KernelSchedule(target, statements, arguments, buffers, scratch_bytes)


def _tile_gathers(nest: Nest, target: Target) -> None:
    """Where each lane takes its own row of a uniform array, reads runs of them and transposes."""
    last = len(nest.shape) - 1
    for node, at in nest.members.items():
        load = node.body
        if load.op != "load" or not node.shape or at[-1] != last or load.param.varying:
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
    at, unit = nest.members[node], target.registers_of(node)
    factors = [
        (load.param, [at[k] for k in range(rank) if load.axes >> k & 1]) for load in node.loads
    ]
    product = node.body.op == "mul" and len(factors) > 1
    most = min(tuning.PRODUCT_TILE if product else tuning.REDUCTION_TILE, target.registers // unit)

    def cycles(tile: Shape) -> float:
        counts = [target.registers_of(x) * math.prod(tile[k] for k in ks) for x, ks in factors]
        accumulators = unit * math.prod(tile)
        # The smaller side of a product stays in registers while the other streams past it.
        if accumulators + min(counts, default=0) * product + unit > target.registers:
            return math.inf
        busiest = max(
            accumulators / tuning.OPERATIONS_PER_CYCLE,
            sum(counts) / tuning.LOADS_PER_CYCLE,
            tuning.ACCUMULATOR_LATENCY,
        )
        passes = math.prod(-(-n // t) for n, t in zip(nest.shape, tile, strict=True))
        return passes * (busiest + tuning.LOOP_CYCLES + tuning.LOAD_CYCLES * sum(counts))

    nest.tile = min(_tiles(nest.shape, max(most, 1)), key=cycles)

    def traffic(axis: int) -> int:
        """The bytes that must be fetched anew at each step along `axis`."""
        moved = [(x, ks) for x, ks in factors if axis in ks]
        return sum(target.bytes_of(x) * math.prod(nest.tile[k] for k in ks) for x, ks in moved)

    nest.order = tuple(sorted(nest.order, key=traffic, reverse=True))


def _tiles(shape: Shape, most: int) -> Iterator[Shape]:
    """Every tile of at most `most` points, the single point first."""
    if not shape:
        yield ()
        return
    for size in range(1, min(shape[0], most) + 1):
        yield from ((size, *rest) for rest in _tiles(shape[1:], most // size))


def _chunk(nest: Nest, target: Target, *, in_place: bool) -> int:
    """Uniform work leaves the lanes idle, so it uses them for its own last axis."""
    last = len(nest.shape) - 1
    if nest.tiled or any(at[-1] != last for at in nest.members.values()):
        return 1
    size = nest.shape[last]
    # The last chunk overlaps the one before, which would apply an update in place twice.
    fits = size & -size if in_place else _round_down(size)
    return min(fits, target.vector_bytes // 4)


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
