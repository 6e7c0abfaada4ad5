"""Match the values of a coordinate, forgiving floats their rounding."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxsgd.storage.skeletons import from_json, to_json

_ROUNDING = 1e-6  # Relative. It covers a grid that was computed in float32.


def matching(name: str, column: np.ndarray, wanted: Any) -> np.ndarray:
    """Where `column` holds a value, one of a list of values, or a value in a closed slice."""
    wanted = _plain(wanted)
    if isinstance(wanted, slice):
        return _within(name, column, wanted)
    many = isinstance(wanted, list | range) or (type(wanted) is tuple and column.dtype != object)
    values = list(map(_plain, wanted)) if many else [wanted]
    if not values:
        raise ValueError(f"the list of values for {name} is empty. Give it at least one.")
    known, codes = factorize(column)
    places = _places(known, values)
    if (places < 0).any():
        raise KeyError(
            f"{name} is never {values[places.argmin()]!r}. Its values include "
            f"{', '.join(map(repr, known[:20].tolist()))}."
        )
    return np.isin(codes, places)


def factorize(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, sorted unless they are objects, and the place of each entry among them.

    Floats that agree to float32's precision are one value, so the grids of two spaces line up.
    """
    keys = column
    if column.dtype == object:
        seen: dict[Hashable, int] = {}
        keys = np.array([seen.setdefault(_key(value), len(seen)) for value in column])
    elif column.dtype == float:
        keys = _rounded(column)
    _, firsts, codes = np.unique(keys, return_index=True, return_inverse=True)
    return column[firsts], codes


def best_of_each(codes: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """For each code in order, the place of its lowest cost."""
    order = np.lexsort((costs, codes))
    return order[np.unique(codes[order], return_index=True)[1]]


def is_logarithmic(values: np.ndarray) -> bool:
    """Whether sorted numbers, apart from a first 0, are spaced more evenly on a log scale."""
    positive = values[values > 0]
    if len(positive) < 3 or values[0] < 0:
        return False
    linear, log = (np.diff(x).std() / np.ptp(x) for x in (positive, np.log(positive)))
    return bool(log < linear)


def _plain(value: object) -> object:
    is_array = hasattr(value, "__array__") and not isinstance(value, type)
    return np.asarray(value).tolist() if is_array else value


def _within(name: str, column: np.ndarray, bounds: slice) -> np.ndarray:
    if column.dtype.kind not in "if" or bounds.step is not None:
        raise TypeError(f"a slice needs a numeric axis and no step, got {name}={bounds}.")
    slack = _ROUNDING if column.dtype == float else 0
    low = -np.inf if bounds.start is None else float(bounds.start)
    high = np.inf if bounds.stop is None else float(bounds.stop)
    margin = slack * np.abs(np.nan_to_num(column))
    found = (low - margin <= column) & (column <= high + margin)
    if not found.any():
        raise KeyError(f"{name} is never between {low} and {high}. Widen the slice.")
    return found


def _places(known: np.ndarray, values: list[object]) -> np.ndarray:
    """The place of each value among the `known` ones, or -1."""
    if known.dtype != float:
        index = {_key(value): place for place, value in enumerate(known.tolist())}
        return np.array([index.get(_key(value), index.get(_stored(value), -1)) for value in values])
    valid = np.array([x is None or isinstance(x, int | float) for x in values])
    wanted = np.array([x if ok else None for x, ok in zip(values, valid, strict=True)], float)
    above = np.searchsorted(known, wanted).clip(max=len(known) - 1)
    below = (above - 1).clip(min=0)
    with np.errstate(invalid="ignore"):
        is_nearer = np.abs(known[above] - wanted) < np.abs(known[below] - wanted)
    is_exact = np.isnan(wanted) | (known[above] == wanted)
    nearest = np.where(is_nearer | is_exact, above, below)
    close = np.isclose(known[nearest], wanted, rtol=_ROUNDING, atol=0, equal_nan=True)
    return np.where(valid & close, nearest, -1)


def _stored(value: object) -> Hashable:
    """What a store would have kept of a value, such as the name of a function."""
    return from_json(to_json(value))


def _key(value: object) -> Hashable:
    """What an entry is looked up by."""
    if isinstance(value, float) and not value.is_integer():
        return float(_rounded(np.float64(value)))
    try:
        hash(value)
    except TypeError:
        return repr(value)
    return value


def _rounded(values: np.ndarray | np.float64) -> np.ndarray:
    """Round to float32's precision but not to its range."""
    mantissa, exponent = np.frexp(values)
    return np.ldexp(mantissa.astype(np.float32).astype(float), exponent)
