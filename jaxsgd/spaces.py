"""Search spaces: a factory, and the points to call it with."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import optax

from jaxsgd.core.checks import as_count

if TYPE_CHECKING:
    import pandas as pd

MAX_POINTS = 10**7
MAX_GROUPS = 1000

Factory = Callable[..., optax.GradientTransformation]  # Called with hyperparameters by name.


class _Marker:
    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


FLOAT, ABSENT = _Marker("FLOAT"), _Marker("ABSENT")


class Axis(NamedTuple):
    """The values of one hyperparameter. Point `i` has value `(i // stride) % len(kinds)`.

    Attributes:
        floats: Each value that is a float; NaN for the others.
        kinds: For each value, its place in `distinct`.
        distinct: `FLOAT`, which stands for every float, and then the other values.
    """

    floats: np.ndarray
    kinds: np.ndarray
    distinct: list[object]
    stride: int = 1


class Points(NamedTuple):
    """The points of a space that share their static values, and so one compiled program."""

    indices: np.ndarray
    static: dict[str, Any]
    floats: dict[str, np.ndarray]

    def at(self, index: int) -> dict[str, Any]:
        return self.static | {name: float(values[index]) for name, values in self.floats.items()}

    def make_static(self, names: list[str], only: float | None = None) -> Iterator["Points"]:
        """Split by the values of some floats, or split off `only` one value of one."""
        if only is not None:
            has_it = self.floats[names[0]] == only
            yield from self.subset(has_it).make_static(names)
            yield self.subset(~has_it)
            return
        rest = {name: values for name, values in self.floats.items() if name not in names}
        for rows in _split([self.floats[name] for name in names], len(self.indices)):
            fixed = {name: float(self.floats[name][rows[0]]) for name in names}
            floats = {name: values[rows] for name, values in rest.items()}
            yield Points(self.indices[rows], self.static | fixed, floats)

    def subset(self, rows: np.ndarray) -> "Points":
        floats = {name: values[rows] for name, values in self.floats.items()}
        return Points(self.indices[rows], self.static, floats)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Space:
    """What `grid`, `sample` and `points` return. `len` gives the number of configurations."""

    factory: Factory
    axes: dict[str, Axis]
    size: int

    def __post_init__(self) -> None:
        _require_factory(self.factory)

    @property
    def name(self) -> str:
        """The factory's name, which a space has in a result unless it is given another."""
        return _name_of(self.factory)

    def __len__(self) -> int:
        return self.size

    def __repr__(self) -> str:
        return f"Space({self.name}, {self.size} points over {', '.join(self.axes) or 'nothing'})"

    def groups(self, count: int | None = None) -> Iterator[Points]:
        """Expand the space, or its first `count` points."""
        indices = np.arange(self.size if count is None else count)
        codes = {name: indices // x.stride % len(x.kinds) for name, x in self.axes.items()}
        mixed = [x.kinds[codes[name]] for name, x in self.axes.items() if len(x.distinct) > 1]
        for rows in _split(mixed, len(indices)):
            values = {n: x.distinct[x.kinds[codes[n][rows[0]]]] for n, x in self.axes.items()}
            yield Points(
                rows,
                {name: v for name, v in values.items() if v is not FLOAT and v is not ABSENT},
                {n: self.axes[n].floats[codes[n][rows]] for n, v in values.items() if v is FLOAT},
            )


def grid(factory: Factory, /, **axes: object) -> Space:
    """Every combination of the axes' values, with the last axis fastest.

    A list, tuple, range or array is an axis, and anything else is a fixed value. To pass a tuple
    as one value, put it in a list.

    >>> import jaxsgd as sg
    >>> grid(sg.sgd, learning_rate=[0.1, 1.0], momentum=[None, 0.5, 0.9])
    Space(sgd, 6 points over learning_rate, momentum)
    """
    built = {name: _axis(name, values) for name, values in axes.items()}
    size = 1
    for name, axis in reversed(built.items()):
        built[name] = axis._replace(stride=size)
        size *= len(axis.kinds)
    return Space(factory, built, size)


def points(factory: Factory, rows: "Iterable[Mapping[str, object]] | pd.DataFrame") -> Space:
    """The given configurations, from dicts of hyperparameters or the rows of a DataFrame.

    A row that leaves a name out gets that parameter's default.
    """
    rows = list(rows.to_dict("records") if hasattr(rows, "to_dict") else rows)
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        raise ValueError('points needs at least one row, each a dict: [{"learning_rate": 0.1}].')
    names = dict.fromkeys(name for row in rows for name in row)
    axes = {name: _axis(name, [row.get(name, ABSENT) for row in rows]) for name in names}
    return Space(factory, axes, len(rows))


@dataclasses.dataclass(frozen=True)
class Range:
    """What `uniform`, `log_uniform` and `choice` return: a distribution for `sample` and `search`.

    A number minus a range is a range, so `1 - log_uniform(0.001, 0.5)` suits a decay such as β.
    """

    quantile: Callable[[np.ndarray], np.ndarray | list[object]]
    count: int = 0  # Of the values of a choice.

    def __rsub__(self, number: float) -> "Range":
        return Range(
            lambda u: number - np.asarray(self.quantile((1 - u).clip(max=1 - 1e-12))), self.count
        )


def uniform(low: float, high: float, *, integer: bool = False) -> Range:
    """Floats spread evenly from `low` to `high`, or with `integer` whole numbers, ends included."""
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"uniform needs finite bounds with low < high, got {low} and {high}.")
    return _range(lambda u, low, high: low + (high - low) * u, low, high, integer)


