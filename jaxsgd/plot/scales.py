"""Choose a scale and limits from the values that deserve to be seen."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.colors import Normalize

_SCALES = ("linear", "log", "symlog")
_LOG_RATIO = 20  # Values that span a smaller ratio are easier to read on a linear scale.
_MARGIN = 0.05
_LARGEST = 1e100  # Matplotlib overflows on its way to the ticks of much more.
_MOST_TICKS = 9
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


class Scale(NamedTuple):
    """A scale and the range of its values. `"symlog"` is linear below `threshold`.

    Attributes:
        least: The smallest size among the values, apart from 0.
    """

    kind: str
    low: float
    high: float
    least: float = 1.0

    @classmethod
    def of(cls, values: ArrayLike, kind: str | None = None) -> Self:
        """Logarithmic if the finite values span decades, with a linear part if some are zero."""
        if kind not in (None, *_SCALES):
            raise ValueError(f"the scale must be one of {_SCALES} or None, got {kind!r}.")
        values = np.asarray(values, float).ravel()
        values = values[np.isfinite(values)].clip(-_LARGEST, _LARGEST)
        sizes = np.abs(values[values != 0]).clip(1 / _LARGEST)
        least, most = (sizes.min(), sizes.max()) if sizes.size else (1.0, 1.0)
        if kind is None and (values > 0).all():
            kind = "log" if most > _LOG_RATIO * least else "linear"
        elif kind is None:
            kind = "symlog" if values.min() == 0 and most > _LOG_RATIO**3 * least else "linear"
        if kind == "log":
            values = values[values > 0].clip(least)
        low, high = (values.min(), values.max()) if values.size else (1.0, 1.0)
        if high - low <= 1e-9 * abs(high):
            spread = abs(high) / 10 or 1.0
            low, high = low - spread, high + spread
        return cls(kind, float(low), float(high), float(least))

    @property
    def threshold(self) -> float:
        return float(10 ** np.floor(np.log10(self.least)))

    @property
    def limits(self) -> tuple[float, float]:
        """The range, with a margin."""
        if self.kind == "log":
            margin = (self.high / self.low) ** _MARGIN
            return self.low / margin, self.high * margin
        if self.kind == "symlog":
            return self.low - max(abs(self.low), self.threshold / 2), self.high + abs(self.high)
        margin = _MARGIN * (self.high - self.low)
        return self.low - margin, self.high + margin

    def apply(self, ax: Axes, axis: str = "y") -> None:
        """Frame what has been drawn.

        Matplotlib is told that these values are the data, and keeps its autoscaling. So a scale
        that the user sets afterwards frames them too.
        """
        seen = np.array([self.low, self.high, np.clip(self.least, self.low, self.high)])
        getattr(ax.dataLim, f"update_from_data_{axis}")(seen, ignore=True)
        ax.ignore_existing_data_limits = False
        options = self._linear_part if self.kind == "symlog" else {}
        getattr(ax, f"set_{axis}scale")(self.kind, **options)
        getattr(ax, f"set_{axis}lim")(self.limits, auto=True)
        if self.kind == "linear":
            ax.ticklabel_format(axis=axis, useOffset=False)  # type: ignore[arg-type]
        self.tick(getattr(ax, f"{axis}axis"))

    def tick(self, axis: Axis) -> None:
        """Give a logarithmic axis a few ticks, all labelled. Ticks are most of a figure's cost."""
        from matplotlib import rcParams, ticker

        if self.kind == "linear":
            return
        axis.set_minor_locator(ticker.NullLocator())
        if self.kind == "log" and (ratio := self.high / self.low) < 300:
            # Powers of ten are too few here.
            between = ticker.LogLocator(subs=(1, 2, 5) if ratio < 50 else (1, 3))
            axis.set_major_locator(between if ratio > 8 else ticker.MaxNLocator(5))
            axis.set_major_formatter("{x:g}")
            return
        if self.kind == "symlog":
            axis.get_major_locator().set_params(numticks=_MOST_TICKS)  # type: ignore[call-arg]
        axis.set_major_formatter(_power_of_ten)
        # Matplotlib's own font supplies the raised digits that another may lack.
        axis.set_tick_params(labelfontfamily=[*rcParams["font.family"], "DejaVu Sans"])

    def norm(self) -> Normalize:
        """The same scale for colours."""
        from matplotlib import colors

        if self.kind == "symlog":
            return colors.SymLogNorm(vmin=self.low, vmax=self.high, **self._linear_part)
        return (colors.LogNorm if self.kind == "log" else colors.Normalize)(self.low, self.high)

    def tame(self, values: np.ndarray) -> np.ndarray:
        """Bring what is far out of view near enough for a line to be drawn towards it."""
        low, high = self.limits
        if self.kind == "log":
            return np.clip(values, low / 1e3, high * 1e3)
        return np.clip(values, low - 1e3 * (high - low), high + 1e3 * (high - low))

    def exits(self, x: np.ndarray, lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each line, the point at which it leaves the view for good, or else its last."""
        low, high = self.limits
        inside, rows = (lines >= low) & (lines <= high), np.arange(len(lines))
        last = np.where(inside, np.arange(len(x)), 0).max(axis=1)
        after = np.minimum(last + 1, len(x) - 1)
        start = np.nan_to_num(lines[rows, last], nan=high).clip(low, high)
        end = self.tame(np.where(np.isnan(lines[rows, after]), start, lines[rows, after]))
        edge = end.clip(low, high)
        near, far = (self._height(y) - self._height(start) for y in (edge, end))
        share = np.divide(near, far, out=np.zeros(len(lines)), where=far != 0)
        return x[last] + share * (x[after] - x[last]), edge

    @property
    def _linear_part(self) -> dict[str, Any]:
        """It widens with the range, to keep the label of zero clear of the next one."""
        decades = np.log10(max(-self.low, self.high) / self.threshold)
        return {"linthresh": self.threshold, "linscale": max(1, decades / 12)}

    def _height(self, values: np.ndarray) -> np.ndarray:
        if self.kind == "symlog":
            return np.arcsinh(values / self.threshold)
        return np.log(values) if self.kind == "log" else values


def _power_of_ten(value: float, position: float) -> str:
    """As plain text, which is laid out many times faster than Matplotlib's mathematics."""
    digits, _, exponent = f"{abs(value):.3e}".partition("e")
    if digits != "1.000":
        return f"{value:g}"
    return "−" * bool(value < 0) + "10" + str(int(exponent)).translate(_RAISED)
