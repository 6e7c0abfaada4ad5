import matplotlib.pyplot as plt
import pytest

from jaxsgd.plot.scales import Scale


def labels(values, kind=None):
    _, ax = plt.subplots(figsize=(4, 3), layout="constrained")
    Scale.of(values, kind).apply(ax)
    low, high = ax.get_ylim()
    assert not len(ax.get_yticks(minor=True))
    return [x.get_text() for x in ax.get_yticklabels() if low <= x.get_position()[1] <= high]


@pytest.mark.parametrize("font", ["DejaVu Sans", "cmss10"])  # The second has no raised digits.
def test_powers_of_ten_render_in_any_font(font):
    with plt.rc_context({"font.family": font}):
        assert labels([0.01, 10]) == ["10⁻²", "10⁻¹", "10⁰", "10¹"]
        plt.gcf().canvas.draw()


def test_zero_keeps_clear_of_forty_decades():
    assert labels([0, 1e-38, 100])[:2] == ["0", "10⁻³⁸"]


def test_negative_powers_keep_their_sign():
    assert labels([-10, 1, 10], "symlog") == ["−10¹", "−10⁰", "0", "10⁰", "10¹"]
