"""Scalar expressions: what one element of an array is, as a function of its index.

Expressions are interned and simplified as they are built, so equal ones are the same object and
constants never reach the later stages unfolded. Every operation is one machine operation. Integer
division needs a safe divisor and a shift needs an amount below the width; the rules see to both.
"""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

BOOL, INDEX = np.dtype(bool), np.dtype(np.int64)
COMPARISONS = ("eq", "ne", "lt", "le")


def _operator(op: str, *, swap: bool = False) -> Callable[[Expr, Any], Expr]:
    return lambda x, y: apply(op, y, x) if swap else apply(op, x, y)


class Expr:
    """One operation. Python numbers mix with it and take its dtype.

    Attributes:
        param: a constant's value, an axis's position and size, the node that a load reads, or
            the C function that a call names.
        axes: a bit for each axis that the value depends on.
        depth: the length of the longest chain of operations below this one.
        loads: every load in the expression, those inside indices included.
    """

    __slots__ = ("__weakref__", "args", "axes", "depth", "dtype", "loads", "op", "param")
    __array_ufunc__ = None

    def __init__(self, op: str, dtype: np.dtype, args: tuple[Expr, ...], param: Any) -> None:
        self.op, self.dtype, self.args, self.param = op, dtype, args, param
        self.axes: int = 1 << param[0] if op == "axis" else 0
        self.loads: tuple[Expr, ...] = (self,) if op == "load" else ()
        self.depth: int = 0
        for arg in args:
            self.axes |= arg.axes
            self.depth = max(self.depth, arg.depth + 1)
            if arg.loads and arg.loads != self.loads:
                self.loads = tuple(dict.fromkeys(self.loads + arg.loads))

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__, __mod__ = _operator("shl"), _operator("shr"), _operator("rem")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> Expr:
        return apply("neg", self) if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Expr:
        return apply("abs", self) if self.dtype.kind == "f" else select(self < 0, -self, self)

    def __invert__(self) -> Expr:
        return self ^ ~self.dtype.type(0)

    def astype(self, dtype: Any) -> Expr:
        """Converts the value. Floats saturate on the way to integers, and NaN becomes 0."""
        if self.dtype == dtype:
            return self
        return self.ne(0) if dtype == BOOL else _build("convert", np.dtype(dtype), (self,))

    def view(self, dtype: Any) -> Expr:
        """Reads the same bits as another type of the same size."""
        return self if self.dtype == dtype else _build("bitcast", np.dtype(dtype), (self,))

    def equals(self, value: float) -> bool:
        """Whether this is known to be the constant `value`."""
        return self.op == "const" and self.param.item() == value


# Keyed by identity, so that the table keeps no program alive.
_interned: weakref.WeakValueDictionary[tuple, Expr] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def _intern(op: str, dtype: np.dtype, args: tuple[Expr, ...], param: Any, tag: Any) -> Expr:
    key = (op, dtype, tag, *map(id, args))
    with _lock:
        found = _interned.get(key)
        if found is None:
            found = _interned[key] = Expr(op, dtype, args, param)
    return found


def const(value: Any, dtype: np.dtype = INDEX) -> Expr:
    scalar = dtype.type(value)
    return _intern("const", dtype, (), scalar, scalar.tobytes())


def blank(dtype: np.dtype) -> Expr:
    """A zero that is sure to be overwritten, so that an array of them need not be filled in."""
    return _intern("const", dtype, (), dtype.type(0), "blank")


def axis(position: int, size: int) -> Expr:
    """The index along one axis, which runs from 0 to `size - 1`."""
    return _intern("axis", INDEX, (), (position, size), (position, size)) if size > 1 else const(0)


def axes(shape: Sequence[int], first: int = 0) -> tuple[Expr, ...]:
    return tuple(axis(position, size) for position, size in enumerate(shape, first))


def load(node: Any, index: Sequence[Expr]) -> Expr:
    return _intern("load", node.dtype, tuple(index), node, id(node))


def call(function: str, *args: Expr) -> Expr:
    """A function of the C math library, called once for each lane."""
    return _intern("call", args[0].dtype, args, function, function)


def _promote(operands: Sequence[Any]) -> tuple[Expr, ...]:
    dtype = next(x.dtype for x in operands if isinstance(x, Expr))
    return tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)


def apply(op: str, *operands: Any) -> Expr:
    args = _promote(operands)
    return _build(op, BOOL if op in COMPARISONS else args[0].dtype, args)


def select(condition: Expr, if_true: Any, if_false: Any) -> Expr:
    args = _promote((if_true, if_false))
    return _build("select", args[0].dtype, (condition, *args))


def any_lane(x: Expr) -> Expr:
    """Whether a bool is true in any lane. Only the condition of a loop may be made of this."""
    return apply("any_lane", x)


def clip(x: Expr, low: Any, high: Any) -> Expr:
    return apply("min", apply("max", x, low), high)


