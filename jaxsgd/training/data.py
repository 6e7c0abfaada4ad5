"""Turn the data people have into JAX arrays that share a row axis."""

import numbers
from collections.abc import Iterable, Mapping

import jax
import numpy as np

from jaxsgd.core.trees import PyTree

MAX_ROWS = 2**31 - 1
_RESOLUTION = 1e-3  # The share of a column's range that rounding to 32 bits may lose.
_FEW_ROWS = 4


def is_loader(data: object) -> bool:
    """Whether `data` yields batches on the host, as opposed to holding rows."""
    holds_rows = hasattr(data, "__array__") or isinstance(data, Mapping | str | range)
    return isinstance(data, Iterable) and not holds_rows and jax.tree_util.all_leaves([data])


def to_host(data: PyTree, name: str) -> PyTree:
    """Convert each leaf to a NumPy array of a dtype that JAX has. JAX arrays pass through."""

    def holds_rows(node: object) -> bool:
        if isinstance(node, list) and node is not data:
            return not (node and isinstance(node[0], Mapping))
        first = node
        while isinstance(first, list) and first:
            first = first[0]
        if type(node) is tuple and node:
            first = node[0]
        return isinstance(first, numbers.Number | np.bool_)

    tree = jax.tree.map_with_path(
        lambda path, leaf: _to_array(leaf, name + jax.tree_util.keystr(path)),
        data,
        is_leaf=holds_rows,
    )
    _check_rows(tree, name)
    return tree


def to_device(data: PyTree, name: str) -> PyTree:
    """Like `to_host`, with the result on the default device."""
    return jax.device_put(to_host(data, name))


def with_columns_of(data: PyTree, rows: PyTree) -> PyTree:
    """`rows`, with the columns of each table in the order that its partner in `data` has them."""
    if hasattr(data, "columns") and hasattr(rows, "columns"):
        order, own = list(data.columns), list(rows.columns)
        return rows[order] if order != own and set(order) == set(own) else rows
    if type(rows) is dict and isinstance(data, Mapping):
        return {name: with_columns_of(data.get(name), part) for name, part in rows.items()}
    is_paired = isinstance(rows, tuple | list) and isinstance(data, tuple | list)
    if is_paired and len(rows) == len(data) and any(hasattr(part, "columns") for part in rows):
        return getattr(rows, "_make", type(rows))(map(with_columns_of, data, rows))
    return rows


def count_rows(data: PyTree) -> int:
    """The length of the row axis."""
    return jax.tree.leaves(data)[0].shape[0]


def shared_rows(batch: PyTree) -> int | None:
    """The length of the first axis, if every leaf has the same. A data function's need not."""
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(batch)}
    return next(iter(lengths.pop()), None) if len(lengths) == 1 else None


def take_rows(data: PyTree, rows: jax.Array) -> PyTree:
    """Gather `rows`, which must be in range, from every leaf."""
    return jax.tree.map(
        lambda leaf: leaf.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False), data
    )


def _to_array(leaf: object, name: str) -> jax.Array | np.ndarray:
    if isinstance(leaf, jax.Array):
        return leaf
    if np.ma.is_masked(leaf):
        raise ValueError(
            f"{name} has masked entries, whose hidden values would be trained on. Fill them in "
            "with .filled(...), and pass the mask as another leaf if the loss needs it."
        )
    try:
        array = np.asarray(leaf)
        if array.dtype == object:
            array = np.asarray(array.tolist())
    except ValueError as error:
        raise ValueError(
            f"{name} has rows of different shapes. A list holds rows: pad them to one shape, or "
            "use a tuple or a dict for separate arrays."
        ) from error
    if array.dtype.kind in "OSUMm":
        raise TypeError(
            f"{name} holds values that are not numbers (dtype {array.dtype}). Encode text and "
            "dates as numbers, fill in missing values, and make sparse matrices dense."
        )
    native = array.dtype.newbyteorder("=") if array.dtype.kind in "iufc" else array.dtype
    dtype = jax.dtypes.canonicalize_dtype(np.float64 if native == np.longdouble else native)
    with np.errstate(over="ignore"):
        converted = array.astype(dtype)  # A copy: later writes to the user's array change nothing.
    if converted.itemsize < array.itemsize:
        exact = array.dtype.kind in "iu"
        lost = converted != array if exact else np.isinf(converted) != np.isinf(array)
        if lost.any():
            raise ValueError(
                f"{name} holds {array[lost][0]}, which does not fit in {dtype}. Rescale it, or "
                'call jax.config.update("jax_enable_x64", True) first.'
            )
        if array.dtype.kind == "f" and array.ndim and len(array):
            _check_resolution(array, converted, name)
    return converted


def _check_resolution(array: np.ndarray, converted: np.ndarray, name: str) -> None:
    """Refuse a column whose values are so close, for their size, that rounding merges them."""
    low, high = (
        np.atleast_1d(reduce(array, axis=0)) for reduce in (np.fmin.reduce, np.fmax.reduce)
    )
    with np.errstate(invalid="ignore"):  # A column may hold infinities.
        span, size = high - low, np.fmax(np.abs(low), np.abs(high))
        rounding = size * np.finfo(converted.dtype).eps / 2
        # A column that varies only in its last digits is a constant with rounding errors.
        blurred = (rounding > _RESOLUTION * span) & (span > 1e-12 * size)
    if len(array) < _FEW_ROWS:  # They may be close by chance, so only whole units count.
        blurred &= rounding >= 1
    for column in map(tuple, np.argwhere(blurred)):
        rows = (slice(None), *column)[: array.ndim]
        if np.nanmax(np.abs(converted[rows] - array[rows])) > _RESOLUTION * span[column]:
            where = f"[:, {', '.join(map(str, column))}]" if array.ndim > 1 else ""
            raise ValueError(
                f"{name}{where} runs from {low[column]} to {high[column]}, which {converted.dtype} "
                "cannot tell apart well. Centre it by subtracting its mean. If the differences do "
                "not matter, convert it with .astype(np.float32)."
            )


def _check_rows(tree: PyTree, name: str) -> None:
    shapes = {
        name + jax.tree_util.keystr(path): leaf.shape
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
    for label, shape in (shapes or {name: (0,)}).items():
        if not shape or not shape[0]:
            raise ValueError(
                f"{label} has no rows (shape {shape}). Every leaf needs a first axis with at "
                "least one row; pass data=None for a function with no data."
            )
    (first, (rows, *_)), *others = shapes.items()
    for label, shape in others:
        if shape[0] != rows:
            raise ValueError(
                f"{name} leaves disagree on the number of rows: {first} has {rows}, {label} has "
                f"{shape[0]}. Every leaf needs the same first axis."
            )
    if rows > MAX_ROWS:
        raise ValueError(f"{name} has {rows} rows; the limit is {MAX_ROWS}. Use a data loader.")
