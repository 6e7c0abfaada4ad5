"""Final scores against one hyperparameter or condition, and against two."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxsgd.plot import canvas
from jaxsgd.plot.facets import Colors, Line, Look, Names, arrange, as_names, axes_of, parts_of
from jaxsgd.plot.palette import GREY
from jaxsgd.plot.records import show_diverged
from jaxsgd.plot.scales import Scale
from jaxsgd.results.matching import factorize, is_logarithmic
from jaxsgd.results.result import Result
from jaxsgd.results.scores import DIVERGED, At, as_at, on_seeds, seed_mean, shared_seeds
from jaxsgd.storage.table import GroupRuns
from jaxsgd.training.metrics import direction

if TYPE_CHECKING:
    import xarray as xr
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
        return cls(places, is_logarithmic(places), None)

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


class _Profile(NamedTuple):
    """A line's scores over (value, seed), with the place of each value on the axis."""

    line: Line
    codes: np.ndarray
    scores: np.ndarray
    sign: int
    notes: list[str]


def sensitivity(
    result: Result,
    metric: str | Sequence[str],
    hyperparam: str = "learning_rate",
    *,
    hue: Names = None,
    panels: Names = None,
    by: str | None = None,
    mode: str | None = None,
    at: At = "last",
    yscale: str | None = None,
    colors: Colors = None,
    labels: Mapping[Any, str] | None = None,
    ax: Axes | Iterable[Axes] | None = None,
) -> Any:
    """Draw the mean score against one hyperparameter or condition, with the others tuned.

    The band is the range of the seeds, and a ring marks the best value of a hyperparameter. Where
    every configuration had a diverged seed, a cross stands at the worse edge. Conditions are never
    tuned. `at` is that of `Result.scores`, and the other options are those of `curves`.
    """
    canvas.require(result, Result, "sweep")
    table, metrics, look = result._table, as_names(metric), Look(colors, labels)
    if hyperparam not in table.columns:
        known = list(table.columns)
        raise ValueError(f"the sweep has no hyperparameter {hyperparam!r}; choose from {known}.")
    parts, hues = parts_of(table, hue, panels, across=[hyperparam])
    column = table.columns[hyperparam]
    has_value = (
        np.array([x is not None for x in column]) if column.dtype == object else column == column
    )
    lacking = [part for part in parts if not has_value[part.runs].any()]
    parts = [part for part in parts if has_value[part.runs].any()]
    arranged, codes = arrange(parts, metrics, hues, look), np.zeros(len(column), int)
    shown = np.concatenate([part.runs for part in parts])
    values, codes[shown] = factorize(column[shown])

    judge = result._criterion(by or metrics[0], mode, at)
    means, statuses = result._mean_costs(judge), table.join(GroupRuns.status_codes)
    criteria = {name: result._shown(name, judge) for name in metrics}
    costs = {name: table.join(criterion.costs) for name, criterion in criteria.items()}
    seeds = np.all([shared_seeds(x[y]) for x in costs.values() for y in table.cells], axis=0)

    def profile(line: Line) -> _Profile:
        order = line.runs[np.lexsort((means[line.runs], codes[line.runs]))]
        tuned, sign = (
            order[np.unique(codes[order], return_index=True)[1]],
            criteria[line.metric].sign,
        )
        scores = sign * on_seeds(costs[line.metric][tuned], seeds)
        return _Profile(
            line, codes[tuned], scores, sign, show_diverged(statuses[order] == DIVERGED)
        )

    profiles = [list(map(profile, panel.lines)) for panel in arranged]
    kinds: dict[Hashable, list[np.ndarray]] = {}
    for panel, own in zip(arranged, profiles, strict=True):
        kinds.setdefault(panel.kind, []).extend(x.scores[np.isfinite(x.scores).all(1)] for x in own)
    scales = {kind: Scale.of(np.concatenate(x), yscale) for kind, x in kinds.items()}

    axes, axis, entries = axes_of(arranged, ax), _Axis.of(values), []
    has_best, crosses = hyperparam not in table.conditions, 0
    for own_ax, panel, own in zip(axes, arranged, profiles, strict=True):
        axis.apply(own_ax, "x")
        rows = 0  # Each line's crosses get a row of their own, so that none hides another's.
        for one in own:
            is_judge = has_best and one.line.metric == judge.metric
            handle = _draw_profile(own_ax, one, axis, scales[panel.kind], is_judge, rows)
            entries.append((handle, "\n".join([one.line.name, *one.notes * (len(axes) == 1)])))
            rows += bool(np.isinf(one.scores).any())
        crosses += rows
        scales[panel.kind].apply(own_ax)
        name = panel.row if panel.row not in metrics else _score_name(panel.row, at)
        canvas.label(own_ax, look.text(hyperparam), name, panel.title)
    ring = canvas.key(marker="o", fillstyle="none", color=GREY, linestyle="none")
    entries += [(ring, "best")] * has_best + [canvas.diverged_key()] * (crosses > 0)
    for part in lacking:
        name = look.describe({x: part.values[x] for x in ("optimizer", *hues) if x in part.values})
        entries.append(canvas.remark(f"{name}: no {look.text(hyperparam)}"))
    is_tuned = any(len(x.codes) < len(x.line.runs) for own in profiles for x in own)
    count = profiles[0][0].scores.shape[1]
    notes = [f"mean and range of {count:,} seeds"] * (count > 1)
    notes += [f"{'other ' * has_best}hyperparameters tuned at each point"] * is_tuned
    return canvas.conclude(axes, entries, "; ".join(notes).capitalize(), is_ours=ax is None)


