import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.stats import kstest

import jaxsgd as sg
from jaxsgd.diagnostics import batch_variance, check_unbiasedness, gradient_noise
from jaxsgd.probes.moments import example_moments

ROWS = np.random.default_rng(0).exponential(size=(2003, 3))  # A prime, so one chunk is short.


def assert_matches(report, expected):
    assert np.all(np.abs(report.measured - expected) <= 4 * report.standard_error + 1e-12)
    assert np.all(report.standard_error <= 0.03 * np.asarray(expected) + 1e-12)


def test_study_hours_noise(x64):
    noise = gradient_noise(sg.problems.study_hours("simple"))
    assert (noise.variance, noise.noise_scale) == pytest.approx((0.309690, 1.627298), abs=1e-6)
    assert noise.to_frame().leaf.tolist() == ["params['b']", "params['w']"]
    assert "Noise scale 1.627" in repr(noise)


@pytest.mark.parametrize("start", [0.0, 3000.0])
def test_variance_is_exact_in_chunks_and_beside_a_large_gradient(start):
    noise = gradient_noise(sg.problems.finite_sum(ROWS), jnp.full(3, start))
    assert noise.variance == pytest.approx(ROWS.var(axis=0).sum(), rel=1e-4)
    assert noise.squared_norm == pytest.approx(((start - ROWS.mean(axis=0)) ** 2).sum(), rel=1e-4)


def test_noise_at_the_end_of_a_run_and_with_no_noise():
    problem = sg.problems.quadratic([1.0, 2.0])
    noise = gradient_noise(problem, sg.train(problem, sg.sgd(0.5), steps=1))
    assert (noise.variance, noise.squared_norm, noise.noise_scale) == (0, 0.25, 0)


def test_state_and_a_key_for_each_row_with_one_compilation(compilations):
    def loss(w, state, batch, key):
        return w * state * jnp.mean(batch + jax.random.normal(key, batch.shape)), state + 1

    problem = sg.Problem(lambda key: (1.0, 2.0), loss, np.ones(4000), has_state=True)
    error = 4 * np.sqrt(2 / 4000)
    assert gradient_noise(problem).variance == pytest.approx(4, rel=error)
    assert check_unbiasedness(problem, batch_size=8).ok
    compilations.clear()
    assert gradient_noise(problem, state=jnp.float32(3), seed=1).variance == pytest.approx(9, error)
    assert check_unbiasedness(problem, batch_size=8, seed=1).ok
    assert not compilations


def test_variance_with_replacement(x64):
    problem = sg.problems.study_hours("simple")
    report = batch_variance(problem, batch_sizes=[4], sampling="replacement", draws=20_000)
    assert report.predicted == pytest.approx([0.077423], abs=1e-6)
    assert_matches(report, 0.077423)


def test_the_first_reshuffled_batch_of_train_has_distinct_rows(x64):
    problem = sg.problems.study_hours("simple")
    runs = jax.vmap(lambda seed: sg.train(problem, sg.sgd(1.0), steps=1, batch_size=4, seed=seed))
    grads = -np.stack(jax.tree.leaves(runs(jnp.arange(20_000)).params), axis=1)
    squares = ((grads - grads.mean(axis=0)) ** 2).sum(axis=1)
    assert squares.mean() == pytest.approx(0.058067, abs=4 * squares.std() / np.sqrt(20_000))
    predicted = sg.theory.batch_variance(gradient_noise(problem).variance, 4, rows=13)
    assert predicted == pytest.approx(0.058067, abs=1e-6)


def test_batches_that_span_epochs(x64):
    report = batch_variance(sg.problems.study_hours(), batch_sizes=[4, 13, 20], draws=20_000)
    assert_matches(report, report.predicted)
    assert report.measured[0] - 0.058067 > 4 * report.standard_error[0]


def test_sorted_rows_show_under_fixed_sampling():
    problem = sg.problems.finite_sum(np.sort(ROWS[:, 0]))
    report = batch_variance(problem, batch_sizes=[16], sampling="fixed")
    assert report.measured[0] > 8 * report.predicted[0]


