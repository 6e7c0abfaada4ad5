import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsgd as sg


@pytest.fixture(scope="module")
def descents():
    options = {"record_every": 1, "probes": [sg.probes.path]}
    return {
        name: sg.train(sg.problems.study_hours(name), sg.sgd(0.5), steps=49, **options)
        for name in ("simple", "complex")
    }


def test_the_data_by_class():
    ax = sg.plot.study_hours_data("simple")
    fail, passed = (dots.get_offsets() for dots in ax.collections)
    assert fail.tolist() == [[hours, 0] for hours in (1, 2, 2.5, 3, 3.5, 4)]
    assert passed.tolist() == [[hours, 1] for hours in (5, 6, 7, 8, 9, 9.5, 10)]
    assert "separates" in ax.get_title("left")
    assert "overlap" in sg.plot.study_hours_data("complex").get_title("left")


def test_the_loss_by_epoch(descents, line):
    ax = sg.plot.study_hours_losses("simple", {"GD": descents["simple"]})
    assert_allclose(line(ax, "GD")[:, [10, 49]], [[10, 49], [0.304500, 0.150818]], atol=1e-5)


def test_the_optimum_is_computed_where_there_is_one(descents, line, legend):
    star = line(sg.plot.study_hours_surface("complex", descents["complex"]), "*")
    assert_allclose(star[:, 0], [3.862072, 0.113065, 0.239916], atol=1e-4)
    left, right = sg.plot.study_hours_stability("simple", descents["simple"])
    assert legend(right)[-1] == "no finite optimum found"
    assert (right.get_xlabel(), right.get_ylabel()) == ("w", "b")
    assert_allclose(line(left, "SGD")[1], descents["simple"].history["full_loss"])
    assert_allclose(line(right, "SGD")[0, -1], descents["simple"].params["w"])


def test_the_fit_is_in_hours(legend):
    run = sg.train(sg.problems.study_hours("complex"), sg.sgd(10.0), steps=200)
    ax = sg.plot.study_hours_fit("complex", run)
    sigmoid, boundary = ax.lines
    assert_allclose(boundary.get_xdata(), 5.276, atol=1e-3)
    assert_allclose(np.interp(5.276, *sigmoid.get_data()), 0.5, atol=1e-3)
    assert legend(ax)[-1] == "boundary: 5.28 hours"
