"""The budget curve and the importance of hyperparameters, where their answers are known."""

import matplotlib.pyplot as plt
import numpy as np
from numpy.testing import assert_allclose

import jaxsgd as sg

from .made_up import made_up


def test_the_budget_curve_of_a_sampled_sweep_is_the_median_of_the_best_of_k():
    losses = np.random.default_rng(0).permutation(np.linspace(0, 1, 1000))[:, None] + np.zeros(2)
    result = made_up(val_loss=losses, val_accuracy=1 - losses)
    curve = result.budget_curve("val_loss").loc["sgd"].loc[2:200]
    draws = curve.index.to_numpy() // 2  # Each configuration has two seeds.
    for column, share in {"score": 0.5, "high": 0.9}.items():
        assert_allclose(curve[column], 1 - (1 - share) ** (1 / draws), rtol=0.25, atol=2e-3)
    mirrored = result.budget_curve("val_accuracy").loc["sgd"].loc[2:200]
    assert_allclose(1 - mirrored[["score", "high", "low"]], curve, atol=0.02)


def test_the_trials_of_a_later_round_never_come_first():
    result = made_up(val_loss=[[4], [3], [2], [1]])
    result._run_table.groups[0].rounds = 0, 2
    curve = result.budget_curve("val_loss", band=1).loc["sgd"]
    assert curve.loc[[1.0, 2.0, 3.0, 4.0], ["low", "high"]].values.tolist() == [
        [3, 4],
        [3, 3],
        [1, 2],
        [1, 1],
    ]


def test_importance_follows_the_share_of_the_variance():
    ranges = {"a": sg.log_uniform(1e-6, 1), "b": sg.uniform(0, 1), "idle": sg.uniform(0, 1)}
    space = sg.sample(sg.sgd, 128, **ranges)
    (points,) = space.groups()
    losses = 2 * np.log10(points.floats["a"]) / 6 + points.floats["b"]
    result = made_up({"sgd": space}, val_loss=np.exp(9 * losses)[:, None])
    assert_allclose(result.importance("val_loss").loc["sgd"], [0.8, 0.2, 0], atol=0.1)

    plt.switch_backend("agg")
    bars = sg.plot.importance(result, "val_loss").patches
    assert_allclose([x.get_width() for x in bars], result.importance("val_loss").iloc[0])
    (line,) = sg.plot.budget_curve(result, "val_loss").lines
    assert_allclose(line.get_ydata(), result.budget_curve("val_loss")["score"])
    plt.close("all")
