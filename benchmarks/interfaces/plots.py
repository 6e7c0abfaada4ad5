"""Each kind of figure, drawn and saved as a PNG.

By hand is the shortest Matplotlib that shows the same numbers, with axis labels and a legend.
"""

import functools
import io
from collections.abc import Callable
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxsgd as sg
from benchmarks.interfaces.diagnostics import batch_size_sweep, probed_run
from benchmarks.interfaces.loops import Pair
from benchmarks.interfaces.results import METRIC, big_result

plt.switch_backend("agg")


def _saved(draw: Callable[[], Any]) -> Callable[[], None]:
    def call() -> None:
        draw()
        plt.savefig(io.BytesIO(), format="png")
        plt.close("all")

    return call


def _pair(
    ours: Callable[[], Any], draw: Callable[[Any], Any] | None = None, **subplot: Any
) -> Pair:
    def by_hand() -> None:
        _, ax = plt.subplots(
            layout="constrained", subplot_kw={"xlabel": "x", "ylabel": "y", **subplot}
        )
        draw(ax)
        if ax.get_legend_handles_labels()[0]:
            ax.legend(loc="upper right")

    return _saved(ours), draw and _saved(by_hand)


def _band(ax: Any, x: Any, values: Any, label: str) -> None:
    ax.plot(x, values.median("seed"), label=label)
    ax.fill_between(x, *np.quantile(values.transpose("seed", ...), [0.25, 0.75], axis=0), alpha=0.2)


def curves(scale: int) -> Pair:
    """`plot.curves`, 80,000 runs."""
    result = big_result(scale)

    def draw(ax: Any) -> None:
        for name, loss in result.history[METRIC].groupby("optimizer"):
            _band(
                ax,
                loss.step,
                loss[int(loss[..., -1].fillna(np.inf).mean("seed").argmin("config"))],
                name,
            )

    return _pair(lambda: sg.plot.curves(result, METRIC), draw, yscale="log")


def sensitivity(scale: int) -> Pair:
    """`plot.sensitivity`."""
    result = big_result(scale)

    def draw(ax: Any) -> None:
        for name, loss in (
            result.history[METRIC][..., -1].fillna(1e3).clip(max=1e3).groupby("optimizer")
        ):
            _band(ax, loss.learning_rate, loss, name)

    return _pair(lambda: sg.plot.sensitivity(result, METRIC), draw, xscale="log", yscale="log")


def heatmap(scale: int) -> Pair:
    """`plot.heatmap`, 25,000 cells."""
    momenta, rates = np.linspace(0, 0.99, 100), np.linspace(0.01, 4, 250 * scale)
    space = sg.grid(sg.sgd, momentum=momenta, learning_rate=rates)
    result = sg.sweep(sg.problems.quadratic(1.0), space, seeds=1, steps=20, record_every=20)

    def draw(ax: Any) -> None:
        cells = result.history[METRIC].values[:, 0, -1].reshape(len(momenta), -1)
        ax.figure.colorbar(ax.pcolormesh(rates, momenta, cells.clip(1e-9, 1e3), norm="log"))

    return _pair(lambda: sg.plot.heatmap(result, METRIC), draw)


def comparison(scale: int) -> Pair:
    """`plot.comparison`."""
    compared = big_result(scale).compare(METRIC)

    def draw(ax: Any) -> None:
        for row, entry in enumerate(compared.entries):
            ax.plot(entry.scores, np.full(len(entry.scores), row), ".", label=str(row))
            ax.errorbar(entry.score.mean, row, xerr=entry.score.high - entry.score.mean, fmt="o")

    return _pair(lambda: sg.plot.comparison(compared), draw)


def _landscape(scale: int, ours: Callable[..., Any], size: int, **subplot: Any) -> Pair:
    problem, run = sg.problems.study_hours("complex"), probed_run(scale)
    w, b = np.meshgrid(np.linspace(-1, 5, size), np.linspace(-1, 1, size))
    losses = jax.jit(jax.vmap(jax.vmap(lambda w, b: problem.loss({"w": w, "b": b}, problem.data))))

    def draw(ax: Any) -> None:
        path = np.asarray(run.history["path"]).T[::-1]
        if subplot:
            ax.plot_surface(w, b, np.asarray(losses(w, b)), cmap="viridis")
            ax.plot(*path, run.history["full_loss"], label="sgd")
        else:
            ax.clabel(ax.contour(w, b, losses(w, b)))
            ax.plot(*path, label="sgd")

    return _pair(lambda: ours(problem, run), draw, **subplot)


def contours(scale: int) -> Pair:
    """`plot.contours`, 1,000 records."""
    return _landscape(scale, sg.plot.contours, 64)


def surface(scale: int) -> Pair:
    """`plot.surface`."""
    return _landscape(scale, sg.plot.surface, 40, projection="3d")


def animate(scale: int) -> Pair:
    """`plot.animate`, 3 frames."""
    problem, run = sg.problems.study_hours("complex"), probed_run(1)
    return _pair(lambda: sg.plot.animate(problem, run, frames=3 * scale).to_jshtml())


def schedules(scale: int) -> Pair:
    """`plot.schedules`, 10,000 steps."""
    steps = np.arange(10_000 * scale)
    schedule = sg.schedules.warmup_cosine(0.1, 100, len(steps))
    return _pair(
        lambda: sg.plot.schedules({"cosine": schedule}, len(steps)),
        lambda ax: ax.plot(steps, jax.vmap(schedule)(steps), label="cosine"),
    )


def reports(scale: int) -> Pair:
    """The four plots of reports."""
    problem, find = sg.problems.study_hours("complex"), sg.diagnostics
    drawn = {
        sg.plot.range_test: find.range_test(problem, steps=300 * scale),
        sg.plot.batch_variance: find.batch_variance(problem, batch_sizes=[1, 10]),
        sg.plot.critical_batch_size: find.critical_batch_size(batch_size_sweep(scale), METRIC, 0.2),
        sg.plot.health: find.health(probed_run(scale)),
    }
    return lambda: [_saved(functools.partial(*item))() for item in drawn.items()], None


CASES = [curves, sensitivity, heatmap, comparison, contours, surface, animate, schedules, reports]
