"""Figures of schedules and of the reports of `jaxsgd.diagnostics`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxsgd.core.checks import as_count
from jaxsgd.diagnostics import BatchVariance, CriticalBatchSize, Health, RangeTest
from jaxsgd.optimizers.rates import Rate
from jaxsgd.plot import canvas
from jaxsgd.plot.palette import BLACK, BLUE, GREEN, GREY, RED, nth
from jaxsgd.plot.scales import Scale
from jaxsgd.probes import HISTOGRAM_EDGES
from jaxsgd.schedules import Schedule

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_STEPS = 4001
_MOST_NAMED_LEAVES = 6
_BLOWN_UP = 1e4  # A record this many times the first no longer sets the scale of a diverged run.


def schedules(
    rates: Rate | Mapping[str, Rate], steps: int, *, yscale: str = "linear", ax: Axes | None = None
) -> Axes:
    """Draw a schedule, or a dict of named ones, over the first `steps` updates."""
    steps = as_count("steps", steps)
    named = rates if isinstance(rates, Mapping) else {"": rates}
    x = np.linspace(0, steps - 1, min(steps, _MOST_STEPS)).round().astype(np.int32)
    lines = {str(name): _rates_at(rate, x) for name, rate in named.items()}
    scale = Scale.of([np.zeros(len(x)), *lines.values()], yscale)
    ax = canvas.axes(ax)
    entries = [
        (ax.plot(x, values, label=name, **nth(index).line)[0], name)
        for index, (name, values) in enumerate(lines.items())
    ]
    scale.apply(ax)
    canvas.label(ax, "step", "learning rate")
    canvas.legend(ax, entries if isinstance(rates, Mapping) else [])
    return ax


def range_test(report: RangeTest, *, ax: Axes | None = None) -> Axes:
    """Draw the loss against the rising learning rate, with the suggested rate."""
    canvas.require(report, RangeTest, "diagnostics.range_test")
    rates, start = report.learning_rates, report.initial_loss
    falling = report.smoothed[: report.smoothed.argmin() + 1]
    depth = start - np.min(falling, initial=start)
    ceiling = start + (depth or abs(start)) / 2
    scale = Scale.of(np.minimum([start, *report.smoothed], ceiling))
    ax = canvas.axes(ax)
    ax.set(xscale="log", xlim=rates[[0, -1]])
    entries = [
        (ax.plot(rates, scale.tame(report.losses), color=BLUE, alpha=0.3, lw=1)[0], "loss"),
        (ax.plot(rates, scale.tame(report.smoothed), color=BLUE, lw=2)[0], "running median"),
    ]
    marks = {
        "suggested": (report.suggestion, GREEN, "--"),
        "rate of the lowest loss": (report.turning_rate, GREY, ":"),
    }
    for name, (rate, color, dashes) in marks.items():
        if np.isfinite(rate):
            entries.append((ax.axvline(rate, color=color, linestyle=dashes), f"{name}: {rate:.3g}"))
    if not np.isfinite(report.losses[-1]):
        exits = scale.exits(rates, report.losses[None])
        entries.append((ax.plot(*exits, color=RED, clip_on=False, **canvas.CROSS)[0], "diverged"))
    scale.apply(ax)
    canvas.label(ax, "learning rate", "loss", "Range test" if report.bracketed else repr(report))
    canvas.legend(ax, entries)
    return ax


def batch_variance(
    reports: BatchVariance | Mapping[str, BatchVariance], *, ax: Axes | None = None
) -> Axes:
    """Draw the variance of a batch gradient beside its formula, for one report or a dict."""
    for report in reports.values() if isinstance(reports, Mapping) else [reports]:
        canvas.require(report, BatchVariance, "diagnostics.batch_variance")
    named = reports if isinstance(reports, Mapping) else {reports.sampling: reports}
    # A full batch has no variance but rounding, which would stretch the scale by ten decades.
    seen = np.concatenate(
        [np.where(x.predicted > 0, [x.measured, x.predicted], 0) for x in named.values()], None
    )
    ax = canvas.axes(ax)
    entries: canvas.Legend = []
    for index, (name, report) in enumerate(named.items()):
        style, order = nth(index), np.argsort(report.batch_size)
        errors = 2 * report.standard_error
        dots = ax.errorbar(
            report.batch_size, report.measured, errors, fmt=style.marker, color=style.color
        )
        (line,) = ax.plot(report.batch_size[order], report.predicted[order], **style.line)
        entries += [(dots, f"{name}: measured"), (line, f"{name}: formula")]
    Scale.of(seen, "log" if seen.all() else "symlog").apply(ax)
    _batch_axis(ax, np.concatenate([report.batch_size for report in named.values()]))
    canvas.label(ax, "batch size", "variance of the batch gradient", "Bars are two standard errors")
    canvas.legend(ax, entries)
    return ax


def critical_batch_size(report: CriticalBatchSize, *, ax: Axes | None = None) -> Axes:
    """Draw the steps to a target against the batch size, with the fit and its knee."""
    canvas.require(report, CriticalBatchSize, "diagnostics.critical_batch_size")
    sizes, steps, bound = report.batch_sizes, report.steps, report.censored
    span = np.geomspace(sizes[0], sizes[-1], 100)
    ax = canvas.axes(ax)
    perfect = report.predict(span[0]) * span[0] / span
    entries: canvas.Legend = [
        (ax.plot(sizes[~bound], steps[~bound], "o", color=BLUE, zorder=3)[0], "best configuration"),
        (ax.plot(span, report.predict(span), color=BLUE)[0], "fit"),
        (ax.plot(span, perfect, ":", color=GREY)[0], "perfect scaling"),
    ]
    if bound.any():
        (arrows,) = ax.plot(sizes[bound], steps[bound], "^", color=RED, fillstyle="none")
        entries.append((arrows, "not reached: a lower bound"))
    _batch_axis(ax, sizes)
    if np.isfinite(report.value):
        knee = ax.axvline(report.value, color=GREEN, linestyle="--")
        band = ax.axvspan(*np.clip(report.interval, *ax.get_xlim()), color=GREEN, alpha=0.12, lw=0)
        entries += [(knee, "critical batch size"), (band, f"{report.confidence:.0%} interval")]
    Scale.of([*steps, *report.predict(span)], "log").apply(ax)
    headline = repr(report).splitlines()[0]
    canvas.label(ax, "batch size", f"steps to {report.metric} = {report.target:g}", headline)
    canvas.legend(ax, entries)
    return ax


def health(report: Health, *, ax: Iterable[Axes] | None = None) -> tuple[Axes, ...]:
    """Draw a run's losses, with a line where each symptom begins, and its gradients.

    There is a further panel for each of `probes.grad_norm`, `update_ratio` and `grad_histogram`
    that was recorded. `ax` is one axes for each panel.
    """
    canvas.require(report, Health, "diagnostics.health")
    history = report.history
    if nan := report.findings.get("nan"):  # What comes long after it would only squeeze its cause.
        kept = max(3, int(1.5 * np.searchsorted(history["step"], nan.step, side="right")))
        history = {name: values[:kept] for name, values in history.items()}
    blew_up = bool(report.findings.keys() & {"nan", "divergence"})
    scalars = [name for name, values in history.items() if values.ndim == 1]
    groups = {"loss": [name for name in scalars if name.endswith("_loss")]}
    for probe in ("grad_norm", "update_ratio"):
        if names := sorted(name for name in scalars if name.split(".")[0] == probe):
            groups[probe] = names
    count = len(groups) + ("grad_histogram" in history)
    panels = canvas.panels(ax, count, (max(8.5, 4 * count), 4.2))
    for panel, (quantity, names) in zip(panels, groups.items(), strict=False):
        entries = _draw_records(panel, history, names, blew_up)
        if quantity == "loss":
            for index, (symptom, finding) in enumerate(report.findings.items()):
                dashes = nth(index + 1).line["linestyle"]
                line = panel.axvline(finding.step, color=GREY, linewidth=1, linestyle=dashes)
                entries.append((line, symptom.replace("_", " ")))
        canvas.label(panel, "step", quantity)
        canvas.legend(panel, entries)
    if "grad_histogram" in history:
        _draw_histogram(panels[-1], history["step"], history["grad_histogram"])
    canvas.entitle(panels[0], repr(report).splitlines()[0])
    return tuple(panels)


@jax.jit
def _follow(schedule: Schedule, steps: jax.Array) -> jax.Array:
    """Our schedules are pytrees, so those of one kind share a compiled program."""
    return jax.vmap(schedule)(steps)


def _rates_at(rate: Rate, steps: np.ndarray) -> np.ndarray:
    if isinstance(rate, Schedule):
        rate = _follow(rate, steps)
    elif callable(rate):
        rate = jax.jit(jax.vmap(rate))(steps)
    return np.broadcast_to(np.asarray(rate, float), steps.shape)


def _batch_axis(ax: Axes, sizes: np.ndarray) -> None:
    ax.set(xscale="log", xlim=(sizes.min() / 1.3, sizes.max() * 1.3))
    ax.xaxis.set_major_formatter("{x:g}")
    sizes = np.unique(sizes)
    if (np.diff(np.log(sizes)) > np.log(sizes[-1] / sizes[0]) / 14).all():
        ax.set_xticks(sizes)
        ax.set_xticks([], minor=True)


def _draw_records(
    ax: Axes, history: Mapping[str, np.ndarray], names: list[str], blew_up: bool
) -> canvas.Legend:
    steps = history["step"]
    lines = np.array([history[name].real for name in names], float)
    reach = np.inf
    if blew_up:
        first = np.abs(lines[:, 0])
        reach = _BLOWN_UP * first.max(initial=0, where=np.isfinite(first)) or np.inf
    scale = Scale.of(lines.clip(-reach, reach))
    ax.set_xmargin(0)
    ax.update_datalim(np.c_[steps, steps], updatey=False)
    entries: canvas.Legend = []
    crowded = len(names) > 1 + _MOST_NAMED_LEAVES
    for index, (name, values) in enumerate(zip(names, scale.tame(lines), strict=True)):
        if crowded and "." in name:
            (line,) = ax.plot(steps, values, color=BLACK, linewidth=0.6, alpha=0.3)
            entries += [(line, f"each of {len(names) - 1} leaves")] * (index == 1)
        else:
            (line,) = ax.plot(steps, values, label=name, **nth(index).line)
            entries.append((line, name.split(".", 1)[-1]))
    if len(lost := lines[~np.isfinite(lines[:, -1])]):
        ax.plot(*scale.exits(steps, lost), color=BLACK, clip_on=False, **canvas.CROSS)
    scale.apply(ax)
    return entries


def _draw_histogram(ax: Axes, steps: np.ndarray, shares: np.ndarray) -> None:
    bins = np.arange(shares.shape[1])
    ax.grid(False)
    mesh = ax.pcolormesh(steps, bins, shares.T, cmap="Blues", vmin=0, rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, label="share of entries")
    is_default = len(bins) == len(HISTOGRAM_EDGES) + 1  # The records do not hold the edges.
    if is_default:
        ax.set_yticks(bins[:-1:2] + 0.5, [f"{edge:.0e}" for edge in HISTOGRAM_EDGES[::2]])
    canvas.label(ax, "step", "size of a gradient's entry" + " (bin)" * (not is_default))
