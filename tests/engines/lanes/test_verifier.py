"""The verifier refuses each kind of broken program, and proves the indices of sound ones."""

import dataclasses

import numpy as np
import pytest

from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes.expr import BOOL, INDEX, select
from jaxsgd.engines.lanes.graph import Array, Builder, Final, LoopCarry, Map, Reduce, Scatter, full
from jaxsgd.engines.lanes.verifier import InvalidProgram, verify

F32, I32 = np.dtype(np.float32), np.dtype(np.int32)


def build(function):
    """The program of `function(g, x, k)`, for 8 floats and 8 integers that can be anything."""
    g = Builder()
    ports, arrays = zip(g.input((8,), F32, True), g.input((8,), INDEX, False), strict=True)
    return g.finish(ports, [function(g, *arrays)])


def gather(index):
    return build(lambda g, x, k: g.map((8,), lambda i: x[[index(i[0], k[i])]]))


def scatter(index):
    return build(lambda g, x, k: g.scatter(x, (8,), lambda i, _: ([index(i[0], k[i])], x[i])))


def stored(index):
    def through_two_maps(g, x, k):
        places = g.store(Array((8,), index(ex.axis(0, 8), k.element)))
        backwards = g.store(Array((8,), places[[7 - ex.axis(0, 8)]]))
        return g.map((8,), lambda i: x[[backwards[i]]])

    return build(through_two_maps)


# The first index of each pair stays from 0 to 7, and the second may not.
INDICES = {
    "offset": (lambda i, k: 7 - i, lambda i, k: 8 - i),
    "negative": (lambda i, k: ex.apply("max", i - 1, 0), lambda i, k: i - 1),
    "clamp": (lambda i, k: ex.clip(k, 0, 7), lambda i, k: ex.clip(k, 0, 8)),
    "half a clamp": (lambda i, k: ex.apply("min", i * 3, 7), lambda i, k: ex.apply("min", k, 7)),
    "div": (lambda i, k: (i * 3 + 2) / 3, lambda i, k: (i * 3 + 3) / 3),
    "div towards zero": (lambda i, k: (i - 1) / 2, lambda i, k: (i - 2) / 2),
    "rem": (lambda i, k: (i + 5) % 8, lambda i, k: (i - 5) % 8),
    "rem of data": (lambda i, k: k % 4 + 3, lambda i, k: k % 8),
    "bits": (lambda i, k: (k & 7) ^ i, lambda i, k: (k & 8) ^ i),
    "select": (lambda i, k: select(i < 7, i + 1, 0), lambda i, k: select(i <= 7, i + 1, 0)),
    "select otherwise": (
        lambda i, k: select(i < 2, 0, i - 2),
        lambda i, k: select(i < 1, 0, i - 2),
    ),
    "select on both": (
        lambda i, k: select((k >= 0) & (k < 8), k, i),
        lambda i, k: select((k >= 0) | (k < 8), k, i),
    ),
    "select on neither": (
        lambda i, k: select(~((k < 0) | (k > 7)), k, i),
        lambda i, k: select(~((k < 0) & (k > 7)), k, i),
    ),
    "overflow": (
        lambda i, k: ex.apply("min", ex.clip(k, 0, 99) + 1, 7),
        lambda i, k: ex.apply("min", ex.apply("max", k, 0) + 1, 7),
    ),
    "narrowing": (
        lambda i, k: ex.apply("min", (i * 18).astype(np.int8), 7).astype(INDEX),
        lambda i, k: ex.apply("min", (i * 19).astype(np.int8), 7).astype(INDEX),
    ),
}


@pytest.mark.parametrize("use", [gather, scatter, stored])
@pytest.mark.parametrize("name", INDICES)
def test_indices_are_proved_in_range(name, use):
    inside, outside = INDICES[name]
    verify(use(inside))
    with pytest.raises(InvalidProgram, match="has size 8, but its index may be"):
        verify(use(outside))


def test_a_select_does_not_guard_a_load():
    program = build(lambda g, x, k: g.map((8,), lambda i: select(i[0] < 7, x[[i[0] + 1]], 0)))
    with pytest.raises(InvalidProgram, match=r"from 1 to 8, in\n%1: varying f32\[8\] = map select"):
        verify(program)


def counted(stop, *, start=0, stride=1):
    """Adds up `x[n]` in a loop over `range(start, stop, stride)`."""

    def function(g, x, k):
        def step(state):
            _, n, total = state
            total = g.map((), lambda _: total.element + x[[n.element]])
            n = g.elementwise(lambda n: n + stride, n)
            return [g.elementwise(lambda n: n < stop if stride > 0 else n > stop, n), n, total]

        first = [full((), True, BOOL), full((), start, INDEX), full((), 0, F32)]
        return g.loop(first, [False, False, True], step)[2]

    return build(function)


def test_a_counter_is_bounded_by_its_loop():
    for program in (counted(8), counted(8, stride=3), counted(-1, start=7, stride=-1)):
        verify(program)
    for program in (counted(9), counted(8, start=-1), counted(-2, start=7, stride=-1)):
        with pytest.raises(InvalidProgram, match="its index may be"):
            verify(program)


def carried(update):
    """Gathers by positions that a loop of unknown length has changed with `update`."""

    def function(g, x, k):
        def step(state):
            _, n, places = state
            n = g.elementwise(lambda n: n + 1, n)
            return [g.map((), lambda _: n.element < k[[ex.const(0)]]), n, update(g, places)]

        first = [full((), True, BOOL), full((), 0, INDEX), Array((8,), ex.axis(0, 8) / 4)]
        places = g.loop(first, [False] * 3, step)[2]
        return g.map((8,), lambda i: x[[places[i]]])

    return build(function)


