"""Convolutions and pooling with random parameters, on lanes and as XLA is given them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.extend.core import jaxpr_as_fun

import jaxsgd as sg
from jaxsgd.core import convolutions
from jaxsgd.core.jaxprs import contains
from jaxsgd.engines.lanes.normalize import Unsupported, normalize
from jaxsgd.engines.lanes.rules import reductions, windows

from .harness import check, draw_varying


def random_convolution(rng):
    """A function with its values, gradients and tangents, and the shapes of its operands."""
    rank, groups = rng.integers(0, 4), rng.choice([1, 1, 2, 3])
    feature_groups, batch_groups = rng.permutation([1, groups]).tolist()
    taps, strides, spacings, dilations = (rng.integers(1, 4, rank).tolist() for _ in range(4))
    if rng.random() < 0.5:
        spacings = [1] * rank
    sizes = rng.integers(1, 12 - 2 * rank, rank).tolist()
    padding = [tuple(rng.integers(-1 if size > 2 else 0, 5, 2).tolist()) for size in sizes]
    depth, width, rows = rng.choice([1, 2, 5]), rng.choice([1, 3, 17]), rng.integers(1, 4)
    specs = [tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)]
    shapes = (rows * batch_groups, depth * feature_groups, *sizes), (width * groups, depth, *taps)
    function = functools.partial(
        lax.conv_general_dilated,
        window_strides=strides,
        padding=padding,
        lhs_dilation=spacings,
        rhs_dilation=dilations,
        dimension_numbers=lax.ConvDimensionNumbers(*specs),
        feature_group_count=feature_groups,
        batch_group_count=batch_groups,
    )
    return function, [np.take(x, np.argsort(spec)) for x, spec in zip(shapes, specs, strict=False)]


def random_pooling(rng):
    rank, op = rng.integers(1, 4), rng.choice([lax.add, lax.max, lax.min])
    taps, strides, spacings, dilations = (rng.integers(1, 4, rank).tolist() for _ in range(4))
    if op is not lax.add:  # JAX has no gradient for the others.
        spacings = dilations = [1] * rank
    padding = [tuple(rng.integers(0, size, 2).tolist()) for size in taps]
    start = {lax.add: 0.0, lax.max: -np.inf, lax.min: np.inf}[op]

    def function(x):  # Rounding makes ties, of which the first must get the gradient.
        x += lax.stop_gradient(jnp.round(x) - x)
        return lax.reduce_window(x, start, op, taps, strides, padding, spacings, dilations)

    return function, [rng.integers(3, 20 - 4 * rank, rank)]


def with_derivatives(function):
    def everything(*args):
        y, pullback = jax.vjp(function, *args)
        weights = jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape)
        apart = (
            tuple(1e4 * x for x in args) if len(args) == 1 else args
        )  # A tangent's ties are open.
        return y, pullback(weights), jax.jvp(function, apart, tuple(map(jnp.sin, args)))[1]

    return everything


def case(make, seed, runs=()):
    rng = np.random.default_rng(seed)
    while True:
        function, shapes = make(rng)
        args = [rng.normal(size=(*runs, *shape)).astype(np.float32) for shape in shapes]
        if jax.eval_shape(function, *(x[(0,) * len(runs)] for x in args)).size:
            return with_derivatives(function), args, rng


def check_lanes(make, seed, *widths):
    function, args, rng = case(make, seed, (max(widths),))
    check(function, *draw_varying(rng, args), widths=widths, rtol=1e-4, atol=1e-4)


MAKERS = [random_convolution, random_pooling]


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("seed", range(12))
def test_lanes_agree_with_jax(make, seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(windows, "_BLOCK_ELEMENTS", 1)
        monkeypatch.setattr(reductions, "_BLOCK_TERMS", 1)
    check_lanes(make, seed, *[(1, 16), (2, 8), (4,)][seed % 3])


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("seed", range(100, 112))
def test_the_forms_for_xla_agree_with_jax(make, seed, monkeypatch):
    monkeypatch.setattr(convolutions, "_PATCH_BYTES", [0, 2**30][seed % 2])
    monkeypatch.setattr(convolutions, "_MOST_SLICES", [64, 64, 64, 3][seed % 4])
    check_forms(*case(make, seed)[:2])


def check_forms(function, args):
    rewritten = jax.jit(jaxpr_as_fun(convolutions.for_cpu(jax.make_jaxpr(function)(*args))))
    for got, wanted in zip(
        rewritten(*args), jax.tree.leaves(jax.jit(function)(*args)), strict=True
    ):
        np.testing.assert_allclose(got, wanted, 1e-4, 1e-4)


def test_the_forms_for_xla_sum_in_float32_and_pass_the_strict_modes():
    def depthwise(x, kernel):
        return lax.conv_general_dilated(x, kernel, (1,), "VALID", feature_group_count=2)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        check_forms(depthwise, [np.full((1, 2, 8), 300, "f2"), np.float16([[[300, -300, 1]]] * 2)])


def test_a_convolution_under_shard_map_is_left_alone():
    mesh = jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P("rows"), jax.P()), "out_specs": jax.P("rows")}
    function = jax.shard_map(lambda x, k: lax.conv(x, k, (1,), "SAME"), mesh=mesh, **specs)
    check_forms(function, [np.ones((2, 1, 5), "f4"), np.ones((1, 1, 3), "f4")])


def test_lanes_write_out_no_vast_padding():
    def dilated(x, kernel):
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", rhs_dilation=(4096, 4096))

    jaxpr = jax.make_jaxpr(dilated)(np.ones((1, 1, 8, 8), "f4"), np.ones((1, 1, 3, 3), "f4"))
    with pytest.raises(Unsupported, match="padding"):
        normalize(jaxpr, [True, True])


def convolutional_net(normalize=False):
    def init(key):
        first, second = jax.random.split(key)
        return jax.random.normal(first, (8, 1, 3, 3)) / 3, jax.random.normal(
            second, (8, 8, 3, 3)
        ) / 8

    def loss(params, x):
        x = jnp.tanh(lax.conv(x, params[0], (1, 1), "SAME"))
        x = x - x.mean(axis=0) if normalize else x
        x = lax.reduce_window(x, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        return jnp.mean((lax.conv(x, params[1], (2, 2), "VALID") - 1) ** 2)

    return sg.Problem(init, loss, np.random.default_rng(0).normal(size=(64, 1, 32, 32)))


def test_a_convolutional_net_trains_as_in_a_plain_loop(fit):
    problem = convolutional_net()
    done = fit(
        problem, hyperparams={"learning_rate": 0.1}, steps=2, batch_size=32, sampling="fixed"
    )
    params = problem.init(jax.random.key(0))
    for batch in (problem.data[:32], problem.data[32:]):
        params = optax.tree.add_scale(params, -0.1, jax.grad(problem.loss)(params, batch))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), done.params, params)


@pytest.mark.parametrize("normalize", [False, True])
def test_lanes_take_a_few_rows_at_a_time_where_rows_are_independent(normalize):
    space = sg.grid(sg.sgd, learning_rate=np.geomspace(0.01, 0.1, 16))
    (group,) = sg.plan(convolutional_net(normalize), space, seeds=4, steps=2, batch_size=64).groups
    assert group.engine.name == "lanes"
    assert (group.tile.rows == 0) == normalize


def test_a_traced_run_on_a_cpu_has_the_fast_forms():
    problem = convolutional_net()
    traced = jax.make_jaxpr(lambda rate: sg.train(problem, sg.sgd(rate), steps=2).params)(0.1)
    assert contains(traced, ["select_and_scatter_add"]) == (jax.default_backend() != "cpu")
