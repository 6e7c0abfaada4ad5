import dataclasses

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.collections import FillBetweenPolyCollection, LineCollection
from numpy.testing import assert_allclose

import jaxsgd as sg
from jaxsgd.plot import curves, styles


@pytest.fixture(scope="module")
def run():
    return sg.train(sg.problems.quadratic(1.0), sg.sgd(0.5), steps=3, record_every=1)


def recorded(run, values, diverged=False):
    """The run with other losses: one row, or a row for each seed."""
    values = np.array(values, float)
    history = {"step": np.broadcast_to(np.arange(4), values.shape), "train_loss": values}
    return dataclasses.replace(run, history=history, diverged=np.array(diverged))


def bundles(ax):
    return [x.get_segments() for x in ax.collections if isinstance(x, LineCollection)]


def test_the_median_and_the_band_are_those_of_the_best_configuration(result, line):
    ax = curves(result, "full_loss")
    best = result.sel(optimizer="sgd").best("full_loss").config
    values = result.history.full_loss.sel(config=best).values
    assert_allclose(line(ax, "sgd"), [result.history.step, np.median(values, axis=0)], rtol=1e-6)
    band = next(x for x in ax.collections if isinstance(x, FillBetweenPolyCollection))
    x, y = band.get_paths()[0].vertices.T
    assert_allclose(np.unique(y[x == 60]), np.quantile(values[:, -1], [0.1, 0.9]), rtol=1e-6)
    assert ax.get_yscale() == "log"
    assert 0 < ax.get_ylim()[0] < y.min()
    assert ax.get_ylim()[1] < 3 * values.max()


def test_names_appear_as_typed_and_diverged_runs_are_counted(result, legend):
    ax = curves(result, "full_loss")
    _, awkward, doomed, cross = legend(ax)
    assert awkward.startswith("_a $b$ <c> learning_rate=")
    assert not any(text.get_parse_math() for text in ax.get_legend().get_texts())
    assert doomed.endswith("10 of 10 runs diverged")
    assert cross == "divergence"
    assert ax.lines[0].get_color() == styles(["sgd"])["sgd"].color


def test_all_configurations_and_all_diverged_runs_share_a_few_collections(result):
    ax = curves(result, "full_loss", configs="all")
    diverged = (result.status == "diverged").values
    assert sum(map(len, bundles(ax))) == (~diverged.all(axis=1)).sum() + diverged.sum()
    assert len(ax.get_children()) < 30
    assert ax.get_ylim()[1] < 1e3


def test_a_huge_sweep_is_thinned_and_says_so(legend):
    space = sg.grid(sg.sgd, learning_rate=np.linspace(0.01, 1.9, 20_000))
    huge = sg.sweep(sg.problems.quadratic(1.0), space, seeds=1, steps=4)
    ax = curves(huge, "full_loss", configs="all")
    assert list(map(len, bundles(ax))) == [1000]
    assert legend(ax)[0].endswith("(thinned to 1,000 lines)")


def test_a_diverged_seed_is_drawn_apart_from_the_median(run, line):
    seeds = [[4, 3, 2, 1], [4, 3, 2, 2], [4, 3, 1e30, np.nan]]
    ax = curves(recorded(run, seeds, [False, False, True]))
    assert_allclose(line(ax, "run")[1], [4, 3, 2, 1.5])
    ((x,), (y,)) = line(ax, "x")
    assert 1 < x < 2
    assert y == ax.get_ylim()[1] < 5


def test_a_run_that_only_diverges_still_has_a_scale(run, legend):
    ax = curves({"wild": recorded(run, [1, 10, 1e30, np.inf], True)})
    assert ax.get_ylim()[0] < 1 < 10 < ax.get_ylim()[1] < 1e4
    assert legend(ax)[0] == "wild diverged"
    assert np.isfinite(curves(recorded(run, [np.nan] * 4, True)).get_ylim()).all()


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([1, 1e-3, 1e-9, 0], "symlog"),
        ([1, 0.5, 0.1, 0], "linear"),
        ([1, -1, -50, -900], "linear"),
        ([0, 0, 0, 0], "linear"),
        ([0.9, 0.5, 0.4, 0.3], "linear"),
        ([0.9, 0.5, 0.1, 0.02], "log"),
        ([1e300, 1, 1e-100, 1e-300], "log"),
    ],
)
def test_the_scale_suits_the_values(run, values, scale):
    ax = curves(recorded(run, values))
    low, high = ax.get_ylim()
    assert ax.get_yscale() == scale
    assert low < (1e-100 if 0 < min(values) < 1e-100 else min(values))
    assert high > min(max(values), 1e100)


