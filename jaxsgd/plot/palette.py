"""One colour and one line style for each optimizer, wherever it is drawn."""

import itertools
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

# Okabe and Ito's colours, with a wine red in place of their yellow, which is lost on white.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
PINK, SKY, WINE, BLACK = "#CC79A7", "#56B4E9", "#882255", "#000000"
GREY = "#666666"

# From Paul Tol's schemes, so that no other name looks like one of the eight methods.
_OTHER_COLORS = (
    *("#332288", "#117733", "#999933", "#CC6677", "#AA4499"),
    *("#44AA99", "#EE3377", "#997700", "#888888", "#663333"),
)
_DASHES = ((), (5, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (2.5, 1.2), (9, 2), (4, 1, 1, 1, 1, 1))
_MARKERS = "osD^vPh"


class Style(NamedTuple):
    """How a name is drawn: `ax.plot(x, y, **style.line)`."""

    color: Any
    dashes: tuple[float, ...]
    marker: str

    @property
    def line(self) -> dict[str, Any]:
        """The colour and the line style, as keyword arguments."""
        return {"color": self.color, "linestyle": (0, self.dashes) if self.dashes else "-"}


def _style(color: str, pattern: int) -> Style:
    lap, place = divmod(pattern, len(_DASHES))
    return Style(color, _DASHES[place] + (lap + 1, 3) * (lap > 0), _MARKERS[place])


_KNOWN = {
    "sgd": _style(BLUE, 0),
    "adam": _style(RED, 1),
    "momentum": _style(GREEN, 3),
    "gd": _style(BLACK, 5),
    "nag": _style(PINK, 4),
    "adagrad": _style(ORANGE, 6),
    "rmsprop": Style(SKY, (7, 1.2, 2.5, 1.2), "<"),
    "adamw": _style(WINE, 2),
}


def styles(names: Iterable[str]) -> dict[str, Style]:
    """The style of each name in one figure.

    The eight methods have fixed styles, in any letter case. Any other name gets its style from its
    spelling, and moves to the next free one only if another of `names` has its colour.

    >>> styles(["Adam"])["Adam"] == styles(["lion", "adam"])["adam"]
    True
    """
    names, chosen = list(names), dict[str, Style]()
    for name in sorted(set(names)):
        start = zlib.crc32(name.lower().encode()) % (len(_OTHER_COLORS) * len(_DASHES))
        others = (
            _style(_OTHER_COLORS[slot % len(_OTHER_COLORS)], slot // len(_OTHER_COLORS))
            for slot in itertools.count(start)
        )
        known = [_KNOWN[name.lower()]] if name.lower() in _KNOWN else []
        taken = {style.color for style in chosen.values()}
        taken = set() if taken.issuperset(_OTHER_COLORS) else taken
        free = (x for x in itertools.chain(known, others) if x.color not in taken)
        chosen[name] = next(x for x in free if x not in chosen.values())
    return {name: chosen[name] for name in names}


def nth(index: int) -> Style:
    """Styles in order, for lines that are not optimizers."""
    colors = [style.color for style in _KNOWN.values()]
    return _style(colors[index % len(colors)], index % len(_DASHES))


def shades(values: Sequence[float]) -> list[Style]:
    """Styles from dark to light, in the order of some numbers."""
    from matplotlib import colormaps, colors

    ranks = [sorted(values).index(value) for value in values]
    found = [colors.to_hex(colormaps["viridis"](0.85 * x / (len(values) - 1))) for x in ranks]
    return [Style(x, (), _MARKERS[k % len(_MARKERS)]) for x, k in zip(found, ranks, strict=True)]
