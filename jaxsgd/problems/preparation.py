"""Hold out validation rows, and scale features with what the training rows alone show."""

import dataclasses
import numbers
from collections.abc import Callable, Hashable
from typing import Self

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxsgd.problems.inputs import Tabular, as_features, column_names
from jaxsgd.training.sampling import as_seed

Rows = tuple[np.ndarray, np.ndarray]
Validation = float | tuple[Tabular, ArrayLike] | list[Tabular] | None
SCALINGS = ("standard", "minmax", None)
_HALVES = np.float16, jnp.bfloat16


@dataclasses.dataclass(frozen=True, eq=False)
class Scaler:
    """The map `(x - shift) / scale`, feature by feature. A constant feature becomes 0.

    >>> scaler = Scaler.fit([[1, 7], [3, 7]], "standard")
    >>> scaler([[1, 7], [4, 7]]).tolist()
    [[-1.0, 0.0], [2.0, 0.0]]
    """

    shift: np.ndarray
    scale: np.ndarray
    columns: tuple[Hashable, ...] | None = None

    @classmethod
    def fit(cls, x: Tabular, scaling: str | None = "standard") -> Self:
        """Fit `"standard"` (mean 0 and variance 1), `"minmax"` (from 0 to 1) or no scaling."""
        if scaling not in SCALINGS:
            raise ValueError(f"scaling must be one of {SCALINGS}, got {scaling!r}.")
        columns, dtype, x = column_names(x), getattr(x, "dtype", None), as_features(x, "x")
        low, span = x.min(axis=0), np.ptp(x, axis=0)
        if scaling is None:
            return cls(np.zeros_like(low), np.ones_like(low), columns)
        shift, scale = (x.mean(axis=0), x.std(axis=0)) if scaling == "standard" else (low, span)
        varies = span > 4 * _rounding_steps(
            low, x.max(axis=0), dtype
        )  # Not as 0.1 + 0.2 and 0.3 do.
        return cls(np.where(varies, shift, low), np.where(varies, scale, 1.0), columns)

    def __call__(self, x: Tabular, name: str = "x") -> np.ndarray:
        """Scale rows of raw features."""
        x = as_features(x, name, self.columns)
        if x.shape[1] != len(self.shift):
            raise ValueError(
                f"{name} has {x.shape[1]} features per row, but the training rows have "
                f"{len(self.shift)}. Pass an array of shape (rows, {len(self.shift)})."
            )
        shifted = x - self.shift
        return np.divide(shifted, self.scale, out=shifted)  # In place, as x may be large.


def _rounding_steps(low: np.ndarray, high: np.ndarray, dtype: np.dtype | None) -> np.ndarray:
    """The gap between neighbouring numbers of each column, in the type that it was made in.

    A list or a table of mixed types hides that it was float32, so its values must tell. Whole
    numbers are taken as exact.
    """
    is_half = dtype in _HALVES
    narrow = dtype if is_half else np.float32
    ends = np.array([low, high])
    with np.errstate(over="ignore"):
        is_narrow = (ends.astype(narrow) == ends).all(axis=0) & (ends % 1 != 0).any(axis=0)
    # A half-precision number has so few digits that only its last can be put down to rounding.
    eps = float(jnp.finfo(narrow).eps) / (4 if is_half else 1)
    return np.spacing(np.abs(low)) * np.where(is_narrow, eps / np.finfo(float).eps, 1)


def prepare(
    x: Tabular,
    y: ArrayLike,
    read: Callable[[ArrayLike, str], np.ndarray],
    *,
    validation: Validation,
    scaling: str | None,
    seed: int,
) -> tuple[Rows, dict[str, Rows], Scaler]:
    """Return the scaled training rows, the evaluation sets and the scaler.

    `read(y, name)` gives class indices, by which the split is then stratified, or real targets.
    """
    columns, dtype, held = column_names(x), getattr(x, "dtype", None), None
    x, y = _pair(as_features(x, "x"), read(y, "y"), "x", "y")
    if isinstance(validation, tuple | list) and len(validation) == 2:
        held = validation[0], read(validation[1], "y_val")
        if held[1].shape[1:] != y.shape[1:]:
            raise ValueError(
                f"y_val has shape {held[1].shape} and y has {y.shape}. Pass the same targets."
            )
    elif validation is not None:
        strata = y if y.dtype.kind == "i" else np.zeros(len(y), int)
        if (chosen := _hold_out(strata, validation, seed)).any():
            held, x, y = (x[chosen], y[chosen]), x[~chosen], y[~chosen]
    scaler = Scaler.fit(x.astype(dtype) if dtype in _HALVES else x, scaling)
    scaler = dataclasses.replace(scaler, columns=columns)
    sets = {"val": _pair(scaler(held[0], "x_val"), held[1], "x_val", "y_val")} if held else {}
    return (scaler(x), y), sets, scaler


def _hold_out(strata: np.ndarray, fraction: object, seed: int) -> np.ndarray:
    """A mask of about `fraction` of each stratum's rows, and never all of them."""
    if not (isinstance(fraction, numbers.Real) and 0 <= float(fraction) < 1):
        raise ValueError(
            f"validation must be a fraction from 0 to below 1, or a pair (x_val, y_val), got "
            f"{fraction!r}."
        )
    rows = len(strata)
    order = np.lexsort((np.random.default_rng(as_seed(seed)).random(rows), strata))
    # Evenly spaced picks from the sorted rows give each stratum its share, to within one row.
    picked = np.diff(np.floor(np.arange(rows + 1) * float(fraction) + 0.5)) > 0
    starts = np.unique(strata[order], return_index=True)[1]
    picked[starts[np.logical_and.reduceat(picked, starts)]] = False
    if float(fraction) and not picked.any():
        raise ValueError(
            f"validation={fraction} holds out none of {rows} rows. Raise it, or pass validation=0."
        )
    return picked[np.argsort(order)]


def _pair(x: np.ndarray, y: np.ndarray, x_name: str, y_name: str) -> Rows:
    if len(x) != len(y):
        raise ValueError(
            f"{x_name} has {len(x)} rows and {y_name} has {len(y)}. Each row needs one target."
        )
    return x, y
