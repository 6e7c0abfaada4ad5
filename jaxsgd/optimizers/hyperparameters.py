"""Hyperparameters: their valid ranges, and the frozen pytree record that holds them."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Annotated, Any, ClassVar, NamedTuple, Self, dataclass_transform, get_type_hints

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey, Partial
from jax.typing import DTypeLike

from jaxsgd.core.trees import Numeric, PyTree

_COARSE_STEPS = 1000  # A difference of fewer rounding steps than this is off by 0.05% or more.


class Bounds(NamedTuple):
    """The values that a numeric argument may take. `contains` is false for NaN."""

    description: str
    contains: Callable[[Any], Any]

    def __call__(self, name: str, value: Any) -> Any:
        """Returns `value` if it is in range. A tracer has no value yet, and passes."""
        if isinstance(value, jax.core.Tracer):
            return value
        if type(value) in (int, float):
            valid = self.contains(value)
        elif _is_real_array(value):
            valid = self.contains(np.asarray(value, np.float64)).all()
        else:
            raise TypeError(f"{name} is {value!r}, but it must be a real number.")
        if not valid:
            raise ValueError(f"{name} is {value}, but it must be {self.description}.")
        return value


class Weights(NamedTuple):
    """The weights of a moving average: β for the `old` value and 1 − β for the `new` one."""

    old: Numeric
    new: Numeric

    @classmethod
    def of(cls, name: str, decay: Numeric | float, dtype: DTypeLike) -> Self:
        """Round a decay to `dtype`.

        The new weight comes from the rounded decay, so that the two add up to 1. Very close to 1
        that would lose its digits: float32 holds 1e-8, but rounds 1 − 1e-8 to 1.
        """
        old, step = as_scalar(name, decay, dtype), jnp.finfo(dtype).epsneg
        is_traced = isinstance(decay, jax.Array)
        where = jnp.where if is_traced else np.where
        exact = as_scalar(name, 1 - (decay if is_traced else float(decay)), dtype)
        # A decay is below 1, so one that arrives as 1 was within a rounding step of it.
        exact = where(exact == 0, step / 2, exact)
        return cls(old, where(exact < _COARSE_STEPS * step, exact, 1 - old)[()])


def _average(name: str, decay: Numeric | float) -> Numeric | float:
    return below_one(name, decay)


def _is_length(x: float | np.ndarray) -> bool | np.ndarray:
    return (x >= 1) & (x < math.inf)


def _is_real_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic | jax.Array) and (
        jnp.issubdtype(value.dtype, jnp.floating) or jnp.issubdtype(value.dtype, jnp.integer)
    )


def flag(name: str, value: object) -> bool:
    """Returns `value` if it is a plain boolean."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(
            f"{name} is {value!r}, but it must be True or False. It selects a formula, so it "
            "cannot be traced."
        )
    return bool(value)


non_negative = Bounds("finite and at least 0", lambda x: (x >= 0) & (x < math.inf))
positive = Bounds("finite and above 0", lambda x: (x > 0) & (x < math.inf))
below_one = Bounds("at least 0 and below 1", lambda x: (x >= 0) & (x < 1))

# A number is a Python or NumPy scalar, an array or a tracer. No static type covers arithmetic
# on all of those, hence `Any`.
NonNegative = Annotated[Any, non_negative]
Positive = Annotated[Any, positive]
Decay = Annotated[Any, below_one]
Average = Annotated[Any, _average]  # A decay that `Parameterized.astype` turns into `Weights`.
Steps = Annotated[Any, Bounds("a number of steps, finite and at least 1", _is_length)]
StepsOrZero = Annotated[
    Any,
    Bounds(
        "a number of steps, not a fraction of the run: 0, or finite and at least 1",
        lambda x: (x == 0) | _is_length(x),
    ),
]
Factor = Annotated[Any, Bounds("above 0 and at most 1", lambda x: (x > 0) & (x <= 1))]
Growth = Annotated[Any, Bounds("finite and at least 1", lambda x: (x >= 1) & (x < math.inf))]
Flag = Annotated[bool, flag]


def as_pytree(value: object) -> PyTree:
    """Turns a plain function into a pytree with no leaves, so that it can cross `jit`."""
    is_function = callable(value) and jax.tree_util.all_leaves([value])
    return Partial(value) if is_function else value


def as_scalar(name: str, value: Numeric | float, dtype: DTypeLike) -> Numeric:
    """Rounds a number to `dtype`, on the host unless it is already a JAX array."""
    if np.shape(value):
        raise ValueError(
            f"{name} has shape {np.shape(value)}, but it must be a scalar when it is used. "
            "To try several values, use jax.vmap or a sweep."
        )
    return value.astype(dtype) if isinstance(value, jax.Array) else np.dtype(dtype).type(value)


@dataclass_transform(frozen_default=True)
class Parameterized:
    """Base of frozen dataclasses that are pytrees of their hyperparameters.

    Each field is `Annotated` with a function `(name, value) -> value` that checks it on
    construction. Unflattening skips the checks, as JAX passes placeholders for the leaves.
    `Flag` fields are static.
    """

    _checks: ClassVar[dict[str, Callable[[str, Any], Any]]] = {}
    _static: ClassVar[tuple[str, ...]]
    _dynamic: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))  # type: ignore[arg-type]
        hints = get_type_hints(cls, include_extras=True)
        cls._checks = {field.name: hints[field.name].__metadata__[0] for field in fields}
        cls._static = tuple(name for name, check in cls._checks.items() if check is flag)
        cls._dynamic = tuple(name for name in cls._checks if name not in cls._static)
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def __post_init__(self) -> None:
        fields = vars(self)
        for name, check in self._checks.items():
            fields[name] = check(name, fields[name])

    def astype(self, dtype: DTypeLike) -> Self:
        """Rounds the numeric fields to `dtype`, so that a Python number and a tracer agree."""
        fields = dict(vars(self))
        for name, check in self._checks.items():
            if isinstance(check, Bounds):
                fields[name] = as_scalar(name, fields[name], dtype)
            elif check is _average:
                fields[name] = Weights.of(name, fields[name], dtype)
        return self._unchecked(fields.items())

    def _flatten(self) -> tuple[list[tuple[GetAttrKey, PyTree]], tuple[bool, ...]]:
        children = [(GetAttrKey(name), getattr(self, name)) for name in self._dynamic]
        return children, tuple(getattr(self, name) for name in self._static)

    @classmethod
    def _unflatten(cls, flags: tuple[bool, ...], children: Iterable[object]) -> Self:
        return cls._unchecked(zip(cls._static + cls._dynamic, (*flags, *children), strict=True))

    @classmethod
    def _unchecked(cls, fields: Iterable[tuple[str, object]]) -> Self:
        record = object.__new__(cls)
        vars(record).update(fields)
        return record
