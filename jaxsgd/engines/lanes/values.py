"""Writes the code for one expression at one point, and for the loads and stores behind it."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes.assembler import POINTER, ZERO, Assembler, Operand, constant, ramp
from jaxsgd.engines.lanes.expr import INDEX, Expr
from jaxsgd.engines.lanes.graph import Node
from jaxsgd.engines.lanes.layouts import is_dense
from jaxsgd.engines.lanes.schedule import KernelSchedule


class Position(NamedTuple):
    """The index `base + offset` along an axis, or a vector of `run` indices from there on.

    In varying work such a vector has `lanes` elements side by side for each of its indices.
    """

    base: Operand
    offset: int = 0
    run: int = 1
    lanes: int = 0


Point = Sequence[Position]
Known = dict[Expr, Operand]  # The values that have been worked out at one point.
Terms = list[tuple[Operand, int]]  # The sum of each value times its number of bytes.


class Values:
    """Expressions and memory.

    Attributes:
        registers: The value of each node without axes that this function has made or loaded.
        changing: The array that the present statement reads while it writes it, if there is one.
        floor, scalar_floor: The outermost loops that a load of an array or a scalar may move to.
        version: Loads are shared only while this stays the same.
        is_outlined: Whether addresses must leave out where in the scratch their array lies.
    """

    def __init__(self, schedule: KernelSchedule) -> None:
        self.asm, self.mode, self._buffers = Assembler(), schedule.mode, schedule.buffers
        self.registers: dict[Node, Operand] = {}
        self.changing: Node | None = None
        self.version = self.floor = self.scalar_floor = 0
        self.is_outlined = False

    def forget_loads(self) -> None:
        """Loads are shared within a statement and hoisted to its start, but no further."""
        self.version += 1
        self.floor = self.scalar_floor = self.asm.level

    def argument(self, k: int) -> Operand:
        asm, table = self.asm, self.asm.parameter("%table", POINTER)
        start = asm.load(asm.advance(table, constant(16 * k)), POINTER, 1, 0, 0)
        stride = asm.load(asm.advance(table, constant(16 * k + 8)), INDEX, 1, 0, 0)
        return asm.advance(start, asm.apply("mul", stride, asm.parameter("%block", INDEX)))

    def value(self, e: Expr, point: Point, known: Known) -> Operand:
        if e in known:
            return known[e]
        asm = self.asm
        if e.op == "const":
            value = constant(e.param, e.dtype)
        elif e.op == "axis":
            base, offset, run, lanes = point[e.param[0]]
            value = asm.apply("add", base, constant(offset)) if offset else base
            value = asm.repeat(asm.apply("add", value, ramp(run)), lanes) if run > 1 else value
        elif e.op == "load":
            value = self.registers.get(e.param) or self.load(e.param, e.args, point, known)
            if (chunk := chunk_in(point)) and value.width == chunk[1].lanes > 1:
                value = asm.pick(value, [*range(value.width)] * chunk[1].run)
        else:
            args = [self.value(arg, point, known) for arg in e.args]
            if e.op == "convert":
                value = asm.convert(args[0], e.dtype)
            elif e.op == "bitcast":
                value = asm.cast("bitcast", args[0], e.dtype)
            else:
                value = asm.call_libm(e.param, *args) if e.op == "call" else asm.apply(e.op, *args)
        known[e] = value
        return value

    def scalar(self, node: Node) -> Operand:
        return self.registers.get(node) or self.load(node, (), (), {})

    def pointer(self, base: Operand, terms: Terms, offset: int) -> Operand:
        """Adds the terms of outer loops first, so they hoist, and the constant last."""
        for value, size in sorted(terms, key=lambda term: (term[0].width, term[0].level)):
            if value is not ZERO:
                base = self.asm.advance(base, self.asm.apply("mul", value, constant(size)))
        return self.asm.advance(base, constant(offset))

    def address(
        self, node: Node, index: Sequence[Expr], point: Point, known: Known
    ) -> tuple[Operand, int]:
        """Where an element is, as one pointer or a vector of them, and how many lanes it has."""
        buffer, itemsize = self._buffers[node], node.dtype.itemsize
        terms: Terms = []
        offset, width = 0, self.mode.lanes_of(node)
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
                    base = self.value(part, point, known)
                terms.append((base, size))
        gathered = max((value.width for value, _ in terms), default=1)
        if width > 1 and (gathered > 1 or lane_stride != itemsize):
            terms.append((ramp(width, lane_stride), 1))
        if buffer.argument is not None:
            base = self.argument(buffer.argument)
        elif self.is_outlined:
            base = self.asm.advance(
                self.asm.parameter("%scratch", POINTER), constant(buffer.offset)
            )
        else:
            base, offset = self.asm.parameter("%scratch", POINTER), offset + buffer.offset
        return self.pointer(base, terms, offset), max(width, gathered)

    def load(self, node: Node, index: Sequence[Expr], point: Point, known: Known) -> Operand:
        floor = self.floor if node.shape else self.scalar_floor
        level = self.asm.level if node is self.changing else floor
        if chunk := chunk_in(point):
            axis, (_, _, run, lanes) = chunk
            if not any(i.axes >> axis & 1 for i in index):
                return self.load(node, index, part_of(point, 0), {})
            if not is_dense(index, axis, self._buffers[node].dense):
                parts = (self.load(node, index, part_of(point, k), {}) for k in range(run))
                return self.asm.join([self.asm.splat(x, lanes) for x in parts])
            pointer, width = self.address(node, index, part_of(point, 0), {})
            value = self.asm.load(pointer, node.dtype, run * width, level, self.version)
            return self.asm.repeat(value, lanes // width)
        pointer, width = self.address(node, index, point, known)
        return self.asm.load(pointer, node.dtype, width, level, self.version)

    def store(
        self, value: Operand, node: Node, index: Sequence[Expr], point: Point, known: Known
    ) -> None:
        if chunk := chunk_in(point):
            axis, (_, _, run, lanes) = chunk
            value, size = self.asm.splat(value, run * lanes), lanes
            size *= run if is_dense(index, axis, self._buffers[node].dense) else 1
            for k in range(value.width // size):
                part = (
                    value if size > lanes else self.asm.pick(value, range(k * size, (k + 1) * size))
                )
                self.asm.store(part, self.address(node, index, part_of(point, k), {})[0])
            return
        pointer, width = self.address(node, index, point, known)
        self.asm.store(self.asm.splat(value, width), pointer)

    def chunk_at(self, number: Operand, offset: int, size: int, run: int, node: Node) -> Position:
        """Chunk `number + offset` of an axis. The last is moved back to end at the edge."""
        lanes = self.mode.width * node.varying
        first = number if number is ZERO else self.asm.apply("mul", number, constant(run))
        if not size % run:
            return Position(first, offset * run, run, lanes)
        if first is ZERO:
            return Position(first, min(offset * run, size - run), run, lanes)
        first = self.asm.apply("add", first, constant(offset * run)) if offset else first
        return Position(self.asm.apply("min", first, constant(size - run)), 0, run, lanes)


def chunk_in(point: Point) -> tuple[int, Position] | None:
    """The axis along which a vector holds the lanes of several indices, if one does."""
    return next(((k, x) for k, x in enumerate(point) if x.run > 1 and x.lanes), None)


def part_of(point: Point, k: int) -> Point:
    """The point of index `k` of a chunk."""
    return [Position(x.base, x.offset + k) if x.run > 1 else x for x in point]
