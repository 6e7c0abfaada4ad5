"""Vectors along any axis, and threads on one block: what is planned, and that it is right."""

import dataclasses
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

from jaxsgd.engines import hardware
from jaxsgd.engines.lanes import team
from jaxsgd.engines.lanes.allocation import events
from jaxsgd.engines.lanes.emit import emit
from jaxsgd.engines.lanes.fusion import Loop, Nest
from jaxsgd.engines.lanes.graph import Reduce
from jaxsgd.engines.lanes.mode import Mode
from jaxsgd.engines.lanes.printer import show
from jaxsgd.engines.lanes.schedule import schedule
from jaxsgd.engines.lanes.target import Target, host

from .harness import EAGER, MODES, in_mode, on_lanes, program_of

ONE = Mode(Target.of("x86_64", "znver4", "+avx512f"), 1)


def name_of(mode):
    return f"{mode.target.vector_bytes}-{mode.width}-{mode.threads}"


def layer(xp, x, w, v):
    """A normalization, attention and a step in place, for NumPy or JAX."""
    x = x - x.mean(axis=1, keepdims=True)
    x = x / xp.sqrt((x * x).mean(axis=1, keepdims=True) + 0.1)
    h = xp.tanh(x @ w)
    scores = h @ h.T / 8
    weights = xp.exp(scores - scores.max(axis=1, keepdims=True))
    mixed = weights / weights.sum(axis=1, keepdims=True) @ h
    return x + mixed @ w.T + (x @ v)[:, None] / 8, w - x.T @ mixed / 64, v * 0.9 + x.min(axis=0)


def layers(x, w, v):
    return lax.fori_loop(0, 3, lambda _, state: layer(jnp, *state), (x, w, v))


def arrays(runs, rows, width, hidden):
    rng = np.random.default_rng(rows)
    shapes = (rows, width), (width, hidden), (width,)
    return [rng.standard_normal((runs, *shape), np.float32) / 4 for shape in shapes]


@pytest.mark.parametrize("mode", MODES, ids=name_of)
def test_every_mode_agrees_with_numpy(mode):
    sizes = np.random.default_rng(MODES.index(mode)).choice([3, 7, 10, 16, 17, 25, 37], 3)
    args = arrays(2, *sizes)
    got = in_mode(program_of(layers, args, [True] * 3), args, [True] * 3, mode)
    for run in range(2):
        state = [x[run].astype(float) for x in args]
        for _ in range(3):
            state = layer(np, *state)
        for ours, wanted in zip(got, state, strict=True):
            np.testing.assert_allclose(ours[run], wanted, rtol=1e-3, atol=1e-3)


def plan_of(step, *shapes, mode=ONE):
    """The schedule of a loop that replaces its first argument, and its nests that reduce."""

    def loop(x, *rest):
        return lax.fori_loop(0, 5, lambda _, x: step(x, *rest), x)

    args = [np.ones((1, *shape), np.float32) for shape in shapes]
    plan = schedule(program_of(loop, args, [True] * len(args)), mode)
    nests = [s for s, _ in events(plan.statements) if isinstance(s, Nest)]
    return plan, [x for x in nests if any(isinstance(node, Reduce) for node in x.members)]


def test_a_transposed_operand_is_packed_once_before_the_loop():
    plan, (nest,) = plan_of(lambda x, w: x @ w.T, (48, 64), (64, 64))
    (body,) = nest.packed.values()
    (loop,) = (s for s in plan.statements if isinstance(s, Loop))
    copy = body.args[1].param
    assert copy.block.depth == 0
    assert copy in loop.reads
    assert not plan_of(lambda x, w: x @ w, (48, 64), (64, 64))[1][0].packed


def test_a_sum_along_rows_is_folded_and_one_along_columns_is_not():
    _, (rows,) = plan_of(lambda x: x - x.sum(axis=1, keepdims=True), (48, 70))
    _, (columns,) = plan_of(lambda x: x - x.sum(axis=0), (48, 70))
    assert list(rows.folded.values()) == [(0, 16, True)]
    assert not columns.folded


