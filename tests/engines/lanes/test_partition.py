"""Large programs become several functions, which give the same results as one."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxsgd.engines.lanes import partition
from jaxsgd.engines.lanes.emit import emit
from jaxsgd.engines.lanes.mode import Mode
from jaxsgd.engines.lanes.schedule import schedule
from jaxsgd.engines.lanes.target import host

from . import programs
from .harness import check, program_of


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_in_tiny_parts(seed, monkeypatch):
    monkeypatch.setattr(partition, "_PART_SIZE", (1, 15, 40, 120)[seed % 4])
    programs.check_tangle(seed, 8)
    if seed < 4:
        programs.check_model(seed, 8)


@pytest.mark.parametrize("size", [1, 5, 20])
@pytest.mark.parametrize("steps", [0, 1, 5])
def test_scalars_pass_between_parts(size, steps, monkeypatch):
    def outer(i, state):
        a, b, odd, total = state
        total = lax.fori_loop(0, i, lambda j, t: t + a * j, total)
        return b, a + b, ~odd, lax.cond(i % 2, lambda t: t + odd, lambda t: t * 2, total)

    def swap(a, b, steps):
        return lax.fori_loop(0, steps, outer, (a, b, a > b, a - b))

    monkeypatch.setattr(partition, "_PART_SIZE", size)
    a = np.arange(8, dtype=np.int32)
    check(swap, [a, a[::-1], np.int32(steps)], [True, True, False], widths=(8,))


def functions(layer, layers):
    """The lines of each function, for a loop around so many layers."""

    def step(_, x):
        for _ in range(layers):
            x = layer(x)
        return x

    x = np.ones((4, 4), np.float32)
    program = program_of(lambda x: lax.fori_loop(0, 9, step, x), [x[None]], [True])
    source = emit(schedule(program, Mode(host(), 16)))
    return [text.count("\n") for text in source.split("define ")[1:]]


def test_a_short_step_makes_no_calls():
    assert len(functions(lambda x: jnp.tanh(x @ x), 10)) == 2  # The other loops over the blocks.


@pytest.mark.parametrize(("layer", "layers"), [(lambda x: x @ x, 50), (lambda x: x * x + 1, 600)])
def test_functions_do_not_grow_with_the_program(layer, layers):
    assert max(functions(layer, 4 * layers)) <= 1.3 * max(functions(layer, layers))