def test_positions_are_followed_through_loops():
    verify(carried(lambda g, p: g.map((8,), lambda i: p[[p[[7 - i[0]]]]])))
    verify(carried(lambda g, p: g.elementwise(lambda p: ex.clip(p + 1, 0, 7), p)))
    with pytest.raises(InvalidProgram, match="its index may be"):
        verify(carried(lambda g, p: g.elementwise(lambda p: p + 1, p)))


def running_total(g, op):
    def write(i, read):
        return [i[0] + 1], ex.apply(op, read(i), read([i[0] + 1]))

    return g.scatter(Array((8,), ex.axis(0, 8) / 4 + 1), (7,), write)


def total(g, op):
    return g.reduce(op, (8,), (2,), lambda i, r: ex.apply("max", i[0], r[0]))


@pytest.mark.parametrize(
    ("inside", "outside"),
    [
        (lambda g: g.constant(np.arange(8)), lambda g: g.constant(np.arange(8) + 1)),
        (lambda g: total(g, "min"), lambda g: total(g, "add")),
        (lambda g: running_total(g, "max"), lambda g: running_total(g, "add")),
    ],
)
def test_positions_are_followed_through_other_nodes(inside, outside):
    def program(places):
        return build(lambda g, x, k: g.map((8,), lambda i: x[[places(g)[i]]]))

    verify(program(inside))
    with pytest.raises(InvalidProgram, match="its index may be"):
        verify(program(outside))


class Specimen:
    """A sound program with one node of each kind, for a test to break."""

    def __init__(self):
        def function(g, x, k):
            def step(state):
                y = g.scatter(state[1], (2,), lambda i, _: (i, x[i]))
                return [full((), False, BOOL), g.elementwise(lambda a: a * a, y)]

            y = g.loop([full((), True, BOOL), x], [False, True], step)[1]
            total = g.reduce("add", (), (8,), lambda _, r: y[r])
            return g.elementwise(lambda a: a + total.element, y)

        self.program = build(function)
        self.nodes = list(self.program.nodes)
        self.x, self.output = self.nodes[0], self.nodes[-1]
        self.square, self.last = (n for n in self.nodes if isinstance(n, Map) and not n.private)
        self.condition, self.carry = (n for n in self.nodes if isinstance(n, LoopCarry))
        self.scatter, self.final, self.total = (
            next(n for n in self.nodes if isinstance(n, kind)) for kind in (Scatter, Final, Reduce)
        )

    def move(self, node, before):
        self.nodes.remove(node)
        self.nodes.insert(self.nodes.index(before), node)

    def verify(self):
        verify(dataclasses.replace(self.program, nodes=tuple(self.nodes)))


def read(node):
    return ex.load(node, ex.axes(node.shape))


FAULTS = [
    ("defined twice", lambda s: s.nodes.append(s.last)),
    ("used before it is defined", lambda s: s.move(s.last, before=s.total)),
    (r"%\? is used before it is defined", lambda s: s.nodes.remove(s.total)),
    ("not visible outside its loop", lambda s: setattr(s.last, "body", read(s.square))),
    ("not visible outside its loop", lambda s: setattr(s.square, "block", s.program.block)),
    ("block is not open", lambda s: setattr(s.last, "block", s.carry.block)),
    ("before its loop has ended", lambda s: s.move(s.final, before=s.square)),
    ("next value is not defined in the loop", lambda s: setattr(s.carry, "next", s.output)),
    ("not a private copy", lambda s: setattr(s.scatter.target, "private", False)),
    ("has a second user", lambda s: setattr(s.square, "body", read(s.scatter.target))),
    ("has rank 1, but its index has 0", lambda s: setattr(s.last, "body", ex.load(s.x, []))),
    ("by an index of int32", lambda s: setattr(s.last, "body", ex.load(s.x, [ex.const(0, I32)]))),
    ("i1 has size 8", lambda s: setattr(s.last, "body", ex.load(s.x, [ex.axis(1, 8)]))),
    (r"i0 has size 8, but the axes are \[9\]", lambda s: setattr(s.total, "extent", (9,))),
    ("the body is int32", lambda s: setattr(s.last, "body", read(s.x).astype(I32))),
    ("from float32, int64", lambda s: setattr(s.last, "body", read(s.x) + ex.axis(0, 8))),
    ("select makes", lambda s: setattr(s.last, "body", select(read(s.x), read(s.x), 0))),
    ("bitcast makes", lambda s: setattr(s.last, "body", ex.axis(0, 8).view(F32))),
    ("another shape or dtype", lambda s: setattr(s.final, "shape", (9,))),
    ("not one uniform bool", lambda s: setattr(s.condition, "varying", True)),
    ("differs between lanes", lambda s: setattr(s.total, "varying", False)),
    ("all that it reads is uniform", lambda s: setattr(s.last, "body", ex.const(1, F32))),
    ("only one of the node and", lambda s: setattr(s.carry, "varying", False)),
    ("output 0 is not defined", lambda s: s.nodes.pop()),
]


@pytest.mark.parametrize(("message", "damage"), FAULTS)
def test_broken_programs_are_refused(message, damage):
    specimen = Specimen()
    specimen.verify()
    damage(specimen)
    with pytest.raises(InvalidProgram, match=message):
        specimen.verify()
