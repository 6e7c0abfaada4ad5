"""Writes the loops of one nest: over tiles, over the terms of its reductions, and over groups."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes.assembler import ZERO, Operand, constant, ranges
from jaxsgd.engines.lanes.expr import INDEX
from jaxsgd.engines.lanes.fusion import Nest
from jaxsgd.engines.lanes.graph import Map, Node, Reduce, Shape
from jaxsgd.engines.lanes.values import Known, Point, Position, Values, chunk_in, part_of


class NestWriter:
    """Corners and cells count chunks along the last axis, and points along the others."""

    def __init__(self, values: Values, nest: Nest) -> None:
        self._values, self._asm, self._nest = values, values.asm, nest

    def write(self) -> None:
        """Steps over tiles. One that would overhang is moved back to end at the edge."""
        asm, nest = self._asm, self._nest
        starts, stops = [ZERO] * len(nest.shape), [constant(size) for size in nest.grid]
        lasts = [
            constant(size - step) if size % step else None
            for size, step in zip(nest.grid, nest.tile, strict=True)
        ]
        if nest.split:
            k, size = nest.split
            starts[k] = asm.apply("mul", asm.parameter("%piece", INDEX), constant(size))
            stops[k] = asm.apply("min", asm.apply("add", starts[k], constant(size)), stops[k])
            if lasts[k] or size % nest.tile[k]:
                lasts[k] = asm.apply("sub", stops[k], constant(nest.tile[k]))

        def one_step(counters: list[Operand], _: list[Operand]) -> None:
            firsts = [counters[nest.order.index(k)] for k in range(len(nest.shape))]
            corner = [
                asm.apply("min", first, last) if last else first
                for first, last in zip(firsts, lasts, strict=True)
            ]
            if nest.tile == nest.group:
                self._finish(
                    corner, lambda node: self._compute(node, self._points(corner, nest.tile))
                )
            else:
                self._tile(corner, firsts)

        asm.count([(starts[k], stops[k], nest.tile[k]) for k in nest.order], one_step)

    def _points(self, corner: Sequence[Operand], sizes: Shape) -> list[Point]:
        nest, points = self._nest, list[Point]()
        for cell in itertools.product(*map(range, sizes)):
            points.append(point := [Position(*pair) for pair in zip(corner, cell, strict=True)])
            if nest.chunk > 1:
                node = next(iter(nest.members))
                size = nest.shape[-1] if nest.overlaps else nest.grid[-1] * nest.chunk
                point[-1] = self._values.chunk_at(corner[-1], cell[-1], size, nest.chunk, node)
        return points

    def _tile(self, corner: list[Operand], firsts: list[Operand]) -> None:
        """Computes a tile in registers, then finishes its points from `firsts` on, by groups.

        The tile waits on the stack in between, so the code that follows is written only once.
        """
        asm, values, nest, mode = self._asm, self._values, self._nest, self._values.mode
        points, waiting = self._points(corner, nest.tile), dict[Node, Operand]()

        def keep(node: Map | Reduce) -> None:
            for k, value in enumerate(self._compute(node, points)):
                place = constant(k * mode.bytes_of(node) * nest.chunk)
                asm.store(value, asm.advance(waiting[node], place, here=True))

        for slot, node in enumerate(nest.tiled):
            waiting[node] = asm.allocate(mode.bytes_of(node) * nest.chunk * len(points), slot)
            terms = math.prod(node.extent) * len(points) if isinstance(node, Reduce) else 0
            # Among other code, LLVM often keeps that code's constants and spills the accumulators.
            values.is_outlined = terms >= mode.target.tuning.outlined_terms
            if values.is_outlined:
                asm.outline(functools.partial(keep, node))
            else:
                keep(node)
            values.is_outlined = False
        # A scalar that was loaded before the tile would take a register from it.
        values.scalar_floor = asm.level

        def finish(counters: list[Operand], _: list[Operand]) -> None:
            cell = [counters[nest.order.index(k)] for k in range(len(nest.tile))]

            def fetch(node: Map | Reduce) -> list[Operand]:
                size, width = mode.bytes_of(node) * nest.chunk, mode.lanes_of(node) * nest.chunk
                strides = [size * math.prod(nest.tile[k + 1 :]) for k in range(len(cell))]
                terms = list(zip(cell, strides, strict=True))
                shifts = itertools.product(*map(range, nest.group))
                offsets = (sum(map(int.__mul__, shift, strides)) for shift in shifts)
                pointers = [values.pointer(waiting[node], terms, offset) for offset in offsets]
                return [asm.load(x, node.dtype, width, asm.level, values.version) for x in pointers]

            self._finish(
                [asm.apply("add", *pair) for pair in zip(corner, cell, strict=True)], fetch
            )

        done = [
            ZERO if a is b or size > 1 else asm.apply("sub", a, b)
            for a, b, size in zip(firsts, corner, nest.group, strict=True)
        ]
        asm.count([(done[k], constant(nest.tile[k]), nest.group[k]) for k in nest.order], finish)

    def _compute(self, node: Map | Reduce, points: Sequence[Point]) -> Sequence[Operand]:
        """The values of a tiled member at all the points of a tile."""
        asm, values, nest = self._asm, self._values, self._nest
        places = [[point[k] for k in nest.members[node]] for point in points]
        if isinstance(node, Reduce):
            return self._folded(node, places) if node in nest.folded else self._reduce(node, places)
        if nest.chunk > 1:  # Read chunks along the axis of the tile, and turn them.
            axis = nest.members[node].index(nest.tile.index(nest.chunk))
            rows = [list(part_of(places[0], k)) for k in range(nest.chunk)]
            for row in rows:
                row[axis] = row[axis]._replace(run=nest.chunk, lanes=values.mode.width)
            return asm.transpose([values.value(node.body, x, {}) for x in rows], values.mode.width)
        pointers, _ = values.address(node.body.param, node.body.args, places[0], {})
        return asm.transpose(
            [
                asm.load(pointer, node.dtype, len(points), values.floor, values.version)
                for pointer in asm.unpack(pointers)
            ]
        )

    def _reduce(self, node: Reduce, points: Sequence[Point]) -> Sequence[Operand]:
        body = self._nest.body(node)

        def accumulate(counters: list[Operand], totals: list[Operand]) -> list[Operand]:
            over = [Position(i) for i in counters]
            return [
                self._asm.apply(node.op, total, self._values.value(body, [*point, *over], {}))
                for total, point in zip(totals, points, strict=True)
            ]

        width = self._values.mode.lanes_of(node) * self._nest.chunk
        totals = [self._asm.splat(_identity(node), width)] * len(points)
        return self._asm.count(ranges(node.extent), accumulate, totals)

    def _folded(self, node: Reduce, points: Sequence[Point]) -> Sequence[Operand]:
        """Gives each index a vector of partial results along a reduced axis, and then folds it."""
        asm, values, parts = self._asm, self._values, self._nest.chunk
        (axis, run, is_padded), lanes = self._nest.folded[node], values.mode.width
        rows = [part_of(point, k) for point in points for k in range(parts)]
        whole, left = divmod(node.extent[axis], run)
        # The last chunk has padding, or else terms of the one before. Only the `left` terms that
        # follow the whole chunks may count.
        last = whole * run if is_padded else node.extent[axis] - run
        is_new = asm.mask([0 <= last + k // lanes - whole * run < left for k in range(run * lanes)])

        def accumulate(
            is_last: bool, counters: list[Operand], totals: list[Operand]
        ) -> list[Operand]:
            over = [Position(i) for i in counters]
            over[axis] = Position(counters[axis], is_last * last, run, lanes)
            terms = [values.value(node.body, [*row, *over], {}) for row in rows]
            if is_last:
                terms = [asm.apply("select", is_new, term, _identity(node)) for term in terms]
            return [asm.apply(node.op, *pair) for pair in zip(totals, terms, strict=True)]

        totals: Sequence[Operand] = [asm.splat(_identity(node), run * lanes)] * len(rows)
        loops = ranges(node.extent)
        for is_last in [False] * bool(whole) + [True] * bool(left):
            loops[axis] = ZERO, constant(1 if is_last else whole * run), run
            totals = asm.count(loops, functools.partial(accumulate, is_last), totals)
        return [
            asm.fold(node.op, list(totals[k : k + parts]), lanes)
            for k in range(0, len(rows), parts)
        ]

    def _finish(
        self, corner: Sequence[Operand], tiled: Callable[[Map | Reduce], Sequence[Operand]]
    ) -> None:
        """Computes every member for a group before it stores, which may replace an operand."""
        asm, values, nest = self._asm, self._values, self._nest
        points, made = self._points(corner, nest.group), dict[Node, list[Operand]]()
        for node, at in nest.members.items():
            if node in nest.tiled or isinstance(node, Reduce):
                results = tiled(node)
            else:
                places = [[point[k] for k in at] for point in points]
                results = self._in_lockstep(nest.body(node), places, made)
            width = values.mode.lanes_of(node) * (nest.chunk if chunk_in(points[0]) else 1)
            made[node] = [asm.splat(value, max(value.width, width)) for value in results]
        if not nest.shape:
            values.registers |= {node: value for node, (value,) in made.items()}
        for node, (k, point) in itertools.product(nest.stored, enumerate(points)):
            value, whole = made[node][k], ex.axes(node.shape)
            place = [point[axis] for axis in nest.members[node]]
            if nest.in_place and nest.overlaps and nest.group[-1] < nest.grid[-1]:
                # The last chunk overlaps the one before, which must not be updated twice.
                along = values.value(ex.axes(nest.shape)[-1], point, {})
                is_new = asm.apply("le", asm.apply("mul", corner[-1], constant(nest.chunk)), along)
                value = asm.apply("select", is_new, value, values.load(node, whole, place, {}))
            values.store(value, node, whole, place, {})

    def _in_lockstep(
        self, body: ex.Expr, points: Sequence[Point], made: dict[Node, list[Operand]]
    ) -> list[Operand]:
        """Writes each operation for all the points before the next. `made` has earlier members."""
        knowns: list[Known] = [
            {load: made[load.param][k] for load in body.loads if load.param in made}
            for k in range(len(points))
        ]
        for e in ex.operations(body) if len(points) > 1 else [body]:
            for point, known in zip(points, knowns, strict=True):
                self._values.value(e, point, known)
        return [known[body] for known in knowns]


def _identity(node: Reduce) -> Operand:
    return constant(ex.identity(node.op, node.dtype).param, node.dtype)
