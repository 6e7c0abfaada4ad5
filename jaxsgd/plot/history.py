"""A metric against time, with a band over seeds."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from jaxsgd.core.checks import as_count
from jaxsgd.plot import canvas
from jaxsgd.plot.palette import Style, styles
from jaxsgd.plot.records import Records, Runs, Series, read
from jaxsgd.plot.scales import Scale

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CLOCKS = {"steps": "step", "examples": "examples seen", "epochs": "epoch"}
_MOST_LINES = 1000  # More than these only darken what is already drawn.
_SPIKE = 1e3  # A scale follows a spike this far beyond the values at which runs start and end.


def curves(
    runs: Runs,
    metric: str = "train_loss",
    *,
    x: str = "steps",
    configs: str = "best",
    by: str | None = None,
    mode: str | None = None,
    band: float = 0.8,
    rows: int | None = None,
    yscale: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the median of a metric over seeds, with a band, for each optimizer.

    A diverged run is a thin line of its own that ends in a cross. It has no part in the median,
    the band or the limits, and the legend counts it.

    Args:
        runs: A sweep's result, a `Run`, or a dict of named `Run`s.
        x: `"steps"`, `"examples"` seen, or `"epochs"` over a table of `rows`.
        configs: Each optimizer's `"best"` configuration, or `"all"`, with the others faint.
        by, mode: The metric that decides which is best, by default `metric`, and its direction.
        band: The central share of the seeds that the band covers; 0 for none.
        yscale: `"linear"`, `"log"` or `"symlog"`. By default it suits the values.

    >>> import jaxsgd as sg
    >>> run = sg.train(sg.problems.quadratic(1.0), sg.sgd(0.5), steps=10)
    >>> curves({"sgd": run}, "full_loss").get_yscale()
    'log'
    """
    if x not in _CLOCKS:
        raise ValueError(f"x must be one of {list(_CLOCKS)}, got {x!r}.")
    if (x == "epochs") != (rows is not None):
        raise ValueError('x="epochs" and rows go together. Pass both, with rows=problem.rows.')
    if configs not in ("best", "all"):
        raise ValueError(f'configs must be "best" or "all", got {configs!r}.')
    if not 0 <= band <= 1:
        raise ValueError(f"band must be a share from 0 to 1, such as 0.8; got {band}.")
    series = [
        one._replace(
            chosen=_timed(one.chosen, x, rows),
            every=[_timed(records, x, rows) for records in one.every],
        )
        for one in read(runs, metric, by=by or metric, mode=mode, every=configs == "all")
    ]
    drawn = [records for one in series for records in (one.chosen, *one.every)]
    scale = Scale.of(_worth_seeing(drawn, band), yscale)

    ax = canvas.axes(ax)
    scale.apply(ax)
    style = styles(one.name for one in series)
    entries = [_draw(ax, one, style[one.name], scale, band) for one in series]
    ax.set_xlim(0, max(records.steps[-1] for records in drawn) or 1)
    if any(records.diverged.any() for records in drawn):
        entries.append(canvas.diverged_key())
    title = ""
    if (seeds := max(records.diverged.shape[1] for records in drawn)) > 1:
        title = f"Median of {seeds:,} seeds" + f", with the central {band:.0%} shaded" * (band > 0)
    canvas.label(ax, _CLOCKS[x], metric, title)
    canvas.legend(ax, entries)
    return ax


def _timed(records: Records, x: str, rows: int | None) -> Records:
    """The records as real numbers, with `steps` in the units of `x`."""
    if x != "steps" and np.isnan(records.batch_size):
        raise ValueError(f'these runs have no batch size, so their {x} are unknown. Use x="steps".')
    unit = 1 if x == "steps" else records.batch_size / as_count("rows", 1 if rows is None else rows)
    return records._replace(steps=records.steps * unit, values=records.values.real.astype(float))


def _quantiles(records: Records, *shares: float) -> list[np.ndarray]:
    """Over the seeds that did not diverge. `np.nanquantile` would loop over the rest in Python."""
    sound = np.isfinite(records.values) & ~records.diverged[..., None]
    ordered = np.sort(np.where(sound, records.values, np.nan), axis=1)
    last = np.maximum(sound.sum(axis=1, keepdims=True) - 1, 0)

    def quantile(place: np.ndarray) -> np.ndarray:
        below, above = (
            np.take_along_axis(ordered, f(place).astype(int), 1) for f in (np.floor, np.ceil)
        )
        return (below + (above - below) * (place % 1))[:, 0]

    return [quantile(share * last) for share in shares]


def _worth_seeing(drawn: list[Records], band: float) -> np.ndarray:
    lines = [x for records in drawn for x in _quantiles(records, (1 - band) / 2, (1 + band) / 2)]
    starts = [records.values[..., 0] for records in drawn]
    ends = np.abs(np.concatenate([*starts, *(x[:, -1] for x in lines)], axis=None))
    if not any(np.isfinite(x).any() for x in lines):  # All diverged, so show how they set out.
        lines = [records.values for records in drawn]
    values = np.concatenate(
        [*lines, *(x[r.diverged] for x, r in zip(starts, drawn, strict=True))], axis=None
    )
    reach = _SPIKE * ends.max(initial=0, where=np.isfinite(ends)) or np.inf
    return values[np.isfinite(values)].clip(-reach, reach)


def _draw(ax: Axes, one: Series, style: Style, scale: Scale, band: float) -> tuple[object, str]:
    thinned = False
    for records in one.every:
        medians = _quantiles(records, 0.5)[0][~records.diverged.all(axis=1)]
        _bundle(ax, records.steps, scale.tame(_thin(medians)), style)
        thinned |= max(len(medians), records.diverged.sum()) > _MOST_LINES
    for records in one.every or [one.chosen]:
        if len(lost := _thin(records.values[records.diverged])):
            _bundle(ax, records.steps, scale.tame(lost), style)
            exits = scale.exits(records.steps, lost)
            ax.plot(*exits, color=style.color, clip_on=False, in_layout=False, **canvas.CROSS)
    steps, shares = one.chosen.steps, ((1 - band) / 2, 0.5, (1 + band) / 2)
    low, median, high = (scale.tame(x[0]) for x in _quantiles(one.chosen, *shares))
    if band and one.chosen.diverged.size > 1:
        ax.fill_between(steps, low, high, color=style.color, alpha=0.16, linewidth=0)
    (line,) = ax.plot(steps, median, linewidth=1.8, zorder=3, label=one.name, **style.line)
    return line, one.label + f"\n(thinned to {_MOST_LINES:,} lines)" * bool(thinned)


def _thin(lines: np.ndarray) -> np.ndarray:
    return lines[np.linspace(0, len(lines) - 1, min(len(lines), _MOST_LINES)).astype(int)]


def _bundle(ax: Axes, x: np.ndarray, lines: np.ndarray, style: Style) -> None:
    from matplotlib.collections import LineCollection

    points = list(np.stack(np.broadcast_arrays(x, lines), axis=-1))
    alpha = np.clip(1.5 / np.sqrt(len(lines) + 1), 0.08, 0.8)
    bundle = LineCollection(points, linewidths=0.8, alpha=alpha, **style.line)
    ax.add_collection(bundle, autolim=False)
