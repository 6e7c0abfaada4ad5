"""A record holds what one call of `evaluate` on the whole set gives, with training turned off."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import datasets, metrics

import jaxsgd as sg
from jaxsgd.core import chunks

RNG = np.random.default_rng(0)
STILL = {"learning_rate": 0.0}


def evaluated(evaluate, rows):
    return sg.Problem(lambda key: 1.0, lambda p, batch: p, None, {"val": rows}, evaluate)


def whole_set_metrics(p, rows):
    score, target = p * rows[0], rows[1]
    label, said = target > 0, score > 0
    wins = (score[:, None] > score[None]) & label[:, None] & ~label[None]
    return {
        "r2": 1 - jnp.sum((score - target) ** 2) / jnp.sum((target - target.mean()) ** 2),
        "f1": 2 * jnp.sum(label & said) / (label.sum() + said.sum()),
        "auc": wins.sum() / (label.sum() * (~label).sum()),
    }


@pytest.mark.parametrize("rows", [3000, 4999])
def test_metrics_of_a_whole_set_are_those_of_scikit_learn(fit, rows):
    target = np.sort(RNG.normal(size=rows))
    score = target + 0.5 * RNG.normal(size=rows)
    history = fit(evaluated(whole_set_metrics, (score, target)), sg.sgd, STILL, steps=1).history
    expected = {
        "val_r2": metrics.r2_score(target, score),
        "val_f1": metrics.f1_score(target > 0, score > 0),
        "val_auc": metrics.roc_auc_score(target > 0, score),
    }
    assert {name: history[name][-1] for name in expected} == pytest.approx(expected, rel=1e-5)


def masked(p, rows):
    target, mask = rows
    return jnp.sum(mask * (p - target[:, None]) ** 2 / 2) / mask.sum()


def tokens(each):
    """Rows of four tokens with a target of 1, and then rows of one token with a target of 9."""
    return np.repeat([1.0, 9.0], each), np.repeat([[1.0, 1, 1, 1], [1, 0, 0, 0]], each, axis=0)


def test_a_masked_mean_weighs_tokens(fit):
    problem = sg.Problem(lambda key: 0.0, masked, tokens(1), {"val": tokens(1024)})
    found = fit(problem, sg.sgd, {"learning_rate": 1.0}, steps=1, microbatch_size=1)
    assert (found.history["val_loss"][0], found.history["train_loss"][0]) == pytest.approx(
        (8.5, 8.5)
    )
    assert found.params == pytest.approx(2.6)


def test_microbatches_change_neither_dropout_nor_batch_statistics(fit):
    def loss(w, mean, x, key):
        h = jnp.tanh(x * jax.random.bernoulli(key, 0.7, x.shape) @ w)
        return jnp.mean((h - h.mean() - x[:, 0]) ** 2), 0.9 * mean + 0.1 * h.mean()

    problem = sg.Problem(
        lambda key: (jnp.ones(3), 0.0), loss, RNG.normal(size=(40, 3)), has_state=True
    )
    whole, parts = (fit(problem, steps=5, batch_size=13, microbatch_size=m) for m in (None, 4))
    np.testing.assert_allclose(parts.params, whole.params, rtol=1e-5)


def test_a_hypergradient_goes_through_chunks():
    problem = sg.Problem(lambda key: 0.0, masked, tokens(3), {"val": tokens(1024)})

    def final(rate):
        return sg.train(problem, sg.sgd(rate), steps=1, microbatch_size=2).history["val_loss"][-1]

    assert jax.grad(final)(0.5) == pytest.approx(2.6 * (1.3 - 2.6), rel=1e-4)


def test_the_diagnostics_weigh_tokens_too():
    def loss(p, rows):
        return p**2 * masked(0.0, rows)

    problem = sg.Problem(lambda key: 1.0, loss, tokens(3000))
    assert sg.diagnostics.sharpness(problem).value == pytest.approx(17, rel=1e-5)
    assert sg.diagnostics.check_unbiasedness(problem, draws=20).gradient_norm == pytest.approx(17)
    run = sg.train(problem, sg.sgd(0.0), steps=1, probes=[sg.probes.sharpness(rows=None)])
    assert run.history["sharpness"][0] == pytest.approx(17, rel=1e-5)


@pytest.mark.parametrize(
    "loss", [masked, lambda p, rows: jnp.mean((p * (rows[0] - rows[0].mean())) ** 2)]
)
def test_rows_that_depend_on_each_other_have_no_noise_of_their_own(loss):
    problem = sg.Problem(lambda key: 1.0, loss, tokens(8))
    with pytest.raises(ValueError, match=r"not a mean of one term.*batch_variance"):
        sg.diagnostics.gradient_noise(problem)
    with pytest.raises(ValueError, match="not a mean of one term"):
        sg.train(problem, sg.sgd(0.1), steps=1, probes=[sg.probes.noise_scale])
    report = sg.diagnostics.batch_variance(problem, batch_sizes=[4], draws=50)
    assert report.measured > 0
    assert np.isnan(report.predicted).all()
    assert "no formula" in repr(report)


@pytest.mark.parametrize("count", [1, 32])
def test_a_sum_over_rows_has_no_per_example_noise(count):
    problem = sg.Problem(lambda key: 1.0, lambda p, x: jnp.sum(p * x) / count, np.arange(200.0))
    with pytest.raises(ValueError, match="Divide it by the number of rows"):
        sg.diagnostics.gradient_noise(problem)


def test_a_set_that_cannot_be_cut_and_does_not_fit_is_refused(fit, monkeypatch):
    monkeypatch.setattr(chunks, "free_bytes", lambda device: 10**5)
    problem = evaluated(lambda p, x: {"loss": jnp.cumsum(p * x, axis=0).max()}, np.ones((2000, 50)))
    with pytest.raises(MemoryError, match=r"evaluation of 'val'.*cumsum.*Use fewer rows"):
        fit(problem, steps=1)


@pytest.mark.parametrize("rows", [41, 60_000])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_perfect_classifier_reaches_an_accuracy_of_one(fit, rows, wrap):
    problem = evaluated(wrap(lambda p, x: {"accuracy": jnp.mean(p * x > 0)}), np.ones(rows))
    found = fit(problem, sg.sgd, STILL, steps=5, stop=sg.Stop("val_accuracy", target=1.0))
    assert (found.stopped_at, found.history["val_accuracy"][0]) == (0, 1)


def dropout_problem():
    def init(key):
        first, second = jax.random.split(key)
        return jax.random.normal(first, (64, 128)) / 8, jax.random.normal(second, (128, 10)) / 11

    def loss(params, batch, key, training, dropout=0.0):
        h = jax.nn.relu(batch[0] @ params[0])
        if training:
            h = h * jax.random.bernoulli(key, 1 - dropout, h.shape) / (1 - dropout)
        return optax.softmax_cross_entropy_with_integer_labels(h @ params[1], batch[1]).mean()

    x, y = datasets.load_digits(return_X_y=True)
    noisy = np.where(np.arange(300) % 4, y[:300], np.random.default_rng(0).integers(10, size=300))
    return sg.Problem(init, loss, (x[:300] / 16, noisy), {"val": (x[300:] / 16, y[300:])})


def test_validation_runs_with_dropout_off():
    problem, space = dropout_problem(), sg.grid(sg.adam, learning_rate=0.003, dropout=[0, 0.2, 0.5])
    result = sg.sweep(problem, space, seeds=2, epochs=100, batch_size=30, record_every=1000)
    plain = problem.loss(result.params(2, 0), problem.eval_data["val"], None, False)
    assert result.history.val_loss[2, 0, -1] == pytest.approx(float(plain), rel=1e-5)
    assert result.best("val_loss").hyperparams["dropout"] == 0.5


def test_validation_leaves_out_the_penalty(engine):
    def loss(w, batch, training, l2=0.0):
        return jnp.mean((batch[0] @ w - batch[1]) ** 2) + (l2 * w @ w if training else 0)

    rng, penalties = np.random.default_rng(1), [0.0, 0.3, 10.0]
    x = rng.normal(size=(230, 20))
    y = x[:, 0] + x[:, 1] + rng.normal(size=230)
    problem = sg.Problem(
        lambda key: jnp.zeros(20), loss, (x[:30], y[:30]), {"val": (x[30:], y[30:])}
    )
    space = sg.grid(sg.sgd, learning_rate=0.05, l2=penalties)
    result = sg.sweep(problem, space, seeds=1, steps=5000, record_every=5000, engine=engine)
    a, b = x[:30].T @ x[:30] / 30, x[:30].T @ y[:30] / 30
    errors = [
        np.mean((x[30:] @ np.linalg.solve(a + l2 * np.eye(20), b) - y[30:]) ** 2)
        for l2 in penalties
    ]
    np.testing.assert_allclose(result.scores("val_loss")[:, 0], errors, rtol=1e-3)
    assert result.best("val_loss").config == np.argmin(errors) == 1


def centred(p, mean, x, training):
    centre = x.mean() if training else mean
    return p * jnp.mean(x - centre), centre


def test_validation_uses_the_running_statistics(fit):
    problem = sg.Problem(
        lambda key: (1.0, 0.0), centred, [1.0, 3.0], {"val": [12.0]}, has_state=True
    )
    assert fit(problem, steps=1).history["val_loss"][-1] == 10


def test_the_diagnostics_see_the_training_loss_and_evaluate_does_not(fit):
    problem = sg.Problem(
        lambda key: 1.0,
        lambda p, x, training: (5 if training else 1) * jnp.mean(x * p**2),
        [1.0, 1.0],
        {"val": [1.0]},
        lambda p, x, training: {"loss": float(training)},
    )
    assert not fit(problem, steps=1).history["val_loss"].any()
    assert sg.diagnostics.sharpness(problem).value == pytest.approx(10)
    assert sg.diagnostics.gradient_noise(problem).squared_norm == pytest.approx(100)
    assert sg.diagnostics.range_test(problem).initial_loss == 5


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"loss": lambda p, x, key: p}, "takes a key"),
        (
            {"loss": lambda p, s, x: (p, s), "init": lambda key: (1.0, 0.0), "has_state": True},
            "has state",
        ),
    ],
)
def test_a_loss_that_cannot_stop_training_is_refused(fit, fields, reason):
    problem = sg.Problem(
        **{"init": lambda key: 1.0, "data": [1.0], "eval_data": {"val": [1.0]}} | fields
    )
    with pytest.raises(TypeError, match=f"{reason}.*`training`.*evaluate"):
        fit(problem, steps=1)
    assert fit(dataclasses.replace(problem, eval_data={}), steps=1).params == 0.5


def test_a_swept_penalty_needs_training():
    problem = sg.Problem(lambda key: 1.0, lambda p, x, l2=0.0: l2 * p**2, [1.0], {"val": [1.0]})
    with pytest.raises(TypeError, match="takes l2, which is swept"):
        sg.sweep(problem, sg.grid(sg.sgd, learning_rate=0.1, l2=[0.0, 0.1]), seeds=1, steps=1)
    assert sg.sweep(problem, sg.grid(sg.sgd, learning_rate=0.1), seeds=1, steps=1).params(0, 0) == 1