def log_uniform(low: float, high: float, *, integer: bool = False) -> Range:
    """Floats whose logarithms are spread evenly: the right choice for a rate.

    With `integer` they are whole numbers, as a width or a batch size needs. Each is compiled.
    """
    if not 0 < low < high < math.inf:
        raise ValueError(f"log_uniform needs 0 < low < high, got {low} and {high}.")
    return _range(lambda u, low, high: low * (high / low) ** u, low, high, integer)


def choice(values: Iterable[object]) -> Range:
    """One of `values`, each equally often."""
    options = list(values)
    if not options:
        raise ValueError("choice needs at least one value.")
    return Range(
        lambda u: [options[index] for index in (u * len(options)).astype(int)], len(options)
    )


def sample(factory: Factory, n: int, /, *, seed: int = 0, **ranges: Any) -> Space:
    """`n` quasi-random points, from a scrambled Sobol sequence.

    Each range is a `log_uniform`, a `uniform`, a `choice` or a fixed value. A larger `n` with the
    same `seed` keeps the earlier points, so a store runs only the new ones.

    >>> import jaxsgd as sg
    >>> sample(sg.adam, 20, learning_rate=log_uniform(1e-4, 1), b1=choice([0.9, 0.99]))
    Space(adam, 20 points over learning_rate, b1)
    """
    from scipy.stats import qmc

    n = as_count("n", n, MAX_POINTS)
    _require_ranges(ranges)
    drawn = [name for name, values in ranges.items() if isinstance(values, Range)]
    if not drawn:
        raise ValueError("sample needs at least one range, such as jaxsgd.log_uniform(1e-4, 1).")
    unit = qmc.Sobol(len(drawn), rng=seed).random_base2((n - 1).bit_length())[:n]
    ranges |= {name: ranges[name].quantile(u) for name, u in zip(drawn, unit.T, strict=True)}
    return Space(factory, {name: _axis(name, values) for name, values in ranges.items()}, n)


@dataclasses.dataclass(frozen=True, eq=False)
class Search:
    """What `search` returns. A range is `None` for a learning rate that has no bounds."""

    factory: Factory
    ranges: dict[str, Range | None]
    fixed: dict[str, Any]

    def __post_init__(self) -> None:
        _require_factory(self.factory)

    @property
    def name(self) -> str:
        """The factory's name, which the optimizer has unless it is given another."""
        return _name_of(self.factory)


def search(factory: Factory, /, **ranges: Any) -> Search:
    """An optimizer for `tune`, with the hyperparameters to search besides its learning rate.

    Each is a `log_uniform`, a `uniform`, a `choice` or a fixed value. `learning_rate` needs none.

    >>> import jaxsgd as sg
    >>> list(search(sg.adam, b2=1 - log_uniform(1e-4, 0.1), eps=1e-6).ranges)
    ['b2']
    """
    _require_ranges(ranges)
    drawn: dict[str, Range | None] = {n: x for n, x in ranges.items() if isinstance(x, Range)}
    return Search(factory, drawn, {name: x for name, x in ranges.items() if name not in drawn})


def listed(name: str, values: object) -> list[Any]:
    """The values that `grid` would give an axis."""
    if isinstance(values, Range | set):
        raise TypeError(f"the condition {name} must be a list of values, got {values!r}.")
    floats, kinds, distinct, _ = _axis(name, values)
    return [distinct[kind] if kind else x for kind, x in zip(kinds, floats.tolist(), strict=True)]