def test_a_data_function():
    problem = sg.problems.quadratic([1.0, 1.0], noise=[1.0, 2.0], start=2.0)
    report = batch_variance(problem, batch_sizes=[1, 8], draws=4000)
    assert_matches(report, [3, 3 / 8])
    assert report.predicted == pytest.approx([3, 3 / 8], abs=0, rel=4 * np.sqrt(10 / 4096) / 3)
    assert report.noise.squared_norm == pytest.approx(8, abs=4 * 2 * np.sqrt(12 / 4096))
    assert check_unbiasedness(problem, batch_size=2).ok
    assert not check_unbiasedness(problem, transform=jnp.tanh).ok


@pytest.mark.parametrize("sampling", ["reshuffle", "replacement"])
def test_p_values_of_an_unbiased_gradient_are_uniform(sampling):
    problem = sg.problems.study_hours("complex")
    options = {"batch_size": 4, "sampling": sampling, "draws": 400}
    p_values = [check_unbiasedness(problem, **options, seed=seed).p_value for seed in range(100)]
    assert kstest(p_values, "uniform").pvalue > 1e-3


def test_a_whole_epoch_is_unbiased_despite_rounding():
    problem = sg.problems.finite_sum(ROWS[:50])
    assert check_unbiasedness(problem, ROWS[:50].mean(axis=0), batch_size=50, draws=100).ok


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, x: jnp.sum((x @ w) ** 2),
        lambda w, x: jnp.var(x @ w),
        lambda w, x: jnp.mean(jnp.sqrt(x @ w - 1)),
    ],
    ids=["a sum", "a batch statistic", "nan"],
)
def test_losses_that_fail(loss):
    report = check_unbiasedness(sg.Problem(lambda key: jnp.ones(3), loss, ROWS), batch_size=2)
    assert not report
    assert repr(report).startswith("Failed")


def test_clipping_is_biased():
    def clip(grads):
        return optax.projections.projection_l2_ball(grads, 0.3)

    assert not check_unbiasedness(sg.problems.study_hours(), transform=clip).ok


def test_memory_does_not_grow_with_rows():
    problem = sg.Problem(lambda key: jnp.ones((50, 2000)), lambda w, x: jnp.tanh(x @ w).mean())
    batch, w = jax.ShapeDtypeStruct((60_000, 50), jnp.float32), jnp.ones((50, 2000))
    program = jax.jit(lambda w, x: example_moments(problem, w, None, x, jax.random.key(0)))
    most = 1e7 if jax.default_backend() == "cpu" else 2e8  # Of 24e9. A CPU must keep to its cache.
    assert program.lower(w, batch).compile().memory_analysis().temp_size_in_bytes < most


def test_a_given_state_replaces_that_of_a_run():
    problem = sg.Problem(
        lambda key: (1.0, 1.0), lambda p, s, x: (s * p * x.mean(), s), [1.0, 3.0], has_state=True
    )
    run = sg.train(problem, sg.sgd(0.1), steps=1)
    assert gradient_noise(problem, run).variance == 1
    assert gradient_noise(problem, run, state=3.0).variance == 9
    assert "gradient is 0" in repr(gradient_noise(problem, run, state=0.0))


def test_bad_input():
    problem = sg.problems.study_hours()
    with pytest.raises(ValueError, match="sampling must be one of"):
        batch_variance(problem, sampling="shuffle")
    with pytest.raises(ValueError, match="batch size must be a whole number"):
        batch_variance(problem, batch_sizes=[4, 0])
    with pytest.raises(ValueError, match="shows no variance"):
        check_unbiasedness(problem, draws=1)
    with pytest.raises(ValueError, match="needs rows"):
        check_unbiasedness(sg.problems.quadratic())
    with pytest.raises(TypeError, match="is a loader"):
        gradient_noise(dataclasses.replace(problem, data=iter([problem.data])))