def _draw_profile(
    ax: Axes, profile: _Profile, axis: _Axis, scale: Scale, has_ring: bool, row: int
) -> object:
    style, sign, x = profile.line.style, profile.sign, axis.places[profile.codes]
    costs = seed_mean(sign * profile.scores)
    sound = np.isfinite(costs)
    runs = scale.tame(np.where(sound[:, None], profile.scores, np.nan))
    means = scale.tame(np.where(sound, sign * costs, np.nan))
    marker = style.marker if len(x) <= _MOST_MARKERS else None
    (line,) = ax.plot(x, means, marker=marker, markersize=4, label=profile.line.name, **style.line)
    ax.fill_between(x, runs.min(1), runs.max(1), color=style.color, alpha=0.16, linewidth=0)
    if has_ring and sound.any():
        best = np.nanargmin(costs)
        ax.plot(x[best], means[best], "o", color=style.color, fillstyle="none", markersize=11)
    if len(lost := x[np.isinf(costs)]):
        height = np.full(len(lost), 0.5 + sign * (0.475 - 0.03 * row))
        ax.plot(lost, height, color=style.color, transform=ax.get_xaxis_transform(), **canvas.CROSS)
        ax.update_datalim(np.c_[lost, lost], updatey=False)
    return line


def heatmap(
    result: Result,
    metric: str,
    x: str | None = None,
    y: str | None = None,
    *,
    boundary: Callable[[np.ndarray], ArrayLike] | None = None,
    panels: Names = None,
    tune: bool = False,
    mode: str | None = None,
    at: At = "last",
    scale: str | None = None,
    labels: Mapping[Any, str] | None = None,
    ax: Axes | Iterable[Axes] | None = None,
) -> Any:
    """Draw the mean score over two hyperparameters or conditions, with a star on the best.

    Cells with a diverged seed have a colour of their own, and empty or unfinished ones have none.
    Each value of a condition has its own star, or its own panel if it is not on an axis.

    Args:
        x, y, tune, mode, at: As the two axes and the options of `Result.pivot`.
        boundary: The stability boundary to draw, as a function from an array of x to y.
        panels, labels: As in `curves`.
        scale: `"linear"`, `"log"` or `"symlog"` for the colours. By default it suits the values.
    """
    canvas.require(result, Result, "sweep")
    table, look, sign = result._table, Look(labels=labels), direction(metric, mode)
    if unknown := [name for name in as_names(panels) if name not in table.columns]:
        raise ValueError(f"cannot split the figure by {unknown[0]!r}; choose from {[*table.axes]}.")
    free = [name for name in table.axes if name not in (x, y, *as_names(panels))]
    needed = [x, y].count(None)
    others = [name for name in free if name in table.conditions] if len(free) > needed else []
    names = [*as_names(panels), *others]
    pivots = {
        look.describe(table.values_at(places[0], names)): Result(
            table.part(places).run_table
        ).pivot(metric, x, y, tune=tune, mode=mode, at=at)
        for places in table.places_by(names)
    }
    for cells in pivots.values():
        is_numeric = all(_Axis.of(cells[name].values).names is None for name in cells.dims)
        if boundary is not None and not (callable(boundary) and is_numeric):
            raise TypeError(
                f"boundary must be a function from {cells.dims[0]} to {cells.dims[1]}, and both "
                f"must be numbers; got {boundary!r}. For example: boundary=lambda b: 2 + 2 * b."
            )
    shared = Scale.of(np.concatenate([cells.values for cells in pivots.values()], None), scale)
    axes = canvas.grid(ax, len(pivots), alone=(7.2, 5.8), each=(4.6, 4.2))
    name = look.text(metric) if metric in (labels or {}) else _score_name(metric, at)
    for own, (title, cells) in zip(axes, pivots.items(), strict=True):
        colors = Scale.of(cells.values, scale) if "problem" in names else shared
        tuned = tuple(k for k, dim in enumerate(cells.dims[::-1]) if dim not in table.conditions)
        entries = _draw_cells(own, cells, colors, sign, tuned, boundary, name)
        canvas.label(own, *map(look.text, cells.dims))
        canvas.legend_above(own, [canvas.remark(title)] * bool(title) + entries)
    return canvas.returned(axes)


