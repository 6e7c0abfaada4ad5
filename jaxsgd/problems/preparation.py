"""Hold out validation and test rows, and scale features with what the training rows alone show."""

import dataclasses
import numbers
from collections.abc import Callable, Hashable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxsgd.problems.inputs import Tabular, as_features, column_names
from jaxsgd.training.sampling import as_seed, as_weights

Rows = tuple[np.ndarray, ...]  # Features, targets and perhaps weights.
HeldOut = float | tuple[Tabular, ...] | list[Tabular] | None
# Turns targets into class indices or real numbers, and is given their name for its errors.
Reader = Callable[[ArrayLike, str], np.ndarray]
_OPTIONS = {"val": "validation", "test": "test"}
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


def split(
    rows: tuple[Any, ...],
    read: Reader,
    held_out: dict[str, HeldOut],
    scaling: str | None,
    seed: int,
) -> tuple[Rows, dict[str, Rows], Scaler]:
    """Return the scaled training rows, the evaluation sets and the scaler.

    Fractions are of all the rows. If the targets are classes, each split is stratified by them.
    """
    columns, dtype = column_names(rows[0]), getattr(rows[0], "dtype", None)
    table = read_rows(rows, as_features, read, "")
    given = {name: x for name, x in held_out.items() if isinstance(x, tuple | list)}
    parts, left = dict[str, Rows](), 1.0
    for name, fraction in held_out.items():
        if name in given or fraction is None:
            continue
        if not (isinstance(fraction, numbers.Real) and 0 <= float(fraction) < left):
            raise ValueError(
                f"{_OPTIONS[name]} must be a fraction from 0 to below {left:g}, or a pair "
                f"(x_{name}, y_{name}), got {fraction!r}."
            )
        strata = table[1] if table[1].dtype.kind == "i" else np.zeros(len(table[1]), int)
        if (chosen := _hold_out(strata, float(fraction) / left, seed)).any():
            parts[name], table = (tuple(x[mask] for x in table) for mask in (chosen, ~chosen))
        elif fraction:
            raise ValueError(
                f"{_OPTIONS[name]}={fraction} holds out none of {len(strata)} rows. Raise it, or "
                f"pass {_OPTIONS[name]}=0."
            )
        left -= float(fraction)
    scaler = Scaler.fit(table[0].astype(dtype) if dtype in _HALVES else table[0], scaling)
    scaler = dataclasses.replace(scaler, columns=columns)
    data = read_rows(table, scaler, _as_it_is, "")
    sets = {name: read_rows(x, scaler, _as_it_is, f"_{name}") for name, x in parts.items()}
    sets |= {name: read_rows(x, scaler, read, f"_{name}", data) for name, x in given.items()}
    return data, dict(sorted(sets.items(), reverse=True)), scaler


def read_rows(
    rows: Any, features: Callable[..., np.ndarray], targets: Reader, suffix: str, like: Rows = ()
) -> Rows:
    """Read `(x, y)` or `(x, y, weights)`. The weights are scaled to a mean of 1."""
    if not (isinstance(rows, tuple | list) and len(rows) in (2, 3)):
        raise ValueError(
            f"rows must be a pair (x{suffix}, y{suffix}), or a triple with their weights; got a "
            f"{type(rows).__name__}."
        )
    x, y = features(rows[0], f"x{suffix}"), targets(rows[1], f"y{suffix}")
    if len(x) != len(y):
        raise ValueError(
            f"x{suffix} has {len(x)} rows and y{suffix} has {len(y)}. Each row needs one target."
        )
    if like and y.shape[1:] != like[1].shape[1:]:
        raise ValueError(
            f"y{suffix} has shape {y.shape} and y has {like[1].shape}. Pass the same targets."
        )
    name = f"sample_weight{suffix}"
    return x, y, *(as_weights(weights, len(x), name) for weights in rows[2:] if weights is not None)


def _as_it_is(targets: Any, name: str) -> np.ndarray:
    return targets


def _hold_out(strata: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """A mask of about `fraction` of each stratum's rows, and never all of them."""
    rows = len(strata)
    order = np.lexsort((np.random.default_rng(as_seed(seed)).random(rows), strata))
    # Evenly spaced picks from the sorted rows give each stratum its share, to within one row.
    picked = np.diff(np.floor(np.arange(rows + 1) * fraction + 0.5)) > 0
    starts = np.unique(strata[order], return_index=True)[1]
    picked[starts[np.logical_and.reduceat(picked, starts)]] = False
    return picked[np.argsort(order)]
