"""Scores against one hyperparameter or condition, and the best value against a condition."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxsgd.core.display import show_count
from jaxsgd.plot import canvas
from jaxsgd.plot.facets import (
    Colors,
    Line,
    Look,
    Names,
    arrange,
    as_names,
    axes_of,
    parts_of,
    parts_of_frame,
)
from jaxsgd.plot.palette import GREY
from jaxsgd.plot.records import show_diverged
from jaxsgd.plot.scales import Scale
from jaxsgd.plot.values import ValueAxis, score_name
from jaxsgd.results.matching import best_of_each, factorize
from jaxsgd.results.result import Result
from jaxsgd.results.scores import DIVERGED, At, on_seeds, seed_mean, shared_seeds
from jaxsgd.storage.table import GroupRuns

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_MOST_MARKERS = 40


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
        tuned = line.runs[best_of_each(codes[line.runs], means[line.runs])]
        sign = criteria[line.metric].sign
        scores = sign * on_seeds(costs[line.metric][tuned], seeds)
        return _Profile(
            line, codes[tuned], scores, sign, show_diverged(statuses[line.runs] == DIVERGED)
        )

    def is_recorded(line: Line) -> bool:
        return line.metric in table.find(table.configs[line.runs[0]])[0].metrics()

    arranged = [x._replace(lines=list(filter(is_recorded, x.lines))) for x in arranged]
    arranged = [panel for panel in arranged if panel.lines]
    profiles = [list(map(profile, panel.lines)) for panel in arranged]
    kinds: dict[Hashable, list[np.ndarray]] = {}
    for panel, own in zip(arranged, profiles, strict=True):
        kinds.setdefault(panel.kind, []).extend(x.scores[np.isfinite(x.scores).all(1)] for x in own)
    scales = {kind: Scale.of(np.concatenate(x), yscale) for kind, x in kinds.items()}

    axes, axis, entries = axes_of(arranged, ax), ValueAxis.of(values), []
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
        name = panel.row if panel.row not in metrics else score_name(panel.row, at)
        canvas.label(own_ax, look.text(hyperparam), name, panel.title)
    ring = canvas.key(marker="o", fillstyle="none", color=GREY, linestyle="none")
    entries += [(ring, "best")] * has_best + [canvas.diverged_key()] * (crosses > 0)
    if pruned := int(table.join(lambda x: x.pruned)[shown].sum()):
        entries.append(canvas.remark(f"not shown: {show_count(pruned, 'pruned configuration')}"))
    for part in lacking:
        name = look.describe({x: part.values[x] for x in ("optimizer", *hues) if x in part.values})
        entries.append(canvas.remark(f"{name}: no {look.text(hyperparam)}"))
    is_tuned = any(len(x.codes) < len(x.line.runs) for own in profiles for x in own)
    count = profiles[0][0].scores.shape[1]
    notes = [f"mean and range of {count:,} seeds"] * (count > 1)
    notes += [f"{'other ' * has_best}hyperparameters tuned at each point"] * is_tuned
    return canvas.conclude(axes, entries, "; ".join(notes).capitalize(), is_ours=ax is None)


def _draw_profile(
    ax: Axes, profile: _Profile, axis: ValueAxis, scale: Scale, has_ring: bool, row: int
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


def optimum(
    best: pd.DataFrame,
    x: str,
    *,
    hue: Names = None,
    colors: Colors = None,
    labels: Mapping[Any, str] | None = None,
    ax: Axes | Iterable[Axes] | None = None,
) -> Any:
    """Draw the best value of a hyperparameter against a condition, with its interval.

    A hollow marker stands where it is not bracketed.

    Args:
        best: What `Result.optimum` returned.
        x: One of its conditions.
        hue, colors, labels: As in `curves`. What is neither `x` nor the hue gets panels.
    """
    if not {"value", "low", "high", "bracketed"} <= set(getattr(best, "columns", ())):
        raise TypeError(f"got a {type(best).__name__}. Pass what result.optimum(metric) returns.")
    (parts, hues), look = parts_of_frame(best, hue, x), Look(colors, labels)
    arranged = arrange(parts, [best.attrs.get("hyperparam", "value")], hues, look)
    values, codes = factorize(best.index.get_level_values(x).to_numpy())
    found, is_closed = best[["value", "low", "high"]].to_numpy(float), best["bracketed"].to_numpy()
    seen = np.concatenate([found[:, 0], found[is_closed].ravel()])
    scale = Scale.of(seen, "log" if best.attrs.get("is_log") else None)
    axes, axis, entries = axes_of(arranged, ax), ValueAxis.of(values), []
    for own, panel in zip(axes, arranged, strict=True):
        axis.apply(own, "x")
        for name, style, _, rows in panel.lines:
            rows = rows[np.argsort(codes[rows])]
            places, (value, low, high) = axis.places[codes[rows]], scale.tame(found[rows]).T
            (line,) = own.plot(places, value, marker=style.marker, label=name, **style.line)
            own.vlines(places, low, high, color=style.color, alpha=0.5)
            loose = ~is_closed[rows]
            own.plot(places[loose], value[loose], style.marker, color=style.color, mfc="white")
            entries.append((line, name))
        scale.apply(own)
        canvas.label(own, look.text(x), f"best {panel.row}", panel.title)
    hollow = canvas.key(marker="o", mfc="white", color=GREY, linestyle="none")
    entries += [(hollow, "not bracketed")] * (not is_closed.all())
    return canvas.conclude(axes, entries, "", is_ours=ax is None)
