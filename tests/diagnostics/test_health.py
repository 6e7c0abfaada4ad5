import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsgd as sg
from jaxsgd.diagnostics import health
from jaxsgd.diagnostics.series import running_median

RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 5))
SIGNAL = X @ np.array([2.0, -1.0, 1.0, 0.0, 0.5])
LABELS = SIGNAL + RNG.normal(size=400) > 0
NORMS = [sg.probes.grad_norm(per_leaf=True)]
LOGISTIC = sg.problems.logistic_regression(X, LABELS)
BOWL = sg.Problem(lambda key: 1.0, lambda x, _: x**2 / 2)

MODELS = {
    "logistic": (LOGISTIC, 16),
    "network": (sg.problems.mlp_classifier(X, LABELS, hidden=8, l2=0.01), 32),
    "single rows": (dataclasses.replace(LOGISTIC, eval_data={}), 1),
    "regression": (sg.problems.linear_regression(X, SIGNAL + RNG.normal(size=400)), 16),
    "converged": (sg.problems.quadratic([5.0, 20.0]), None),
}
OPTIMIZERS = [(sg.sgd, 0.05), (sg.nag, 0.005), (sg.adam, 0.01), (sg.rmsprop, 0.005)]


@pytest.mark.parametrize(
    ("model", "optimizer"), list(zip(2 * [*MODELS], itertools.cycle(OPTIMIZERS)))
)
def test_healthy_runs_are_quiet(model, optimizer):
    (problem, batch_size), (factory, rate) = MODELS[model], optimizer
    for seed in range(3):
        run = sg.train(
            problem, factory(rate), steps=600, record_every=10, batch_size=batch_size, seed=seed,
            probes=sg.probes.grad_norm,
        )  # fmt: skip
        assert health(run).ok, health(run)


def test_nan_and_its_step():
    problem = sg.Problem(lambda key: 6.5, lambda x, _: x + 0 * jnp.log(x))
    report = health(sg.train(problem, sg.sgd(1.0), steps=20))
    # x is negative after 7 steps, and the record at step 8 holds that step's loss.
    assert report.findings["nan"].step == 8
    assert "finite at step 7" in report.findings["nan"].evidence
    assert report.unjudged["flat_loss"] == "the run blew up."


def test_exploding_gradients():
    report = health(sg.train(BOWL, sg.sgd(3.0), steps=40, probes=NORMS))
    assert list(report.findings) == ["divergence", "exploding_gradients"]
    assert report.findings["exploding_gradients"].step == 7  # 2⁷ is the first power above 100.


def test_large_units_are_not_an_explosion():
    problem = sg.Problem(lambda key: 1e6, BOWL.loss)
    assert health(sg.train(problem, sg.sgd(0.1), steps=40, probes=NORMS)).ok


def test_vanishing_gradients_in_the_first_layers_of_a_deep_sigmoid_network():
    def loss(p, x):
        hidden, _ = jax.lax.scan(
            lambda h, w: (jax.nn.sigmoid(w * h), None), p["first"] * x, p["rest"]
        )
        return jnp.mean((hidden - 0.9) ** 2)

    problem = sg.Problem(lambda key: {"first": 1.0, "rest": jnp.ones(16)}, loss, X[:, 0])
    report = health(sg.train(problem, sg.sgd(0.1), steps=20, probes=NORMS))
    assert "of first never exceeds" in report.findings["vanishing_gradients"].evidence


def test_a_saturated_unit_is_flat_with_a_vanishing_gradient():
    problem = sg.Problem(lambda key: 25.0, lambda x, _: jax.nn.sigmoid(x))
    report = health(sg.train(problem, sg.sgd(0.1), steps=20, probes=NORMS))
    assert list(report.findings) == ["vanishing_gradients", "flat_loss"]


def test_flat_loss_under_batch_noise():
    report = health(sg.train(LOGISTIC, sg.sgd(1e-6), epochs=20, batch_size=16, probes=NORMS))
    assert list(report.findings) == ["flat_loss"]
    assert not report.unjudged


