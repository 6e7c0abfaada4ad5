"""The text of a program."""

import textwrap

import numpy as np

from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes.expr import BOOL, INDEX
from jaxsgd.engines.lanes.graph import Builder, full
from jaxsgd.engines.lanes.printer import show


def test_nested_loops_with_every_kind_of_node():
    g = Builder()
    port, x = g.input((3, 2), np.dtype(np.float32), True)
    rows = g.constant(np.array([2, 0, 1, 1, 0], np.int32))
    yes, no = full((), True, BOOL), full((), False, BOOL)

    def inner(state):
        sums = g.reduce("add", (5,), (2,), lambda i, r: x[[rows[i].astype(INDEX), r[0]]])
        return [no, g.scatter(state[1], (5,), lambda i, _: ([4 - i[0]], sums[i]))]

    def outer(state):
        return [no, g.loop([yes, state[1]], [False, True], inner)[1]]

    first = g.map((6,), lambda i: ex.apply("max", x[[(5 - i[0]) / 2, (5 - i[0]) % 2]], 0))
    program = g.finish([port], g.loop([yes, first], [False, True], outer)[1:])
    assert show(program) == textwrap.dedent("""\
        %0: varying f32[3, 2] = input 0
        %1: i32[5] = constant [2, 0, 1, 1, ...]
        %2: varying f32[6] = map max(%0[t0 / 2, t0 % 2], 0.0)
            where t0 = 5 - i0
        %3: bool = copy True
        %4: varying f32[6] = copy %2[i0]
        %11: varying f32[5] = reduce add over [2] of %0[i64(%1[i0]), i1]
        while %5:
          %5: bool = carry %3 then %17
          %6: varying f32[6] = carry %4 then %18
          %7: bool = copy True
          %8: varying f32[6] = copy %6[i0]
          while %9:
            %9: bool = carry %7 then %14
            %10: varying f32[6] = carry %8 then %15
            %12: varying f32[6] = copy %10[i0]
            %13: varying f32[6] = scatter over [5] of %12[4 - i0] <- %11[i0]
            %14: bool = copy False
            %15: varying f32[6] = copy %13[i0]
          %16: varying f32[6] = final %10
          %17: bool = copy False
          %18: varying f32[6] = copy %16[i0]
        %19: varying f32[6] = final %6
        %20: varying f32[6] = copy %19[i0]
        return %20""")
