"""Tuned optimizers against each other, in one condition and across several."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsgd.plot import canvas
from jaxsgd.plot.facets import Colors, Look
from jaxsgd.plot.palette import BLACK, GREY, Style
from jaxsgd.plot.scales import Scale
from jaxsgd.results.comparison import Comparison
from jaxsgd.results.intervals import Estimate
from jaxsgd.results.overall import OverallComparison

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def comparison(
    compared: Comparison | OverallComparison,
    *,
    gaps: bool = False,
    colors: Colors = None,
    labels: Mapping[Any, str] | None = None,
    ax: Axes | Iterable[Axes] | None = None,
) -> Any:
    """Draw the tuned optimizers, best first, with their intervals and their seeds.

    Args:
        compared: What `Result.compare` returned. Its verdict is the title, and each of its
            conditions has a panel.
        gaps: Draw how far each is behind the leader, or the baseline. These paired intervals decide
            the verdict; those of the scores may overlap although the optimizers are separated.
        colors, labels: As in `curves`.
    """
    look = Look(colors, labels)
    if isinstance(compared, OverallComparison):
        titles, parts = list(map(look.describe, compared.conditions)), compared.comparisons
        names = list(compared.mean_ranks)
    else:
        canvas.require(compared, Comparison, "result.compare(metric)")
        titles, parts, names = [""], (compared,), [entry.optimizer for entry in compared.entries]
    styles = dict(zip(names, look.styles("optimizer", names), strict=True))
    shown = {name: canvas.wrap(look.text(name), 24) for name in names}
    height = len(names) * (0.25 + 0.17 * max(name.count("\n") + 1 for name in shown.values()))
    axes = canvas.grid(ax, len(parts), alone=(8.5, 2.2 + height), each=(3.7, 1.3 + height))
    for own, title, part in zip(axes, titles, parts, strict=True):
        _draw(own, part, gaps, styles)
        if own.get_xscale() == "linear":
            own.locator_params(axis="x", nbins=5 if len(axes) == 1 else 3, min_n_ticks=2)
        rows = [shown[entry.optimizer] for entry in part.entries]
        own.set_yticks(range(len(rows)), rows, parse_math=False)
        own.set_ylim(len(rows) - 0.4, -0.6)
        what = f" ({'lower' if part.mode == 'min' else 'higher'} is better)"
        if gaps:
            what = f": behind {look.text(part.baseline or part.entries[0].optimizer)} by"
        canvas.label(own, look.text(part.report) + what, "", title)
    mean = f"mean, {100 * parts[0].level:g}% interval" if parts[0].seeds > 1 else "score"
    keys: canvas.Legend = [(canvas.key(color=GREY, marker="o"), mean)]
    if any(x.separated and x.config is not None for part in parts for x in part.entries):
        hollow = canvas.key(color=GREY, marker="o", markerfacecolor="white")
        keys.append((hollow, "worse than the leader"))
    keys.append((canvas.key(color=GREY, marker="|", linestyle="none"), "one seed"))
    return canvas.conclude(axes, keys, compared.verdict, is_ours=ax is None)


def profile(
    compared: OverallComparison,
    *,
    colors: Colors = None,
    labels: Mapping[Any, str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the performance profile: how often each optimizer is within a factor of the best.

    Args:
        compared: What `Result.compare` returned for several conditions.
        colors, labels: As in `curves`.
    """
    canvas.require(compared, OverallComparison, "compare, on a result with several conditions,")
    shares, look, ranks = compared.profile(), Look(colors, labels), compared.mean_ranks
    ratios = np.append(shares.index, max(shares.index[-1] ** 1.1, shares.index[-1] + 1e-3))
    styles = look.styles("optimizer", list(ranks))
    ax, entries = canvas.axes(ax), []
    for (name, rank), style in zip(ranks.items(), styles, strict=True):
        heights = np.append(shares[name], shares[name].iloc[-1])
        (line,) = ax.step(ratios, heights, where="post", linewidth=1.8, label=name, **style.line)
        entries.append((line, f"{look.text(name)}\nmean rank {rank:.2f}"))
    Scale.of(ratios, "log" if ratios[-1] > 10 else "linear").apply(ax, "x")
    if ax.get_xscale() == "linear":
        ticks = ax.get_xticks()
        ax.set_xticks([1, *ticks[(ticks > 1 + np.diff(ticks)[0] / 3) & (ticks <= ratios[-1])]])
    Scale.of([0, 1], "linear").apply(ax)
    across = "factor by which the score is worse than the best"
    canvas.label(ax, across, "share of conditions within that factor", compared.verdict)
    canvas.legend(ax, entries)
    return ax


def _draw(ax: Axes, compared: Comparison, gaps: bool, styles: dict[str, Style]) -> None:
    sign, seen = 1 if compared.mode == "min" else -1, []
    origin = compared[compared.baseline] if compared.baseline else compared.entries[0]
    for row, entry in enumerate(compared.entries):
        color, _, marker = styles[entry.optimizer]
        if entry.config is None:
            text = f"no result: {entry.diverged:,} runs diverged, {entry.pending:,} pending"
            note = ax.text(0.5, row, text, color=color, transform=ax.get_yaxis_transform())
            note.set(ha="center", va="center", backgroundcolor="white")
            continue
        gap = entry.versus if compared.baseline else entry.gap
        mean, low, high = (gap or Estimate(0, 0, 0)) if gaps else entry.score
        seeds = sign * (entry.scores - origin.scores) if gaps else entry.scores
        ax.plot(seeds, np.full(len(seeds), row + 0.22), "|", color=color, alpha=0.6)
        ax.plot([low, high], [row, row], color=color, linewidth=2.2)
        face = "white" if entry.separated else color
        ax.plot(mean, row, marker=marker, color=color, markerfacecolor=face, markersize=8)
        seen += [mean, low, high, *seeds]
    if gaps:
        ax.axvline(0, color=BLACK, linewidth=0.8, zorder=1)
    Scale.of(seen, "linear" if gaps else None).apply(ax, "x")
