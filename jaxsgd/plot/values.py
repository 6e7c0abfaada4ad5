"""An axis for the values of a hyperparameter or a condition, and the name of a score."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from jaxsgd.plot import canvas
from jaxsgd.results.matching import is_logarithmic
from jaxsgd.results.scores import At, as_at

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NAMES = 12


class ValueAxis(NamedTuple):
    """Where the sorted values of a hyperparameter go. What is not a number gets a named tick."""

    places: np.ndarray
    is_log: bool
    names: list[str] | None

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        is_numeric = values.dtype.kind in "iuf" and np.isfinite(values).all()
        if not is_numeric or (values[0] == 0 and is_logarithmic(values)):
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


def score_name(metric: str, at: At) -> str:
    match as_at(at):
        case "last" | "best":
            return f"{'final' if at == 'last' else at} {metric}"
        case (_, count):
            return f"{metric}, last {count} records"
    return f"{metric} at step {at}"