def crossed(space: Space, axes: Mapping[str, list[Any]]) -> Space:
    """The whole space once for each combination of some further axes."""
    outer = grid(space.factory, **axes)
    slow = {name: x._replace(stride=x.stride * space.size) for name, x in outer.axes.items()}
    return Space(space.factory, slow | space.axes, outer.size * space.size)


def _require_ranges(ranges: Mapping[str, Any]) -> None:
    if unclear := [name for name, values in ranges.items() if _is_sequence(values)]:
        raise TypeError(
            f"say how to sample {unclear[0]}: jaxsgd.log_uniform(low, high), "
            "jaxsgd.uniform(low, high) or jaxsgd.choice(values)."
        )


def _require_factory(factory: object) -> None:
    if not callable(factory):
        raise TypeError(
            "the factory must be a function that returns an optimizer: pass jaxsgd.adam, not "
            f"jaxsgd.adam(...). Got a {type(factory).__name__}."
        )


def _name_of(factory: Factory) -> str:
    name = getattr(getattr(factory, "func", factory), "__name__", "")
    return name if name.isidentifier() else "optimizer"


def _range(quantile: Callable[..., np.ndarray], low: float, high: float, integer: bool) -> Range:
    if not integer:
        return Range(lambda u: quantile(u, low, high))
    if low % 1 or high % 1:
        raise ValueError(f"integer=True needs whole numbers as bounds, got {low} and {high}.")
    # Each number takes what rounds to it, so the two ends get their full share.
    return Range(lambda u: quantile(u, low - 0.5, high + 0.5).round().clip(low, high).astype(int))


def _is_sequence(values: Any) -> bool:
    is_array = hasattr(values, "__array__") and not isinstance(values, type) and np.ndim(values) > 0
    return is_array or type(values) in (list, tuple) or isinstance(values, range | Iterator)


def _axis(name: str, values: Any) -> Axis:
    if isinstance(values, Range | set):
        raise TypeError(f"{name} must be a list of values. A distribution needs jaxsgd.sample.")
    if isinstance(values, range) and len(values) > MAX_POINTS:
        raise ValueError(f"{name} has {len(values)} values; the limit is {MAX_POINTS}.")
    if not _is_sequence(values):
        values = [values]
    elif hasattr(values, "__array__"):
        values = np.asarray(values)
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind == "f":
        axis = Axis(values.astype(float), np.zeros(len(values), int), [FLOAT])
    else:
        axis = _mixed_axis([_plain(value) for value in values])
    if not len(axis.kinds):
        raise ValueError(f"the grid is empty: {name} has no values. Give it at least one.")
    if np.isnan(axis.floats[axis.kinds == 0]).any():
        raise ValueError(f"{name} holds NaN. Remove that value.")
    return axis


def _mixed_axis(values: list[object]) -> Axis:
    has_float = any(isinstance(value, float) for value in values)
    distinct: list[object]
    floats, kinds, distinct = np.full(len(values), np.nan), np.zeros(len(values), int), [FLOAT]
    places: dict[str | int, int] = {}
    for index, value in enumerate(values):
        if has_float and isinstance(value, numbers.Real) and not isinstance(value, bool):
            floats[index] = value
            continue
        by_value = isinstance(value, int | str | tuple | list)
        kinds[index] = places.setdefault(repr(value) if by_value else id(value), len(distinct))
        if kinds[index] == len(distinct):
            distinct.append(value)
    return Axis(floats, kinds, distinct)


def _plain(value: Any) -> Any:
    """A NumPy or JAX scalar as a Python one."""
    return value.item() if getattr(value, "shape", None) == () else value


def _split(columns: list[np.ndarray], size: int) -> list[np.ndarray]:
    """The rows that agree in every column, in order of first appearance."""
    labels = combined(columns, size)
    if labels.max() >= MAX_GROUPS:
        raise ValueError(
            f"the space needs {labels.max() + 1} compilations, one for each combination of static "
            f"values; the limit is {MAX_GROUPS}. Write numbers as floats so that they share one."
        )
    return rows_by_label(labels)


def combined(columns: Iterable[np.ndarray], size: int) -> np.ndarray:
    """Label each of `size` rows 0, 1, ... by its combination of values in the columns."""
    labels = np.zeros(size, int)
    for column in columns:
        values, codes = np.unique(column, return_inverse=True)
        labels = np.unique(labels * len(values) + codes, return_inverse=True)[1]
    return labels


def rows_by_label(labels: np.ndarray) -> list[np.ndarray]:
    """The rows that have each of the labels 0, 1, ..., in order of first appearance."""
    parts = np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])
    return sorted(parts, key=lambda rows: rows[0])
