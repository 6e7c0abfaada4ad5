"""Stage three: from a schedule to the LLVM code that advances one block of lanes."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes import partition
from jaxsgd.engines.lanes.assembler import POINTER, Assembler, Operand, constant, ramp
from jaxsgd.engines.lanes.expr import INDEX, Expr
from jaxsgd.engines.lanes.fusion import Loop, Nest, Statement, writes
from jaxsgd.engines.lanes.graph import Map, Node, Reduce, Scatter, Shape
from jaxsgd.engines.lanes.schedule import KernelSchedule, in_chunks, is_dense

_ZERO = constant(0)
_SCRATCH = Operand("%scratch", POINTER)
_PARAMETERS = "(ptr noalias %scratch, ptr %table, i64 %block)"
_COPIES = 64  # How many scalar carries one part copies.


class Position(NamedTuple):
    """The index `base + offset` along an axis, or a vector of `run` indices from there on.

    In varying work such a vector has `lanes` elements side by side for each of its indices.
    """

    base: Operand
    offset: int = 0
    run: int = 1
    lanes: int = 0


Point = Sequence[Position]
Terms = list[tuple[Operand, int]]  # The sum of each value times its number of bytes.


def emit(schedule: KernelSchedule) -> str:
    """Defines `@run(scratch, arguments, block)`.

    `arguments` holds two 64-bit words for each of the schedule's arguments: the address of its
    first block and the bytes from one block to the next.
    """
    return _Emitter(schedule).module()


class _Emitter:
    def __init__(self, schedule: KernelSchedule) -> None:
        self.asm = Assembler()
        self._buffers, self._target = schedule.buffers, schedule.target
        self._scatter_chunks = schedule.scatter_chunks
        self._registers: dict[Node, Operand] = {}
        # Loads are shared within a statement and hoisted to its start, but no further.
        self._version = self._floor = self._scalar_floor = 0
        self._changing: Node | None = None
        self._schedule, self._parts = schedule, itertools.count()

    def module(self) -> str:
        self.asm.define(f"void @run{_PARAMETERS} #0", self._run)
        return self.asm.module()

    def _run(self) -> None:
        statements, arguments = self._schedule.statements, self._schedule.arguments
        if not partition.is_small(statements):
            self._split(statements)
            return
        # With every argument fetched first, LLVM spills a little less in the loop of a short step.
        for k in range(len(arguments)):
            self._argument(k)
        for node in arguments:
            if not node.shape:
                self._registers[node] = self._scalar(node)
        self._statements(statements)

    def _argument(self, k: int) -> Operand:
        asm, table = self.asm, Operand("%table", POINTER)
        start = asm.load(asm.advance(table, constant(16 * k)), POINTER, 1, 0, 0)
        stride = asm.load(asm.advance(table, constant(16 * k + 8)), INDEX, 1, 0, 0)
        return asm.advance(start, asm.apply("mul", stride, Operand("%block", INDEX)))

    def _width(self, node: Node) -> int:
        return self._target.width if node.varying else 1

    def _forget_loads(self) -> None:
        self._version += 1
        self._floor = self._scalar_floor = self.asm.level

    def _statements(self, statements: list[Statement]) -> None:
        for statement in statements:
            self._forget_loads()
            if isinstance(statement, Nest):
                self._nest(statement)
            elif isinstance(statement, Loop):
                self._loop(statement)
            else:
                self._scatter(statement)
            for node in writes(statement):
                if not node.shape and node in self._buffers:
                    self._store(self._registers[node], node, (), (), {})

    # A large program, in parts. The scalars that pass between them have buffers.

    def _split(self, statements: list[Statement]) -> None:
        for part in partition.split(statements):
            if isinstance(part, Loop):
                self._split_loop(part)
            else:
                self._part(functools.partial(self._statements, part))

    def _part(self, body: Callable[[], None]) -> None:
        function = f"void @part{next(self._parts)}{_PARAMETERS}"
        self._registers = {}
        self.asm.define(f"internal {function} #0", body)
        self.asm.call(function)

    def _split_loop(self, loop: Loop) -> None:
        """A scalar carry shares its buffer with its first and final values, and often its next."""
        buffers = self._buffers
        copied = [c for c in loop.carries if not c.shape and buffers[c] is not buffers[c.next]]

        def condition() -> Operand:
            self._forget_loads()
            return self._load(loop.carries[0], (), (), {})

        def advance(start: int) -> None:
            self._forget_loads()
            for carry in copied[start : start + _COPIES]:
                self._store(self._scalar(carry.next), carry, (), (), {})

        def one_pass(_: list[Operand]) -> tuple[Operand, list[Operand]]:
            self._split(loop.body)
            for start in range(0, len(copied), _COPIES):
                self._part(functools.partial(advance, start))
            return condition(), []

        self.asm.loop([], one_pass, enter=condition())

    # Expressions and memory

    def _value(self, e: Expr, point: Point, known: dict[Expr, Operand]) -> Operand:
        if e in known:
            return known[e]
        asm = self.asm
        if e.op == "const":
            value = constant(e.param, e.dtype)
        elif e.op == "axis":
            base, offset, run, lanes = point[e.param[0]]
            value = asm.apply("add", base, constant(offset)) if offset else base
            value = asm.apply("add", value, ramp(run)) if run > 1 else value
            value = self._each(value, lanes) if run > 1 else value
        elif e.op == "load":
            value = self._registers.get(e.param) or self._load(e.param, e.args, point, known)
            if (chunk := _chunk_of(point)) and value.width == chunk[1].lanes > 1:
                value = asm.pick(value, [*range(value.width)] * chunk[1].run)
        else:
            args = [self._value(arg, point, known) for arg in e.args]
            if e.op == "convert":
                value = asm.convert(args[0], e.dtype)
            elif e.op == "bitcast":
                value = asm.cast("bitcast", args[0], e.dtype)
            else:
                value = asm.call_libm(e.param, *args) if e.op == "call" else asm.apply(e.op, *args)
        known[e] = value
        return value

    def _scalar(self, node: Node) -> Operand:
        return self._registers.get(node) or self._load(node, (), (), {})

    def _pointer(self, base: Operand, terms: Terms, offset: int) -> Operand:
        """Adds the terms of outer loops first, so they hoist, and the constant last."""
        for value, size in sorted(terms, key=lambda term: (term[0].width, term[0].level)):
            if value is not _ZERO:
                base = self.asm.advance(base, self.asm.apply("mul", value, constant(size)))
        return self.asm.advance(base, constant(offset))

    def _address(
        self, node: Node, index: Sequence[Expr], point: Point, known: dict[Expr, Operand]
    ) -> tuple[Operand, int]:
        """Where an element is, as one pointer or a vector of them, and how many lanes it has."""
        buffer, itemsize = self._buffers[node], node.dtype.itemsize
        terms: Terms = []
        offset, width = buffer.offset, self._width(node)
        lane_stride = itemsize if width > 1 else 0
        for i, stride in zip(index, buffer.strides, strict=True):
            parts, shift = ex.linear(i, stride)
            offset += shift
            for part, size in parts:
                if part.op == "axis":
                    base, shift, run, _ = point[part.param[0]]
                    offset, lane_stride = offset + shift * size, lane_stride + (run > 1) * size
                    width = max(width, run)
                else:
                    base = self._value(part, point, known)
                terms.append((base, size))
        gathered = max((value.width for value, _ in terms), default=1)
        if width > 1 and (gathered > 1 or lane_stride != itemsize):
            terms.append((ramp(width, lane_stride), 1))
        base = _SCRATCH if buffer.argument is None else self._argument(buffer.argument)
        return self._pointer(base, terms, offset), max(width, gathered)

    def _load(
        self, node: Node, index: Sequence[Expr], point: Point, known: dict[Expr, Operand]
    ) -> Operand:
        floor = self._floor if node.shape else self._scalar_floor
        level = self.asm.level if node is self._changing else floor
        if chunk := _chunk_of(point):
            axis, (_, _, run, lanes) = chunk
            if not any(i.axes >> axis & 1 for i in index):
                return self._load(node, index, _part(point, 0), {})
            if not is_dense(index, axis):
                parts = (self._load(node, index, _part(point, k), {}) for k in range(run))
                return self.asm.join([self.asm.splat(x, lanes) for x in parts])
            pointer, width = self._address(node, index, _part(point, 0), {})
            value = self.asm.load(pointer, node.dtype, run * width, level, self._version)
            return self._each(value, lanes // width)
        pointer, width = self._address(node, index, point, known)
        return self.asm.load(pointer, node.dtype, width, level, self._version)

    def _store(
        self,
        value: Operand,
        node: Node,
        index: Sequence[Expr],
        point: Point,
        known: dict[Expr, Operand],
    ) -> None:
        if chunk := _chunk_of(point):
            axis, (_, _, run, lanes) = chunk
            value, size = self.asm.splat(value, run * lanes), lanes
            size *= run if is_dense(index, axis) else 1
            for k in range(value.width // size):
                part = (
                    value if size > lanes else self.asm.pick(value, range(k * size, (k + 1) * size))
                )
                self.asm.store(part, self._address(node, index, _part(point, k), {})[0])
            return
        pointer, width = self._address(node, index, point, known)
        self.asm.store(self.asm.splat(value, width), pointer)

    def _each(self, x: Operand, count: int) -> Operand:
        """A vector with each element of `x` repeated."""
        return self.asm.pick(x, [k // count for k in range(x.width * count)]) if count > 1 else x

    # Loops

    def _count(
        self,
        ranges: Sequence[tuple[Operand, Operand, int]],
        body: Callable[[list[Operand], list[Operand]], Sequence[Operand] | None],
        carried: Sequence[Operand] = (),
        outer: Sequence[Operand] = (),
    ) -> Sequence[Operand]:
        """Calls `body(counters, carried)` in nested loops over non-empty (start, stop, step)."""
        if not ranges:
            return body([*outer], [*carried]) or ()
        (start, stop, step), *inner = ranges
        if start is _ZERO and stop.name.isdigit() and int(stop.name) <= step:
            return self._count(inner, body, carried, [*outer, _ZERO])

        def one_pass(values: list[Operand]) -> tuple[Operand, list[Operand]]:
            results = self._count(inner, body, values[1:], [*outer, values[0]])
            after = self.asm.apply("add", values[0], constant(step))
            return self.asm.apply("lt", after, stop), [after, *results]

        return self.asm.loop([start, *carried], one_pass)[1:]

    def _loop(self, loop: Loop) -> None:
        scalars = [carry for carry in loop.carries if not carry.shape]

        def one_pass(values: list[Operand]) -> tuple[Operand, list[Operand]]:
            self._registers.update(zip(scalars, values, strict=True))
            self._statements(loop.body)
            results = [self._registers[carry.next] for carry in scalars]
            return results[0], results

        first = [self._scalar(carry.first) for carry in scalars]
        last = dict(zip(scalars, self.asm.loop(first, one_pass, enter=first[0]), strict=True))
        self._registers.update((node, last[node.carry]) for node in loop.finals if not node.shape)

    def _scatter(self, node: Scatter) -> None:
        run = self._scatter_chunks.get(node, 1)

        def write(counters: list[Operand], _: list[Operand]) -> None:
            point, known = [Position(i) for i in counters], dict[Expr, Operand]()
            if run > 1:
                point[-1] = self._chunk_at(counters[-1], 0, node.extent[-1], run, node)
            self._store(self._value(node.body, point, known), node.target, node.index, point, known)

        self._changing = node.target
        self._count(_ranges(in_chunks(node.extent, run)), write)
        self._changing = None

    def _chunk_at(self, number: Operand, offset: int, size: int, run: int, node: Node) -> Position:
        """Chunk `number + offset` of an axis. The last is moved back to end at the edge."""
        lanes = self._target.width * node.varying
        first = number if number is _ZERO else self.asm.apply("mul", number, constant(run))
        if not size % run:
            return Position(first, offset * run, run, lanes)
        if first is _ZERO:
            return Position(first, min(offset * run, size - run), run, lanes)
        first = self.asm.apply("add", first, constant(offset * run)) if offset else first
        return Position(self.asm.apply("min", first, constant(size - run)), 0, run, lanes)

    def _place(self, nest: Nest, corner: Sequence[Operand], cell: Sequence[int]) -> list[Position]:
        """The point at `cell` from `corner`, both of which count chunks along the last axis."""
        point = [Position(*pair) for pair in zip(corner, cell, strict=True)]
        if nest.chunk > 1:
            node = next(iter(nest.members))
            point[-1] = self._chunk_at(corner[-1], cell[-1], nest.shape[-1], nest.chunk, node)
        return point

    def _nest(self, nest: Nest) -> None:
        """Steps over tiles. One that would overhang is moved back to end at the edge."""
        shape, steps = in_chunks(nest.shape, nest.chunk), nest.tile

        def one_step(counters: list[Operand], _: list[Operand]) -> None:
            firsts = [counters[nest.order.index(k)] for k in range(len(steps))]
            corner = [
                self.asm.apply("min", first, constant(size - step)) if size % step else first
                for first, size, step in zip(firsts, shape, steps, strict=True)
            ]
            if math.prod(nest.tile) > 1:
                self._tile(nest, corner, firsts)
            else:
                point = self._place(nest, corner, [0] * len(corner))
                self._point(nest, corner, lambda node: self._together(nest, node, [point])[0])

        self._count([(_ZERO, constant(shape[k]), steps[k]) for k in nest.order], one_step)

    def _tile(self, nest: Nest, corner: list[Operand], firsts: list[Operand]) -> None:
        """Computes a tile in registers, then finishes its points from `firsts` on, one at a time.

        The tile waits on the stack in between, so the code that follows is written only once.
        """
        asm, tile = self.asm, nest.tile
        points = [self._place(nest, corner, cell) for cell in itertools.product(*map(range, tile))]
        waiting = {}
        for slot, node in enumerate(nest.tiled):
            size = self._target.bytes_of(node) * nest.chunk
            waiting[node] = asm.allocate(size * len(points), slot)
            for k, value in enumerate(self._together(nest, node, points)):
                asm.store(value, asm.advance(waiting[node], constant(k * size)))
        # A scalar that was loaded before the tile would take a register from it.
        self._scalar_floor = asm.level

        def finish(counters: list[Operand], _: list[Operand]) -> None:
            cell = [counters[nest.order.index(k)] for k in range(len(tile))]

            def fetch(node: Map | Reduce) -> Operand:
                size, width = (
                    x * nest.chunk for x in (self._target.bytes_of(node), self._width(node))
                )
                terms = [(i, size * math.prod(tile[k + 1 :])) for k, i in enumerate(cell)]
                pointer = self._pointer(waiting[node], terms, 0)
                return asm.load(pointer, node.dtype, width, asm.level, self._version)

            index = [asm.apply("add", *pair) for pair in zip(corner, cell, strict=True)]
            self._point(nest, index, fetch)

        done = [
            _ZERO if a is b else asm.apply("sub", a, b) for a, b in zip(firsts, corner, strict=True)
        ]
        self._count([(done[k], constant(tile[k]), 1) for k in nest.order], finish)

    def _together(
        self, nest: Nest, node: Map | Reduce, points: Sequence[Point]
    ) -> Sequence[Operand]:
        """The values of a tiled member at all the points of a tile."""
        places = [[point[k] for k in nest.members[node]] for point in points]
        if isinstance(node, Reduce):
            return self._reduce(node, places)
        pointers, _ = self._address(node.body.param, node.body.args, places[0], {})
        rows = [
            self.asm.load(pointer, node.dtype, len(points), self._floor, self._version)
            for pointer in self.asm.unpack(pointers)
        ]
        return self.asm.transpose(rows)

    def _reduce(self, node: Reduce, points: Sequence[Point]) -> Sequence[Operand]:
        def accumulate(counters: list[Operand], totals: list[Operand]) -> list[Operand]:
            over = [Position(i) for i in counters]
            return [
                self.asm.apply(node.op, total, self._value(node.body, [*point, *over], {}))
                for total, point in zip(totals, points, strict=True)
            ]

        start = constant(ex.identity(node.op, node.dtype).param, node.dtype)
        width = self._width(node) * math.prod(position.run for position in points[0])
        totals = [self.asm.splat(start, width)] * len(points)
        return self._count(_ranges(node.extent), accumulate, totals)

    def _point(
        self, nest: Nest, index: Sequence[Operand], tiled: Callable[[Map | Reduce], Operand]
    ) -> None:
        """Computes every member, and only then stores, since a store may replace an operand."""
        asm, point = self.asm, self._place(nest, index, [0] * len(index))
        places = {node: [point[k] for k in at] for node, at in nest.members.items()}
        for node, place in places.items():
            value = tiled(node) if node in nest.tiled else self._value(node.body, place, {})
            width = self._width(node) * (nest.chunk if _chunk_of(point) else 1)
            self._registers[node] = asm.splat(value, max(value.width, width))
        if not nest.shape:
            return
        values = {node: self._registers.pop(node) for node in places}
        for node in nest.stored:
            value, whole = values[node], ex.axes(node.shape)
            if nest.in_place and nest.shape[-1] % nest.chunk:
                # The last chunk overlaps the one before, which must not be updated twice.
                along = self._value(ex.axes(nest.shape)[-1], point, {})
                is_new = asm.apply("le", asm.apply("mul", index[-1], constant(nest.chunk)), along)
                value = asm.apply(
                    "select", is_new, value, self._load(node, whole, places[node], {})
                )
            self._store(value, node, whole, places[node], {})


def _chunk_of(point: Point) -> tuple[int, Position] | None:
    """The axis along which a vector holds the lanes of several indices, if one does."""
    return next(((k, x) for k, x in enumerate(point) if x.run > 1 and x.lanes), None)


def _part(point: Point, k: int) -> Point:
    """The point of index `k` of a chunk."""
    return [Position(x.base, x.offset + k) if x.run > 1 else x for x in point]


def _ranges(extent: Shape) -> list[tuple[Operand, Operand, int]]:
    return [(_ZERO, constant(size), 1) for size in extent]
