"""Share runs out among the panels and the lines of a figure, so that no condition is tuned."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxsgd.core.display import show_value
from jaxsgd.plot import canvas
from jaxsgd.plot.palette import Style, nth, shades, styles
from jaxsgd.results.labels import ConfigTable

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

Names = str | Sequence[str] | None
Colors = Mapping[Any, Any] | Sequence[Any] | None
_BARE = "optimizer", "problem", "metric"  # Their values speak for themselves.
_MOST_LINES, _MOST_COLUMNS = 100, 6


class Look(NamedTuple):
    """The user's colours and labels."""

    colors: Colors = None
    labels: Mapping[Any, str] | None = None

    def text(self, value: Any) -> str:
        """The label of a name or a value."""
        if not isinstance(self.labels, Mapping | None):
            raise TypeError('labels must be a dict, such as {"val_loss": "Validation loss"}.')
        return next(
            (str(x) for k, x in (self.labels or {}).items() if k == value), show_value(value)
        )

    def describe(self, values: Mapping[str, Any]) -> str:
        return ", ".join(
            self.text(x) if name in _BARE else f"{self.text(name)} = {self.text(x)}"
            for name, x in values.items()
        )

    def styles(self, name: str, values: Sequence[Any]) -> list[Style]:
        """A style for each value of a column."""
        if name == "optimizer":
            found = list(styles(values).values())
        elif all(isinstance(x, numbers.Real) for x in values) and len(values) > 2:
            found = shades(values)
        else:
            found = list(map(nth, range(len(values))))
        if self.colors is None:
            return found
        if isinstance(self.colors, Mapping):
            chosen = [next((c for k, c in self.colors.items() if k == x), None) for x in values]
        else:
            chosen = [self.colors] if isinstance(self.colors, str) else list(self.colors)
        if len(chosen) < len(values) or all(x is None for x in chosen):
            raise ValueError(
                f"colors must be a list with a colour for each {name}, or a dict with some of "
                f"{list(values)} as keys; got {self.colors!r}."
            )
        return [
            x if c is None else x._replace(color=c) for x, c in zip(found, chosen, strict=False)
        ]


class Part(NamedTuple):
    """The runs of one line: the `values` that set them apart, and their places or the one run."""

    values: dict[str, Any]
    runs: Any


class Line(NamedTuple):
    name: str
    style: Style
    metric: str
    runs: Any


class Panel(NamedTuple):
    """Panels with one `row` show the same metrics, and those with one `kind` can share a scale.

    Attributes:
        first: The value of the first thing that sets it apart from other panels of its row.
    """

    title: str
    row: str
    kind: tuple[str, Any]
    first: str
    lines: list[Line]


def as_names(names: Names) -> list[str]:
    if isinstance(names, Mapping):
        raise TypeError(
            f"a figure takes a name or a list, got {names!r}. Of a list of metrics, each problem "
            "shows those that it has."
        )
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def parts_of(
    table: ConfigTable, hue: Names, panels: Names, across: Collection[str] = ()
) -> tuple[list[Part], list[str]]:
    """Split configurations by the optimizer, each condition and the given columns; and the hue.

    A condition that lies `across` an axis stays within the lines.
    """
    given = [*as_names(hue), *as_names(panels)]
    for name in given:
        if name not in (*table.columns, "metric") or name in across or given.count(name) > 1:
            known = [x for x in (*table.columns, "metric") if x not in across]
            raise ValueError(f"cannot split the figure by {name!r}. Name each of {known} once.")
    varying = [x for x in ("optimizer", *table.conditions) if x in table.axes and x not in across]
    spare = [x for x in varying if x not in given and x != "problem"]
    hues = as_names(hue) or spare[:1] or ["optimizer"]
    names = [x for x in dict.fromkeys([*hues, *given, *varying]) if x != "metric"]
    split = table.places_by(names)
    if len(split) > _MOST_LINES * canvas.MOST_PANELS:
        raise ValueError(f"{names} split the runs into {len(split):,} lines. Choose some with sel.")
    return [Part(table.values_at(places[0], names), places) for places in split], hues


def parts_of_frame(frame: pd.DataFrame, hue: Names, *across: str) -> tuple[list[Part], list[str]]:
    """Like `parts_of`, for the rows of a table whose index has the optimizer and the conditions."""
    keys = frame.index.to_frame(index=False)
    if unknown := {*across, *as_names(hue)} - set(keys):
        raise ValueError(f"there is no condition {unknown.pop()!r}; choose from {list(keys)}.")
    varying = [x for x in keys if x not in across and keys[x].nunique(dropna=False) > 1]
    hues = as_names(hue) or [x for x in varying if x != "problem"][:1] or ["optimizer"]
    names = list(dict.fromkeys([*hues, *varying]))
    groups = keys.groupby(names, sort=False, dropna=False)
    return [Part(dict(zip(names, x, strict=True)), part.index) for x, part in groups], hues


def arrange(
    parts: Iterable[Part], metrics: Sequence[str], hues: list[str], look: Look
) -> list[Panel]:
    """Lines for the `hues`, and panels for all else. The first hue has colours, others dashes."""
    if not metrics:
        raise ValueError("the list of metrics is empty. Name at least one.")
    parts = [
        Part({"metric": x} | part.values, part.runs)
        for x, part in itertools.product(metrics, parts)
    ]
    firsts, rests = (
        _distinct([[part.values[x] for x in names] for part in parts])
        for names in (hues[:1], hues[1:])
    )
    if len(firsts) * len(rests) > _MOST_LINES:
        raise ValueError(
            f"hue={hues} gives {len(firsts) * len(rests):,} lines. Choose some with sel."
        )
    colored, found = look.styles(hues[0], [x for (x,) in firsts]), dict[str, Panel]()
    for values, runs in parts:
        style = colored[firsts.index([values[hues[0]]])]
        if len(rests) > 1:
            style = nth(rests.index([values[x] for x in hues[1:]]))._replace(color=style.color)
        where = {name: x for name, x in values.items() if name not in hues}
        row = ", ".join(map(look.text, metrics if "metric" in hues else [where.pop("metric")]))
        panel = Panel(
            look.describe(where), row, (row, where.get("problem")), repr([*where.values()][:1]), []
        )
        name = look.describe({x: values[x] for x in hues})
        found.setdefault(repr((row, where)), panel).lines.append(
            Line(name, style, values["metric"], runs)
        )
    return list(found.values())


def axes_of(panels: Sequence[Panel], given: Axes | Iterable[Axes] | None) -> list[Axes]:
    """An axes for each panel. Where several things vary, the metric or the first gets the rows."""
    rows = len({panel.row for panel in panels})
    rows = rows if rows > 1 else len({panel.first for panel in panels})
    is_grid = 1 < rows < len(panels) <= _MOST_COLUMNS * rows and not len(panels) % rows
    return canvas.grid(given, len(panels), len(panels) // rows if is_grid else None)


def _distinct(values: list[list[Any]]) -> list[list[Any]]:
    return list({repr(x): x for x in values}.values())
