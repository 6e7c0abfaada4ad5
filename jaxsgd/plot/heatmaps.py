"""Scores against two hyperparameters or conditions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxsgd.plot import canvas
from jaxsgd.plot.facets import Look, Names, as_names
from jaxsgd.plot.scales import Scale
from jaxsgd.plot.values import ValueAxis, score_name
from jaxsgd.results.result import Result
from jaxsgd.results.scores import At
from jaxsgd.training.metrics import direction

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes

_DIVERGED = "#E8B9AB"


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
    split = table.places_by(names)
    titles = [look.describe(table.values_at(places[0], names)) for places in split]
    parts = (Result(table.part(places).run_table) for places in split)
    pivots = [part.pivot(metric, x, y, tune=tune, mode=mode, at=at) for part in parts]
    for cells in pivots:
        is_numeric = all(ValueAxis.of(cells[name].values).names is None for name in cells.dims)
        if boundary is not None and not (callable(boundary) and is_numeric):
            raise TypeError(
                f"boundary must be a function from {cells.dims[0]} to {cells.dims[1]}, and both "
                f"must be numbers; got {boundary!r}. For example: boundary=lambda b: 2 + 2 * b."
            )
    shared = Scale.of(np.concatenate([cells.values for cells in pivots], None), scale)
    axes = canvas.grid(ax, len(pivots), alone=(7.2, 5.8), each=(4.6, 4.2))
    name = look.text(metric) if metric in (labels or {}) else score_name(metric, at)
    for own, title, cells in zip(axes, titles, pivots, strict=True):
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

    across, up = (ValueAxis.of(table[name].values) for name in table.dims)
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
