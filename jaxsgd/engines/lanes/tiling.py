"""Cuts a nest into pieces for threads, tiles for registers, and groups that run in lockstep."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes.expr import Expr
from jaxsgd.engines.lanes.fusion import Nest, Split
from jaxsgd.engines.lanes.graph import Node, Reduce, Shape
from jaxsgd.engines.lanes.layouts import Layouts, is_copy
from jaxsgd.engines.lanes.mode import Mode, round_down
from jaxsgd.engines.lanes.target import Target

_UNEVEN = 1.15  # The first axis whose longest piece is within this factor of a fair share is split.
_ROW_CHUNKS = 3
_GROUP_REGISTERS = 8  # What one point of a long chain needs, with its share of the constants.


class _Operand(NamedTuple):
    """A load in a reduction: its registers, the nest's axes that move it, its pieces and bytes."""

    registers: int
    axes: tuple[int, ...]
    pieces: int
    size: int


def widest_chunk(nest: Nest, mode: Mode, layouts: Layouts) -> int:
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
    elif any(members[member][layouts.dense(member)] != last for member in nest.stored):
        return 1
    return mode.padded_chunk_of(node, nest.shape[-1])


def find_gathers(nest: Nest, mode: Mode) -> None:
    """Where each lane takes its own row of a uniform array, reads runs of them and transposes."""
    last = len(nest.shape) - 1
    if mode.width < 4 or last < 0 or any(isinstance(node, Reduce) for node in nest.members):
        return
    for node, at in nest.members.items():
        load = node.body
        if load.op != "load" or at[-1] != last or load.param.varying:
            continue
        along = ex.axes(node.shape)[-1]
        gathers = any(inner.param.varying for inner in load.loads)
        if gathers and [i for i in load.args if i.axes & along.axes] == [along] == [load.args[-1]]:
            nest.tiled.append(node)
            run = min(round_down(nest.shape[-1]), mode.width, mode.room(1))
            nest.tile, nest.chunk = (*nest.tile[:-1], run), 1


def cut(nest: Nest, mode: Mode, layouts: Layouts) -> None:
    """Chooses the split, the tile, the order of the loops and the group."""
    first = next(iter(nest.members))
    if not nest.shape or nest.is_blank:
        return
    is_hot = first.block.depth >= mode.target.tuning.hot_depth
    if mode.threads > 1 and is_hot:
        pieces = round(cycles(nest, mode) / mode.target.tuning.piece_of_work)
        _split(nest, min(mode.threads, pieces))
    if any(isinstance(node, Reduce) for node in nest.members):
        _tile_reductions(nest, mode, layouts)
    elif first.varying and nest.chunk > 1 and is_copy(nest):
        _tile_transposition(nest, layouts)
    if is_hot and nest.in_place and nest.overlaps and _holds_a_row(nest):
        # The last chunk overlaps the one before, and would stall on reading what that has stored.
        nest.group = (*nest.group[:-1], nest.grid[-1])
        nest.tile = nest.tile if nest.tiled else nest.group
    elif is_hot and _longest_chain(nest) > mode.target.tuning.long_chain:
        _group(nest, mode)


def _own_grid(nest: Nest) -> Shape:
    """The part of the grid that one thread takes."""
    axis, size = nest.split or (None, 0)
    return tuple(size if k == axis else whole for k, whole in enumerate(nest.grid))


def cycles(nest: Nest, mode: Mode) -> float:
    """A rough count for the whole nest on one core."""
    each = len(nest.stored) * mode.target.tuning.copy_cycles
    for node in nest.members:
        count = max(1, sum(e.op not in ("load", "const") for e in ex.operations(node.body)))
        count *= math.prod(node.extent) if isinstance(node, Reduce) else 1
        each += (
            count * mode.registers_of(node, nest.chunk) / mode.target.tuning.operations_per_cycle
        )
    return math.prod(nest.grid) * each


