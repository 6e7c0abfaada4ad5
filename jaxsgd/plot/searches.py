"""What tuning buys for its budget, and which hyperparameters matter."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsgd.plot import canvas
from jaxsgd.plot.facets import Colors, Look, Names, arrange, axes_of, parts_of_frame
from jaxsgd.plot.scales import Scale
from jaxsgd.results.result import Result
from jaxsgd.results.scores import At

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def budget_curve(
    result: Result,
    metric: str,
    *,
    hue: Names = None,
    band: float = 0.8,
    mode: str | None = None,
    at: At = "last",
    colors: Colors = None,
    labels: Mapping[Any, str] | None = None,
    ax: Axes | Iterable[Axes] | None = None,
) -> Any:
    """Draw `Result.budget_curve`: the best score so far against the runs that tuning has spent.

    Of what `tune` returned, its search is drawn. The options are those of `curves`.
    """
    canvas.require(result, Result, "sweep or tune")
    frame, look = (
        result.budget_curve(metric, band=band, mode=mode, at=at),
        Look(colors, labels),
    )
    parts, hues = parts_of_frame(frame, hue, "runs")
    panels, entries = arrange(parts, [metric], hues, look), []
    runs, scores = frame.index.get_level_values("runs").to_numpy(), frame.to_numpy()
    axes = axes_of(panels, ax)
    for own, panel in zip(axes, panels, strict=True):
        scale = Scale.of(np.concatenate([scores[line.runs, 0] for line in panel.lines]))
        for name, style, _, rows in panel.lines:
            score, low, high = scale.tame(scores[rows]).T
            score[np.isinf(scores[rows, 0])] = np.nan
            (line,) = own.step(runs[rows], score, where="post", label=name, **style.line)
            seen = ~np.isnan(score)
            own.fill_between(
                runs[rows], low, high, seen, step="post", color=style.color, alpha=0.16, lw=0
            )
            entries.append((line, name))
        Scale.of(runs, "log").apply(own, "x")
        scale.apply(own)
        canvas.label(own, look.text("full-length runs"), f"best {panel.row} so far", panel.title)
    note = f"Median over the orders of the trials, with the central {band:.0%} shaded"
    return canvas.conclude(axes, entries, note, is_ours=ax is None)


def importance(
    result: Result,
    metric: str,
    *,
    mode: str | None = None,
    at: At = "last",
    colors: Colors = None,
    labels: Mapping[Any, str] | None = None,
    ax: Axes | Iterable[Axes] | None = None,
) -> Any:
    """Draw `Result.importance`: a bar for each hyperparameter of each optimizer.

    Of what `tune` returned, its search is drawn. The options are those of `curves`.
    """
    canvas.require(result, Result, "sweep or tune")
    frame, look = result.importance(metric, mode=mode, at=at), Look(colors, labels)
    parts, hues = parts_of_frame(frame, "optimizer")
    panels, entries = arrange(parts, [metric], hues, look), []
    frame = frame[frame.max().sort_values(ascending=False).index]
    axes = axes_of(panels, ax)
    for own, panel in zip(axes, panels, strict=True):
        shares = frame.to_numpy()[[line.runs[0] for line in panel.lines]]
        is_there = ~np.isnan(shares)
        height = 0.8 / is_there.sum(axis=0).max()
        offsets = height * (is_there.cumsum(axis=0) - (is_there.sum(axis=0) + 1) / 2)
        for line, row, offset, has in zip(panel.lines, shares, offsets, is_there, strict=True):
            places = (np.arange(len(row)) + offset)[has]
            bars = own.barh(places, row[has], height, color=line.style.color, label=line.name)
            own.bar_label(bars, fmt="{:.2f}", padding=3, fontsize="small")
            entries.append((bars, line.name))
        own.set_yticks(range(frame.shape[1]), list(map(look.text, frame)), parse_math=False)
        own.set(xlim=(0, 1.1), ylim=(frame.shape[1] - 0.5, -0.5))
        canvas.label(own, f"share of the variance in the rank by {panel.row}", "", panel.title)
    return canvas.conclude(axes, entries, "", is_ours=ax is None)