def test_oscillation_with_and_without_an_evaluation_loss():
    noisy = sg.train(LOGISTIC, sg.sgd(30.0), epochs=40, batch_size=16)
    assert list(health(noisy).findings) == ["oscillation"]
    valley = sg.Problem(lambda key: 0.3, lambda x, _: jnp.abs(x))
    assert list(health(sg.train(valley, sg.sgd(1.0), steps=60)).findings) == ["oscillation"]


def test_overfitting_and_where_it_began():
    problem = sg.problems.mlp_classifier(X[:100], LABELS[:100], hidden=32, validation=0.5)
    run = sg.train(problem, sg.adam(0.01), steps=400)
    report = health(run)
    assert list(report.findings) == ["overfitting"]
    step, losses = report.findings["overfitting"].step, run.history["val_loss"]
    assert losses[step] < 1.1 * losses.min()
    frame = report.to_frame().set_index("symptom").verdict
    assert frame[["overfitting", "nan", "exploding_gradients"]].tolist() == [
        "found",
        "absent",
        "unjudged",
    ]


def test_what_cannot_be_judged_is_said():
    report = health(sg.train(BOWL, sg.sgd(0.1), steps=3))
    assert report.ok
    assert "Could not judge flat_loss, oscillation, overfitting: 4 records" in repr(report)
    assert "probes.grad_norm" in report.unjudged["vanishing_gradients"]


def test_records_after_a_stop_are_left_out():
    run = sg.train(BOWL, sg.sgd(0.1), steps=500, stop=sg.Stop("train_loss", target=0.01))
    assert health(run).history["step"][-1] == run.stopped_at


def test_a_run_of_a_sweep_reads_as_the_same_run_of_train():
    space = sg.grid(sg.sgd, learning_rate=[1e-6, 0.1], batch_size=[16, 64])
    result = sg.sweep(LOGISTIC, space, seeds=[4, 7], epochs=12, engine="xla")
    run = sg.train(LOGISTIC, sg.sgd(1e-6), epochs=12, batch_size=64, seed=7)
    assert health(result, config=1, seed=7).findings == health(run).findings != {}
    assert health(result.sel(config=3, seed=4)).ok
    with pytest.raises(ValueError, match="config=0, seed=4"):
        health(result)


def test_a_pruned_run_has_no_nan():
    space = sg.grid(optax.sgd, learning_rate=np.geomspace(0.005, 0.1, 9))
    result = sg.sweep(BOWL, space, seeds=1, steps=90, halving=sg.Halving("train_loss"))
    assert result.status[0, 0] == "pruned"
    assert health(result, config=0).ok


@pytest.mark.parametrize("sets", [{}, {"val": np.zeros(1)}])
def test_divergence_in_the_last_update_is_not_dated_by_batch_noise(sets):
    problem = sg.Problem(lambda key: 1.0, lambda p, x: p**2 + x.mean(), np.arange(20) / 20, sets)
    optimizer = sg.sgd(lambda step: jnp.where(step == 19, 1e6, 1e-4))
    run = sg.train(problem, optimizer, steps=20, batch_size=1, sampling="fixed", record_every=2)
    finding = health(run).findings["divergence"]
    assert finding.step == 20
    assert ("val_loss rose" if sets else "no recorded loss") in finding.evidence


def test_the_running_median_mirrors_its_ends_and_takes_infinities():
    values = np.append(X[:50, 0], [np.inf] * 6)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(values, 4, mode="reflect"), 9)
    np.testing.assert_array_equal(running_median(values, 9), np.median(windows, axis=1))


def test_a_loss_that_keeps_rising_is_found_before_it_has_blown_up(bowl):
    run = sg.train(bowl, sg.sgd(2.05), steps=40)
    assert not run.diverged
    assert "divergence" in health(run).findings
