"""The five figures of the study-hours data. `name` is `"simple"` or `"complex"`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from jaxsgd import problems
from jaxsgd.plot import canvas
from jaxsgd.plot.history import curves
from jaxsgd.plot.landscape import contours, surface
from jaxsgd.plot.palette import BLACK, BLUE, GREY, RED
from jaxsgd.plot.records import Runs
from jaxsgd.training.run import Run, require_params

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CLASSES = (("fail", RED, "v"), ("pass", BLUE, "^"))


def study_hours_data(name: str = "simple", *, ax: Axes | None = None) -> Axes:
    """Draw the hours that each student studied, by class."""
    hours, passed = problems.study_hours_data(name)
    ax = canvas.axes(ax, (8.5, 3.2))
    entries = _draw_classes(ax, hours, passed)
    ax.set_yticks([0, 1], [label for label, *_ in _CLASSES])
    ax.set_ylim(-0.5, 1.5)
    separable = hours[passed == 0].max() < hours[passed == 1].min()
    verdict = "a threshold separates the classes" if separable else "the classes overlap"
    canvas.label(ax, "hours studied", "outcome", f"The {name} set: {verdict}")
    canvas.legend(ax, entries)
    return ax


def study_hours_losses(name: str, runs: Runs, *, ax: Axes | None = None) -> Axes:
    """Draw the loss over all rows against the epoch."""
    rows = len(problems.study_hours_data(name)[0])
    ax = curves(runs, "full_loss", x="epochs", rows=rows, ax=ax)
    title = f"Loss by epoch on the {name} set\n{ax.get_title('left')}"
    canvas.label(ax, "epoch", "loss over all rows", title)
    return ax


def study_hours_surface(name: str, runs: Runs, *, ax: Axes | None = None) -> Axes:
    """Draw the loss surface in 3-D, with the paths of runs that recorded `probes.path`."""
    ax = surface(problems.study_hours(name), runs, by="full_loss", ax=ax)
    canvas.entitle(ax, f"Paths on the loss surface of the {name} set")
    return ax


def study_hours_stability(
    name: str, run: Run, *, ax: Iterable[Axes] | None = None
) -> tuple[Axes, Axes]:
    """Draw an SGD run's loss by step, and beside it its path and the optimum. `ax` is two axes."""
    canvas.require(run, Run, "train")
    problem = problems.study_hours(name)
    left, right = canvas.panels(ax, 2, (11, 4.6))
    contours(problem, {"SGD": run}, ax=right)
    canvas.entitle(right, "Its path over the contours of the loss")
    curves({"SGD": run}, "full_loss", yscale="linear", ax=left)
    steps, batch_loss = (np.asarray(run.history[x])[1:] for x in ("step", "train_loss"))
    entries = [(left.lines[-1], "all rows")]
    if not run.diverged:
        entries.append(
            (left.plot(steps, batch_loss, ".", color=GREY, clip_on=False)[0], "the step's batch")
        )
        left.autoscale(axis="y")
    canvas.label(left, "step", "loss", f"SGD on the {name} set: loss by step")
    canvas.legend(left, entries)
    return left, right


def study_hours_fit(name: str, run: Run, *, ax: Axes | None = None) -> Axes:
    """Draw the sigmoid that a run fitted, in hours, with its decision boundary."""
    from scipy.special import expit

    canvas.require(run, Run, "train")
    hours, passed = problems.study_hours_data(name)
    scaler, (w, b) = problems.Scaler.fit(hours), (float(require_params(run)[x]) for x in "wb")
    ax = canvas.axes(ax, (8.5, 4.2))
    entries = _draw_classes(ax, hours, passed)
    span = np.linspace(hours.min() - 0.5, hours.max() + 0.5, 200)
    if run.diverged:
        entries.append(canvas.remark("the run diverged"))
    else:
        (sigmoid,) = ax.plot(span, expit(w * scaler(span)[:, 0] + b), color=BLACK)
        entries.append((sigmoid, f"fit: w = {w:.3g}, b = {b:.3g}"))
        if w:
            boundary = (scaler.shift - scaler.scale * b / w).item()
            line = ax.axvline(boundary, color=GREY, linestyle="--")
            entries.append((line, f"boundary: {boundary:.2f} hours"))
    ax.set_xlim(span[0], span[-1])
    canvas.label(ax, "hours studied", "probability of passing", f"The fit to the {name} set")
    canvas.legend(ax, entries)
    return ax


def _draw_classes(ax: Axes, hours: np.ndarray, passed: np.ndarray) -> canvas.Legend:
    entries: canvas.Legend = []
    for value, (label, color, marker) in enumerate(_CLASSES):
        own = passed == value
        dots = ax.scatter(hours[own], passed[own], 50, color, marker=marker, alpha=0.65, lw=0)
        entries.append((dots, f"{label} ({own.sum()} students)"))
    return entries
