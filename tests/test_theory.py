"""The closed forms against their published values, and against runs of `train`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsgd as sg
from jaxsgd import theory

OPTIMIZERS = {
    "gd": sg.sgd,
    "heavy_ball": lambda rate: sg.sgd(rate, momentum=0.9),
    "nesterov": sg.nag,
    "averaged": sg.momentum,
}


@pytest.mark.parametrize(
    ("momentum", "curvature", "noise", "batch_size", "floor"),
    [(0.0, 1.0, 1.0, 1, 0.052632), (0.9, 1.0, 1.0, 1, 0.513514), (0.5, 4.0, 3.0, 4, 0.021635)],
)
def test_noise_floor(momentum, curvature, noise, batch_size, floor):
    options = {"curvature": curvature, "noise": noise, "batch_size": batch_size}
    assert theory.noise_floor(0.1, momentum=momentum, **options) == pytest.approx(floor, abs=1e-6)
    copies = 20_000  # Each coordinate is an independent run, whose θ ends Gaussian.
    problem = sg.problems.quadratic(np.full(copies, curvature), noise=noise)
    run = sg.train(problem, sg.sgd(0.1, momentum), steps=150, batch_size=batch_size)
    assert np.mean(run.params**2) == pytest.approx(floor, rel=4 * math.sqrt(2 / copies))


@pytest.mark.parametrize(
    ("sampling", "record_every", "order"),
    [("replacement", 11, 1), ("reshuffle", 11, 2), ("reshuffle", 10, 3)],
    ids=["replacement", "reshuffled", "epoch ends"],
)
def test_order_of_the_floor(x64, sampling, record_every, order):
    minima, rates, seeds = np.linspace(-1, 1, 10), np.array([0.0025, 0.01]), 64
    problem = sg.problems.finite_sum(minima)

    def floor(rate, seed):
        options = {"sampling": sampling, "record_every": record_every, "seed": seed}
        run = sg.train(problem, sg.sgd(rate), steps=11_000, batch_size=1, **options)
        return run.history["full_squared_distance"][-700:].mean()  # Each phase equally often.

    floors = np.array(jax.vmap(jax.vmap(floor, (None, 0)), (0, None))(rates, jnp.arange(seeds)))
    means, errors = floors.mean(axis=1), floors.std(axis=1, ddof=1) / math.sqrt(seeds)
    measured = math.log(means[1] / means[0], 4)
    error = np.hypot(*(errors / means)) / math.log(4)
    # The order is a limit: at these rates the next term moves it by up to about ηn / 2.
    assert measured == pytest.approx(order, abs=4 * error + 0.05)
    assert error < 0.05


@pytest.mark.parametrize(
    ("method", "limit"), list(zip(OPTIMIZERS, [2, 3.8, 3.8 / 2.8, 38], strict=True))
)
def test_stability_limits(method, limit):
    assert theory.stability_limit(method, 0.9) == pytest.approx(limit)
    problem = sg.problems.quadratic(4.0)
    below, above = (
        sg.train(problem, OPTIMIZERS[method](factor * limit / 4), steps=2000)
        for factor in (0.99, 1.01)
    )
    assert abs(below.params) < 1e-6
    assert above.diverged


@pytest.mark.parametrize(("method", "steps"), [("gd", 691), ("heavy_ball", 93)])
def test_acceleration(x64, method, steps):
    rate, momentum, _ = theory.optimal_tuning(method, 1, 100)
    run = sg.train(sg.problems.quadratic([1, 100]), sg.sgd(rate, momentum), steps=800)
    assert np.argmax(run.history["full_squared_distance"] / 2 <= 1e-12) == steps


@pytest.mark.parametrize(
    ("schedule", "rates", "stall"),
    [
        (sg.schedules.exponential(0.1), 0.1 * 0.95 ** np.arange(1000), 0.128251),
        (sg.schedules.step_decay(0.1, 10), 0.1 * 0.1 ** (np.arange(1000) // 10), 0.311853),
    ],
    ids=["exponential", "step"],
)
def test_summable_schedules_stall(x64, schedule, rates, stall):
    run = sg.train(sg.problems.quadratic(), sg.sgd(schedule), steps=5000)
    assert float(run.params) == pytest.approx(stall, abs=1e-6)
    assert theory.descent_path(rates)[-1] == pytest.approx(stall, abs=1e-6)


@pytest.mark.parametrize("rows", [2, 6, 13])
def test_reshuffled_variance_against_a_count_of_every_batch(rows):
    sizes = np.arange(1, 3 * rows)
    expected = []
    for size in sizes:
        epochs = np.arange(rows * size).reshape(rows, size) // rows
        counts = np.concatenate([np.unique(batch, return_counts=True)[1] for batch in epochs])
        expected.append((counts * (rows - counts)).sum() / (rows - 1) / size**2 / rows)
    assert theory.reshuffled_variance(1, sizes, rows) == pytest.approx(expected)


def test_broadcasting_and_edges():
    floors = theory.noise_floor(np.array([[0.1], [2.0], [4.0]]), momentum=[0, 0.9])
    assert np.isinf(floors).tolist() == [[False, False], [True, False], [True, True]]
    assert theory.stability_limit("gd", [0, 0.9]).tolist() == [2, 2]
    assert theory.descent_path([0.5, 0.5], [1, 2]).tolist() == [[1, 0.5, 0.25], [1, 0, 0]]
    assert theory.batch_variance(1, 1, rows=1) == theory.reshuffled_variance(1, 1, 1) == 0


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (theory.stability_limit, ("adam",), "method must be one of"),
        (theory.stability_limit, ("averaged", 1.0), "momentum must be"),
        (theory.batch_variance, (1, 5, 4), "distinct rows"),
        (theory.noise_floor, (-0.1,), "learning_rate must be above 0"),
        (theory.optimal_tuning, ("gd", 2, 1), "Swap"),
    ],
)
def test_bad_input(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
