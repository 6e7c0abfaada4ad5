import itertools

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxsgd as sg


def expand(space):
    found = {
        int(i): group.at(row) for group in space.groups() for row, i in enumerate(group.indices)
    }
    return [found[i] for i in range(len(space))]


def test_a_grid_has_its_last_axis_fastest():
    space = sg.grid(sg.sgd, learning_rate=[0.1, 1], momentum=(None, 0.9, 0), nesterov=False)
    pairs = itertools.product([0.1, 1], [None, 0.9, 0])
    assert expand(space) == [
        {"learning_rate": a, "momentum": b, "nesterov": False} for a, b in pairs
    ]
    assert [sorted(group.floats) for group in space.groups()] == [
        ["learning_rate"],
        ["learning_rate", "momentum"],
    ]


@pytest.mark.parametrize(
    "values",
    [
        np.array([0.5, 2]),
        jnp.array([0.5, 2]),
        pd.Series([0.5, 2]),
        [np.float32(0.5), jnp.array(2.0)],
    ],
)
def test_every_form_of_axis_gives_the_same_floats(values):
    (group,) = sg.grid(sg.sgd, learning_rate=values).groups()
    assert group.floats["learning_rate"].tolist() == [0.5, 2.0]


def test_integers_and_tuples_are_static():
    space = sg.grid(sg.sgd, width=np.array([8, 16]), hidden=[(4, 4)], dtype=jnp.float32)
    assert [group.static for group in space.groups()] == [
        {"width": width, "hidden": (4, 4), "dtype": jnp.float32} for width in (8, 16)
    ]


def test_points_keep_their_order_and_may_leave_names_out():
    rows = [{"learning_rate": 0.3}, {"learning_rate": 0.1, "momentum": 0.9}, {"learning_rate": 0.2}]
    assert expand(sg.points(sg.sgd, rows)) == rows
    assert expand(sg.points(sg.sgd, pd.DataFrame(rows[::2]))) == rows[::2]


def test_samples_fill_their_ranges_evenly_and_extend():
    ranges = {"a": sg.log_uniform(1e-4, 1), "b": sg.uniform(2, 6), "c": sg.choice("wxyz"), "d": 7}
    frame = pd.DataFrame(expand(sg.sample(sg.sgd, 64, **ranges)))
    for quarter in (np.floor(np.log10(frame.a)), np.floor(frame.b), frame.c):
        assert quarter.value_counts().tolist() == [16] * 4
    assert pd.DataFrame(expand(sg.sample(sg.sgd, 10, **ranges))).equals(frame[:10])
    assert not pd.DataFrame(expand(sg.sample(sg.sgd, 64, seed=1, **ranges))).equals(frame)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sg.grid(sg.sgd, learning_rate=[]), "grid is empty"),
        (lambda: sg.grid(sg.sgd, learning_rate=[0.1, np.nan]), "holds NaN"),
        (lambda: sg.grid(sg.sgd(0.1)), "must be a function"),
        (lambda: sg.grid(sg.sgd, learning_rate=sg.uniform(0, 1)), "needs jaxsgd.sample"),
        (lambda: sg.points(sg.sgd, []), "at least one row"),
        (lambda: sg.sample(sg.sgd, 4, learning_rate=(0.1, 1.0)), "say how to sample"),
        (lambda: sg.log_uniform(0, 1), "0 < low < high"),
    ],
)
def test_bad_spaces_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize("make", [sg.uniform, sg.log_uniform])
def test_ranges_of_whole_numbers_give_both_ends_their_share(make):
    space = sg.sample(sg.sgd, 1024, width=make(2, 9, integer=True))
    counts = {x.static["width"]: len(x.indices) for x in space.groups()}
    edges = np.arange(1.5, 10)
    shares = np.diff(np.log(edges) if make is sg.log_uniform else edges)
    assert all(type(width) is int for width in counts)
    np.testing.assert_allclose(
        [counts[x] for x in range(2, 10)], 1024 * shares / shares.sum(), atol=2
    )