def _split(nest: Nest, threads: int) -> None:
    """Early axes come first. They are rows as a rule, which then stay in one core's cache."""
    grid, last = nest.grid, len(nest.shape) - 1
    axes = nest.members[nest.stored[0]] if nest.stored else ()
    # The last chunk may overlap the one before, so one thread must have both.
    allowed = [k for k in axes if grid[k] > 1 and not (k == last and nest.overlaps)]
    if allowed and threads > 1:
        axis = min(allowed, key=lambda k: max(_UNEVEN, -(-grid[k] // threads) * threads / grid[k]))
        size = max(-(-grid[axis] // threads), nest.tile[axis])
        nest.split = Split(axis, size) if size < grid[axis] else None


def _tile_transposition(nest: Nest, layouts: Layouts) -> None:
    """A copy between two layouts reads a square of chunks and transposes it in registers."""
    ((node, at),) = nest.members.items()
    grid = _own_grid(nest)
    if layouts.is_scattered(node.body, at.index(len(at) - 1)):
        axis = layouts.source_axis(node.body, [grid[k] for k in at], nest.chunk)
        if axis is not None and not nest.in_place:
            nest.tiled.append(node)
            nest.tile = nest.group = tuple(nest.chunk if k == at[axis] else 1 for k in nest.order)


def _tile_reductions(nest: Nest, mode: Mode, layouts: Layouts) -> None:
    """Picks the register tile with the fewest predicted cycles, and the order of the loops."""
    rank, tuning = len(nest.shape), mode.target.tuning
    reductions = [node for node in nest.members if isinstance(node, Reduce)]
    nest.tiled += reductions
    node = max(reductions, key=lambda node: math.prod(node.extent))
    at, loads = nest.members[node], nest.body(node).loads
    is_product = node.body.op == "mul" and len(loads) > 1
    # A folded reduction has an accumulator for each index of the nest's chunk.
    parts, chunk = (nest.chunk, nest.folded[node].chunk) if node in nest.folded else (1, nest.chunk)

    def operand(load: Expr) -> _Operand:
        axes = tuple(at[k] for k in range(rank) if load.axes >> k & 1)
        registers = mode.registers_of(load.param, chunk if load.param.varying else 1)
        size = mode.bytes_of(load.param) * (chunk if rank - 1 in axes else 1)
        if node in nest.folded:
            return _Operand(registers * (parts if rank - 1 in axes else 1), axes, 0, 0)
        pieces = (chunk - 1) * layouts.is_scattered(load, at.index(rank - 1))
        return _Operand(registers, axes, pieces, size)

    operands, unit = tuple(map(operand, loads)), parts * mode.registers_of(node, chunk)
    most = tuning.product_tile if is_product else tuning.reduction_tile
    most = max(1, min(most // parts, mode.target.registers // unit))
    nest.tile = _best_tile(
        _own_grid(nest), most, unit, operands, math.prod(node.extent) * is_product, mode.target
    )
    sizes = [size * (nest.chunk if k == rank - 1 else 1) for k, size in enumerate(nest.tile)]

    def traffic(axis: int) -> int:
        """The bytes that must be fetched anew at each step along `axis`."""
        moved = [(x.param, f.axes) for x, f in zip(loads, operands, strict=True) if axis in f.axes]
        return sum(mode.bytes_of(x) * math.prod(sizes[k] for k in axes) for x, axes in moved)

    nest.order = tuple(sorted(nest.order, key=traffic, reverse=True))


@functools.lru_cache(1024)
def _best_tile(
    grid: Shape, most: int, unit: int, operands: tuple[_Operand, ...], terms: int, target: Target
) -> Shape:
    """`unit` is the number of registers that one point accumulates in.

    `terms` are those of a product, and 0 for any other reduction.
    """
    tuning = target.tuning

    def predicted(tile: Shape) -> float:
        counts = [x.registers * math.prod(tile[k] for k in x.axes) for x in operands]
        pieces = sum(x.pieces * count for x, count in zip(operands, counts, strict=True))
        accumulators = unit * math.prod(tile)
        # The smaller side of a product stays in registers while the other streams past it.
        if accumulators + min(counts, default=0) * bool(terms) + unit > target.registers:
            return math.inf
        size = sum(x.size * math.prod(tile[k] for k in x.axes) for x in operands)
        busiest = max(
            size / tuning.l2_bytes_per_cycle if size * terms > tuning.panel_bytes else 0,
            (accumulators + pieces) / tuning.operations_per_cycle,
            (sum(counts) + pieces) / tuning.loads_per_cycle,
            tuning.accumulator_latency,
        )
        passes = math.prod(-(-n // t) for n, t in zip(grid, tile, strict=True))
        return passes * (busiest + tuning.loop_cycles + tuning.load_cycles * sum(counts))

    return min(_tiles(grid, most), key=predicted)


def _tiles(shape: Shape, most: int) -> Iterator[Shape]:
    """Every tile of at most `most` points, the single point first."""
    if not shape:
        yield ()
        return
    for size in range(1, min(shape[0], most) + 1):
        yield from ((size, *rest) for rest in _tiles(shape[1:], most // size))


def _holds_a_row(nest: Nest) -> bool:
    """Whether one group can have all the chunks of the last axis."""
    return nest.grid[-1] <= _ROW_CHUNKS and (not nest.tiled or nest.tile[-1] == nest.grid[-1])


def _longest_chain(nest: Nest) -> int:
    """The most operations at one point, after its reductions, that each wait for the one before."""
    chains: dict[Node, int] = {}
    for node in nest.members:
        before = max((chains.get(load.param, 0) for load in node.loads), default=0)
        chains[node] = 0 if isinstance(node, Reduce) else before + node.body.depth - 1
    return max(chains.values())


def _group(nest: Nest, mode: Mode) -> None:
    """Interleaves the points along one axis, so that the core has other work while one waits."""
    node, grid = next(iter(nest.members)), _own_grid(nest)
    most = mode.target.registers // (_GROUP_REGISTERS * mode.registers_of(node, nest.chunk))

    def fits(axis: int, size: int) -> bool:
        tile = nest.tile[axis] if nest.tiled else size
        is_even = not (grid[axis] % tile or nest.grid[axis] % tile)
        is_even &= axis < len(grid) - 1 or not nest.overlaps
        # Otherwise the group at the edge finishes some points again. An update in place must not,
        # and nor may one thread finish another's points, since it might round them differently.
        may_repeat = not nest.in_place and grid[axis] == nest.grid[axis] >= 4 * size
        return not tile % size and (is_even or may_repeat)

    options = [(n, k) for n in range(2, most + 1) for k in range(len(grid)) if fits(k, n)]
    if options:
        size, axis = max(options)
        nest.group = tuple(size if k == axis else 1 for k in range(len(grid)))
        nest.tile = nest.tile if nest.tiled else nest.group
