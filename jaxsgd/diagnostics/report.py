"""What every diagnostic's report shares: a summary line, and a table as text, HTML or a frame."""

import abc
import html
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from jaxsgd.core.display import text_table

if TYPE_CHECKING:
    import pandas as pd

Columns = Mapping[str, Collection[object]]

_MOST_ROWS = 24


class Report(abc.ABC):
    """The base of the reports. Declare one with `dataclass(frozen=True, repr=False, eq=False)`."""

    @abc.abstractmethod
    def _summary(self) -> str:
        """The finding, in a sentence or a few."""

    @abc.abstractmethod
    def _columns(self) -> Columns:
        """The table behind the finding, as named sequences of one length."""

    def to_frame(self) -> "pd.DataFrame":
        """The report's table."""
        import pandas as pd

        return pd.DataFrame(dict(self._columns()))

    def __repr__(self) -> str:
        lines = text_table({name: list(map(_cell, x)) for name, x in self._columns().items()})
        if (hidden := len(lines) - 1 - _MOST_ROWS) > 0:
            lines[-hidden:] = [f"... and {hidden} more rows in to_frame()"]
        return "\n".join([self._summary(), *(lines if len(lines) > 1 else [])])

    def _repr_html_(self) -> str:
        frame, summary = self.to_frame(), html.escape(self._summary()).replace("\n", "<br>")
        table = frame.to_html(index=False, float_format=_cell, max_rows=_MOST_ROWS)
        return f"<p>{summary}</p>{'' if frame.empty else table}"


def _cell(value: Any) -> str:
    value = value.item() if getattr(value, "shape", None) == () else value
    return f"{value:.4g}" if isinstance(value, float | complex) else str(value)
