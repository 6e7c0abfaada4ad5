import jax.numpy as jnp
import matplotlib.pyplot as plt
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import jaxsgd as sg
from jaxsgd.plot import animate, contours, surface
from jaxsgd.plot.loss_surface import LossSurface


def walk(problem, rate, steps=12):
    return sg.train(problem, sg.sgd(rate), steps=steps, record_every=1, probes=[sg.probes.path])


@pytest.fixture(scope="module")
def runs(bowl):
    return {"sgd": walk(bowl, 0.05), "_wild $1$": walk(bowl, 3.0)}


def test_a_diverged_path_ends_at_the_edge_and_does_not_move_it(bowl, runs, line, legend):
    ax, alone = contours(bowl, runs), contours(bowl, runs["sgd"])
    assert_allclose(line(ax, "sgd").T, runs["sgd"].history["path"])
    assert (ax.get_xlim(), ax.get_ylim()) == (alone.get_xlim(), alone.get_ylim())
    assert_allclose(line(ax, "x")[1, -1], ax.get_ylim()[0])
    assert_allclose(line(ax, "*"), 0, atol=1e-6)
    assert legend(ax) == ["sgd", "_wild $1$ diverged", "start", "optimum (0, 0)"]
    assert legend(contours(bowl, runs["_wild $1$"]))[0] == "run diverged"


@pytest.mark.parametrize("panels", [1, 2])
def test_contour_labels_are_distinct_and_clear_of_paths_and_legend(panels):
    problem = sg.Problem(
        lambda key: jnp.array([1.0, 0.5]), lambda p, _: (p[0] ** 2 - 4) ** 2 / 8 + p[1] ** 2 - 300
    )
    walks = {str(rate): walk(problem, rate, 30) for rate in (0.05, 0.45, 3.0)}
    figure = plt.figure(figsize=(11, 4.6), layout="constrained")
    ax = contours(problem, walks, ax=figure.add_subplot(1, panels, 1))
    figure.canvas.draw()
    assert len({text.get_text() for text in ax.texts}) == len(ax.texts) >= 4
    for box in (text.get_window_extent() for text in ax.texts):
        assert not box.overlaps(ax.get_legend().get_window_extent())
        for path in (ax.transData.transform_path(x.get_path()) for x in ax.lines):
            assert not path.intersects_bbox(box, filled=False)


def test_a_grid_larger_than_one_call_is_evaluated_everywhere(bowl, runs):
    loss_surface = LossSurface.of(bowl, runs, "train_loss", 70)
    assert_allclose(loss_surface.heights, loss_surface.grid**2 @ [0.5, 5], rtol=1e-5)


def test_paths_lie_on_the_surface(bowl, runs, result, line):
    x, y, z = line(surface(bowl, runs), "sgd")
    assert_allclose(z, (x**2 + 10 * y**2) / 2, rtol=1e-5)
    best = result.sel(optimizer="sgd").best("full_loss").config
    path = result.history.path.sel(config=best, seed=0)
    assert_allclose(line(surface(bowl, result, by="full_loss"), "sgd")[:2].T, path)


def test_a_plane_holds_a_flat_path_exactly():
    problem = sg.problems.quadratic([1.0, 1.0, 5.0, 5.0, 5.0])  # Two curvatures: two directions.
    run = walk(problem, 0.1)
    loss_surface = LossSurface.of(problem, run, "train_loss", 4)
    assert_allclose(
        loss_surface.loss(loss_surface.paths[0].points), run.history["full_loss"], rtol=1e-4
    )
    ax = contours(problem, run)
    assert ax.get_xlabel().startswith("direction 1 (9")
    assert "*" not in [x.get_marker() for x in ax.lines]


@pytest.mark.parametrize(
    ("loss", "verdict"),
    [
        (lambda p, _: p[0] ** 2 - p[1] ** 2, "no finite optimum found"),
        (lambda p, _: jnp.sum(0 * p), "no finite optimum found"),
        (lambda p, _: jnp.sum((p - 100) ** 2) / 1e3, "optimum (100, 100), out of view"),
        (lambda p, _: (p[0] - 2) ** 2 + jnp.cos(p[1]) ** 2, "optimum (2, 1.57)"),
    ],
)
def test_only_a_true_minimum_is_called_an_optimum(loss, verdict, legend):
    problem = sg.Problem(lambda key: jnp.array([1.0, 0.0]), loss)
    assert legend(contours(problem, walk(problem, 0.1), resolution=8))[-1] == verdict


@pytest.mark.parametrize("projection", [None, "3d"])
def test_an_animation_grows_the_paths(bowl, runs, line, tmp_path, projection):
    _, ax = plt.subplots(
        layout="constrained", figsize=(9, 5), subplot_kw={"projection": projection}
    )
    animation, lengths = animate(bowl, runs, frames=3, resolution=8, ax=ax), []
    animation.save(
        tmp_path / "paths.gif",
        writer="pillow",
        progress_callback=lambda *_: lengths.append(line(ax, "sgd").shape[1]),
    )
    assert lengths == [1, 7, 13]
    assert ax.get_title("left") == "Step 12"
    with Image.open(tmp_path / "paths.gif") as gif:
        assert gif.n_frames == 3


def test_mistakes_are_explained(bowl, runs):
    with pytest.raises(ValueError, match=r"probes=\[jaxsgd.probes.path\]"):
        contours(bowl, sg.train(bowl, sg.sgd(0.1), steps=1))
    with pytest.raises(ValueError, match=r"has 3 parameters and the paths have \[2\]"):
        contours(sg.problems.quadratic([1.0, 2.0, 3.0]), runs)
    with pytest.raises(TypeError, match='projection="3d"'):
        surface(bowl, runs, ax=plt.subplots()[1])
