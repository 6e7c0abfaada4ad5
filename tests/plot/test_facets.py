"""Lines and panels by condition, the user's colours and labels, and scales that are set later."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_hex
from numpy.testing import assert_allclose

import jaxsgd as sg

RATES, CURVATURES = np.array([0.1, 0.2, 0.4]), [1.0, 2.0, 4.0]


def loss(w, batch, curvature, training):
    return curvature * w**2 / 2


@pytest.fixture(scope="module")
def study():
    problem = sg.Problem(lambda key: 1.0, loss, eval_data={"val": [0.0]})
    spaces = {
        "a": sg.grid(sg.sgd, learning_rate=RATES),
        "b": sg.grid(sg.sgd, learning_rate=RATES / 2),
    }
    return sg.sweep(problem, spaces, conditions={"curvature": CURVATURES}, seeds=2, steps=8)


def named(ax):
    return {x.get_label(): x for x in ax.lines if not x.get_label().startswith("_")}


def best_loss(curvature, rates):
    return curvature * np.abs(1 - curvature * rates).min() ** 16 / 2


def test_each_condition_is_tuned_in_its_own_panel(study):
    axes = sg.plot.curves(study, "val_loss")
    assert [ax.get_title("left") for ax in axes] == [f"curvature = {x:g}" for x in CURVATURES]
    ends = [named(ax)["a"].get_ydata()[-1] for ax in axes]
    assert_allclose(ends, [best_loss(x, RATES) for x in CURVATURES], rtol=1e-3)
    assert len({ax.get_ylim() for ax in axes}) == 1


def test_a_condition_on_the_x_axis_has_no_best(study):
    ax = sg.plot.sensitivity(study, "val_loss", "curvature")
    assert_allclose(named(ax)["b"].get_ydata(), [best_loss(x, RATES / 2) for x in CURVATURES], 1e-3)
    assert "best" not in [text.get_text() for text in ax.get_legend().get_texts()]


def test_a_hue_several_metrics_colours_and_labels(study):
    _, grid = plt.subplots(2, 2)
    labels = {"curvature": "$h", "val_loss": "Loss", "a": "Ours", "learning_rate": "Rate"}
    metrics, options = ["val_loss", "train_loss"], {"colors": {2: "red"}, "labels": labels}
    axes = sg.plot.sensitivity(study, metrics, hue="curvature", ax=grid, **options)
    assert (axes == grid.ravel()).all()
    first = axes[0]
    assert (first.get_title("left"), first.get_xlabel(), first.get_ylabel()) == (
        "Ours",
        "Rate",
        "Loss",
    )
    assert to_hex(named(first)["$h = 2"].get_color()) == "#ff0000"
    assert_allclose(named(first)["$h = 2"].get_ydata(), (1 - 2 * RATES) ** 16, rtol=1e-3)
    first.figure.canvas.draw()


def test_heatmaps_and_comparisons_respect_conditions(study):
    axes = sg.plot.heatmap(study, "val_loss", "curvature", "learning_rate", panels="optimizer")
    assert_allclose(axes[0].lines[0].get_xydata(), [[4, 0.2], [1, 0.4], [2, 0.4]])
    assert len(sg.plot.heatmap(study, "val_loss")) == 3
    overall = study.compare("val_loss")
    assert len(sg.plot.comparison(overall)) == 3
    line = named(sg.plot.profile(overall))["b"]
    assert_allclose(line.get_ydata()[:-1], overall.profile()["b"])


def test_curves_against_compute(study):
    ax = sg.plot.curves(study.sel(curvature=1), "val_loss", x="compute")
    assert_allclose(named(ax)["a"].get_xdata(), np.arange(9) * study.run(0, 0).flops)


def test_a_log_scale_that_is_set_afterwards_is_as_in_plain_matplotlib(study):
    ours = sg.plot.curves(study.run(2, 0), "val_loss", yscale="linear")
    plain = plt.subplots()[1]
    plain.plot(*named(ours)["run"].get_data())
    plain.set_xmargin(0)
    for ax in (ours, plain):
        ax.set(xscale="log", yscale="log")
    assert_allclose([ours.get_xlim(), ours.get_ylim()], [plain.get_xlim(), plain.get_ylim()], 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"hue": "width"}, "cannot split the figure by 'width'"), ({"colors": ["red"]}, "for each")],
)
def test_mistakes_are_explained(study, options, message):
    with pytest.raises(ValueError, match=message):
        sg.plot.curves(study, **options)


def test_the_optimum_against_a_condition(study):
    best = study.optimum("val_loss")
    ax = sg.plot.optimum(best, "curvature")
    assert_allclose(named(ax)["b"].get_xydata(), np.c_[CURVATURES, best.loc["b", "value"]])
    assert ax.get_ylabel() == "best learning_rate"
