"""Axes, labels and legends. Text is shown as it was typed, and never read as mathematics."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsgd.plot.palette import GREY

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

Legend = list[tuple[object, str]]
CROSS: dict[str, Any] = {"marker": "x", "linestyle": "none", "markeredgewidth": 1.5, "zorder": 5}
STAR: dict[str, Any] = {
    "marker": "*",
    "linestyle": "none",
    "markersize": 14,
    "color": "#F0E442",
    "markeredgecolor": "black",
    "zorder": 6,
}
MOST_PANELS = 48
_COLUMNS = 4
_PANEL = 3.7, 3.1  # Inches.
_LEGEND_LINES = 26
_PAD = 0.07  # Inches above the axes, enough for a cross on their edge.


def axes(ax: Axes | None, size: tuple[float, float] = (8.5, 4.8), **options: object) -> Any:
    """The given axes, or those of a new figure."""
    return panels(None if ax is None else [ax], 1, size, None, **options)[0]


def grid(
    given: Axes | Iterable[Axes] | None,
    count: int,
    columns: int | None = None,
    alone: tuple[float, float] = (8.5, 4.8),
    each: tuple[float, float] = _PANEL,
) -> list[Axes]:
    """The given axes, or `count` of them in even rows. Each has a size, or one `alone`."""
    if count > MOST_PANELS:
        raise ValueError(
            f"the figure would have {count:,} panels; the limit is {MOST_PANELS}. Choose some "
            "conditions with sel, or draw one of them as the hue."
        )
    columns = columns or math.ceil(count / math.ceil(count / _COLUMNS))
    size = each[0] * columns + 1.5, each[1] * math.ceil(count / columns) + 0.4
    return panels(given, count, alone if count == 1 else size, columns)


def returned(axes: Sequence[Axes]) -> Any:
    """One axes as it is, and several as an array."""
    return axes[0] if len(axes) == 1 else np.array(axes)


def panels(
    given: Axes | Iterable[Axes] | None,
    count: int,
    size: tuple[float, float],
    columns: int | None = None,
    **options: object,
) -> list[Axes]:
    """The given axes, or `count` of them in a new figure, by default side by side."""
    from matplotlib.axes import Axes

    if given is not None:
        given = given.flat if isinstance(given, np.ndarray) else given
        found = list(given) if isinstance(given, Iterable) else [given]
        if len(found) != count or not all(isinstance(ax, Axes) for ax in found):
            raise TypeError(
                f"ax must be {count} matplotlib Axes, got {[type(x).__name__ for x in found]}. "
                f"Make them with plt.subplots(1, {count}), or leave ax out."
            )
        return found
    import matplotlib.pyplot as plt
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    layout = ConstrainedLayoutEngine(h_pad=_PAD)
    figure, columns = plt.figure(figsize=size, layout=layout), columns or count
    cells = figure.add_gridspec(math.ceil(count / columns), columns)
    found = [figure.add_subplot(cells[place], **options) for place in range(count)]
    for ax in found:
        ax.spines[["top", "right"]].set_visible(False)
        ax.set_axisbelow(True)
        ax.grid(color="0.92")
    return found


def wrap(text: str, width: int) -> str:
    return "\n".join(textwrap.fill(line, width) for line in text.splitlines())


def label(ax: Axes, x: str, y: str, title: str = "") -> None:
    ax.set_xlabel(wrap(x, 60), parse_math=False)
    ax.set_ylabel(wrap(y, 45), parse_math=False)
    if title:
        entitle(ax, title)


def entitle(ax: Axes, title: str) -> None:
    width = ax.get_window_extent().width / ax.figure.dpi
    # Only a linear scale can put a multiplier in the title's way, and looking for one is slow.
    height = None if ax.get_yscale() == "linear" else 1
    text = wrap(title, max(30, int(11 * width)))
    ax.set_title(text, loc="left", y=height, pad=8, fontsize="medium", parse_math=False)


def key(**options: Any) -> Line2D:
    """A legend's sample of a line or a marker, which is not drawn in the axes."""
    from matplotlib.lines import Line2D

    return Line2D([], [], **options)


def remark(text: str) -> tuple[Line2D, str]:
    """A legend's entry with no sample."""
    return key(linestyle="none"), text


def diverged_key() -> tuple[Line2D, str]:
    return key(color=GREY, **CROSS), "divergence"


def legend(ax: Axes, entries: Sequence[tuple[object, str]]) -> None:
    """Beside the axes if they have a figure to themselves that makes room, and otherwise inside."""
    if not entries:
        return
    figure = ax.get_figure(root=True)
    spec = ax.get_subplotspec()
    whole = spec is not None and spec.get_geometry()[:2] == (1, 1)
    alone = whole and figure is not None and len(figure.axes) == 1 and figure.get_layout_engine()
    owner: Any = ax
    place: dict[str, Any] = {"loc": "best", "framealpha": 0.85, "edgecolor": "none"}
    if alone:
        place = {"loc": "upper left", "bbox_to_anchor": (1.02, 1), "frameon": False}
    if alone and ax.name == "3d":  # These stay square, which misleads the layout.
        ax.set_anchor((0.15, 0.5))
        owner, place = figure, {"loc": "upper right", "frameon": False}
    _place_legend(owner, entries, **place)


def _place_legend(owner: Any, entries: Sequence[tuple[object, str]], **place: Any) -> None:
    texts = [wrap(text, 34) for _, text in entries]
    lines = sum(text.count("\n") + 1.3 for text in texts)
    size = "small" if lines <= _LEGEND_LINES else "x-small"
    columns = 1 + int(lines // (1.3 * _LEGEND_LINES))
    handles = [handle for handle, _ in entries]
    box = owner.legend(handles, texts, fontsize=size, ncols=columns, handlelength=2.8, **place)
    for text in box.get_texts():
        text.set_parse_math(False)


def conclude(
    axes: Sequence[Axes], entries: Iterable[tuple[object, str]], note: str, *, is_ours: bool
) -> Any:
    """Give one legend and one note to several panels, and return them as a plot does."""
    distinct = list({text: (handle, text) for handle, text in entries}.values())
    if len(axes) == 1 or not is_ours:
        legend(axes[-1], distinct)
    else:
        figure = axes[0].figure
        figure.suptitle(wrap(note, 100), x=0.01, ha="left", fontsize="medium", parse_math=False)
        _place_legend(figure, distinct, loc="outside right center", frameon=False)
    if len(axes) == 1 and note:
        entitle(axes[0], note)
    return returned(axes)


def legend_above(ax: Axes, entries: Sequence[tuple[object, str]]) -> None:
    """In one row, for axes that have no room inside or beside them."""
    if entries:
        handles, texts = zip(*entries, strict=True)
        place: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1), "frameon": False}
        box = ax.legend(handles, texts, fontsize="small", ncols=len(entries), **place)
        for text in box.get_texts():
            text.set_parse_math(False)


def require(value: object, kind: type, source: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(
            f"this figure draws a {kind.__name__}, got {type(value).__name__}. Pass what {source} "
            "returns."
        )
