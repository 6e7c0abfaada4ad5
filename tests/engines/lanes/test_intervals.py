"""The bounds of random expressions hold at every point, as constant folding finds them."""

import itertools
import random

import numpy as np
import pytest

from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes.intervals import Evaluator

SHAPE = (7, 5)


def random_expression(rng, dtype):
    small = [ex.const(rng.randrange(40) - 15 * (dtype.kind == "i"), dtype) for _ in range(3)]
    values = [*small, *(i.astype(dtype) for i in ex.axes(SHAPE))]
    for _ in range(8):
        x, y, z = rng.choice(values[-3:]), rng.choice(values), rng.choice(values)
        op = rng.choice(["add", "sub", "mul", "min", "max", "and", "or", "xor"])
        tests = [ex.apply(rng.choice(ex.COMPARISONS), x, other) for other in (y, z)]
        test = rng.choice([tests[0], ~tests[0], tests[0] & tests[1], tests[0] | tests[1]])
        divisor = rng.choice([(y & 7) + 1, ex.const(-3 if dtype.kind == "i" else 3, dtype)])
        options = [
            ex.apply(op, x, y),
            ex.apply(rng.choice(["div", "rem"]), x, divisor),
            ex.apply(rng.choice(["shl", "shr"]), x, y & 3),
            ex.select(test, ex.apply(op, x, z), y),
            ex.select(test, y, ex.apply(op, x, z)),
            x.astype(rng.choice([np.int8, np.uint8, bool])).astype(dtype),
        ]
        values.append(rng.choice(options))
    return values[-1]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64"])
def test_bounds_are_never_wrong(dtype):
    rng = random.Random(0)
    for _ in range(200):
        e = random_expression(rng, np.dtype(dtype))
        low, high = Evaluator({})(e)
        for point in itertools.product(*map(range, SHAPE)):
            assert low <= int(ex.substitute(e, [*map(ex.const, point)]).param) <= high
