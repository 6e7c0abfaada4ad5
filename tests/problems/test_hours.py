import dataclasses

import jax
import numpy as np
import pytest
from scipy.special import expit

import jaxsgd as sg
from jaxsgd.problems import study_hours, study_hours_data

pytestmark = pytest.mark.usefixtures("x64")


def test_worked_example():
    def seen(snapshot):
        return {"loss": snapshot.loss} | {
            kind + name: getattr(snapshot, field)[name]
            for kind, field in {"d": "grads", "": "params"}.items()
            for name in "wb"
        }

    problem = dataclasses.replace(study_hours(), data=([3.0, 3.0, 1.0], [1, 0, 1]))
    options = {"batch_size": 1, "sampling": "fixed", "record_every": 1, "probes": [seen]}
    history = sg.train(problem, sg.sgd(0.5), steps=3, **options).history
    expected = {
        "loss": [0.6931471806, 2.5788897343, 1.2046629520],
        "dw": [-1.5, 2.7724254599, -0.7002069729],
        "db": [-0.5, 0.9241418200, -0.7002069729],
        "w": [0, 0.75, -0.6362127300, -0.2861092435],
        "b": [0, 0.25, -0.2120709100, 0.1380325765],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(history[name][: len(values)], values, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "far", "descent"),
    [("simple", 2.291703, [0.304500, 0.150818]), ("complex", 2.168869, [0.360773, 0.257586])],
)
def test_losses(name, far, descent):
    def losses(start):
        run = sg.train(study_hours(name, start=start), sg.sgd(0.5), steps=49)
        return np.asarray(run.history["full_loss"])

    assert losses((-2, -2))[0] == pytest.approx(far, abs=1e-6)
    assert losses((0, 0))[[10, 49]] == pytest.approx(descent, abs=1e-6)


def test_optimum_of_the_complex_set():
    run = sg.train(study_hours("complex"), sg.sgd(2.0), steps=2000)
    w, b, loss = map(float, (run.params["w"], run.params["b"], run.history["full_loss"][-1]))
    assert (w, b, loss) == pytest.approx((3.862072, 0.113065, 0.239916), abs=1e-6)
    hours, passed = study_hours_data("complex")
    boundary = hours.mean() - b / w * hours.std()
    assert boundary == pytest.approx(5.276, abs=5e-4)
    assert run.history["full_accuracy"][-1] == pytest.approx(np.mean((hours > boundary) == passed))


@pytest.mark.parametrize(("w", "b"), [(0.0, 0.0), (1.5, -0.3), (-800.0, 2.0)])
def test_gradient_is_the_hand_derived_one(w, b):
    problem = study_hours("complex")
    x, y = map(np.asarray, problem.data)
    residual = expit(w * x + b) - y
    grads = jax.grad(problem.loss)({"w": w, "b": b}, problem.data)
    expected = [np.mean(residual * x), residual.mean()]
    np.testing.assert_allclose([grads["w"], grads["b"]], expected, rtol=0, atol=1e-14)


def test_bad_input():
    with pytest.raises(ValueError, match="got 'hard'"):
        study_hours("hard")
    with pytest.raises(ValueError, match="pair"):
        study_hours(start=1.0)
