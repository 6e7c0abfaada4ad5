"""Read features, targets and labels in the forms that people have them."""

import numbers
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    import pandas as pd
    from scipy.sparse import sparray, spmatrix

Tabular: TypeAlias = "ArrayLike | pd.DataFrame | sparray | spmatrix"


def as_numbers(values: Tabular, name: str) -> np.ndarray:
    """Rows of finite numbers, in float64."""
    dense = values.toarray() if hasattr(values, "toarray") else values
    try:
        array = np.asarray(_unmasked(dense))
        if array.dtype.kind in "cmM":
            raise TypeError(f"its dtype is {array.dtype}")
        if array.dtype == object:
            array = np.where(_is_missing(array), np.nan, array)
        array = array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be rows of real numbers, all of one length ({error}). Encode text and "
            "dates as numbers first."
        ) from error
    _require_rows(array, name)
    if not (finite := np.isfinite(array)).all():
        row, *column = np.argwhere(~finite)[0].tolist()
        place = f"row {row}" + (f", column {', '.join(map(str, column))}" if column else "")
        raise ValueError(
            f"{name} holds {array[~finite][0]} in {place}. Every value must be finite: fill it in "
            "or drop the row."
        )
    return array


def as_features(x: Any, name: str, columns: tuple[Hashable, ...] | None = None) -> np.ndarray:
    """A matrix with one row per example. A table's columns are put in the order of `columns`."""
    own = column_names(x)
    if own and columns and own != columns:
        if set(own) != set(columns):
            raise ValueError(
                f"{name} has the columns {list(own)}, but the training rows have {list(columns)}. "
                "Pass the same ones."
            )
        x = x[list(columns)]
    array = as_numbers(x, name)
    return array.reshape(len(array), -1)


def column_names(x: Tabular) -> tuple[Hashable, ...] | None:
    return tuple(x.columns) if hasattr(x, "columns") else None


def as_targets(y: Tabular, name: str, columns: tuple[Hashable, ...] | None = None) -> np.ndarray:
    """Regression targets, with shape (n,) for one target and (n, k) for several."""
    array = as_features(y, name, columns if columns and len(columns) > 1 else None)
    return array[:, 0] if array.shape[1] == 1 else array


def as_labels(y: ArrayLike, name: str) -> np.ndarray:
    """One class label per row: whole numbers, booleans or text."""
    # NumPy would turn the NaN in a list of strings into a class called "nan".
    labels = np.asarray(_unmasked(y), object if isinstance(y, list | tuple) else None)
    _require_rows(labels, name)
    if labels.size != len(labels):
        raise ValueError(
            f"{name} has shape {labels.shape}, but needs one label per row. If it is one-hot, "
            f"pass {name}.argmax(axis=1)."
        )
    labels = labels.reshape(-1)
    if labels.dtype == object:
        _refuse(_is_missing(labels), labels, name, "Fill the label in or drop the row.")
        labels = np.asarray(labels.tolist())
    if labels.dtype.kind in "fV":
        values = as_numbers(labels, name)
        advice = "Classes are whole numbers or text; for a real target use linear_regression."
        _refuse(values != np.round(values), labels, name, advice)
    return labels


def find_classes(labels: np.ndarray, classes: ArrayLike | None) -> np.ndarray:
    """The classes in the order of the model's outputs: as given, or else those seen, sorted."""
    if classes is None:
        found = np.unique(labels)
    elif isinstance(classes, numbers.Integral):
        found = np.arange(int(classes))
    else:
        found = as_labels(classes, "classes")
    if not 2 <= len(found) == len(np.unique(found)):
        raise ValueError(
            f"a classifier needs two or more distinct classes, got {found.tolist()}. Pass rows of "
            "each class, or list them in `classes`."
        )
    return found


def encode(labels: np.ndarray, classes: np.ndarray, name: str) -> np.ndarray:
    """The position of each label among `classes`."""
    position = {label: index for index, label in enumerate(classes.tolist())}
    seen, inverse = np.unique(labels, return_inverse=True)
    codes = np.array([position.get(label, -1) for label in seen.tolist()], np.int32)[inverse]
    advice = f"The classes are {list(position)}: correct the label, or list it in `classes`."
    _refuse(codes < 0, labels, name, advice)
    return codes


def _refuse(wrong: np.ndarray, labels: np.ndarray, name: str, advice: str) -> None:
    if wrong.any():
        row = int(wrong.argmax())
        raise ValueError(f"{name} holds {labels.item(row)!r} in row {row}. {advice}")


def _require_rows(array: np.ndarray, name: str) -> None:
    if not array.ndim or not array.size:
        raise ValueError(f"{name} has shape {array.shape}. It needs one or more rows of values.")


def _unmasked(values: ArrayLike) -> ArrayLike:
    """NaN in place of masked entries, whose hidden values `np.asarray` would bring back."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return np.where(values.mask, np.nan, values.data.astype(object))
    return values


@np.errstate(invalid="ignore")  # Python may raise this flag when it compares NaN.
def _is_missing(values: np.ndarray) -> np.ndarray:
    def missing(value: object) -> bool:
        try:
            return value is None or bool(value != value)
        except TypeError:  # pandas.NA has no truth value.
            return True

    return np.vectorize(missing, otypes=[bool])(values)
