"""Interval arithmetic: the least and the greatest value that an integer expression can have.

A bound may be loose but is never wrong. Whatever might wrap around, and any operation that is not
known here, has the whole range of its dtype. A bool is 0 or 1.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from jaxsgd.engines.lanes.expr import BOOL, COMPARISONS, Expr
from jaxsgd.engines.lanes.graph import Map, Node


class Interval(NamedTuple):
    """The integers from `low` to `high`, both included."""

    low: int
    high: int

    def join(self, other: Interval) -> Interval:
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def meet(self, other: Interval) -> Interval:
        return Interval(max(self.low, other.low), min(self.high, other.high))

    def covers(self, other: Interval) -> bool:
        return self.low <= other.low and other.high <= self.high


def is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "biu"


@functools.cache
def whole(dtype: np.dtype) -> Interval:
    return Interval(0, 1) if dtype == BOOL else Interval(np.iinfo(dtype).min, np.iinfo(dtype).max)


def fitted(values: Interval | None, dtype: np.dtype) -> Interval:
    """`values`, if they are known and none of them wraps around in `dtype`."""
    return values if values and whole(dtype).covers(values) else whole(dtype)


class Evaluator:
    """Bounds expressions, given the bounds of the elements of `nodes`. Other nodes are unknown."""

    def __init__(self, nodes: Mapping[Node, Interval], outer: Evaluator | None = None) -> None:
        self._nodes, self._outer = nodes, outer
        self._known: dict[Expr, Interval] = {}
        self._facts: dict[Expr, Interval] = {}

    def __call__(self, e: Expr) -> Interval:
        if e in self._facts:
            return self._facts[e]
        # An expression that is no deeper than any fact contains none of them.
        if self._outer and all(e.depth <= fact.depth for fact in self._facts):
            return self._outer(e)
        if e not in self._known:
            values = fitted(self._evaluate(e), e.dtype)
            both = values.meet(self._outer(e)) if self._outer else values
            # The two have nothing in common only if the facts cannot all be true.
            self._known[e] = both if both.low <= both.high else values
        return self._known[e]

    def given(self, condition: Expr, holds: bool, e: Expr) -> Interval | None:
        """The bounds of `e` where `condition` is `holds`, or `None` if it never is."""
        inner = Evaluator(self._nodes, self)
        pending, seen = [(condition, holds)], set()
        while pending:
            if (claim := pending.pop()) in seen:
                continue
            seen.add(claim)
            pending += _implied(*claim)
            for subject, values in self._compared(*claim):
                values = values.meet(inner._facts.get(subject) or self(subject))
                if values.low > values.high:
                    return None
                inner._facts[subject] = values
        return inner(e)

    def _compared(self, e: Expr, holds: bool) -> list[tuple[Expr, Interval]]:
        """What it says of the two sides of a comparison that its result is `holds`."""
        if e.op == "const":
            return [(e, Interval(holds, holds))]
        if e.op not in COMPARISONS or not is_integer(e.args[0].dtype):
            return []
        x, y = e.args
        if e.op in ("eq", "ne"):
            return [(x, self(y)), (y, self(x))] if holds == (e.op == "eq") else []
        (x, y), gap = (x, y) if holds else (y, x), holds == (e.op == "lt")
        low, high = self(x).low, self(y).high
        return [(x, Interval(low, high - gap)), (y, Interval(low + gap, high))]

    def _evaluate(self, e: Expr) -> Interval | None:
        if e.op == "const":
            return Interval(int(e.param), int(e.param))
        if e.op == "axis":
            return Interval(0, e.param[1] - 1)
        if e.op == "load":
            return self._nodes.get(e.param)
        if e.op == "select":
            condition, x, y = e.args
            cases = self.given(condition, True, x), self.given(condition, False, y)
            return cases[0].join(cases[1]) if cases[0] and cases[1] else cases[0] or cases[1]
        if not all(is_integer(arg.dtype) for arg in e.args):
            return None
        if e.op in ("convert", "bitcast"):
            return self(e.args[0])
        if len(e.args) != 2:
            return None
        return _binary(e.op, self(e.args[0]), self(e.args[1]), 8 * e.dtype.itemsize)


def _implied(e: Expr, holds: bool) -> list[tuple[Expr, bool]]:
    """The other bools whose values follow from `e` being `holds`."""
    if e.op == ("and" if holds else "or"):
        return [(arg, holds) for arg in e.args]
    if e.op == "xor" and e.args[1].equals(True):
        return [(e.args[0], not holds)]
    if e.op == "load" and isinstance(e.param, Map) and not e.param.shape:
        return [(e.param.body, holds)]
    return []


def _binary(op: str, x: Interval, y: Interval, bits: int) -> Interval | None:
    if op in ("shl", "shr") and not Interval(0, bits - 1).covers(y):
        return None
    if op in ("div", "rem") and y.low <= 0 <= y.high:
        return None
    if op in _MONOTONE:
        corners = [_MONOTONE[op](a, b) for a in x for b in y]
        return Interval(min(corners), max(corners))
    if op == "rem":  # The remainder has the sign of the dividend.
        most = max(map(abs, y)) - 1
        return x.join(Interval(0, 0)).meet(Interval(-most, most))
    if op == "and" and max(x.low, y.low) >= 0:
        return Interval(0, min(side.high for side in (x, y) if side.low >= 0))
    if op in ("or", "xor") and min(x.low, y.low) >= 0:
        return Interval(0, (1 << max(x.high, y.high).bit_length()) - 1)
    return None


def _divide(x: int, y: int) -> int:
    """Rounds towards zero, as the processor does."""
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


# With one operand fixed, these only rise or only fall, so their extremes are at the corners.
_MONOTONE: dict[str, Callable[[int, int], int]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul")},
    **{"div": _divide, "min": min, "max": max, "shl": operator.lshift, "shr": operator.rshift},
}
