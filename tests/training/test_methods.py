"""Methods that need more than a gradient, against NumPy, closed forms and plain Optax loops."""

import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxsgd as sg

RNG = np.random.default_rng(0)
X = RNG.normal(size=(12, 4))
Y = X @ [1, -2, 3, 0.5] + RNG.normal(size=12)
IN_ORDER = {"batch_size": 4, "sampling": "fixed"}


def squares(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2) / 2


PROBLEM = sg.Problem(lambda key: jnp.zeros(4), squares, (X, Y))


def rows_at(step):
    return slice(4 * (step % 3), 4 * (step % 3) + 4)


def gradient(w, rows=slice(None)):
    return X[rows].T @ (X[rows] @ w - Y[rows]) / len(Y[rows])


def sam(learning_rate=0.1, opaque=True):
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.3))
    return optax.contrib.sam(optax.sgd(learning_rate), ascent, opaque_mode=opaque)


@pytest.fixture(scope="module")
def how_to():
    """The methods that the manual writes."""
    page = pathlib.Path(__file__).parents[2] / "docs/how-to/other-methods.md"
    found = {}
    exec(re.search("```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)[1], found)
    return found


def test_sam_inside_a_chain_takes_both_gradients_on_one_batch(fit):
    w = np.zeros(4)
    for step in range(7):
        first = gradient(w, rows_at(step))
        w = w - 0.1 * gradient(w + 0.3 * first / np.linalg.norm(first), rows_at(step))
    done = fit(PROBLEM, lambda: optax.chain(optax.identity(), sam()), {}, steps=7, **IN_ORDER)
    assert_allclose(done.params, w, rtol=1e-5)


@pytest.mark.parametrize("steps", [6, 7])
def test_transparent_sam_never_returns_its_uphill_point(steps):
    w = np.zeros(4)
    for step in (0, 2, 4):
        first = gradient(w, rows_at(step))
        w = w - 0.1 * gradient(w + 0.3 * first / np.linalg.norm(first), rows_at(step + 1))
    assert_allclose(sg.train(PROBLEM, sam(opaque=False), steps=steps, **IN_ORDER).params, w, 1e-5)


def test_svrg_equals_numpy_and_pays_for_its_full_gradients(how_to, engine):
    w = anchor = np.zeros(4)
    for step in range(12):
        anchor = w if step % 4 == 0 else anchor
        w = w - 0.1 * (
            gradient(w, rows_at(step)) - gradient(anchor, rows_at(step)) + gradient(anchor)
        )
    options = {"steps": 12, "engine": engine, **IN_ORDER}
    assert_allclose(sg.train(PROBLEM, how_to["svrg"](0.1, 4), **options).params, w, rtol=1e-5)

    # A gradient is two products of 2 x 50 x 50 operations for each row.
    wide = sg.Problem(
        lambda key: jnp.ones((50, 50)), lambda w, x: jnp.mean((x @ w) ** 2), np.ones((200, 50))
    )
    run = sg.train(wide, how_to["svrg"](0.0, 4), steps=12, batch_size=100, engine=engine)
    assert_allclose(run.flops, 4 * 50**2 * (2 * 100 + 200 / 4), rtol=0.05)


def test_sgld_has_the_stationary_variance_of_its_closed_form(how_to):
    curvatures, rate, rows = np.array([1.0, 4.0]), 0.1, 50
    space = sg.grid(how_to["sgld"], learning_rate=rate, rows=rows)
    result = sg.sweep(sg.problems.quadratic(curvatures), space, seeds=4000, steps=100, record_at=[])
    variances = 1 / (rows * curvatures * (1 - rate * curvatures / 2))
    last = result.history.isel(step=-1).mean()
    assert_allclose(last["full_squared_distance"], variances.sum(), rtol=0.06)
    assert_allclose(last["full_loss"], variances @ curvatures / 2, rtol=0.06)


@pytest.mark.parametrize("microbatch_size", [None, 3])
def test_dpsgd_clips_the_gradient_of_each_row(fit, microbatch_size):
    w = np.zeros(4)
    for step in range(7):
        each = (X * (X @ w - Y)[:, None])[rows_at(step)]
        w = w - 0.1 * np.mean(each / np.maximum(np.linalg.norm(each, axis=1) / 2, 1)[:, None], 0)
    options = {"steps": 7, "microbatch_size": microbatch_size, **IN_ORDER}
    done = fit(PROBLEM, lambda: optax.contrib.dpsgd(0.1, 2.0, 0.0, key=0), {}, **options)
    assert_allclose(done.params, w, rtol=1e-5)


def test_dpsgd_with_no_clipping_or_noise_finds_the_optimum():
    exact = sg.Problem(PROBLEM.init, squares, (X, X @ [1, -2, 3, 0.5]))
    run = sg.train(exact, optax.contrib.dpsgd(0.3, 1e9, 0.0, key=0), steps=500)
    assert_allclose(run.params, [1, -2, 3, 0.5], rtol=1e-4)


def test_dpsgd_adds_the_noise_that_it_should_under_each_seed():
    flat = sg.Problem(lambda key: 0.0, lambda w, x: 0 * w * x.mean(), np.ones(8), {"at": [0.0]},
                      lambda w, _: {"square": w**2})  # fmt: skip
    space = sg.grid(optax.contrib.dpsgd, learning_rate=1.0, l2_norm_clip=2.0, noise_multiplier=3.0)
    result = sg.sweep(flat, space, seeds=4000, steps=5, batch_size=4)
    assert_allclose(result.history["at_square"][..., -1].mean(), 5 * (2 * 3 / 4) ** 2, rtol=0.06)


@pytest.mark.parametrize(
    "optimizer",
    [optax.contrib.sophia(0.05, gamma=500.0, update_interval=3), optax.noisy_sgd(0.1, 0.1, key=7)],
    ids=["sophia", "noisy_sgd"],
)
def test_seed_0_equals_a_plain_optax_loop_and_other_seeds_have_other_noise(optimizer):
    @jax.jit
    def step(w, state):
        def loss(w):
            return squares(w, PROBLEM.data)

        updates, state = optimizer.update(jax.grad(loss)(w), state, w, obj_fn=loss)
        return w + updates, state

    w, state = jnp.zeros(4), optimizer.init(jnp.zeros(4))
    for _ in range(8):
        w, state = step(w, state)
    first, second = (sg.train(PROBLEM, optimizer, steps=8, seed=seed) for seed in (0, 1))
    assert_allclose(first.params, w, rtol=1e-4)
    assert np.abs(second.params - w).max() > 1e-3

    halfway = sg.train(PROBLEM, optimizer, steps=4, seed=1)
    assert_allclose(sg.resume(PROBLEM, optimizer, halfway, steps=4).params, second.params, 1e-5)
    branches = sg.sweep(
        PROBLEM, sg.points(lambda: optimizer, [{}]), seeds=2, steps=4, start=halfway
    )
    assert_allclose(branches.params(0, 1), second.params, rtol=1e-4)
    assert np.abs(branches.params(0, 0) - second.params).max() > 1e-4


def test_noisy_sgd_is_not_better_than_itself():
    spaces = {
        "own key": sg.grid(optax.noisy_sgd, learning_rate=0.1, eta=1.0),
        **{f"key {k}": sg.grid(optax.noisy_sgd, learning_rate=0.1, eta=1.0, key=k) for k in (0, 1)},
    }
    compared = sg.sweep(PROBLEM, spaces, seeds=16, steps=50).compare("train_loss")
    assert compared.winner is None
    assert all(len(set(entry.scores)) == 16 for entry in compared.entries)


def test_an_error_inside_an_update_is_not_taken_for_a_refused_argument():
    def update(grads, state, params, **extra):
        return round(grads, digits=2), state

    with pytest.raises(TypeError, match="digits"):
        sg.train(PROBLEM, optax.GradientTransformation(optax.init_empty_state, update), steps=1)


def test_a_line_search_pays_for_each_trial():
    def flops(first_step):
        search = optax.scale_by_backtracking_linesearch(30)
        wide = sg.Problem(
            lambda key: jnp.ones(200), lambda w, x: jnp.mean((x @ w) ** 2), np.eye(200)
        )
        return sg.train(wide, optax.chain(optax.sgd(first_step), search), steps=1).flops

    # Along the gradient the loss is (1 - rate / 100)², and each trial shrinks the rate by 0.8.
    trials = np.ceil(np.log(200 / 1000) / np.log(0.8))
    assert_allclose(flops(1000.0) - flops(1.0), trials * 2 * 200**2, rtol=0.05)


@pytest.mark.parametrize(("decay", "start"), [(None, 0), (None, 3), (0.7, 0), (0.0, 2)])
def test_averaged_weights_equal_numpy(decay, start):
    iterates = [np.zeros(4)]
    for step in range(8):
        iterates.append(iterates[-1] - 0.1 * gradient(iterates[-1], rows_at(step)))
    weights = (1.0 if decay is None else decay) ** np.arange(8 - start)[::-1]
    optimizer = optax.chain(optax.identity(), sg.averaged(sg.sgd(0.1), decay, start=start))
    run = sg.train(PROBLEM, optimizer, steps=8, **IN_ORDER)
    assert_allclose(run.params, np.average(iterates[1 + start :], 0, weights), rtol=1e-5)


def test_the_state_of_an_averaged_model_is_that_of_its_parameters(engine):
    def loss(w, mean, batch):  # The iterates are 1, 2, 3, ..., and the state follows the output.
        return -w, mean / 2 + w / 2

    problem = sg.Problem(lambda key: (0.0, 0.0), loss, has_state=True)
    run = sg.train(problem, sg.averaged(sg.sgd(1.0)), steps=40, engine=engine)
    assert (run.params, run.state) == pytest.approx((20.5, 20))
    longer = sg.resume(problem, sg.averaged(sg.sgd(1.0)), run, steps=2, engine=engine)
    assert (longer.params, longer.state) == pytest.approx((21.5, 21))


def test_averaging_transparent_sam_leaves_out_its_uphill_points():
    plain = sg.train(PROBLEM, sam(opaque=False), steps=3)
    assert_allclose(
        sg.train(PROBLEM, sg.averaged(sam(opaque=False), 0.0), steps=3).params, plain.params
    )


@pytest.mark.parametrize(
    "wrap", [lambda x: optax.chain(optax.clip(1.0), x), lambda x: optax.MultiSteps(x, 2)]
)
def test_nothing_may_see_the_gradients_of_the_rows_before_dpsgd(wrap):
    with pytest.raises(TypeError, match="must be the first link"):
        sg.train(PROBLEM, wrap(optax.contrib.dpsgd(0.1, 1.0, 1.0, key=0)), steps=1)
