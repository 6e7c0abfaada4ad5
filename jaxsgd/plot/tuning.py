"""Final scores against one hyperparameter, against two, and against each other."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxsgd.plot import canvas
from jaxsgd.plot.palette import BLACK, GREY, styles
from jaxsgd.plot.records import show_diverged
from jaxsgd.plot.scales import Scale
from jaxsgd.results.comparison import Comparison
from jaxsgd.results.intervals import Estimate
from jaxsgd.results.matching import factorize
from jaxsgd.results.result import Result
from jaxsgd.results.scores import paired, seed_mean
from jaxsgd.training.metrics import direction

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DIVERGED = "#E8B9AB"
_MOST_MARKERS = 40
_MOST_NAMES = 12


class _Axis(NamedTuple):
    """Where the sorted values of a hyperparameter go. What is not a number gets a named tick."""

    places: np.ndarray
    is_log: bool
    names: list[str] | None

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        if values.dtype.kind not in "iuf" or not np.isfinite(values).all():
            shown = ["none" if x != x else getattr(x, "__name__", x) for x in values.tolist()]
            names = [f"{x:.4g}" if isinstance(x, float) else str(x) for x in shown]
            return cls(np.arange(len(values), dtype=float), False, names)
        places = values.astype(float)
        if len(places) < 3 or places[0] <= 0:
            return cls(places, False, None)
        # Whichever scale spaces the values more evenly.
        linear, log = (np.diff(x).std() / np.ptp(x) for x in (places, np.log(places)))
        return cls(places, bool(log < linear), None)

    @property
    def edges(self) -> np.ndarray:
        centres = np.log(self.places) if self.is_log else self.places
        if len(centres) == 1:
            return centres + np.array([-0.5, 0.5]) * (abs(centres[0]) or 1)
        padded = np.pad(centres, 1, "reflect", reflect_type="odd")
        edges = (padded[1:] + padded[:-1]) / 2
        return np.exp(edges) if self.is_log else edges

    def apply(self, ax: Axes, axis: str) -> None:
        getattr(ax, f"set_{axis}scale")("log" if self.is_log else "linear")
        if self.names is not None:
            every = -(-len(self.names) // _MOST_NAMES)
            names = [canvas.wrap(name, 20) for name in self.names[::every]]
            crowded = axis == "x" and len(names) * max(map(len, names)) > 50
            tilt = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
            getattr(ax, f"set_{axis}ticks")(self.places[::every], names, parse_math=False, **tilt)
        elif len(self.places) <= 8 and all(float(f"{x:.3g}") == x for x in self.places):
            getattr(ax, f"set_{axis}ticks")(self.places, [f"{x:g}" for x in self.places])
            getattr(ax, f"set_{axis}ticks")([], minor=True)


def sensitivity(
    result: Result,
    metric: str,
    hyperparam: str = "learning_rate",
    *,
    mode: str | None = None,
    at: str = "last",
    yscale: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each optimizer's mean score against one hyperparameter, with the others tuned.

    The band is the range of the seeds, and a ring marks the best. Where every configuration had a
    diverged seed, a cross stands at the worse edge. `mode` and `at` are those of `Result.scores`.
    """
    canvas.require(result, Result, "sweep")
    scores, sign = result.scores(metric, mode=mode, at=at), direction(metric, mode)
    known = [name for name in scores.coords if name not in ("config", "seed")]
    if hyperparam not in known:
        raise ValueError(f"the sweep has no hyperparameter {hyperparam!r}; choose from {known}.")
    given = scores[hyperparam].notnull().values
    if lacking := [x for x in result.optimizers if x not in scores.optimizer.values[given]]:
        result = result.sel(optimizer=[x for x in result.optimizers if x not in lacking])
        scores = result.scores(metric, mode=mode, at=at)
    values, codes = factorize(scores[hyperparam].values)
    by_seed = sign * paired(sign * scores.values)
    axis, costs = _Axis.of(values), seed_mean(sign * by_seed)
    order = np.lexsort((costs, codes))
    tuned = {}
    for name in result.optimizers:
        own = order[scores.optimizer.values[order] == name]
        tuned[name] = own[np.unique(codes[own], return_index=True)[1]]
    shown = np.concatenate(list(tuned.values()))
    scale = Scale.of(by_seed[shown[np.isfinite(costs[shown])]], yscale)

    ax = canvas.axes(ax)
    scale.apply(ax)
    axis.apply(ax, "x")
    entries: canvas.Legend = []
    lanes = 0  # Each optimizer's crosses get a row of their own, so that none hides another's.
    for name, style in styles(tuned).items():
        x, cost = axis.places[codes[tuned[name]]], costs[tuned[name]]
        sound = np.isfinite(cost)
        runs = scale.tame(np.where(sound[:, None], by_seed[tuned[name]], np.nan))
        marker = style.marker if len(x) <= _MOST_MARKERS else None
        means = scale.tame(np.where(sound, sign * cost, np.nan))
        (line,) = ax.plot(x, means, marker=marker, markersize=4, label=name, **style.line)
        ax.fill_between(x, runs.min(1), runs.max(1), color=style.color, alpha=0.16, linewidth=0)
        if sound.any():
            best = np.nanargmin(cost)
            ax.plot(x[best], means[best], "o", color=style.color, fillstyle="none", markersize=11)
        if len(lost := x[np.isinf(cost)]):
            height = np.full(len(lost), 0.5 + sign * (0.475 - 0.03 * lanes))
            ax.plot(
                lost, height, color=style.color, transform=ax.get_xaxis_transform(), **canvas.CROSS
            )
            ax.update_datalim(np.c_[lost, lost], updatey=False)
            lanes += 1
        diverged = result.status.values[scores.optimizer.values == name] == "diverged"
        entries.append((line, "\n".join([name, *show_diverged(diverged)])))
    ax.autoscale_view(scaley=False)
    entries.append((canvas.key(marker="o", fillstyle="none", color=GREY, linestyle="none"), "best"))
    entries += [canvas.diverged_key()] * (lanes > 0)
    entries += [canvas.remark(f"{name}: no {hyperparam}") for name in lacking]
    seeds = by_seed.shape[1]
    notes = [f"mean and range of {seeds:,} seeds"] * (seeds > 1)
    notes += ["other hyperparameters tuned at each point"] * (len(shown) < len(costs))
    canvas.label(ax, hyperparam, _score_name(metric, at), "; ".join(notes).capitalize())
    canvas.legend(ax, entries)
    return ax


