"""Branches and loops that take another course in each run."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from .harness import check, draw_varying

RUNS = 16


@pytest.mark.parametrize("seed", range(4))
def test_gradients_of_branches(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 5, rng.integers(3)))
    branches = [lambda x, y: jnp.sin(x) * y, lambda x, y: jnp.log(x * x) + y, lambda x, y: x]

    def loss(x, y, k):
        inner = lax.switch(k, branches, x, y)
        return lax.cond(k > 0, lambda: jnp.tanh(inner).sum(), lambda: (inner * y).sum())

    x, y = rng.normal(size=(2, RUNS, *shape)).astype("f4")
    args, varying = draw_varying(rng, [x, y])
    k = rng.integers(-1, 4, RUNS, dtype="i4")
    args, varying = [*args, k if seed % 2 else k[0]], [*varying, bool(seed % 2)]
    check(jax.value_and_grad(loss, (0, 1)), args, varying, widths=[8], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_loops_that_end_at_different_times(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 7)

    def loops(x, table, n):
        def body(state):
            i, a, b, marks = state
            return i + 1, b + table[i % size], a[::-1], marks.at[i].set(i)

        def count(x):
            return lax.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * 2 + x), (0, x))[1]

        def search(total, row):
            return lax.while_loop(lambda t: t < row + n, lambda t: t + 2, total), total

        return {
            "state": lax.while_loop(lambda s: s[0] < n, body, (0, x, table, jnp.zeros(4, int))),
            "by_value": lax.while_loop(lambda x: x.sum() < 20, lambda x: x + abs(table) + 1, x),
            "nested": lax.fori_loop(
                0, n, lambda i, x: lax.fori_loop(i, n, lambda j, x: x + j, x), x
            ),
            "in_scan": lax.scan(search, 0.0, x),
            "tangent": jax.jvp(count, (x,), (table,)),
            "mapped": jax.vmap(lambda t: lax.while_loop(lambda t: t < n, lambda t: t + 1, t))(x),
        }

    x, table = rng.integers(-9, 9, (2, RUNS, size)).astype("f4")
    n = rng.integers(-2, 7, RUNS, dtype="i4")
    args, varying = draw_varying(rng, [x, table, n])
    check(loops, args, varying, widths=[(4, 8, 16, 16)[seed]], atol=1e-30)


def test_idle_lanes_do_not_keep_an_inner_loop_going():
    def countdown(n):
        """Never ends for a negative number."""
        return lax.while_loop(lambda s: s[0] != 0, lambda s: (s[0] - 1, s[1] + 1), (n, 0.0))[1]

    def guarded(n, negative):
        def body(state):
            return state[0] - 1, state[1] + countdown(state[0] - 1)

        def in_scan(state):
            total = lax.scan(lambda t, _: (t + countdown(state[0] - 1), None), 0.0, length=2)[0]
            return state[0] - 1, lax.cond(negative < 0, lambda: total, lambda: -total)

        return [
            lax.while_loop(lambda s: s[0] > 0, body, (n, 0.0)),
            lax.while_loop(lambda s: s[0] > 0, in_scan, (n, 0.0)),
            lax.while_loop(lambda n: countdown(n) > 0, lambda n: n - 1, abs(n)),
            lax.cond(n >= 0, countdown, lambda n: countdown(-n), n),
            lax.cond(n > 99, countdown, lambda _: 0.0, negative),
        ]

    check(guarded, [np.arange(-5, 11, dtype="f4"), np.float32(-1)], [True, False], widths=[4, 16])


@pytest.mark.usefixtures("x64")
def test_lbfgs_with_its_line_search():
    def minimize(x):
        def loss(x):
            return jnp.sum(10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

        def step(carried, _):
            x, state = carried
            value, grad = jax.value_and_grad(loss)(x)
            updates, state = lbfgs.update(grad, state, x, value=value, grad=grad, value_fn=loss)
            return (x + updates, state), state[-1].info.num_linesearch_steps

        lbfgs = optax.lbfgs(memory_size=3)
        (x, _), trials = lax.scan(step, (x, lbfgs.init(x)), length=6)
        return x, trials

    starts = np.random.default_rng(0).normal(size=(RUNS, 3))
    check(minimize, [starts], [True], widths=[8], rtol=1e-7)
