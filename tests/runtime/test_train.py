import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsgd as sg
from jaxsgd.training import rollout
from jaxsgd.training.sampling import Sampler


def assert_close(actual, expected, **tolerance):
    tolerance = {"rtol": 2e-5, "atol": 1e-6} | tolerance
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, **tolerance), actual, expected)


def least_squares(rows=10):
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(rows, 2)), rng.normal(size=rows)
    loss = lambda w, batch: jnp.mean((batch[0] @ w - batch[1]) ** 2) / 2  # noqa: E731
    return sg.Problem(lambda key: jnp.ones(2), loss, (x, y), {"val": (x, y)}), x, y


@pytest.mark.parametrize("sampling", ["reshuffle", "replacement", "fixed"])
def test_the_loop_follows_numpy(x64, sampling):
    problem, x, y = least_squares()
    options = {"batch_size": 4, "sampling": sampling, "record_every": 3, "eval_batch_size": 4}
    run = sg.train(problem, sg.sgd(0.1), epochs=3, seed=7, **options)
    w, losses, full = np.ones(2), [], [np.mean((x.sum(axis=1) - y) ** 2) / 2]
    for rows in np.asarray(Sampler(10, 4, sampling).batches(7, (0, 0), 8)):
        error = x[rows] @ w - y[rows]
        w = w - 0.1 * x[rows].T @ error / 4
        losses.append(np.mean(error**2) / 2)
        full.append(np.mean((x @ w - y) ** 2) / 2)
    means = [losses[0], np.mean(losses[:3]), np.mean(losses[3:6]), np.mean(losses[6:])]
    steps = np.array([0, 3, 6, 8])
    expected = {"step": steps, "train_loss": np.array(means), "val_loss": np.array(full)[steps]}
    assert_close((run.params, run.history), (w, expected), rtol=1e-12, atol=0)


@pytest.mark.parametrize("size", [1, 3, 4, 100])
def test_evaluation_weighs_every_row_equally(size):
    values = np.arange(11.0) ** 2
    problem = sg.Problem(lambda key: 0.0, lambda p, x: p + x.mean(), values, {"val": values})
    run = sg.train(problem, sg.sgd(0.0), steps=1, eval_batch_size=size)
    assert_close(run.history["val_loss"], values.mean())


@pytest.mark.parametrize(
    ("options", "steps", "records"),
    [
        ({"epochs": 0.1, "batch_size": 1}, 3, 2),
        ({"epochs": 4, "batch_size": 7}, 18, 6),
        ({"epochs": 2, "batch_size": 45}, 2, 3),
        ({"steps": 1e5}, 100_000, 992),
    ],
)
def test_the_length_of_a_run_and_of_its_history(options, steps, records):
    history = sg.train(least_squares(30)[0], sg.sgd(0.01), **options).history
    assert (history["step"][0], history["step"][-1], len(history["step"])) == (0, steps, records)


def test_the_mean_of_many_losses_stays_accurate():
    problem = sg.Problem(lambda key: 0.0, lambda p, batch: 0.1 + 0 * p)
    run = sg.train(problem, sg.sgd(0.1), steps=2_000_000, record_every=2_000_000)
    assert_close(run.history["train_loss"], 0.1, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "got neither"),
        ({"steps": 1, "epochs": 1}, "got both"),
        ({"steps": 0}, "steps must be"),
        ({"steps": 2**31}, "steps must be"),
        ({"epochs": -1}, "epochs must be"),
        ({"steps": 1, "batch_size": 0}, "batch_size must be"),
        ({"steps": 1, "batch_size": 2.5}, "batch_size must be"),
        ({"steps": 1, "sampling": "random"}, "sampling must be one of"),
        ({"steps": 10**9, "record_every": 1}, "Record less often"),
        ({"steps": 1, "keep_best": "test_loss"}, "no scalar metric 'test_loss'"),
        ({"steps": 1, "keep_best": "val_score"}, "lower or higher"),
        ({"steps": 1, "compute_dtype": "int8"}, "floating-point"),
        ({"steps": 1, "batchsize": 2}, "batchsize"),
    ],
)
def test_bad_options_are_refused_before_anything_compiles(logistic, options, message, compilations):
    with pytest.raises((ValueError, TypeError), match=message):
        sg.train(logistic, sg.sgd(0.1), **options)
    assert not compilations


