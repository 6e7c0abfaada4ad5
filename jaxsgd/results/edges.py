"""Where a configuration lies in its space: at an edge, or beside one that diverged.

Distances are counted in cells. On an axis of a grid a cell is one value. `n` points scattered over
`d` axes resolve each of them about as finely as a grid of `n ** (1 / d)` values.
"""

import numpy as np

from jaxsgd.results.labels import ConfigTable

_MIN_SCATTERED_CELLS = 5  # So that the margin of an axis is at most a tenth of it.


def edges(table: ConfigTable, place: int) -> dict[str, str]:
    """The axes on which a configuration is within half a cell of the `"low"` or `"high"` end.

    Zero is a natural limit, not an edge. Two values of anything but the learning rate are taken
    for a choice between alternatives.
    """
    found = {}
    for name, cell in _cells(table).items():
        values, codes = table.axes[name]
        count, rank = int((~np.isnan(values)).sum()), codes[place]
        if rank >= count or values[rank] == 0 or count < (2 if name == "learning_rate" else 3):
            continue
        if min(rank, count - 1 - rank) + 0.5 <= cell / 2:
            found[name] = "low" if rank < count / 2 else "high"
    return found


def neighbours(table: ConfigTable, place: int) -> np.ndarray:
    """Which configurations are within one cell, and agree in all that is not a number.

    Scattered points may have none so close, so the nearest two for each such axis count as well.
    """
    cells, squares = _cells(table), np.zeros(len(table.configs))
    for name, (values, codes) in table.axes.items():
        apart = codes != codes[place]
        if name in cells:
            squares += ((codes - codes[place]) / cells[name]) ** 2
            apart &= np.isnan(values[codes]) | np.isnan(values[codes[place]])
        squares[apart] = np.inf
    nearest = np.sort(squares[np.isfinite(squares)])[: 1 + 2 * sum(x > 1 for x in cells.values())]
    return squares <= max(1, nearest[-1])


def _cells(table: ConfigTable) -> dict[str, float]:
    """For each numeric axis, the number of its values in a cell."""
    size = len(table.configs)
    counts = {name: len(x) for name, (x, _) in table.axes.items() if x.dtype.kind in "if"}
    scattered = [name for name, count in counts.items() if count == size]
    resolution = max(size ** (1 / max(len(scattered), 1)), min(size, _MIN_SCATTERED_CELLS))
    return {name: size / resolution if name in scattered else 1.0 for name in counts}
