"""Stage three: from a schedule to the LLVM code that advances blocks of lanes."""

import functools
import itertools
from collections.abc import Callable

from jaxsgd.engines.lanes import partition, team, tiling
from jaxsgd.engines.lanes.assembler import ZERO, Operand, ranges
from jaxsgd.engines.lanes.expr import INDEX
from jaxsgd.engines.lanes.fusion import Loop, Nest, Statement, writes
from jaxsgd.engines.lanes.graph import Scatter
from jaxsgd.engines.lanes.nests import NestWriter
from jaxsgd.engines.lanes.schedule import KernelSchedule
from jaxsgd.engines.lanes.values import Known, Position, Values

_PARAMETERS = "ptr noalias %scratch, ptr %table, i64 %block"
_COPIES = 64  # How many scalar carries one part copies.


def emit(schedule: KernelSchedule) -> str:
    """Defines `@main(scratch, table, blocks, thread)`. Thread 0 leads, and any others help it.

    `table` holds two 64-bit words for each of the schedule's arguments: the address of its first
    block and the bytes from one block to the next. There must be at least one block.
    """
    return _Emitter(schedule).module()


class _Emitter:
    def __init__(self, schedule: KernelSchedule) -> None:
        self._schedule, self._parts = schedule, itertools.count()
        self._values = Values(schedule)
        self._asm = self._values.asm

    def module(self) -> str:
        self._asm.define(f"internal void @run({_PARAMETERS}) #0", self._run)
        header = "internal void @main(ptr %scratch, ptr %table, i64 %blocks, i64 %thread) nounwind"
        self._asm.define(header, self._main)
        return self._asm.module() + team.SOURCE * (self._schedule.mode.threads > 1)

    def _main(self) -> None:
        asm, thread = self._asm, self._asm.parameter("%thread", INDEX)

        def lead() -> None:
            asm.count(
                [(ZERO, asm.parameter("%blocks", INDEX), 1)],
                lambda block, _: asm.call(f"void @run(ptr %scratch, ptr %table, {block[0]})"),
            )

        asm.when(asm.apply("eq", thread, ZERO), lead)
        if self._schedule.mode.threads > 1:
            serve = f"void @serve(ptr %scratch, {thread})"
            asm.when(asm.apply("ne", thread, ZERO), lambda: asm.call(serve))

    def _run(self) -> None:
        statements, arguments = self._schedule.statements, self._schedule.arguments
        if not partition.is_small(statements):
            self._split(statements)
            return
        # With every argument fetched first, LLVM spills a little less in the loop of a short step.
        for k in range(len(arguments)):
            self._values.argument(k)
        for node in arguments:
            if not node.shape:
                self._values.registers[node] = self._values.scalar(node)
        self._statements(statements)

    def _statements(self, statements: list[Statement]) -> None:
        values = self._values
        for statement in statements:
            values.forget_loads()
            if isinstance(statement, Nest):
                self._nest(statement)
            elif isinstance(statement, Loop):
                self._loop(statement)
            else:
                self._scatter(statement)
            for node in writes(statement):
                if not node.shape and node in self._schedule.buffers:
                    values.store(values.registers[node], node, (), (), {})

    def _nest(self, nest: Nest) -> None:
        if not nest.is_blank:
            NestWriter(self._values, nest).write()

    def _loop(self, loop: Loop) -> None:
        scalars, values = [carry for carry in loop.carries if not carry.shape], self._values

        def one_pass(carried: list[Operand]) -> tuple[Operand, list[Operand]]:
            values.registers.update(zip(scalars, carried, strict=True))
            self._statements(loop.body)
            results = [values.registers[carry.next] for carry in scalars]
            return results[0], results

        first = [values.scalar(carry.first) for carry in scalars]
        last = dict(zip(scalars, self._asm.loop(first, one_pass, enter=first[0]), strict=True))
        values.registers.update((node, last[node.carry]) for node in loop.finals if not node.shape)

    def _scatter(self, node: Scatter) -> None:
        (run, length), values = self._schedule.scatter_chunks[node], self._values

        def write(counters: list[Operand], _: list[Operand]) -> None:
            point, known = [Position(i) for i in counters], Known()
            if run > 1:
                point[-1] = values.chunk_at(counters[-1], 0, length, run, node)
            value = values.value(node.body, point, known)
            values.store(value, node.target, node.index, point, known)

        values.changing = node.target
        chunks = [-(-length // run)] if node.extent else []
        self._asm.count(ranges([*node.extent[:-1], *chunks]), write)
        values.changing = None

    # A large program, in parts. The scalars that pass between them have buffers.

    def _split(self, statements: list[Statement]) -> None:
        for part in partition.split(statements):
            if isinstance(part, Loop):
                self._split_loop(part)
            elif isinstance(nest := part[0], Nest) and nest.split:
                name = self._part(functools.partial(self._statements, part), ", i64 %piece")
                last = (nest.grid[nest.split.axis] - 1) // nest.split.size
                work = round(tiling.cycles(nest, self._schedule.mode))
                self._asm.call(f"void @share(ptr {name}, {_PARAMETERS}, i64 {last}, i64 {work})")
            else:
                self._call(functools.partial(self._statements, part))

    def _part(self, body: Callable[[], None], more: str = "") -> str:
        name = f"@part{next(self._parts)}"
        self._values.registers = {}
        self._asm.define(f"internal void {name}({_PARAMETERS}{more}) #0", body)
        return name

    def _call(self, body: Callable[[], None]) -> None:
        self._asm.call(f"void {self._part(body)}({_PARAMETERS})")

    def _split_loop(self, loop: Loop) -> None:
        """A scalar carry shares its buffer with its first and final values, and often its next."""
        buffers, values = self._schedule.buffers, self._values
        copied = [c for c in loop.carries if not c.shape and buffers[c] is not buffers[c.next]]

        def condition() -> Operand:
            values.forget_loads()
            return values.load(loop.carries[0], (), (), {})

        def advance(start: int) -> None:
            values.forget_loads()
            for carry in copied[start : start + _COPIES]:
                values.store(values.scalar(carry.next), carry, (), (), {})

        def one_pass(_: list[Operand]) -> tuple[Operand, list[Operand]]:
            self._split(loop.body)
            for start in range(0, len(copied), _COPIES):
                self._call(functools.partial(advance, start))
            return condition(), []

        self._asm.loop([], one_pass, enter=condition())