def heatmap(
    result: Result,
    metric: str,
    x: str | None = None,
    y: str | None = None,
    *,
    boundary: Callable[[np.ndarray], ArrayLike] | None = None,
    tune: bool = False,
    mode: str | None = None,
    at: str = "last",
    scale: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the mean score over two hyperparameters, with a star on the best.

    Cells with a diverged seed have a colour of their own, and empty or unfinished ones have none.

    Args:
        x, y, tune, mode, at: As the two axes and the options of `Result.pivot`.
        boundary: The stability boundary to draw, as a function from an array of x to y.
        scale: `"linear"`, `"log"` or `"symlog"` for the colours. By default it suits the values.
    """
    from matplotlib import colormaps, patches

    canvas.require(result, Result, "sweep")
    table, sign = result.pivot(metric, x, y, tune=tune, mode=mode, at=at), direction(metric, mode)
    across, up = (_Axis.of(table[name].values) for name in table.dims)
    if boundary is not None and not (callable(boundary) and across.names is up.names is None):
        raise TypeError(
            f"boundary must be a function from {table.dims[0]} to {table.dims[1]}, and both must "
            f"be numbers; got {boundary!r}. For example: boundary=lambda beta: 2 + 2 * beta."
        )
    cells = table.values.T
    sound, lost, colors = np.isfinite(cells), np.isinf(cells), Scale.of(cells, scale)

    ax = canvas.axes(ax, (7.2, 5.8))
    ax.grid(False)
    across.apply(ax, "x")
    up.apply(ax, "y")
    shades = colormaps["viridis_r" if sign > 0 else "viridis"].with_extremes(over=_DIVERGED)
    beyond = colors.high + abs(colors.high) + (colors.high - colors.low)
    filled = np.where(lost, beyond, cells.clip(colors.low, colors.high))
    mesh = ax.pcolormesh(
        across.edges, up.edges, filled, cmap=shades, norm=colors.norm(), rasterized=True
    )
    ax.set(xlim=across.edges[[0, -1]], ylim=up.edges[[0, -1]])
    entries: canvas.Legend = []
    if sound.any():
        bar = ax.figure.colorbar(mesh, ax=ax)
        colors.tick(bar.long_axis)
        bar.set_label(canvas.wrap(_score_name(metric, at), 50), parse_math=False)
        row, column = np.unravel_index(np.nanargmin(sign * cells), cells.shape)
        (star,) = ax.plot(across.places[column], up.places[row], **canvas.STAR)
        entries.append((star, f"best: {cells[row, column]:.4g}"))
    if lost.any():
        entries.append((patches.Patch(color=_DIVERGED), "diverged"))
    if boundary is not None:
        along = (np.geomspace if across.is_log else np.linspace)(
            across.places[0], across.places[-1], 256
        )
        heights = np.broadcast_to(boundary(along), along.shape)
        entries.append((ax.plot(along, heights, "--", color="#D7191C")[0], "stability boundary"))
    canvas.label(ax, *map(str, table.dims))
    canvas.legend_above(ax, entries)
    return ax


def comparison(compared: Comparison, *, gaps: bool = False, ax: Axes | None = None) -> Axes:
    """Draw the tuned optimizers, best first, with their intervals and their seeds.

    Args:
        compared: What `Result.compare` returned. Its verdict is the title.
        gaps: Draw how far each is behind the leader. These paired intervals decide the verdict;
            those of the scores may overlap although the optimizers are separated.
    """
    canvas.require(compared, Comparison, "result.compare(metric)")
    entries, leader = compared.entries, compared.entries[0]
    sign = 1 if compared.mode == "min" else -1
    names = [canvas.wrap(entry.optimizer, 24) for entry in entries]
    pitch = 0.25 + 0.17 * max(name.count("\n") + 1 for name in names)
    ax = canvas.axes(ax, (8.5, 2.2 + pitch * len(entries)))
    style, seen = styles(entry.optimizer for entry in entries), []
    for row, entry in enumerate(entries):
        color, marker = style[entry.optimizer].color, style[entry.optimizer].marker
        if entry.config is None:
            text = f"no result: {entry.diverged:,} runs diverged, {entry.pending:,} pending"
            note = ax.text(0.5, row, text, color=color, transform=ax.get_yaxis_transform())
            note.set(ha="center", va="center", backgroundcolor="white")
            continue
        mean, low, high = (entry.gap or Estimate(0, 0, 0)) if gaps else entry.score
        seeds = sign * (entry.scores - leader.scores) if gaps else entry.scores
        ax.plot(seeds, np.full(len(seeds), row + 0.22), "|", color=color, alpha=0.6)
        ax.plot([low, high], [row, row], color=color, linewidth=2.2)
        face = "white" if entry.separated else color
        ax.plot(mean, row, marker=marker, color=color, markerfacecolor=face, markersize=8)
        seen += [mean, low, high, *seeds]
    Scale.of(seen, "linear" if gaps else None).apply(ax, "x")
    if ax.get_xscale() == "linear":
        ax.locator_params(axis="x", nbins=5, min_n_ticks=3)
    if gaps:
        ax.axvline(0, color=BLACK, linewidth=0.8, zorder=1)
    ax.set_yticks(range(len(entries)), names, parse_math=False)
    ax.set_ylim(len(entries) - 0.4, -0.6)
    what = f"{compared.report} ({'lower' if sign > 0 else 'higher'} is better)"
    if gaps:
        what = f"{compared.report}: behind {leader.optimizer} by"
    canvas.label(ax, what, "", compared.verdict)
    mean_key = canvas.key(color=GREY, marker="o")
    keys = [
        (mean_key, f"mean, {100 * compared.level:g}% interval" if compared.seeds > 1 else "score")
    ]
    if any(entry.separated and entry.config is not None for entry in entries):
        keys.append(
            (canvas.key(color=GREY, marker="o", markerfacecolor="white"), "worse than the leader")
        )
    canvas.legend(ax, [*keys, (canvas.key(color=GREY, marker="|", linestyle="none"), "one seed")])
    return ax


def _score_name(metric: str, at: str) -> str:
    return f"{'final' if at == 'last' else at} {metric}"
