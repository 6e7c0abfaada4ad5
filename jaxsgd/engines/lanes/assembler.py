"""Writes LLVM functions as text: typed values, arithmetic, memory and loops.

An instruction is written once, in the outermost loop that its operands allow, so the result needs
no optimization passes before code generation.
"""

import functools
import itertools
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxsgd.engines.lanes.expr import BOOL, COMPARISONS, INDEX

POINTER, _BYTE = np.dtype(object), np.dtype(np.uint8)
_LOCAL_NAME = re.compile(r"\b(?:v|loop)\d+\b")

# For each operation, its instruction or (after "@") intrinsic for floats, signed and unsigned.
_OPERATIONS: dict[str, Sequence[str]] = {
    "add": ("fadd contract", "add", "add"),
    "sub": ("fsub contract", "sub", "sub"),
    "mul": ("fmul contract", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "max": ("@maximum", "@smax", "@umax"),
    "min": ("@minimum", "@smin", "@umin"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "shr": ("", "ashr", "lshr"),
    **{op: ("", op, op) for op in ("and", "or", "xor", "shl")},
    **{op: (f"@{op}",) for op in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign", "fma")},
    "neg": ("fneg",),
    "abs": ("@fabs",),
}


@functools.cache
def _type(dtype: np.dtype, width: int) -> str:
    names = {"b": "i1", "O": "ptr", "f": "float" if dtype.itemsize == 4 else "double"}
    scalar = names.get(dtype.kind, f"i{8 * dtype.itemsize}")
    return scalar if width == 1 else f"<{width} x {scalar}>"


def _suffix(dtype: np.dtype, width: int) -> str:
    """A type as the names of intrinsics spell it."""
    scalar = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else _type(dtype, 1)
    return scalar if width == 1 else f"v{width}{scalar}"


class Operand(NamedTuple):
    """A scalar, or a vector of `width` lanes, that is defined `level` loops deep."""

    name: str
    dtype: np.dtype
    width: int = 1
    level: int = 0

    @property
    def type(self) -> str:
        return _type(self.dtype, self.width)

    def __str__(self) -> str:
        return f"{_type(self.dtype, self.width)} {self.name}"


def constant(value: Any, dtype: np.dtype = INDEX) -> Operand:
    if dtype.kind == "f":
        return Operand("0x" + struct.pack(">d", value).hex(), dtype)
    return Operand(str(int(value)), dtype)


def ramp(width: int, step: int = 1) -> Operand:
    """The indices 0, `step`, 2 `step`, ... as a vector."""
    return Operand(f"<{', '.join(f'i64 {k * step}' for k in range(width))}>", INDEX, width)


ZERO = constant(0)
Range = tuple[Operand, Operand, int]  # The start, the stop and the step of a loop.


def ranges(extent: Sequence[int]) -> list[Range]:
    return [(ZERO, constant(size), 1) for size in extent]


@dataclass
class _Scope:
    label: str
    lines: list[str] = field(default_factory=list)
    known: dict[tuple[str, int], Operand] = field(default_factory=dict)


class Assembler:
    def __init__(self) -> None:
        self._scopes: list[_Scope] = []
        self._declarations: dict[str, str] = {}
        self._functions: list[str] = []
        self._numbers = itertools.count()
        self._values: dict[str, Operand] = {}
        self._outlined: dict[str, str] = {}

    @property
    def level(self) -> int:
        return len(self._scopes) - 1

    def module(self) -> str:
        """Every function, after all that it calls."""
        return "\n".join([*self._declarations.values(), *self._functions, ""])

    def define(self, header: str, body: Callable[[], None]) -> None:
        """Writes a function. It shares no values with one that is being written around it."""
        outer, self._scopes = self._scopes, [_Scope("entry")]
        body()
        lines = [f"define {header} {{", "entry:", *self._scopes[0].lines, "ret void", "}"]
        self._functions.append("\n".join(lines))
        self._scopes = outer

    def call(self, function: str) -> None:
        """Calls a function for its effects. `function` is its result type, name and arguments."""
        self._scopes[-1].lines.append(f"call {function}")

    def outline(self, body: Callable[[], None]) -> None:
        """Writes code that works through memory as a call. Equal code shares one function.

        Values from around it become its parameters. It has all the registers to itself, and it is
        compiled only once.
        """
        self._scopes.append(scope := _Scope("entry"))
        body()
        self._scopes.pop()
        text = "\n".join(scope.lines)
        used = dict.fromkeys(re.findall(r"%[\w.]+", text))
        given = [self._values[x] for x in used if x in self._values]
        arguments = ", ".join(str(x) for x in given if x.level <= self.level)
        names: dict[str, str] = {}
        text = _LOCAL_NAME.sub(
            lambda name: names.setdefault(name[0], f"x{len(names)}"),
            f"({arguments}) #0 {{\nentry:\n{text}\nret void\n}}",
        )
        if text not in self._outlined:
            self._outlined[text] = f"void @tile{len(self._outlined)}"
            self._functions.append(f"define internal {self._outlined[text]}{text}")
        self.call(f"{self._outlined[text]}({arguments})")

    def parameter(self, name: str, dtype: np.dtype) -> Operand:
        """A parameter of the function that is being written."""
        return self._values.setdefault(name, Operand(name, dtype))

    def _new(self, text: str, dtype: np.dtype, width: int, level: int, version: int = 0) -> Operand:
        scope = self._scopes[level]
        value = scope.known.get((text, version))
        if value is None:
            value = Operand(f"%v{next(self._numbers)}", dtype, width, level)
            scope.known[text, version] = self._values[value.name] = value
            scope.lines.append(f"{value.name} = {text}")
        # LLVM's integers have no sign, so one instruction can serve a signed and an unsigned value.
        return value if value.dtype == dtype else value._replace(dtype=dtype)

    def _call(self, name: str, dtype: np.dtype, width: int, args: Sequence[Operand]) -> Operand:
        start = f"{_type(dtype, width)} @{name}"
        self._declarations.setdefault(name, f"declare {start}({', '.join(x.type for x in args)})")
        text = f"call {start}({', '.join(map(str, args))})"
        return self._new(text, dtype, width, max(x.level for x in args))

    def splat(self, x: Operand, width: int) -> Operand:
        if x.width == width:
            return x
        if x.name[0] != "%":
            return Operand(f"splat ({x})", x.dtype, width)
        poison = f"{_type(x.dtype, width)} poison"
        first = self._new(f"insertelement {poison}, {x}, i32 0", x.dtype, width, x.level)
        text = f"shufflevector {first}, {poison}, <{width} x i32> zeroinitializer"
        return self._new(text, x.dtype, width, x.level)

    def unpack(self, x: Operand) -> list[Operand]:
        return [
            self._new(f"extractelement {x}, i32 {k}", x.dtype, 1, x.level) for k in range(x.width)
        ]

    def _shuffle(self, x: Operand, y: Operand, picks: Sequence[int]) -> Operand:
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {k}' for k in picks)}>"
        return self._new(
            f"shufflevector {x}, {y}, {mask}", x.dtype, len(picks), max(x.level, y.level)
        )

    def pick(self, x: Operand, picks: Sequence[int]) -> Operand:
        """A vector of some elements of `x`, which may be repeated."""
        if len(picks) == 1:
            return self._new(f"extractelement {x}, i32 {picks[0]}", x.dtype, 1, x.level)
        return self._shuffle(x, x, picks)

    def join(self, parts: list[Operand]) -> Operand:
        """Equal vectors, or scalars, end to end. Their number is a power of two."""
        if len(parts) > 1 and parts[0].width == 1:
            vector = Operand("poison", parts[0].dtype, len(parts))
            for k, x in enumerate(parts):
                text, level = f"insertelement {vector}, {x}, i32 {k}", max(vector.level, x.level)
                vector = self._new(text, x.dtype, len(parts), level)
            return vector
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [self._shuffle(x, y, range(2 * x.width)) for x, y in pairs]
        return parts[0]

    def deal(self, x: Operand, y: Operand, size: int = 1) -> tuple[Operand, Operand]:
        """Of the pieces of `size` elements in `x` and then `y`, the even ones and the odd ones."""
        even = [k for k in range(2 * x.width) if not k // size % 2]
        return self._shuffle(x, y, even), self._shuffle(x, y, [k + size for k in even])

    def transpose(self, rows: list[Operand], size: int = 1) -> list[Operand]:
        """The columns of a matrix whose sides are powers of two, and that is no wider than tall.

        Each of its entries is a piece of `size` elements.
        """
        columns = rows[0].width // size
        tall = len(rows) // columns
        rows = [self.join(rows[k : k + tall]) for k in range(0, len(rows), tall)]
        for _ in range(columns.bit_length() - 1):
            dealt = [self.deal(x, y, size) for x, y in zip(rows[::2], rows[1::2], strict=True)]
            rows = [pair[parity] for parity in (0, 1) for pair in dealt]
        return rows

    def fold(self, op: str, rows: list[Operand], size: int) -> Operand:
        """Combines the pieces of `size` elements within each row, and joins the results."""
        for _ in range((rows[0].width // size).bit_length() - 1):
            if len(rows) > 1:
                pairs = zip(rows[::2], rows[1::2], strict=True)
                rows = [self.apply(op, *self.deal(x, y, size)) for x, y in pairs]
            else:
                even = [k for k in range(rows[0].width) if not k // size % 2]
                halves = (self.pick(rows[0], [k + shift for k in even]) for shift in (0, size))
                rows = [self.apply(op, *halves)]
        return self.join(rows)

    def repeat(self, x: Operand, count: int) -> Operand:
        """A vector with each element of `x` repeated."""
        return self.pick(x, [k // count for k in range(x.width * count)]) if count > 1 else x

    def _match(self, args: Sequence[Operand]) -> tuple[list[Operand], int, int]:
        width = max(x.width for x in args)
        return [self.splat(x, width) for x in args], width, max(x.level for x in args)

    def apply(self, op: str, *operands: Operand) -> Operand:
        args, width, level = self._match(operands)
        dtype = args[-1].dtype
        if op == "select":
            return self._new(f"select {', '.join(map(str, args))}", dtype, width, level)
        if op == "any_lane":
            name = f"llvm.vector.reduce.or.{_suffix(BOOL, width)}"
            return self._call(name, BOOL, 1, args) if width > 1 else args[0]
        name = _OPERATIONS[op][{"f": 0, "i": 1}.get(dtype.kind, 2)]
        if name[0] == "@":
            return self._call(f"llvm.{name[1:]}.{_suffix(dtype, width)}", dtype, width, args)
        text = f"{name} {args[0].type} {', '.join(x.name for x in args)}"
        return self._new(text, BOOL if op in COMPARISONS else dtype, width, level)

    def convert(self, x: Operand, dtype: np.dtype) -> Operand:
        grows = x.dtype == BOOL or dtype.itemsize > x.dtype.itemsize
        if x.dtype.kind == "f" and dtype.kind != "f":
            types = f"{_suffix(dtype, x.width)}.{_suffix(x.dtype, x.width)}"
            sign = "s" if dtype.kind == "i" else "u"
            return self._call(f"llvm.fpto{sign}i.sat.{types}", dtype, x.width, [x])
        if x.dtype.kind == "f":
            return self.cast("fpext" if grows else "fptrunc", x, dtype)
        signed = x.dtype.kind == "i"
        if dtype.kind == "f":
            return self.cast("sitofp" if signed else "uitofp", x, dtype)
        return self.cast(("sext" if signed else "zext") if grows else "trunc", x, dtype)

    def cast(self, instruction: str, x: Operand, dtype: np.dtype) -> Operand:
        result = _type(dtype, x.width)
        if result == x.type:
            return x._replace(dtype=dtype)
        return self._new(f"{instruction} {x} to {result}", dtype, x.width, x.level)

    def call_libm(self, function: str, *operands: Operand) -> Operand:
        args, width, _ = self._match(operands)
        dtype = args[0].dtype
        name = function + "f" * (dtype.itemsize == 4)
        if width == 1:
            return self._call(name, dtype, 1, args)
        # A helper loops over the lanes, so each use is one call and not `width` of them.
        scalar, vector, names = _type(dtype, 1), args[0].type, "xy"[: len(args)]
        self._declarations[name] = f"declare {scalar} @{name}({', '.join([scalar] * len(args))})"
        self._declarations[f"{name}.{width}"] = "\n".join([
            f"define {vector} @{name}.{width}({', '.join(f'{vector} %{x}' for x in names)}) {{",
            "entry: br label %loop",
            "loop: %k = phi i32 [0, %entry], [%next, %loop]",
            f"%old = phi {vector} [poison, %entry], [%new, %loop]",
            *(f"%{x}k = extractelement {vector} %{x}, i32 %k" for x in names),
            f"%result = call {scalar} @{name}({', '.join(f'{scalar} %{x}k' for x in names)})",
            f"%new = insertelement {vector} %old, {scalar} %result, i32 %k",
            "%next = add i32 %k, 1",
            f"%more = icmp ult i32 %next, {width}",
            "br i1 %more, label %loop, label %done",
            f"done: ret {vector} %new }}",
        ])  # fmt: skip
        return self._call(f"{name}.{width}", dtype, width, args)

    def allocate(self, size: int, slot: int) -> Operand:
        """Memory on the stack. The same size and slot give the same memory."""
        return self._new(f"alloca i8, i64 {size}, align 64", POINTER, 1, 0, slot)

    def advance(self, pointer: Operand, offset: Operand, *, here: bool = False) -> Operand:
        """`pointer` plus some bytes. With `here`, the sum stays in the present loop."""
        if offset.name == "0":
            return pointer
        level = self.level if here else max(pointer.level, offset.level)
        text = f"getelementptr i8, {pointer}, {offset}"
        return self._new(text, POINTER, max(pointer.width, offset.width), level)

    def mask(self, flags: Sequence[bool]) -> Operand:
        return Operand(f"<{', '.join(f'i1 {int(flag)}' for flag in flags)}>", BOOL, len(flags))

    def _masked(self, op: str, pointers: Operand, dtype: np.dtype) -> tuple[str, str, str]:
        """The intrinsic that goes through a vector of pointers, its operand for them, its mask."""
        width = pointers.width
        name = f"@llvm.masked.{op}.{_suffix(dtype, width)}.v{width}p0"
        vector, both = _type(dtype, width), f"{pointers.type}, <{width} x i1>"
        self._declarations[name] = {
            "gather": f"declare {vector} {name}({both}, {vector})",
            "scatter": f"declare void {name}({vector}, {both})",
        }[op]
        places = f"{pointers.type} align {dtype.itemsize} {pointers.name}"
        return name, places, f"<{width} x i1> splat (i1 1)"

    def load(
        self, pointer: Operand, dtype: np.dtype, width: int, level: int, version: int
    ) -> Operand:
        """Reads memory no further out than `level`. Reads of one `version` of it are shared."""
        if dtype == BOOL:
            byte = self.load(pointer, _BYTE, width, level, version)
            return self.apply("ne", byte, constant(0, _BYTE))
        kind = _type(dtype, width)
        if pointer.width == 1:
            text = f"load {kind}, {pointer}, align {dtype.itemsize}"
        else:
            name, places, mask = self._masked("gather", pointer, dtype)
            text = f"call {kind} {name}({places}, {mask}, {kind} poison)"
        return self._new(text, dtype, width, max(level, pointer.level), version)

    def store(self, x: Operand, pointer: Operand) -> None:
        x = self.convert(x, _BYTE) if x.dtype == BOOL else x
        if pointer.width == 1:
            text = f"store {x}, {pointer}, align {x.dtype.itemsize}"
        else:
            name, places, mask = self._masked("scatter", pointer, x.dtype)
            text = f"call void {name}({x}, {places}, {mask})"
        self._scopes[-1].lines.append(text)

    def loop(
        self,
        first: Sequence[Operand],
        body: Callable[[list[Operand]], tuple[Operand, Sequence[Operand]]],
        enter: Operand | None = None,
    ) -> list[Operand]:
        """Repeats `body`, which returns whether to go on and the next values. Returns the last.

        The body runs at least once, unless `enter` is false.
        """
        name, outer, level = f"loop{next(self._numbers)}", self._scopes[-1], self.level
        self._scopes.append(inner := _Scope(name))
        carried = [
            Operand(f"%{name}.{k}", x.dtype, x.width, level + 1) for k, x in enumerate(first)
        ]
        self._values |= {x.name: x for x in carried}
        again, results = body(carried)
        results = [self.splat(x, c.width) for x, c in zip(results, carried, strict=True)]
        self._scopes.pop()

        def merges(values: Sequence[Operand]) -> list[str]:
            return [
                f"{x.name} = phi {x.type} [{a.name}, %{outer.label}], [{b.name}, %{inner.label}]"
                for x, a, b in zip(values, first, results, strict=True)
            ]

        targets = f"label %{name}, label %{name}.end"
        outer.lines.append(f"br {enter}, {targets}" if enter else f"br label %{name}")
        outer.lines += [f"{name}:", *merges(carried), *inner.lines]
        outer.lines += [f"br {again}, {targets}", f"{name}.end:"]
        finals = [x._replace(level=level) for x in results]
        if enter:
            finals = [x._replace(name=f"{x.name}.final", level=level) for x in carried]
            outer.lines += merges(finals)
        self._values |= {x.name: x for x in finals if x.name[0] == "%"}
        outer.label = f"{name}.end"
        return finals

    def when(self, condition: Operand, body: Callable[[], None]) -> None:
        def once(_: list[Operand]) -> tuple[Operand, list[Operand]]:
            body()
            return constant(False, BOOL), []

        self.loop([], once, enter=condition)

    def count(
        self,
        ranges: Sequence[Range],
        body: Callable[[list[Operand], list[Operand]], Sequence[Operand] | None],
        carried: Sequence[Operand] = (),
        outer: Sequence[Operand] = (),
    ) -> Sequence[Operand]:
        """Calls `body(counters, carried)` in nested loops over `ranges`, of which none is empty."""
        if not ranges:
            return body([*outer], [*carried]) or ()
        (start, stop, step), *inner = ranges
        if start is ZERO and stop.name.isdigit() and int(stop.name) <= step:
            return self.count(inner, body, carried, [*outer, ZERO])

        def one_pass(values: list[Operand]) -> tuple[Operand, list[Operand]]:
            results = self.count(inner, body, values[1:], [*outer, values[0]])
            after = self.apply("add", values[0], constant(step))
            return self.apply("lt", after, stop), [after, *results]

        return self.loop([start, *carried], one_pass)[1:]
