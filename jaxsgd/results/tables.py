"""A paper's table, as LaTeX and as Markdown. The user's text stays text in both."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_LATEX = str.maketrans(
    {x: f"\\{x}" for x in "&%$#_{}"}
    | {x: f"{{{x}}}" for x in "[]*`"}  # After a row's end, LaTeX would read these as its options.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {x: rf"$\{unicodedata.name(x).split()[-1].lower()}$" for x in "αβγδεηθμρστ"}
    | {"λ": r"$\lambda$"}
)
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&$~#]")


class Number(NamedTuple):
    """A cell with a `mean` and its standard deviation, as text. It `is_best` among its rivals."""

    mean: str
    deviation: str = ""
    is_best: bool = False

    @classmethod
    def of(cls, scores: np.ndarray, is_best: bool = False) -> "Cell":
        """The scores of the seeds, with the digits that their spread supports."""
        if not np.isfinite(scores).all():
            return "diverged" if np.isinf(scores).any() else "-"
        mean, spread = scores.mean(), scores.std(ddof=1) if len(scores) > 1 else 0.0
        if not 1e-4 <= abs(mean) < 1e5 or spread < 1e-6 * abs(mean):
            return cls(f"{mean:.4g}", f"{spread:.2g}" * (len(scores) > 1), is_best)
        places = max(0, 1 - math.floor(math.log10(spread)))
        return cls(f"{mean:.{places}f}", f"{spread:.{places}f}", is_best)


Cell = str | Number


class Table(NamedTuple):
    """Rows of cells, of which the first `labels` are text. `footer` is set apart from them."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    labels: int
    note: str
    footer: Sequence[Cell] = ()

    def relabelled(self, labels: Mapping[str, str] | None) -> "Table":
        """With other text in the cells that `labels` names."""

        def line(cells: Sequence[Any]) -> list[Any]:
            return [(labels or {}).get(x, x) if isinstance(x, str) else x for x in cells]

        rows = list(map(line, self.rows))
        return self._replace(header=line(self.header), rows=rows, footer=line(self.footer))

    def latex(self) -> str:
        def line(cells: Sequence[Cell]) -> str:
            return " & ".join(map(_latex, cells)) + r" \\"

        columns = "l" * self.labels + "c" * (len(self.header) - self.labels)
        lines = [f"% {_one_line(self.note)}", rf"\begin{{tabular}}{{{columns}}}", r"\toprule"]
        lines += [line(self.header), r"\midrule", *map(line, self.rows)]
        lines += [r"\midrule", line(self.footer)] * bool(self.footer)
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])

    def markdown(self) -> str:
        def line(cells: Sequence[Cell]) -> str:
            return f"| {' | '.join(map(_markdown, cells))} |"

        rule = "|---" * self.labels + "|--:" * (len(self.header) - self.labels) + "|"
        rows = filter(None, [*self.rows, self.footer])
        return "\n".join([line(self.header), rule, *map(line, rows), "", _markdown(self.note), ""])


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _latex(cell: Cell) -> str:
    if isinstance(cell, str):
        return _one_line(cell).translate(_LATEX)
    mean, deviation = (re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", x) for x in cell[:2])
    mean = rf"\mathbf{{{mean}}}" if cell.is_best else mean
    return f"${mean}" + rf" \pm {deviation}" * bool(deviation) + "$"


def _markdown(cell: Cell) -> str:
    if isinstance(cell, str):
        return _MARKDOWN.sub(r"\\\g<0>", _one_line(cell))
    mean = f"**{cell.mean}**" if cell.is_best else cell.mean
    return mean + f" ± {cell.deviation}" * bool(cell.deviation)
