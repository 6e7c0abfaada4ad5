"""Scores, rankings, selections and tables, above all when runs go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import jaxsgd as sg
from jaxsgd.plot.records import Reader

from .made_up import made_up


def test_nan_never_wins():
    result = made_up(val_loss=[[0.5], [nan], [0.1]])
    assert result.best("val_loss").config == 2
    assert result.summary("val_loss").index.tolist() == [2, 0, 1]


def test_all_diverged_is_an_error():
    result = made_up(val_loss=[[nan], [1.0]], status={...: "diverged"})
    for method in (result.best, result.compare):
        with pytest.raises(ValueError, match=r"2 diverged.*smaller learning rates"):
            method("val_loss")


def test_one_diverged_seed_of_four_ranks_behind_every_sound_configuration():
    problem = sg.Problem(
        init=lambda key: jax.random.uniform(key, minval=1, maxval=2),
        loss=lambda x, batch: x**4 / 4,
    )
    # Descent on x**4 / 4 blows up from any x with rate * x**2 > 2.
    starts = sg.sweep(problem, sg.grid(sg.sgd, learning_rate=0.0), seeds=4, steps=30)
    squares = np.sort([starts.params(0, seed) ** 2 for seed in range(4)])
    space = sg.grid(sg.sgd, learning_rate=[2 / squares[-2:].mean(), 1e-4, 1e-3])
    result = sg.sweep(problem, space, seeds=4, steps=30)
    summary = result.summary("train_loss")
    assert summary.index.tolist() == [2, 1, 0]
    assert summary["diverged"].tolist() == [0, 0, 1]
    assert summary["train_loss"][0] == inf == result.scores("train_loss").mean("seed")[0]
    assert result.best("train_loss").config == 2


def test_a_finite_blow_up_is_no_result_whatever_its_accuracy():
    problem = sg.Problem(
        init=lambda key: 1.0,
        loss=lambda x, batch: x**2,
        eval_data={"val": np.zeros(1)},
        evaluate=lambda x, batch: {"loss": x**2, "accuracy": jnp.where(x**2 > 2, 0.92, 0.5)},
    )
    blow_up = (1 + 9e16 ** (1 / 40)) / 2
    result = sg.sweep(problem, sg.grid(sg.sgd, learning_rate=[0.1, blow_up]), seeds=1, steps=20)
    last = result.history.isel(config=1, seed=0, step=-1)
    assert_allclose([last.val_loss, last.val_accuracy], [9e16, 0.92], rtol=1e-4)
    assert result.status.values.tolist() == [["ok"], ["diverged"]]
    assert result.best("val_accuracy").config == 0
    assert result.scores("val_accuracy")[1, 0] == -inf
    assert result.steps_to("val_accuracy", 0.9)[1, 0] == inf


def test_best_knows_the_direction_or_asks():
    result = made_up(val_accuracy=[[0.25], [0.75]], val_score=[[0.25], [0.75]])
    assert (result.best("val_accuracy").config, result.best("val_accuracy").score) == (1, 0.75)
    assert result.best("val_score", mode="min").config == 0
    assert result.summary("val_score", mode="max")["val_score"].tolist() == [0.75, 0.25]
    with pytest.raises(ValueError, match="lower or higher"):
        result.best("val_score")
    with pytest.raises(ValueError, match="choose from"):
        result.best("val_los")


def test_the_best_record_can_be_scored():
    result = made_up(val_loss=[[[3, 1, 4]], [[3, nan, 2]]])
    assert result.best("val_loss").config == 1
    assert_array_equal(result.scores("val_loss", at="best"), [[1], [2]])
    with pytest.raises(ValueError, match='"last" or "best"'):
        result.best("val_loss", at="first")


def test_summary_puts_unfinished_between_finished_and_diverged():
    status = {(0, 0): "diverged", (0, 1): "pending", 1: "pruned", 2: "pending"}
    summary = made_up(val_loss=[[0, 0], [0, 0], [0, 0], [5, 7]], status=status).summary("val_loss")
    assert summary.index.tolist() == [3, 1, 2, 0]
    assert_array_equal(summary["val_loss"], [6, nan, nan, inf])
    assert summary["val_loss_std"][3] == pytest.approx(2**0.5)


def test_never_is_censored():
    early, late, never = [3, 1, 2], [3, 2, 1], [3, 2, 2]
    curves = [[early, never, never], [early, late, never], [early, early, early]]
    result = made_up(val_loss=curves, status={(2, 0): "diverged"})
    assert_array_equal(
        result.steps_to("val_loss", 1), [[10, inf, inf], [10, 20, inf], [inf, 10, 10]]
    )
    summary = result.steps_summary("val_loss", 1)
    assert summary.index.tolist() == [2, 1, 0]
    assert_array_equal(summary["median_steps"], [10, 20, inf])
    assert_allclose(summary["reached"], [2 / 3, 2 / 3, 1 / 3])


def test_steps_to_a_maximized_target_and_unfinished_runs():
    curves = [[[0.1, 0.9]], [[0.1, nan]], [[0.1, nan]]]
    result = made_up(val_accuracy=curves, status={1: "pruned", 2: "pending"})
    assert_array_equal(result.steps_to("val_accuracy", np.float64(0.9)), [[10], [inf], [nan]])
    with pytest.raises(ValueError, match="finite"):
        result.steps_to("val_accuracy", nan)


@pytest.mark.parametrize("given", [float, np.float32])
@pytest.mark.parametrize("asked", [float, np.float32, jnp.float32])
def test_sel_survives_a_float32_round_trip(given, asked):
    space = sg.grid(sg.sgd, learning_rate=np.array([0.01, 0.1, 0.3], given))
    result = made_up({"sgd": space}, val_loss=np.zeros((3, 1)))
    assert result.sel(learning_rate=asked(0.1)).configs.tolist() == [1]
    assert result.sel(learning_rate=[asked(0.3), asked(0.01)]).configs.tolist() == [0, 2]
    assert result.sel(learning_rate=slice(asked(0.1), asked(0.3))).configs.tolist() == [1, 2]


def test_sel_across_spaces():
    spaces = {
        "a": sg.grid(sg.sgd, learning_rate=0.1, momentum=[None, 0.9]),
        "b": sg.grid(sg.sgd, learning_rate=np.float32(0.1), hidden=[(8,), (8, 8)]),
    }
    result = made_up(spaces, val_loss=np.arange(8).reshape(4, 2))
    assert result.sel(learning_rate=0.1).configs.tolist() == [0, 1, 2, 3]
    assert result.sel(optimizer="a", momentum=None).configs.tolist() == [0]
    assert result.sel(hidden=(8, 8), seed=1).scores("val_loss").item() == 7
    for wanted in ({"momentum": 0.8}, {"momentum": "high"}, {"seed": [0, 2]}, {"optimizer": 1}):
        with pytest.raises(KeyError, match="is never"):
            result.sel(**wanted)
    with pytest.raises(KeyError, match="no configuration has all of"):
        result.sel(optimizer="b", momentum=0.9)
    with pytest.raises(KeyError, match="cannot select by 'rate'"):
        result.sel(rate=0.1)
    with pytest.raises(TypeError, match="numeric axis"):
        result.sel(optimizer=slice("a", "b"))


def test_pivot_infers_and_sorts_its_axes():
    space = sg.grid(sg.sgd, learning_rate=[1.0, 0.1], momentum=[0.9, 0.0, 0.5], nesterov=True)
    values = np.arange(6)[:, None] + [-1, 1]
    result = made_up({"sgd": space}, val_accuracy=values, status={(0, 1): "diverged", 1: "pruned"})
    table = result.pivot("val_accuracy")
    assert (table.name, table.dims) == ("val_accuracy", ("learning_rate", "momentum"))
    assert table.learning_rate.values.tolist() == [0.1, 1.0]
    assert table.momentum.values.tolist() == [0.0, 0.5, 0.9]
    assert_array_equal(table, [[4, 5, 3], [nan, 2, -inf]])
    assert result.pivot("val_accuracy", "momentum").equals(table.T)
    assert result.pivot("val_accuracy", columns="learning_rate").equals(table.T)


def test_pivot_does_not_hide_a_third_axis():
    space = sg.grid(sg.sgd, learning_rate=[0.1, 1.0], momentum=[0.0, 0.9])
    result = made_up({"a": space, "b": space}, val_loss=np.arange(8, 0, -1)[:, None])
    with pytest.raises(ValueError, match="Name the rows"):
        result.pivot("val_loss")
    with pytest.raises(ValueError, match=r"\['momentum'\] also vary"):
        result.pivot("val_loss", "optimizer", "learning_rate")
    with pytest.raises(ValueError, match="two different axes"):
        result.pivot("val_loss", "momentum", "momentum")
    with pytest.raises(KeyError, match="cannot pivot on 'rate'"):
        result.pivot("val_loss", "rate", "momentum")
    tuned = result.pivot("val_loss", "optimizer", "learning_rate", tune=True)
    assert_array_equal(tuned, [[7, 5], [3, 1]])


def test_pivot_refuses_a_large_sample():
    space = sg.sample(sg.sgd, 4096, learning_rate=sg.uniform(0, 1), momentum=sg.uniform(0, 1))
    with pytest.raises(ValueError, match="pivot is for grids"):
        made_up({"sgd": space}, val_loss=np.zeros((4096, 1))).pivot("val_loss")


def test_html_escapes_the_users_text():
    space = sg.grid(sg.sgd, **{"<i>": ["<script>", "<u>"]})
    result = made_up({"<b>": space, "plain": 1}, **{"<em>_loss": [[1, 2], [3, 4], [nan, 6]]})
    for page in (result._repr_html_(), result.compare("<em>_loss")._repr_html_()):
        assert "<table" in page
        for tag in ("b", "i", "script", "em"):
            assert f"<{tag}>" not in page
            assert f"&lt;{tag}&gt;" in page


def test_a_quarter_of_a_million_configurations():
    axis = np.linspace(0.001, 0.999, 500)
    spaces = {"a": sg.grid(sg.sgd, learning_rate=axis, momentum=axis), "b": 1}
    bowl = 1 + np.add.outer((axis - axis[100]) ** 2, (axis - axis[300]) ** 2)
    result = made_up(spaces, val_loss=np.append(bowl, 3)[:, None] + [0, 0])
    assert result.best("val_loss").config == result.summary("val_loss").index[0] == 100 * 500 + 300
    assert result.compare("val_loss").winner == "a"
    assert_allclose(result.sel(optimizer="a").pivot("val_loss"), bowl, rtol=1e-6)
    assert len(result.sel(momentum=axis[::2]).configs) == 125_000
    assert result._repr_html_().count("<tr") < 25


def test_a_hundred_thousand_seeds():
    noise = np.random.default_rng(0).normal(size=(2, 100_000))
    result = made_up({"a": 1, "b": 1}, val_loss=noise + np.array([[0.1], [0]]))
    half = result.sel(seed=range(0, 100_000, 2))
    assert half.summary()["ok"].tolist() == [50_000, 50_000]
    assert half.compare("val_loss").winner == "b"


def test_pivot_on_axes_that_are_not_numbers():
    space = sg.grid(sg.sgd, hidden=[(8, 8), (4,)], momentum=[None, 0.9])
    table = made_up({"sgd": space}, val_loss=np.arange(4)[:, None]).pivot("val_loss")
    assert table.hidden.values.tolist() == [(8, 8), (4,)]
    assert_array_equal(table.momentum, [0.9, nan])
    assert_array_equal(table.transpose("hidden", "momentum"), [[1, 0], [3, 2]])


def test_a_store_that_has_grown_is_ranked_on_the_shared_seeds(bowl, tmp_path):
    for rates, seeds in (([0.01, 0.1], 2), ([0.001], 3)):
        sg.sweep(bowl, sg.grid(sg.sgd, learning_rate=rates), seeds=seeds, steps=9, store=tmp_path)
    result = sg.load(tmp_path)
    best = result.best("train_loss")
    assert (best.hyperparams, best.score) == ({"learning_rate": 0.1}, pytest.approx(0.9**16 / 2))
    assert result.summary("train_loss").index[0] == best.config
    assert result.steps_summary("train_loss", 0.1).index[0] == best.config
    assert result.compare("train_loss")["sgd"].config == best.config
    assert result.pivot("train_loss", "optimizer", "learning_rate").min() == best.score
    assert "0.1" in Reader(result, "train_loss").read(np.arange(3), "train_loss").notes[0]


def test_an_unshared_seed_cannot_help_a_configuration_but_can_sink_it():
    losses = [[2, 2, 0], [1.5, 1.5, nan], [1, 1, 1]]
    status = {(1, 2): "pending", (2, 2): "diverged"}
    result = made_up({"a": 1, "b": 2}, val_loss=losses, status=status)
    assert (result.best("val_loss").config, result.best("val_loss").score) == (1, 1.5)
    comparison = result.compare("val_loss")
    assert (comparison.entries[0].config, comparison.seeds, comparison.winner) == (1, 2, None)
    apart = made_up(val_loss=[[1, 1], [2, 2]], status={(0, 0): "pending", (1, 1): "pending"})
    with pytest.raises(ValueError, match="Finish the sweep"):
        apart.best("val_loss")