def substitute(expr: Expr, index: Sequence[Expr]) -> Expr:
    """Replaces axis `k` with `index[k]`."""
    done: dict[Expr, Expr] = {}

    def visit(e: Expr) -> Expr:
        if not e.axes:
            return e
        if e.op == "axis":
            return index[e.param[0]]
        if e not in done:
            done[e] = _with_args(e, tuple(map(visit, e.args)))
        return done[e]

    return visit(expr)


def replace(expr: Expr, loads: Mapping[Expr, Expr]) -> Expr:
    """Replaces some of the loads whose values `expr` computes with. Indices stay as they are."""
    done = dict(loads)

    def visit(e: Expr) -> Expr:
        if e not in done:
            if e.op == "load" or not e.loads:
                return e
            done[e] = _with_args(e, tuple(map(visit, e.args)))
        return done[e]

    return visit(expr)


def _with_args(e: Expr, args: tuple[Expr, ...]) -> Expr:
    if e.op == "load":
        return load(e.param, args)
    return call(e.param, *args) if e.op == "call" else _build(e.op, e.dtype, args)


def subexpressions(roots: Sequence[Expr], *, in_indices: bool = True) -> list[Expr]:
    """Everything in `roots`, once each and after its arguments."""
    found: dict[Expr, None] = {}

    def visit(e: Expr) -> None:
        if e not in found:
            for arg in e.args if in_indices or e.op != "load" else ():
                visit(arg)
            found[e] = None

    for root in roots:
        visit(root)
    return list(found)


def operations(expr: Expr) -> list[Expr]:
    """All that `expr` computes with, apart from its indices."""
    return subexpressions([expr], in_indices=False)


def linear(index: Expr, scale: int = 1) -> tuple[list[tuple[Expr, int]], int]:
    """Writes `scale * index` as a list of (term, coefficient) and a constant."""
    if index.op == "const":
        return [], scale * int(index.param)
    if index.op in ("add", "sub"):
        left, a = linear(index.args[0], scale)
        right, b = linear(index.args[1], scale if index.op == "add" else -scale)
        return left + right, a + b
    if index.op == "mul" and index.args[1].op == "const":
        return linear(index.args[0], scale * int(index.args[1].param))
    return [(index, scale)], 0


def identity(op: str, dtype: np.dtype) -> Expr:
    """The value that `op` leaves its other operand unchanged by."""
    if op in ("max", "min"):
        if dtype.kind == "f":
            return const(-np.inf if op == "max" else np.inf, dtype)
        low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return const(low if op == "max" else high, dtype)
    return const(~dtype.type(0) if op == "and" else op == "mul", dtype)


def _build(op: str, dtype: np.dtype, args: tuple[Expr, ...]) -> Expr:
    x, y = args[0], args[-1]
    if op == "select":
        if x.op == "const" or args[1] is y:
            return y if x.equals(False) else args[1]
    elif all(arg.op == "const" for arg in args):
        with np.errstate(all="ignore"):
            return const(_fold(op, dtype, [arg.param for arg in args]), dtype)
    elif op in _MONOIDS:
        if x.op == "const":
            x, y = args = y, x
        if y.op == "const" and y is identity(op, dtype):
            return x
        if op in ("mul", "and") and dtype.kind != "f" and y.equals(0):
            return y
    elif (op in ("sub", "shl", "shr") and y.equals(0)) or (op == "div" and y.equals(1)):
        return x
    elif op == "neg" and x.op == "neg":
        return x.args[0]
    elif op == "abs" and is_negation(x):
        return abs(x.args[-1])
    return _intern(op, dtype, args, None, None)


def is_negation(x: Expr) -> bool:
    return x.op == "neg" or (x.op == "sub" and x.args[0].equals(0))


def _fold(op: str, dtype: np.dtype, values: list[Any]) -> Any:
    x = values[0]
    if op == "bitcast":
        return x.view(dtype)
    if op == "convert" and x.dtype.kind == "f" and dtype.kind != "f":
        limits = np.iinfo(dtype)
        return 0 if np.isnan(x) else int(min(max(float(x), limits.min), limits.max))
    if op == "convert":
        return _flush(_flush(x).astype(dtype))
    if op == "div" and dtype.kind != "f":
        return (x - np.fmod(*values)) // values[1]
    if op in ("neg", "abs", "copysign"):
        return _FOLD[op](*values)
    return _flush(_FOLD[op](*map(_flush, values)))


def _flush(x: Any) -> Any:
    """Kernels treat subnormal numbers as zero, so folding does too."""
    return x * 0 if x.dtype.kind == "f" and abs(x) < np.finfo(x.dtype).tiny else x


_MONOIDS = frozenset(("add", "mul", "max", "min", "and", "or", "xor"))
_FOLD: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", *COMPARISONS)},
    **{op: getattr(np, op) for op in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
    **{op: getattr(np, f"bitwise_{op}") for op in ("and", "or", "xor")},
    "fma": lambda x, y, z: x.dtype.type(np.longdouble(x) * y + z),
    "any_lane": np.bool_,
    "div": np.divide,
    "rem": np.fmod,
    "max": np.maximum,
    "min": np.minimum,
    "shl": np.left_shift,
    "shr": np.right_shift,
}
