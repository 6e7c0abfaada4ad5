import itertools

import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxsgd as sg


@pytest.fixture(autouse=True)
def tidy_figures():
    """Every figure that a test makes must render with its text whole, and leave the style alone."""
    plt.switch_backend("agg")
    plt.close("all")
    before = dict(plt.rcParams)
    yield
    try:
        for number in plt.get_fignums():
            check_text(plt.figure(number))
        assert dict(plt.rcParams) == before
    finally:
        plt.close("all")


def check_text(figure):
    figure.canvas.draw()
    page = figure.bbox.padded(1)
    for ax in figure.axes:
        texts = [ax.xaxis.label, ax.yaxis.label, ax._left_title]
        for box in filter(None, [ax.get_legend(), *figure.legends]):
            texts += box.get_texts()
        for axis in () if ax.name == "3d" else (ax.xaxis, ax.yaxis):
            low, high = sorted(axis.get_view_interval())
            ticks = axis.get_major_ticks() + axis.get_minor_ticks()
            labels = [tick.label1 for tick in ticks if low <= tick.get_loc() <= high]
            texts += [label for label in labels if not label.get_rotation()]
        boxes = [(x, x.get_window_extent()) for x in texts if x.get_text() and x.get_visible()]
        for text, box in boxes:
            assert page.contains(*box.min), text
            assert page.contains(*box.max), text
        for (one, box), (other, other_box) in itertools.combinations(boxes, 2):
            assert not box.padded(-1).overlaps(other_box.padded(-1)), (one, other)


@pytest.fixture
def legend():
    """The entries of a legend, each on one line."""
    return lambda ax: [" ".join(text.get_text().split()) for text in ax.get_legend().get_texts()]


@pytest.fixture
def line():
    """The points of the one line that has a label or a marker."""

    def find(ax, name):
        (found,) = (x for x in ax.lines if name in (x.get_label(), x.get_marker()))
        return np.array(found.get_data_3d() if ax.name == "3d" else found.get_data(), float)

    return find


@pytest.fixture(scope="package")
def bowl():
    return sg.problems.quadratic([1.0, 10.0], noise=0.1)


@pytest.fixture(scope="package")
def result(bowl):
    """Some of "sgd" diverges, none of the awkward name, and all of "doomed"."""
    spaces = {
        "sgd": sg.grid(sg.sgd, learning_rate=np.geomspace(0.01, 1, 5), momentum=[0.0, 0.5]),
        "_a $b$ <c>": sg.grid(sg.adam, learning_rate=np.geomspace(0.01, 1, 5)),
        "doomed": sg.grid(sg.sgd, learning_rate=[1.0, 10.0], momentum=0.0),
    }
    return sg.sweep(bowl, spaces, seeds=5, steps=60, record_every=2, probes=[sg.probes.path])
