import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsgd as sg
from jaxsgd.problems.networks import forward
from jaxsgd.training.sampling import Sampler


def scripted(losses):
    """A problem whose loss at each step is given, and whose parameter counts the steps."""
    table = jnp.asarray(losses, float)
    loss = lambda p, value: value - p + jax.lax.stop_gradient(p)  # noqa: E731
    return sg.Problem(lambda key: 0.0, loss, lambda key, step: table[step])


@pytest.mark.parametrize("every", [1, 200])
@pytest.mark.parametrize(
    ("losses", "diverged"),
    [
        ([2.0] * 100 + [9e16] * 100, True),
        ([2.0] * 100 + [9e16, 0, 0, 0] * 25, True),
        ([2.0] * 199 + [np.nan], True),
        ([2.0] * 180 + [1e30] + [1.0] * 19, False),
        ([2.0] * 100 + [1e30, np.inf] + [1.0] * 98, False),
        ([1e9] * 200, False),
        ([0.0] + [5.0] * 199, False),
        (-np.geomspace(1, 1e9, 200), False),
    ],
)
def test_a_blow_up_is_divergence_and_a_spike_is_not(losses, diverged, every):
    run = sg.train(scripted(losses), sg.sgd(1.0), steps=200, record_every=every)
    assert run.diverged == diverged


def test_parameters_that_are_not_finite_are_divergence():
    problem = sg.Problem(lambda key: 0.0, lambda p, batch: jnp.sqrt(jnp.abs(p)))
    assert sg.train(problem, sg.sgd(0.1), steps=1).diverged


@pytest.mark.parametrize("batch_size", [None, 1, 32])
def test_the_last_update_is_judged_too(batch_size):
    problem = sg.Problem(lambda key: 0.0, lambda p, y: jnp.mean((p - y) ** 2), np.arange(1.0, 50))
    assert sg.train(problem, sg.sgd(1e6), steps=1, batch_size=batch_size).diverged


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_short_run_recovers_from_a_spike(batch_size):
    problem = sg.Problem(lambda key: 0.0, lambda p, y: jnp.mean((p - y) ** 2), [1.0, 1.1, 0.9])
    optimizer = sg.sgd(lambda step: jnp.where(step < 5, 100.0, 0.5))
    run = sg.train(problem, optimizer, steps=10, batch_size=batch_size, record_every=1)
    assert run.history["train_loss"].max() > 1e20
    assert not run.diverged


@pytest.mark.parametrize(("value", "diverged"), [(np.inf, False), (np.nan, True)])
def test_nan_in_the_state_is_divergence(value, diverged):
    problem = sg.Problem(lambda key: (0.0, 0.0), lambda p, s, batch: (p, s + value), has_state=True)
    assert sg.train(problem, sg.sgd(0.1), steps=2).diverged == diverged


def test_a_run_that_stops_before_its_first_step_reports_its_true_loss(logistic):
    run = sg.train(logistic, sg.sgd(0.1), steps=50, stop=sg.Stop("val_loss", target=99))
    assert run.stopped_at == 0
    np.testing.assert_allclose(
        run.history["train_loss"], logistic.loss(run.params, logistic.data), 1e-6
    )


def test_one_easy_first_row_does_not_condemn_a_run():
    targets = np.r_[0.0, np.random.default_rng(0).normal(size=99) * 1e5]
    problem = sg.Problem(lambda key: 0.0, lambda p, y: jnp.mean((p - y) ** 2), targets)
    assert not sg.train(problem, sg.sgd(0.01), epochs=5, batch_size=1, sampling="fixed").diverged


def test_a_run_stops_at_its_target_and_stands_still(bowl):
    stop = sg.Stop("train_loss", target=1e-3)
    for train in (lambda f: f, jax.jit):
        run = train(lambda rate: sg.train(bowl, sg.sgd(rate), steps=100, stop=stop))(0.5)
        assert (run.stopped_at, run.params) == (6, 0.5**6)
        np.testing.assert_array_equal(run.history["train_loss"][6:], [0.5**11] * 95)


def test_a_run_stops_on_a_plateau():
    problem = scripted([5, 4, 3, 2.95, 3.5, 2.92, 1, 1, 1, 1])
    stop = sg.Stop("train_loss", patience=3, min_delta=0.1)
    run = sg.train(problem, sg.sgd(1.0), steps=10, stop=stop)
    assert (run.stopped_at, run.params) == (6, 6)
    assert sg.train(problem, sg.sgd(1.0), steps=5, stop=stop).stopped_at == -1


@pytest.mark.parametrize(("metric", "step"), [("val_loss", 3), ("val_accuracy", 5)])
def test_the_best_parameters_are_kept(metric, step):
    problem = sg.Problem(
        init=lambda key: 0.0,
        loss=lambda p, batch: -p,
        eval_data={"val": [0.0]},
        evaluate=lambda p, batch: {"loss": (p - 3) ** 2, "accuracy": jnp.sqrt(9 - (p - 5) ** 2)},
    )
    best = sg.train(problem, sg.sgd(1.0), steps=10, keep_best=metric).best
    assert (best.step, best.params) == (step, step)


def test_a_stop_needs_a_rule():
    with pytest.raises(ValueError, match="target, a patience"):
        sg.Stop("val_loss")


@pytest.mark.parametrize(
    ("start", "rate", "steps"), [(1e-4, 2.2, 66), (1e-4, 3.0, 17), (1e-9, 2.01, 1000)]
)
def test_geometric_growth_is_divergence_however_small_the_loss(fit, start, rate, steps):
    problem = sg.Problem(lambda key: start, lambda p, batch: p**2 / 2)
    found = fit(problem, sg.sgd, {"learning_rate": rate}, steps=steps)
    assert found.history["train_loss"][-1] < 1000
    assert found.diverged


