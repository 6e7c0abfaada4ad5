"""Check a gradient against central differences."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsgd.core.checks import as_count
from jaxsgd.core.trees import Numeric, PyTree
from jaxsgd.diagnostics.differences import slope
from jaxsgd.diagnostics.objective import Leaves, Objective
from jaxsgd.diagnostics.point import Point
from jaxsgd.diagnostics.report import Columns, Report
from jaxsgd.training.problem import Problem

_MOST_COORDINATES = 16  # A larger leaf is checked along random directions.
_JITTER = 1e-3
_MEANINGS = {  # From the mildest status to the gravest.
    "ok": "agrees with central differences",
    "kink": "is at a kink, where there is no derivative, and is right on either side of it",
    "unresolved": "cannot be judged, as the function is too rough or rounds too coarsely there",
    "wrong": "disagrees with central differences",
    "not finite": "is NaN or infinite, or the function is",
}


class LeafCheck(NamedTuple):
    """The worst direction of one leaf.

    Attributes:
        leaf: The leaf's path.
        status: `"ok"`, `"kink"`, `"unresolved"`, `"wrong"` or `"not finite"`.
        direction: The coordinate, or `"random"`.
        gradient: The slope that the gradient gives along it.
        numerical: The slope from central differences.
        tolerance: How far apart the two may be.
    """

    leaf: str
    status: str
    direction: str = ""
    gradient: float = math.nan
    numerical: float = math.nan
    tolerance: float = math.nan


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class GradientCheck(Report):
    """The result of `check_gradient`: a `LeafCheck` for each leaf, and the precision used."""

    leaves: tuple[LeafCheck, ...]
    precision: str

    @property
    def status(self) -> str:
        """The gravest status of any leaf."""
        return max(self.leaves, key=_gravity).status

    @property
    def ok(self) -> bool:
        """Whether every leaf is right, or at a kink."""
        return self.status in ("ok", "kink")

    def __bool__(self) -> bool:
        return self.ok

    def _summary(self) -> str:
        count = sum(leaf.status == self.status for leaf in self.leaves)
        return (
            f"{'Passed' if self.ok else 'Failed'} in {self.precision}: in {count} of "
            f"{len(self.leaves)} leaves the gradient {_MEANINGS[self.status]}."
        )

    def _columns(self) -> Columns:
        gravest_first = sorted(self.leaves, key=lambda leaf: -_gravity(leaf)[0])
        return dict(zip(LeafCheck._fields, zip(*gravest_first, strict=True), strict=True))


def check_gradient(
    fn: Callable[[PyTree], ArrayLike] | Problem,
    params: PyTree = None,
    gradient: Callable[[PyTree], PyTree] | None = None,
    *,
    state: PyTree = None,
    rtol: float | None = None,
    directions: int = 3,
    seed: int = 0,
) -> GradientCheck:
    """Compare a gradient with central differences, leaf by leaf.

    The comparison is made in float64 if the function runs in it, for this call alone, and else in
    the parameters' own precision. The step adapts to each direction.

    Args:
        fn: A function from `params` to a real scalar. Or a `Problem`, whose loss is then checked
            at one batch, key and state.
        params: Any pytree; leaves that are not floating-point are held fixed. For a problem it may
            be a `Run`, or `None` for the initial parameters.
        gradient: A function of `params`; by default `jax.grad(fn)`.
        state: For a problem with state; by default the initial one.
        rtol: The relative error to allow beyond the differences' own. By default 1e-6 for float64
            parameters, and else 1e-4.
        directions: The number of random directions for each leaf with more than 16 entries.
            Smaller leaves are checked entry by entry.
        seed: Decides the directions.

    >>> check_gradient(lambda x: x**2 + 1000, 1.0).ok
    True
    >>> check_gradient(jnp.sin, 1.0, gradient=lambda x: -jnp.cos(x)).status
    'wrong'
    >>> check_gradient(jax.nn.relu, 0.0).status
    'kink'
    """
    if isinstance(fn, Problem):
        objective = Objective.of_problem(Point.of(fn, params, state, seed), gradient)
    elif not callable(fn) or state is not None:
        raise TypeError("fn must be a function of params, or a Problem. Only a Problem has state.")
    else:
        objective = Objective(fn, params, gradient)
    if not (gradient is None or callable(gradient)):
        raise TypeError(f"gradient must be a function of params, got {type(gradient).__name__}.")
    double = max(_eps(leaf) for leaf in objective.leaves) < 1e-12
    rtol = (1e-6 if double else 1e-4) if rtol is None else rtol
    if not 0 < rtol < 1:
        raise ValueError(f"rtol must be between 0 and 1, got {rtol!r}.")
    directions, rng = as_count("directions", directions), np.random.default_rng(seed)

    # An overflow at the parameters' own precision is a fault, whatever float64 makes of it.
    with objective.compiled() as functions:
        native = _Site(*functions, objective.leaves)
    with _widest(objective, native) as site:
        options = {"rtol": rtol, "directions": directions, "rng": rng}
        leaves = tuple(
            site.judge(index, f"params{name}", **options)
            if native.is_finite(index)
            else LeafCheck(f"params{name}", "not finite")
            for index, name in enumerate(objective.names)
        )
    return GradientCheck(leaves, site.precision)


class _Site:
    """The function and its gradient at one point."""

    def __init__(
        self,
        value: Callable[[Leaves], Any],
        gradient: Callable[[Leaves], list[np.ndarray]],
        leaves: Leaves,
    ) -> None:
        self._value, self._gradient, self._leaves = value, gradient, leaves
        centre = value(leaves)
        self._centre, self._grads = float(centre), gradient(leaves)
        narrowest: Numeric = max([*leaves, np.asarray(centre)], key=_eps)
        self._eps, self.precision = _eps(narrowest), str(narrowest.real.dtype)

    def is_finite(self, index: int) -> bool:
        return math.isfinite(self._centre) and bool(np.isfinite(self._grads[index]).all())

    def judge(self, index: int, name: str, **options: Any) -> LeafCheck:
        """Check a leaf. Where it is not smooth, the points on either side decide."""
        checks = list(self._compare(index, name, **options))
        worst = max(checks, key=_gravity)
        if not any(check.status in ("kink", "unresolved") for check in checks):
            return worst
        beside = (max(s._compare(index, name, **options), key=_gravity) for s in self._sides)
        nearby = max(beside, key=_gravity)
        return worst._replace(status="kink") if nearby.status in ("ok", "kink") else nearby

    @functools.cached_property
    def _sides(self) -> list["_Site"]:
        rng = np.random.default_rng(0)
        jitter = [_JITTER * _size(x) * rng.uniform(0.5, 1, x.shape) for x in self._leaves]
        signed = [part * rng.choice([-1, 1], np.shape(part)) for part in jitter]
        sides = ([*map(_moved, self._leaves, (sign * x for x in signed))] for sign in (1, -1))
        return [_Site(self._value, self._gradient, leaves) for leaves in sides]

    def _compare(
        self, index: int, name: str, *, rtol: float, directions: int, rng: np.random.Generator
    ) -> Iterator[LeafCheck]:
        leaf, grad = self._leaves[index], _wide(self._grads[index])
        if not leaf.size or not self.is_finite(index):
            yield LeafCheck(name, "not finite" if leaf.size else "ok")
            return
        # The gradient has rounding errors of its own, which follow its largest entry.
        floor = 16 * max(self._eps, _eps(self._grads[index])) * np.abs(grad).max()
        norm = float(np.linalg.norm(grad))
        for label, direction, scale in _directions(leaf, directions, rng):
            expected = float(np.sum(grad * direction).real)
            line = functools.partial(self._along, index, direction)
            found = slope(
                line, self._centre, scale=scale, eps=self._eps, expected=expected, rtol=rtol
            )
            size = max(abs(expected), abs(found.value))
            tolerance = float(found.uncertainty + rtol * size + floor)
            if found.kink > 4 * tolerance:
                status = "kink"
            elif abs(expected - found.value) > tolerance + found.kink:
                status = "wrong"
            else:
                enough = max(0.1 * size, 0.1 * norm, found.negligible)
                status = "ok" if found.uncertainty <= enough else "unresolved"
            yield LeafCheck(name, status, label, expected, found.value, tolerance)

    def _along(self, index: int, direction: np.ndarray, step: float) -> float:
        leaves = list(self._leaves)
        leaves[index] = _moved(leaves[index], step * direction)
        try:
            with np.errstate(all="ignore"):
                return float(self._value(leaves))
        except (ArithmeticError, ValueError):  # A long step may leave the function's domain.
            return math.nan


@contextlib.contextmanager
def _widest(objective: Objective, native: _Site) -> Iterator[_Site]:
    """The site in float64, unless the function holds on to narrower types and so fails in it."""
    with jax.enable_x64(), objective.compiled() as functions:
        try:
            with warnings.catch_warnings(action="error", category=FutureWarning):
                site = _Site(*functions, jax.device_put([*map(_wide, objective.leaves)]))
        except Exception:  # It has just run at its own precision, so the types are the cause.
            pass
        else:
            yield site
            return
    with objective.compiled():
        yield native


def _directions(
    leaf: Numeric, count: int, rng: np.random.Generator
) -> Iterator[tuple[str, np.ndarray, float]]:
    """Each direction's name and entries, and the size of the parameters that it moves."""
    values, units = _wide(leaf), (1, 1j) if np.iscomplexobj(leaf) else (1,)
    for unit in units:
        part = "" if unit == 1 else " imaginary"
        if leaf.size > _MOST_COORDINATES:
            # Not just signs, under which two wrong entries would cancel half of the time.
            for _ in range(count):
                yield "random" + part, unit * rng.standard_normal(leaf.shape), _size(values)
            continue
        for index in np.ndindex(leaf.shape):
            direction = np.zeros_like(values)
            direction[index] = unit
            yield f"{list(index)}{part}", direction, _size(values[index])


def _gravity(check: LeafCheck) -> tuple[int, float]:
    error = abs(check.gradient - check.numerical)
    return list(_MEANINGS).index(check.status), error / check.tolerance if check.tolerance else 0


def _moved(leaf: Numeric, offset: np.ndarray) -> np.ndarray:
    return np.asarray(np.asarray(leaf) + offset, leaf.dtype)


def _wide(leaf: Numeric) -> np.ndarray:
    return np.asarray(leaf, np.complex128 if np.iscomplexobj(leaf) else np.float64)


def _size(values: Numeric) -> float:
    return float(np.abs(_wide(values)).max(initial=0)) or 1.0


def _eps(array: Numeric) -> float:
    return float(jnp.finfo(array.dtype).eps) if jnp.issubdtype(array.dtype, jnp.inexact) else 0.0
