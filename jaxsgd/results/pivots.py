"""Lay the configurations of a sweep out on two axes."""

from typing import TYPE_CHECKING

import numpy as np

from jaxsgd.results.labels import ConfigTable
from jaxsgd.results.matching import factorize

if TYPE_CHECKING:
    import xarray as xr

_MAX_SPARSE_CELLS = 10**7


def pivot(
    table: ConfigTable, costs: np.ndarray, rows: str | None, columns: str | None, tune: bool
) -> "xr.DataArray":
    """The cost in each cell, or with `tune` the lowest of its costs; NaN where there is none."""
    import xarray as xr

    varying = list(table.axes)
    rows, columns = _choose_axes(table, rows, columns)
    table.require_one_condition("pivot", apart_from=(rows, columns))
    (row_values, row), (column_values, column) = (
        table.axes.get(name) or factorize(table.columns[name]) for name in (rows, columns)
    )
    shape = len(row_values), len(column_values)
    if shape[0] * shape[1] > max(_MAX_SPARSE_CELLS, len(costs)):
        raise ValueError(
            f"{len(costs):,} configurations would need {shape[0]:,} x {shape[1]:,} cells. pivot is "
            "for grids; plot a sampled space from summary()."
        )
    if not tune and np.bincount(row * shape[1] + column).max() > 1:
        others = [name for name in varying if name not in (rows, columns)]
        cause = f"{others} also vary" if others else "some are repeated"
        raise ValueError(
            f"several configurations share a cell of {rows} by {columns}, because {cause}. Narrow "
            "them with sel, or pass tune=True for the best in each cell."
        )
    cells = np.full(shape, np.nan)
    np.fmin.at(cells, (row, column), costs)
    return xr.DataArray(cells, {rows: row_values, columns: column_values}, (rows, columns))


def _choose_axes(table: ConfigTable, rows: str | None, columns: str | None) -> tuple[str, str]:
    given = [name for name in (rows, columns) if name is not None]
    if unknown := [name for name in given if name not in table.columns]:
        raise KeyError(f"cannot pivot on {unknown[0]!r}; choose from {list(table.columns)}.")
    if len(set(given)) < len(given):
        raise ValueError(f"rows and columns are both {rows!r}. Name two different axes.")
    spare = [name for name in table.axes if name not in given]
    if len(given) < 2 and len(given) + len(spare) != 2:
        raise ValueError(
            f"pivot needs two axes, and the ones that vary are {list(table.axes)}. Name the rows "
            "and the columns."
        )
    return rows or spare.pop(0), columns or spare.pop(0)