@pytest.mark.parametrize(
    ("start", "spread", "steps"),
    [*itertools.product([0.0, 1e-6], [1.0], [8, 17, 300]), (0.0, 1e4, 300)],
)
def test_a_rise_to_a_noise_floor_is_not_divergence(start, spread, steps):
    def loss(p, noise):
        return p**2 / 2 + noise * (p - jax.lax.stop_gradient(p))

    problem = sg.Problem(lambda key: start, loss, lambda key, step: spread * jax.random.normal(key))
    space = sg.grid(sg.sgd, learning_rate=[1e-4, 0.01, 0.5])
    assert (sg.sweep(problem, space, seeds=200, steps=steps).status == "ok").all()


def test_rows_that_the_first_batch_missed_do_not_condemn_a_run(fit):
    targets = np.r_[np.full(100, 1e-3), np.full(100, 1e3)]
    problem = sg.Problem(lambda key: 0.0, lambda p, y: jnp.mean((p - y) ** 2), targets)
    options = {"epochs": 1, "batch_size": 20, "sampling": "fixed"}
    assert not fit(problem, sg.sgd, {"learning_rate": 1e-3}, **options).diverged


def test_divergence_is_judged_on_batches_like_those_of_training(fit):
    """Every fourth row is masked, so evenly spaced ones would give 0/0."""
    rows = np.ones(1024), np.arange(1024) % 4 > 0
    loss = lambda p, x: jnp.sum(x[1] * (p - x[0]) ** 2) / x[1].sum()  # noqa: E731
    for sampling in ("fixed", "reshuffle"):
        assert not fit(
            sg.Problem(lambda key: 0.0, loss, rows), steps=5, batch_size=16, sampling=sampling
        ).diverged


@pytest.mark.parametrize("steps", [3, 100])
def test_a_run_that_can_take_no_step_has_diverged(steps):
    problem = sg.Problem(lambda key: 0.0, lambda p, batch: jnp.sqrt(p * p))
    options = {"steps": steps, "compute_dtype": "float16"}
    assert sg.train(problem, sg.sgd(0.1), **options).diverged
    assert (
        sg.sweep(problem, sg.grid(sg.sgd, learning_rate=0.1), seeds=1, **options).status
        == "diverged"
    )
    assert sg.train(problem, optax.apply_if_finite(sg.sgd(0.1), 1000), steps=steps).diverged


def test_a_broken_model_is_never_the_best(fit):
    x = np.random.default_rng(0).normal(size=(400, 4))
    ready = sg.problems.mlp_classifier(x, np.arange(400) % 40 < 3, hidden=8)

    def evaluate(params, batch):  # NaN outputs decide for class 0, which has 92.5% of the rows.
        return {"accuracy": jnp.mean((forward(params, batch[0]) > 0) == batch[1])}

    for problem in (ready, dataclasses.replace(ready, evaluate=evaluate)):
        found = fit(
            problem,
            sg.sgd,
            {"learning_rate": 1e12},
            epochs=3,
            batch_size=32,
            keep_best="val_accuracy",
        )
        assert found.diverged
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found.best))


@pytest.mark.parametrize("data", [None, [1.0, 1.0, 1.0], lambda key, step: 1.0])
def test_the_best_training_loss_is_that_of_the_kept_parameters(fit, data):
    problem = sg.Problem(lambda key: 1.0, lambda p, batch: p**2 / 2, data)

    def jumping():
        return sg.sgd(lambda step: jnp.where(step < 3, 0.5, 30.0))

    assert fit(problem, jumping, {}, steps=5, keep_best="train_loss").best == 0.125
    best = sg.train(problem, jumping(), steps=5, keep_best="train_loss").best
    assert (best.step, best.value) == (3, 0.125**2 / 2)


@pytest.mark.parametrize(
    ("options", "last"),
    [({"epochs": 4}, 32), ({"steps": 113}, 51), ({"steps": 101, "record_every": 10}, 11)],
)
def test_the_last_training_loss_is_never_that_of_a_few_batches(fit, options, last):
    values = np.random.default_rng(0).exponential(size=1000)
    problem = sg.Problem(lambda key: 0.0, lambda p, x: 0 * p + x.mean(), values)
    steps = options.get("steps", 125)
    rows = np.asarray(Sampler(1000, 32, "reshuffle").batches(0, (0, 0), steps))
    found = fit(problem, batch_size=32, **options).history["train_loss"][-1]
    assert found == pytest.approx(values[rows[-last:]].mean(), rel=1e-5)


def test_a_pause_between_records_costs_no_patience():
    problem, optimizer = scripted([1.0] * 60), sg.sgd(1.0)
    options = {"stop": sg.Stop("train_loss", patience=3), "record_every": 7}
    paused = sg.train(problem, optimizer, steps=10, **options)
    assert sg.resume(problem, optimizer, paused, steps=40).stopped_at == 28
    assert sg.train(problem, optimizer, steps=50, **options).stopped_at == 28


@pytest.mark.parametrize("rows", [48, 50, 5])
def test_the_best_training_loss_is_that_of_every_row_in_batches_of_the_usual_size(rows):
    values = np.random.default_rng(0).normal(size=rows)
    problem = sg.Problem(
        lambda key: 3.0, lambda p, x: jnp.sum((p - x.reshape(16)) ** 2) / 16, values
    )
    best = sg.train(problem, sg.sgd(0.1), steps=6, batch_size=16, keep_best="train_loss").best
    assert best.value == pytest.approx(np.mean((float(best.params) - values) ** 2), rel=1e-5)
