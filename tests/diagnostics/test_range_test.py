import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsgd as sg
from jaxsgd.diagnostics import range_test


def test_the_losses_are_those_of_gradient_descent_at_the_listed_rates():
    report = range_test(sg.problems.quadratic(1.0), low=1e-3, high=0.5, steps=40)
    expected = np.cumprod(1 - np.geomspace(1e-3, 0.5, 40)) ** 2 / 2
    np.testing.assert_allclose(report.to_frame().loss, expected, rtol=1e-4)
    assert not report.bracketed
    assert "raise `high`" in repr(report)


@pytest.mark.parametrize("scale", [0.1, 1000.0])
def test_the_suggestion_is_stable_and_near_the_limit(scale):
    report = range_test(sg.problems.quadratic(scale * np.geomspace(0.01, 1, 5)), high=1e3)
    assert report.bracketed
    assert 2 / scale / 20 < report.suggestion < 2 / scale


def test_the_suggestion_trains_a_network_nearly_as_well_as_a_grid():
    x = np.random.default_rng(0).normal(size=(800, 4))
    problem = sg.problems.mlp_classifier(x, x[:, 0] * x[:, 1] > 0, hidden=16)
    suggestion = range_test(problem, optax.adam, batch_size=16).suggestion
    space = sg.grid(optax.adam, learning_rate=[suggestion, *np.geomspace(1e-4, 10, 11)])
    result = sg.sweep(problem, space, seeds=2, steps=500, batch_size=16, engine="xla")
    scores = result.scores("val_accuracy").mean("seed").values
    assert scores[0] > scores.max() - 0.05


def test_no_rate_is_suggested_when_only_noise_moves_the_loss():
    problem = sg.Problem(
        lambda key: 0.0, lambda p, x: x + 0 * p, lambda key, step: jax.random.normal(key)
    )
    reports = [range_test(problem, seed=seed) for seed in range(20)]
    assert all(np.isnan(report.suggestion) for report in reports)
    assert "No rate" in repr(reports[0])


def test_another_range_compiles_nothing(compilations):
    def loss(p, _):
        return p**2

    problem = sg.Problem(lambda key: 1.0, loss)
    range_test(problem)
    compilations.clear()
    range_test(problem, low=1e-3, high=5, seed=1)
    assert not compilations


def test_misuse_is_explained():
    problem = sg.problems.quadratic()
    with pytest.raises(TypeError, match=r"Pass jaxsgd.adam, not"):
        range_test(problem, sg.adam(0.1))
    with pytest.raises(ValueError, match="0 < low < high"):
        range_test(problem, low=1, high=0.1)
    with pytest.raises(TypeError, match="decides epochs"):
        range_test(problem, epochs=1)
    with pytest.raises(ValueError, match="before any step"):
        range_test(sg.Problem(lambda key: -1.0, lambda p, _: jnp.log(p)))


def test_the_rate_follows_the_steps_of_an_optimizer_that_skips_some():
    problem = sg.Problem(lambda key: 1.0, lambda p, batch: 5 * p**2)  # Stable below 0.2.
    found = range_test(problem, lambda learning_rate: optax.MultiSteps(sg.sgd(learning_rate), 2))
    assert 0.005 < found.suggestion < 0.04
