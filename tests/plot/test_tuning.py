import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsgd as sg
from jaxsgd.plot import comparison, heatmap, sensitivity


def test_sensitivity_tunes_the_other_axes_and_marks_divergence(result, line):
    sgd = result.sel(optimizer="sgd")
    tuned = sgd.pivot("full_loss").min("momentum")
    ax = sensitivity(sgd, "full_loss")
    rates, means = line(ax, "sgd")
    assert_allclose(rates, tuned.learning_rate)
    assert_allclose(means, tuned.where(np.isfinite(tuned)))
    assert_allclose(line(ax, "x")[0], rates[np.isinf(tuned)])
    assert ax.get_xscale() == "log"
    assert ax.get_xlim()[1] > rates[-1]
    assert ax.get_ylim()[1] < 1e3


def test_sensitivity_names_the_optimizers_that_lack_the_hyperparameter(result, legend, line):
    ax = sensitivity(result, "full_loss", "momentum")
    assert_allclose(line(ax, "sgd")[0], [0, 0.5])
    assert legend(ax)[-1] == "_a $b$ <c>: no momentum"
    with pytest.raises(ValueError, match=r"no hyperparameter 'rate'; choose from .*learning_rate"):
        sensitivity(result, "full_loss", "rate")


def test_a_heat_map_shows_the_pivot_the_best_cell_and_the_boundary(result, legend, line):
    sgd = result.sel(optimizer="sgd")
    ax = heatmap(sgd, "full_loss", "momentum", boundary=lambda beta: (2 + 2 * beta) / 10)
    table, (mesh,) = sgd.pivot("full_loss").values, ax.collections
    sound = np.isfinite(table)
    assert_allclose(mesh.get_array()[sound], table[sound])
    assert (mesh.norm.vmin, mesh.norm.vmax) == (table.min(), table[sound].max())
    assert (mesh.to_rgba(mesh.get_array())[~sound] == mesh.cmap.get_over()).all()
    best = sgd.best("full_loss").hyperparams
    assert_allclose(line(ax, "*")[:, 0], [best["momentum"], best["learning_rate"]])
    assert_allclose(ax.lines[-1].get_xydata()[[0, -1]], [[0, 0.2], [0.5, 0.3]])
    assert legend(ax)[1:] == ["diverged", "stability boundary"]
    assert (ax.get_xlabel(), ax.get_yscale()) == ("momentum", "log")


def test_a_heat_map_of_names_leaves_empty_cells_blank(result):
    ax = heatmap(result, "full_loss", "optimizer", "learning_rate", tune=True)
    assert {text.get_text() for text in ax.get_xticklabels()} == set(result.optimizers)
    assert ax.collections[0].get_array().mask.sum() == 6
    with pytest.raises(TypeError, match="both must be numbers"):
        heatmap(result, "full_loss", "optimizer", "learning_rate", tune=True, boundary=abs)


def test_a_sweep_that_all_diverged_is_still_drawn(result, legend):
    doomed = result.sel(optimizer="doomed")
    ax = heatmap(doomed, "full_loss", "learning_rate", "momentum")
    (mesh,) = ax.collections
    assert (mesh.to_rgba(mesh.get_array()) == mesh.cmap.get_over()).all()
    assert legend(ax) == ["diverged"]
    assert legend(sensitivity(doomed, "full_loss"))[0] == "doomed 10 of 10 runs diverged"


def test_a_fine_heat_map_is_one_mesh():
    axes = {"momentum": np.linspace(0, 0.9, 512), "learning_rate": np.linspace(0.01, 5, 512)}
    fine = sg.sweep(sg.problems.quadratic(1.0), sg.grid(sg.sgd, **axes), seeds=1, steps=2)
    (mesh,) = heatmap(fine, "full_loss").collections
    assert mesh.get_array().shape == (512, 512)
    assert mesh.get_rasterized()


@pytest.mark.parametrize("gaps", [False, True])
def test_the_comparison_shows_its_own_intervals_and_verdict(result, gaps):
    compared = result.compare("full_loss")
    ax = comparison(compared, gaps=gaps)
    second = compared.entries[1]
    mean, low, high = second.gap if gaps else second.score
    drawn = [list(x.get_xdata()) for x in ax.lines if set(x.get_ydata()) == {1}]
    assert drawn == [[low, high], [mean]]
    assert [x.get_text() for x in ax.get_yticklabels()] == [x.optimizer for x in compared.entries]
    assert ax.get_title("left").split() == compared.verdict.split()
    assert [x.get_text() for x in ax.texts] == ["no result: 10 runs diverged, 0 pending"]


def test_one_seed_has_no_interval(result, legend):
    assert legend(comparison(result.sel(seed=0).compare("full_loss")))[0] == "score"
    with pytest.raises(TypeError, match=r"got Result. Pass what result.compare\(metric\)"):
        comparison(result)


def test_higher_is_better_for_an_accuracy(line):
    space = sg.grid(sg.sgd, learning_rate=[0.001, 0.1, 1.0], momentum=[0.0, 0.5])
    result = sg.sweep(sg.problems.study_hours("simple", start=(-1, 0)), space, seeds=1, steps=20)
    best = result.best("full_accuracy")
    assert line(sensitivity(result, "full_accuracy"), "sgd")[1].max() == best.score
    star = line(heatmap(result, "full_accuracy"), "*")[:, 0]
    assert result.pivot("full_accuracy").sel(learning_rate=star[0], momentum=star[1]) == best.score
    assert line(sg.plot.curves(result, "full_accuracy"), "sgd")[1, -1] == best.score