def _draw_cells(
    ax: Axes,
    table: xr.DataArray,
    colors: Scale,
    sign: int,
    tuned: tuple[int, ...],
    boundary: Callable[[np.ndarray], ArrayLike] | None,
    name: str,
) -> canvas.Legend:
    """Stars mark the best along the `tuned` axes of the cells, which lie over (y, x)."""
    from matplotlib import colormaps, patches

    across, up = (_Axis.of(table[name].values) for name in table.dims)
    cells = table.values.T
    sound, lost = np.isfinite(cells), np.isinf(cells)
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
        bar.set_label(canvas.wrap(name, 50), parse_math=False)
    if sound.any() and tuned:
        costs = np.where(sound, sign * cells, np.inf)
        rows, columns = np.nonzero(sound & (costs == costs.min(axis=tuned, keepdims=True)))
        rows, columns = (rows[:1], columns[:1]) if len(tuned) == 2 else (rows, columns)
        (star,) = ax.plot(across.places[columns], up.places[rows], **canvas.STAR)
        entries.append((star, "best" + f": {cells[rows[0], columns[0]]:.4g}" * (len(tuned) == 2)))
    if lost.any():
        entries.append((patches.Patch(color=_DIVERGED), "diverged"))
    if boundary is not None:
        along = (np.geomspace if across.is_log else np.linspace)(
            across.places[0], across.places[-1], 256
        )
        heights = np.broadcast_to(boundary(along), along.shape)
        entries.append((ax.plot(along, heights, "--", color="#D7191C")[0], "stability boundary"))
    return entries


def _score_name(metric: str, at: At) -> str:
    match as_at(at):
        case "last" | "best":
            return f"{'final' if at == 'last' else at} {metric}"
        case (_, count):
            return f"{metric}, last {count} records"
    return f"{metric} at step {at}"