@pytest.mark.parametrize(("steps", "every"), [(50, 7), (53, 1), (50, 23), (50, 80)])
def test_a_traced_run_equals_an_eager_one(logistic, monkeypatch, steps, every):
    monkeypatch.setattr(rollout, "_TAPE_BYTES", 0)  # Short segments, as in a long run.

    def run(seed, rate):
        options = {"steps": steps, "record_every": every, "batch_size": 5}
        done = sg.train(logistic, sg.adam(rate), seed=seed, **options)
        return done.params, done.history

    both = jax.jit(jax.vmap(run))(jnp.array([3, 4]), jnp.array([0.1, 0.02]))
    assert_close(jax.tree.map(lambda x: x[1], both), run(4, 0.02))


@pytest.mark.parametrize("optimizer", [sg.sgd, optax.sgd])
def test_the_derivative_in_the_rate_has_its_closed_form(x64, bowl, optimizer):
    slope = jax.grad(lambda rate: sg.train(bowl, optimizer(rate), steps=30).params)(0.05)
    assert_close(slope, -30 * 0.95**29, rtol=1e-12, atol=0)


def test_derivatives_in_several_hyperparameters_match_differences(x64):
    plain = least_squares()[0]
    loss = lambda w, batch, l2: plain.loss(w, batch) + l2 * w @ w  # noqa: E731
    problem = sg.Problem(plain.init, loss, plain.data, plain.eval_data)

    def final(h):
        run = sg.train(problem.bind(l2=h[0]), sg.adam(h[1], b1=h[2]), steps=40, batch_size=3)
        return run.history["val_loss"][-1]

    point = np.array([0.1, 0.03, 0.8])
    differences = [(final(point + d) - final(point - d)) / 2e-6 for d in 1e-6 * np.eye(3)]
    assert_close(jax.grad(final)(point), np.array(differences), rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("every", [None, 10_000])
def test_reverse_mode_through_10_000_steps_keeps_few_of_them(every):
    size = 100_000
    problem = sg.Problem(lambda key: jnp.ones(size), lambda p, batch: jnp.sum(jnp.tanh(p) ** 2))

    def final(rate):
        return sg.train(problem, sg.adam(rate), steps=10_000, record_every=every).params.sum()

    memory = jax.jit(jax.grad(final)).lower(0.1).compile().memory_analysis().temp_size_in_bytes
    assert memory < 400 * (3 * 4 * size)


def test_the_seed_gives_three_independent_streams():
    def keys(snapshot):
        return {"key": jax.random.key_data(snapshot.key), "batch": snapshot.batch}

    problem = sg.Problem(
        init=lambda key: jax.random.normal(key),
        loss=lambda p, batch, key: p * jax.random.normal(key),
        data=lambda key, step: jax.random.key_data(key),
    )
    runs = [sg.train(problem, sg.sgd(0.0), steps=20, seed=s, probes=[keys]) for s in (0, 1)]
    seen = np.concatenate([run.history[name] for run in runs for name in ("key", "batch")])
    assert len(np.unique(seen, axis=0)) == 4 * 21
    assert_close(runs[1].params, jax.random.normal(jax.random.key(1)))


def test_state_is_carried_and_a_data_function_sees_the_step():
    problem = sg.Problem(
        init=lambda key: (0.0, {"total": 0, "key": key}),
        loss=lambda p, state, step: (p, state | {"total": state["total"] + step}),
        data=lambda key, step: step,
        has_state=True,
    )
    assert sg.train(problem, sg.sgd(0.1), steps=5).state["total"] == 10


def test_complex_gradients_are_conjugated():
    problem = sg.Problem(lambda key: 1 + 1j, lambda z, batch: jnp.abs(z) ** 2)
    assert_close(sg.train(problem, sg.sgd(0.1), steps=1).params, 0.8 + 0.8j)


def test_a_line_search_gets_the_value_and_its_function():
    problem, x, y = least_squares()
    run = sg.train(problem, optax.lbfgs(), steps=8)
    assert_close(run.params, np.linalg.lstsq(x, y)[0], atol=1e-4)


def test_schedule_free_is_evaluated_at_its_average(bowl):
    run = sg.train(bowl, optax.contrib.schedule_free_sgd(0.1), steps=10)
    average = optax.contrib.schedule_free_eval_params(run.opt_state, run.carry.params)
    assert_close(run.params, average)
    assert abs(run.params - run.carry.params) > 1e-3


def test_lookahead_steps_its_fast_parameters(bowl):
    optimizer = optax.lookahead(sg.sgd(0.5), sync_period=2, slow_step_size=0.5)
    init = lambda key: optax.LookaheadParams.init_synced(1.0)  # noqa: E731
    problem = sg.Problem(init, lambda params, batch: params.fast**2 / 2)
    assert_close(sg.train(problem, optimizer, steps=4).params.slow, 0.625**2)
    with pytest.raises(TypeError, match="init_synced"):
        sg.train(bowl, optimizer, steps=1)


def test_the_loop_passes_the_strict_modes_of_jax(logistic):
    options = {"keep_best": "val_loss", "stop": sg.Stop("val_loss", patience=9), "batch_size": 4}
    expected = sg.train(logistic, sg.adam(0.1), steps=7, **options)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.debug_nans():
        run = jax.jit(lambda: sg.train(logistic, sg.adam(0.1), steps=7, **options))()
    assert_close(run.best, expected.best)


def test_a_hook_chooses_the_evaluation_parameters(bowl):
    optimizer = sg.with_eval_params(sg.sgd(0.5), lambda opt_state, params: 3 * params)
    assert_close(sg.train(bowl, optimizer, steps=2).params, 0.75)


@pytest.mark.parametrize("size", [4, 5, 64])
def test_accumulation_equals_the_large_batch(logistic, size):
    whole, parts = (
        sg.train(logistic, sg.adam(0.1), steps=9, batch_size=12, microbatch_size=m)
        for m in (None, size)
    )
    assert_close((parts.params, parts.history), (whole.params, whole.history))


def test_a_resumed_run_has_the_bits_of_an_unbroken_one(logistic):
    options = {"batch_size": 5, "seed": 9, "record_every": 4}
    whole = sg.train(logistic, sg.adam(0.1), steps=30, **options)
    first = sg.train(logistic, sg.adam(0.1), steps=12, **options)
    rest = sg.resume(logistic, sg.adam(0.1), first, steps=18)
    assert_close((rest.params, rest.history), (whole.params, whole.history), rtol=0, atol=0)
    with pytest.raises(ValueError, match="another optimizer's"):
        sg.resume(logistic, sg.sgd(0.1), first, steps=1)
    traced = jax.jit(lambda run: sg.resume(logistic, sg.adam(0.1), run, steps=18))(first)
    assert_close(traced.history, whole.history)


def test_a_run_prints_its_last_record(bowl):
    assert repr(sg.train(bowl, sg.sgd(0.5), steps=2)) == "Run(2 steps, train_loss=0.125)"


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_train_lowers_for_accelerators(logistic, platform):
    run = jax.jit(lambda rate: sg.train(logistic, sg.adam(rate), epochs=3, batch_size=4).history)
    assert jax.export.export(run, platforms=[platform])(0.1).platforms == (platform,)
