"""Tables for terminals and notebooks."""

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


def show_hyperparams(hyperparams: Mapping[str, object]) -> str:
    return ", ".join(
        f"{name}={format(value, '.4g') if isinstance(value, float) else _show(value)}"
        for name, value in hyperparams.items()
    )


def text_table(columns: Mapping[str, Sequence[str]]) -> list[str]:
    """Lines with the columns aligned to the left, under their names."""
    widths = [max(map(len, [name, *cells])) for name, cells in columns.items()]
    rows = [columns, *zip(*columns.values(), strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def html_page(above: Iterable[str], table: "pd.DataFrame", below: Iterable[str] = ()) -> str:
    """A table between lines of text. Everything is escaped."""

    def paragraphs(lines: Iterable[str]) -> str:
        return "".join(f"<p>{html.escape(line.strip())}</p>" for line in lines)

    body = table.to_html(escape=True, border=0, float_format="{:.4g}".format)
    return f"<div>{paragraphs(above)}{body}{paragraphs(below)}</div>"


def _show(value: object) -> str:
    return getattr(value, "__name__", None) or repr(value)
