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


def show_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def show_where(conditions: Mapping[str, object]) -> str:
    """Words to follow a verb, if there are any conditions."""
    return f" with {show_hyperparams(conditions)}" if conditions else ""


def show_value(value: object) -> str:
    """A value by itself, as in a table or a legend."""
    if isinstance(value, str | float):
        return value if isinstance(value, str) else f"{value:.4g}"
    return _show(value)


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