def test_a_forced_log_scale_sends_what_is_not_positive_below_the_view(run, line):
    ax = curves(recorded(run, [1, 0.1, 0, -1]), yscale="log")
    assert (line(ax, "run")[1, 2:] > 0).all()
    assert (line(ax, "run")[1, 2:] < ax.get_ylim()[0]).all()


def test_batch_sizes_share_an_axis_of_examples_without_gaps(line):
    spaces = {f"m={m}": sg.grid(sg.sgd, learning_rate=0.1, batch_size=m) for m in (None, 10)}
    result = sg.sweep(sg.problems.study_hours("complex"), spaces, seeds=2, epochs=3)
    assert result.history.full_loss.isnull().any()
    examples = curves(result, "full_loss", x="examples")
    epochs = curves(result, "full_loss", x="epochs", rows=100, configs="all")
    for name in spaces:
        assert_allclose(line(examples, name)[0], [0, 100, 200, 300])
        assert_allclose(line(epochs, name)[0], [0, 1, 2, 3])
        assert np.isfinite(line(examples, name)).all()


def test_runs_from_vmap_are_seeds(bowl, line):
    runs = jax.vmap(lambda seed: sg.train(bowl, sg.sgd(0.05), steps=4, seed=seed))(jnp.arange(3))
    median = np.median(runs.history["full_loss"], axis=0)
    assert_allclose(line(curves(runs, "full_loss"), "run")[1], median)


def test_given_axes_are_used(run):
    figure, (left, right) = plt.subplots(1, 2, layout="constrained")
    assert curves(run, ax=right) is right
    assert plt.get_fignums() == [figure.number]
    assert not left.lines


def test_many_long_names_fit(run, legend):
    names = [f"a rather long name for optimizer number {index}" for index in range(24)]
    assert legend(curves(dict.fromkeys(names, run))) == names


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "val_loss"}, "'val_loss' was not recorded; the records are .*full_loss"),
        ({"metric": "path", "by": "full_loss"}, r"array of shape \(2,\)"),
        ({"metric": "path"}, r"array of shape \(2,\)"),
        ({"x": "time"}, "x must be one of"),
        ({"rows": 10}, "go together"),
        ({"configs": "some"}, '"best" or "all"'),
        ({"band": 80}, "share from 0 to 1"),
        ({"yscale": "ln"}, "scale must be one of"),
    ],
)
def test_mistakes_are_explained_before_a_figure_is_made(result, options, message):
    with pytest.raises(ValueError, match=message):
        curves(result, **options)
    assert not plt.get_fignums()


def test_other_things_than_runs_are_refused(run):
    for wrong in ([run], {}, {"a": run.history}):
        with pytest.raises(TypeError, match=r"Pass .*Run"):
            curves(wrong)
    with pytest.raises(ValueError, match="no batch size"):
        curves(run, x="examples")


def test_pruned_configurations_end_where_they_were_pruned(bowl, line):
    space = sg.grid(sg.sgd, learning_rate=np.geomspace(1e-4, 0.1, 8))
    halving = sg.Halving("full_loss", rungs=1)
    result = sg.sweep(bowl, space, seeds=2, steps=16, record_every=1, halving=halving)
    ax = curves(result, "full_loss", configs="all")
    assert sorted(median[-1, 0] for median in bundles(ax)[0]) == [4] * 6 + [16] * 2
    assert np.isfinite(line(ax, result.optimizers[0])).all()
    assert np.isfinite(sg.plot.sensitivity(result, "full_loss").lines[0].get_ydata()).sum() == 2