@pytest.mark.parametrize(("size", "along"), [(3, 32), (10, 32), (13, 13), (64, 64)])
def test_vectors_run_along_an_axis_that_fills_them(size, along):
    _, (nest,) = plan_of(lambda x, w: jnp.tanh(x @ w), (32, size), (size, size))
    assert (nest.shape[-1], nest.chunk) == (along, 16)


def test_equal_tiles_are_compiled_once():
    def chain(x, w):
        for _ in range(6):
            x = jnp.maximum(x @ w, 0)
        return x

    source = emit(plan_of(chain, (48, 64), (64, 64))[0])
    assert source.count("call void @tile") == 6
    assert source.count("define internal void @tile") <= 2  # The last layer may differ.


@pytest.mark.parametrize("rows", [1025, 1031, 2048])
def test_a_long_product_is_taken_in_blocks(rows):
    x, y = np.random.default_rng(0).standard_normal((2, 1, rows, 5), np.float32)
    program = program_of(lambda x, y: x.T @ y, [x, y], [True, True])
    assert ("while" in show(program)) == (rows != 1031)  # A prime has no blocks.
    (got,) = in_mode(program, [x, y], [True, True], Mode(host(), 1))
    np.testing.assert_allclose(got[0], x[0].astype(float).T @ y[0], atol=1e-3)


def test_the_slope_of_softplus_is_the_logistic_function():
    x = np.array([-np.inf, -1e30, -80, -20, -1, -0.0, 1e-9, 3, 17, 1e4, 1e30, np.inf, np.nan], "f4")
    slope = jax.grad(jax.nn.softplus)
    np.testing.assert_allclose(on_lanes(slope, [x], [True])[0], special.expit(x), rtol=3e-7)
    assert show(program_of(slope, [x], [True])).count("88.72283") == 1  # There is one exponential.

    def lookalike(x):
        finite = lambda y: jnp.where(y == jnp.inf, 0, y)  # noqa: E731
        return jnp.exp(finite(x) - finite(jnp.logaddexp(x, 1)))

    np.testing.assert_allclose(on_lanes(lookalike, [x], [True])[0], lookalike(x), rtol=1e-5)


def test_only_large_nests_are_shared():
    mode = ONE._replace(threads=4)
    assert plan_of(lambda x, w: x @ w, (96, 64), (64, 64), mode=mode)[1][0].split == (0, 24)
    assert plan_of(lambda x, w: x @ w, (8, 16), (16, 16), mode=mode)[1][0].split is None


@pytest.mark.parametrize("threads", [2, 5])
def test_the_bits_do_not_depend_on_which_helpers_take_part(threads, monkeypatch):
    mode = Mode(dataclasses.replace(host(), tuning=EAGER), 1, threads)
    args, before = arrays(40, 37, 50, 21), threading.active_count()
    program = program_of(layers, args, [True] * 3)
    monkeypatch.setattr(team, "_PROBE_SECONDS", 1e-4)
    monkeypatch.setattr(team, "_SETTLED_SECONDS", 1e-4)
    results = []
    for cores in (1, threads):
        monkeypatch.setattr(hardware, "cores", lambda cores=cores: cores)
        results.append(in_mode(program, args, [True] * 3, mode))
    jax.tree.map(np.testing.assert_array_equal, *results)
    assert threading.active_count() == before


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_no_two_threads_finish_the_same_point(threads):
    mode = Mode(ONE.target, 1, threads)
    for rows in (15, 47, 241):
        plan, _ = plan_of(lambda x, w: jnp.tanh(x @ w) @ w.T, (rows, 47), (47, 47), mode=mode)
        other, _ = plan_of(lambda x: jnp.tanh(x[::-1]), (rows, 480), mode=mode)
        for nest, _ in events([*plan.statements, *other.statements]):
            if isinstance(nest, Nest) and nest.split and nest.group[k := nest.split.axis] > 1:
                assert nest.grid[k] % nest.tile[k] == nest.split.size % nest.tile[k] == 0


def test_helpers_serve_only_on_cores_that_no_other_team_has(monkeypatch):
    monkeypatch.setattr(hardware, "cores", lambda: 4)
    monkeypatch.setattr(team, "_WORKING", {"another team"})
    called, has_served = set(), threading.Event()

    def enter(thread):
        called.add(thread)
        return has_served.set() if thread else has_served.wait(60)

    team.Team(4, 64).run(enter)
    assert called == {0, 1}
