"""A metric against time, with a band over seeds."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsgd.core.checks import as_count
from jaxsgd.plot import canvas
from jaxsgd.plot.facets import Colors, Line, Look, Names, arrange, as_names, axes_of
from jaxsgd.plot.palette import Style
from jaxsgd.plot.records import Reader, Records, Runs, Series
from jaxsgd.plot.scales import Scale

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CLOCKS = {
    "steps": "step",
    "examples": "examples seen",
    "epochs": "epoch",
    "compute": "floating-point operations",
}
_MOST_LINES = 1000  # More than these only darken what is already drawn.
_SPIKE = 1e3  # A scale follows a spike this far beyond the values at which runs start and end.


def curves(
    runs: Runs,
    metric: str | Sequence[str] = "train_loss",
    *,
    x: str = "steps",
    hue: Names = None,
    panels: Names = None,
    configs: str = "best",
    by: str | None = None,
    mode: str | None = None,
    band: float = 0.8,
    rows: int | None = None,
    xscale: str = "linear",
    yscale: str | None = None,
    colors: Colors = None,
    labels: Mapping[Any, str] | None = None,
    ax: Axes | Iterable[Axes] | None = None,
) -> Any:
    """Draw the median of a metric over seeds, with a band, for each optimizer.

    A diverged run is a thin line of its own that ends in a cross. It has no part in the median,
    the band or the limits, and the legend counts it.

    Args:
        runs: A sweep's result, a `Run`, or a dict of named `Run`s.
        metric: One name, or a list.
        x: `"steps"`, `"examples"` seen, `"epochs"`, or `"compute"` in floating-point operations.
        hue: What gets a line each: `"optimizer"`, a condition, a hyperparameter or `"metric"`. Of a
            list, the first gets colours and the rest dashes. By default it is the optimizer, or
            the first condition if there is one optimizer.
        panels: What gets a panel each. So do the optimizer, the metric and every condition, unless
            they are the hue.
        configs: Each line's `"best"` configuration, or `"all"`, with the others faint.
        by, mode: The metric that decides which is best, by default the first, and its direction.
        band: The central share of the seeds that the band covers; 0 for none.
        rows: Those of an epoch, if the runs did not cut their batches from a table.
        xscale, yscale: `"linear"`, `"log"` or `"symlog"`. By default y suits the values.
        colors: A list of colours for the hue's values, or a dict with some.
        labels: Text to show in place of names and values, as in `{"val_loss": "Validation loss"}`.
        ax: One axes for each panel.

    Returns:
        The axes, or an array of them if there are several panels.

    >>> import jaxsgd as sg
    >>> run = sg.train(sg.problems.quadratic(1.0), sg.sgd(0.5), steps=10)
    >>> curves({"sgd": run}, "full_loss").get_yscale()
    'log'
    """
    if x not in _CLOCKS:
        raise ValueError(f"x must be one of {list(_CLOCKS)}, got {x!r}.")
    if x != "epochs" and rows is not None:
        raise ValueError('x="epochs" and rows go together. Pass both, or leave rows out.')
    if configs not in ("best", "all"):
        raise ValueError(f'configs must be "best" or "all", got {configs!r}.')
    if not 0 <= band <= 1:
        raise ValueError(f"band must be a share from 0 to 1, such as 0.8; got {band}.")
    metrics, look = as_names(metric), Look(colors, labels)
    reader = Reader(runs, by or next(iter(metrics), ""), mode)
    for name in metrics:
        reader.require(name)
    parts, hues = reader.parts(hue, panels)

    def read(line: Line) -> list[tuple[Line, Series]]:
        if (one := reader.read(line.runs, line.metric, every=configs == "all")) is None:
            return []
        chosen, *every = (_timed(records, x, rows, xscale) for records in (one.chosen, *one.every))
        return [(line, Series(chosen, every, one.notes))]

    arranged = arrange(parts, metrics, hues, look)
    shown = [(panel, [y for line in panel.lines for y in read(line)]) for panel in arranged]
    shown = [(panel, series) for panel, series in shown if series]
    kinds: dict[Hashable, list[Records]] = {}
    for panel, series in shown:
        kinds.setdefault(panel.kind, []).extend(y for _, z in series for y in (z.chosen, *z.every))
    scales = {kind: Scale.of(_worth_seeing(drawn, band), yscale) for kind, drawn in kinds.items()}

    axes, entries = axes_of([panel for panel, _ in shown], ax), []
    for own, (panel, series) in zip(axes, shown, strict=True):
        for line, one in series:
            handle, notes = _draw(own, line, one, scales[panel.kind], band)
            entries.append((handle, "\n".join([line.name, *(notes if len(axes) == 1 else [])])))
        own.set(xscale=xscale, xmargin=0)
        scales[panel.kind].apply(own)
        canvas.label(own, look.text(_CLOCKS[x]), panel.row, panel.title)
    drawn = [records for kind in kinds.values() for records in kind]
    entries += [canvas.diverged_key()] * any(records.diverged.any() for records in drawn)
    note = ""
    if (seeds := max(records.diverged.shape[1] for records in drawn)) > 1:
        note = f"Median of {seeds:,} seeds" + f", with the central {band:.0%} shaded" * (band > 0)
    return canvas.conclude(axes, entries, note, is_ours=ax is None)


def _timed(records: Records, x: str, rows: int | None, xscale: str) -> Records:
    """The records as real numbers, with `steps` in the units of `x`."""
    sampler, size = records.settings.sampler, records.settings.batch_size or 0
    rows = as_count("rows", rows) if rows is not None else sampler and sampler.rows
    if x == "epochs" and size and not rows:
        raise ValueError('x="epochs" and rows go together here. Pass rows=problem.rows too.')
    units = {"steps": 1, "examples": size, "epochs": size / (rows or 1), "compute": records.flops}
    if not units[x] and not np.isnan(records.values).all():
        lacks = "no count of their operations" if x == "compute" else "no batch size"
        raise ValueError(f'these runs have {lacks}, so {x} cannot be drawn. Use x="steps".')
    first = int(xscale == "log" and len(records.steps) > 1)  # That scale has no place for step 0.
    values = records.values[:, :, first:].real.astype(float)
    return records._replace(steps=records.steps[first:] * units[x], values=values)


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


def _draw(ax: Axes, line: Line, one: Series, scale: Scale, band: float) -> tuple[object, list[str]]:
    style, thinned = line.style, False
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
    (handle,) = ax.plot(steps, median, linewidth=1.8, zorder=3, label=line.name, **style.line)
    for records in (one.chosen, *one.every):  # Runs that all diverged have no line that counts.
        ax.update_datalim(np.c_[records.steps, records.steps], updatey=False)
    return handle, one.notes + [f"(thinned to {_MOST_LINES:,} lines)"] * bool(thinned)


def _thin(lines: np.ndarray) -> np.ndarray:
    return lines[np.linspace(0, len(lines) - 1, min(len(lines), _MOST_LINES)).astype(int)]


def _bundle(ax: Axes, x: np.ndarray, lines: np.ndarray, style: Style) -> None:
    from matplotlib.collections import LineCollection

    points = list(np.stack(np.broadcast_arrays(x, lines), axis=-1))
    alpha = np.clip(1.5 / np.sqrt(len(lines) + 1), 0.08, 0.8)
    bundle = LineCollection(points, linewidths=0.8, alpha=alpha, **style.line)
    ax.add_collection(bundle, autolim=False)
