"""`record_at`, a loss that takes the step or returns metrics, and rows that have weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsgd as sg


def counting(w, batch, step):
    """Its loss is the step, and its metric the square of that."""
    return 0 * w + step, {"square": step**2.0}


COUNTING = sg.Problem(lambda key: 0.0, counting, np.zeros(20), {"val": np.zeros(3)})


def test_listed_records_cover_the_last_epoch_or_two(fit):
    done = fit(COUNTING, steps=50, batch_size=4, record_at=[30, 2.2, 2, 12, 0, 99])
    # Records are at 0, 2, 12, 30 and 50, and an epoch has 5 steps.
    windows = [np.arange(*x) for x in [(0, 1), (0, 2), (5, 12), (25, 30), (45, 50)]]
    assert_allclose(done.history["train_loss"], [x.mean() for x in windows], rtol=1e-6)
    assert_allclose(done.history["train_square"], [np.mean(x**2) for x in windows], rtol=1e-6)
    assert_allclose(done.history["val_square"], np.square([0, 2, 12, 30, 50]))


def test_listed_records_are_the_same_resumed_stored_and_under_jit(logistic, tmp_path):
    options = {"batch_size": 4, "record_at": [1, 10, 30], "keep_best": "val_loss"}
    whole = sg.train(logistic, sg.sgd(2.0), steps=40, **options)
    assert whole.history["step"].tolist() == [0, 1, 10, 30, 40]
    assert whole.best.value == whole.history["val_loss"].min()
    first = sg.train(logistic, sg.sgd(2.0), steps=10, store=tmp_path, **options)
    for other in (
        sg.resume(logistic, sg.sgd(2.0), first, steps=30),
        sg.train(logistic, sg.sgd(2.0), steps=40, store=tmp_path, **options),
        jax.jit(lambda problem: sg.train(problem, sg.sgd(2.0), steps=40, **options))(logistic),
    ):
        for name, values in whole.history.items():
            assert_allclose(other.history[name], values, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"record_at": [0.1, 0.5]}, "list of steps"),
        ({"record_at": 10}, "list of steps"),
        ({"record_at": range(10**9)}, "the limit is 10000"),
        ({"record_at": [1], "record_every": 1}, "not both"),
    ],
)
def test_bad_lists_of_records_are_refused(bowl, options, message):
    with pytest.raises(ValueError, match=message):
        sg.train(bowl, sg.sgd(0.1), steps=10, **options)


def test_a_loss_with_state_returns_metrics_and_a_loader_weights_them_by_rows():
    def loss(w, seen, batch):
        return w**2, seen + 1, {"mean": batch.mean()}

    batches = iter([np.ones(9), np.full(1, 11.0)])
    problem = sg.Problem(lambda key: (1.0, 0), loss, batches, has_state=True)
    run = sg.train(problem, sg.sgd(0.1), steps=2, record_every=2)
    assert (run.history["train_mean"].tolist(), run.state) == ([1, 2], 2)


def test_a_diagnostic_of_a_run_sees_its_step():
    problem = sg.Problem(lambda key: 1.0, lambda w, batch, step: (1 + step) * w**2 / 2)
    run = sg.train(problem, sg.sgd(0.01), steps=6)
    assert run.params == pytest.approx(np.prod(1 - 0.01 * np.arange(1, 7)))
    assert sg.diagnostics.sharpness(problem, run).value == pytest.approx(7)


WEIGHTS = np.array([0, 1, 2, 0, 9, 4, 0.5, 3.5, 0, 0])


def visits(weights):
    """Its parameters count the rows that it has seen, under `sgd(batch_size)`."""
    loss = lambda w, rows: -jnp.mean(rows @ w)  # noqa: E731
    return sg.Problem(lambda key: jnp.zeros(10), loss, np.eye(10), weights=weights)


@pytest.mark.parametrize(("sampling", "slack"), [("reshuffle", 60), ("replacement", 250)])
def test_rows_are_drawn_in_proportion_to_their_weights(fit, sampling, slack):
    done = fit(visits(WEIGHTS), sg.sgd, {"learning_rate": 8.0}, epochs=2000, batch_size=8,
               sampling=sampling)  # fmt: skip
    assert_allclose(done.params, 1000 * WEIGHTS, atol=slack)
    assert not np.asarray(done.params)[WEIGHTS == 0].any()


def test_equal_weights_change_nothing():
    first, second = (
        sg.train(visits(weights), sg.sgd(1.0), steps=3, batch_size=2)
        for weights in (None, [3] * 10)
    )
    assert (first.params == second.params).all()


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1] * 9, "each of the 10 rows"), ([0] * 10, "not all 0"), ([1] * 9 + [-1], "-1.0 in row 9")],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        visits(weights)
