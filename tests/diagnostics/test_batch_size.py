import numpy as np
import pytest

import jaxsgd as sg
from jaxsgd.diagnostics import critical_batch_size

CURVATURES, NOISE, TARGET = np.geomspace(0.05, 1, 64), 0.1, 0.1
RATES = np.geomspace(0.015, 1.9, 15)


@pytest.fixture(scope="module")
def result():
    """A sweep whose loss crosses 0 after 10 · (1 + 16/m) steps."""
    problem = sg.Problem(
        lambda key, batch_size: 10 * (1 + 16 / batch_size) - 0.5,
        lambda x, batch: x,
        lambda key, step: 0.0,
        {"full": np.zeros(1)},
    )
    space = sg.grid(sg.sgd, learning_rate=[0.5, 1.0], batch_size=[1, 2, 4, 8, 32])
    return sg.sweep(problem, space, seeds=1, steps=100, record_every=1, engine="xla")


def test_a_planted_knee_is_recovered_around_a_censored_size(result):
    report = critical_batch_size(result, "full_loss", 0)
    assert report.steps.tolist() == [100, 90, 50, 30, 15]
    assert report.censored.tolist() == [True] + [False] * 4
    assert report.configs[1:].tolist() == [6, 7, 8, 9]
    assert (report.value, report.min_steps) == pytest.approx((16, 10), rel=0.01)
    assert report.interval[0] < 16 < report.interval[1] < 17
    assert report.to_frame().fit[0] == pytest.approx(170, rel=0.01)
    assert "best learning rate is at an end" in repr(report)


def test_a_knee_beyond_the_sizes_is_not_reported_as_found(result):
    report = critical_batch_size(result.sel(batch_size=[2, 4, 8]), "full_loss", 0)
    assert np.isnan(report.value)
    assert "above 8" in repr(report)


def test_too_little_to_fit(result):
    with pytest.raises(ValueError, match=r"are \[2, 4\], of \[1, 2, 4\]"):
        critical_batch_size(result.sel(batch_size=[1, 2, 4]), "full_loss", 0)
    with pytest.raises(ValueError, match="harder target"):
        critical_batch_size(result, "full_loss", 1e3)


def simulate(rate, batch_size, runs=200):
    """The first steps at which NumPy's own runs on the noisy quadratic meet the target."""
    rng, theta = np.random.default_rng(0), np.ones((runs, len(CURVATURES)))
    first, step = np.full(runs, np.inf), 0
    while np.isinf(first).any():
        step += 1
        theta -= rate * (
            CURVATURES * theta + rng.normal(0, (NOISE / batch_size) ** 0.5, theta.shape)
        )
        first = np.minimum(first, np.where(theta**2 @ CURVATURES / 2 <= TARGET, step, np.inf))
    return first


def test_steps_fall_as_one_over_the_batch_size_and_then_level_off():
    problem = sg.problems.quadratic(CURVATURES, noise=NOISE)
    space = sg.grid(sg.sgd, learning_rate=RATES, batch_size=[1, 2, 32, 1024])
    result = sg.sweep(problem, space, seeds=8, steps=600, record_every=1, engine="xla")
    report = critical_batch_size(result, "full_loss", TARGET)
    for size, config, steps in zip(report.batch_sizes, report.configs, report.steps, strict=True):
        oracle = simulate(result.hyperparams(config)["learning_rate"], size)
        assert abs(steps - oracle.mean()) <= 3 * oracle.std() * np.sqrt(1 / 8 + 1 / 200)

    relative_errors = report.seed_steps.std(axis=1, ddof=1) / np.sqrt(8) / report.steps
    halving = report.steps[0] / report.steps[1]
    assert halving == pytest.approx(2, rel=3 * np.hypot(*relative_errors[:2]))
    exact = (1 - RATES[:, None, None] * CURVATURES) ** (2 * np.arange(50)[:, None]) @ CURVATURES / 2
    assert report.steps[-1] == pytest.approx((exact.min(axis=0) <= TARGET).argmax(), abs=1)
    assert 2 < report.interval[0] < report.value < report.interval[1] < 1024
