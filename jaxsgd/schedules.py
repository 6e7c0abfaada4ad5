"""Learning-rate schedules: functions from the step, counted from 0, to a rate.

Each is an Optax schedule, and a frozen pytree of its arguments, any of which may be a tracer.
`peak` is always the highest rate, `floor` the lowest after it, and lengths are in steps.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsgd.optimizers.hyperparameters import (
    Factor,
    Growth,
    NonNegative,
    Parameterized,
    Positive,
    Steps,
    StepsOrZero,
    non_negative,
    positive,
)
from jaxsgd.optimizers.rates import Rate, evaluate

__all__ = [
    "Schedule",
    "Verdict",
    "constant",
    "cosine",
    "cyclical",
    "exponential",
    "inverse_time",
    "linear_scaling",
    "polynomial",
    "robbins_monro",
    "step_decay",
    "warm_restarts",
    "warmup",
    "warmup_cosine",
    "warmup_stable_decay",
]

_Rounded = jax.Array | np.floating  # An argument after `Schedule.astype`.


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Whether a schedule meets the Robbins–Monro conditions, and why. True if it does."""

    satisfied: bool
    reason: str

    def __bool__(self) -> bool:
        return self.satisfied


_ZERO = Verdict(False, "Ση is 0: the rate is always 0")
_PERSISTS = Verdict(False, "Ση² is infinite: the rate does not tend to 0")
_ENDS = Verdict(False, "Ση is finite: the rate is 0 from total_steps on")


class Schedule(Parameterized):
    """Base of the schedules here. Calling one with a step, or an array of steps, gives the rate."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("floor", "at most", "peak")
        self._require("start", "at most", "peak")

    def __call__(self, step: ArrayLike) -> jax.Array:
        dtype = jax.dtypes.canonicalize_dtype(float)
        return self.astype(dtype)._rate(jnp.asarray(step, dtype))

    def _rate(self, t: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _verdict(self) -> Verdict:
        """The verdict for a peak above 0."""
        return _PERSISTS

    def _require(self, low: str, relation: str, high: str) -> None:
        """Checks the order of two arguments, if the schedule has both and they are concrete."""
        a, b = getattr(self, low, None), getattr(self, high, None)
        if any(x is None or isinstance(x, jax.core.Tracer) for x in (a, b)):
            return
        # Compared in float32, so that 0.1 equals itself whichever side was rounded.
        compare = np.less if relation == "below" else np.less_equal
        if not compare(np.asarray(a, np.float32), np.asarray(b, np.float32)).all():
            raise ValueError(f"{low} is {a}, but it must be {relation} {high}, which is {b}.")


class constant(Schedule):
    """η = peak.

    >>> print(constant(0.5)(1000))
    0.5
    """

    peak: NonNegative

    def _rate(self, t: jax.Array) -> jax.Array:
        return jnp.full_like(t, self.peak)


class inverse_time(Schedule):
    """η = peak / (1 + decay·t).

    >>> print(inverse_time(1.0, decay=0.5)(6))
    0.25
    """

    peak: NonNegative
    decay: NonNegative

    def _rate(self, t: jax.Array) -> jax.Array:
        return self.peak / (1 + self.decay * t)

    def _verdict(self) -> Verdict:
        return _power_law(1) if self.decay > 0 else _PERSISTS


class polynomial(Schedule):
    """η = peak·(t + 1)^−power. Unlike Optax's `polynomial_schedule`, it has no end.

    >>> print(polynomial(1.0, power=0.5)(3))
    0.5
    """

    peak: NonNegative
    power: NonNegative

    def _rate(self, t: jax.Array) -> jax.Array:
        return self.peak * (t + 1) ** -self.power

    def _verdict(self) -> Verdict:
        return _power_law(float(self.power)) if self.power > 0 else _PERSISTS


class step_decay(Schedule):
    """η = peak·factor^⌊t / period⌋.

    >>> print(step_decay(1.0, period=10, factor=0.5)(jnp.array([9, 10, 20])))
    [1.   0.5  0.25]
    """

    peak: NonNegative
    period: Steps
    factor: Factor = 0.1

    def _rate(self, t: jax.Array) -> jax.Array:
        return self.peak * self.factor ** (t // self.period)

    def _verdict(self) -> Verdict:
        return _geometric(self.factor)


class exponential(Schedule):
    """η = peak·factor^(t / period).

    >>> print(exponential(1.0, factor=0.25, period=10)(5))
    0.5
    """

    peak: NonNegative
    factor: Factor = 0.95
    period: Steps = 1

    def _rate(self, t: jax.Array) -> jax.Array:
        return self.peak * self.factor ** (t / self.period)

    def _verdict(self) -> Verdict:
        return _geometric(self.factor)


class cosine(Schedule):
    """η = floor + (peak − floor)·(1 + cos(πt / total_steps)) / 2, and then `floor`.

    >>> print(cosine(1.0, total_steps=10)(jnp.array([0, 5, 10, 99])).round(3))
    [1.  0.5 0.  0. ]
    """

    peak: NonNegative
    total_steps: Steps
    floor: NonNegative = 0.0

    def _rate(self, t: jax.Array) -> jax.Array:
        return _anneal(self.peak, self.floor, self.total_steps - t, self.total_steps)

    def _verdict(self) -> Verdict:
        return _PERSISTS if self.floor > 0 else _ENDS


class warmup_cosine(Schedule):
    """A linear rise from `start` to `peak`, then a cosine that reaches `floor` at `total_steps`.

    `total_steps` includes the warm-up, which may be 0 steps long.

    >>> print(warmup_cosine(1.0, 2, 10)(jnp.array([0, 1, 2, 6, 10])).round(3))
    [0.  0.5 1.  0.5 0. ]
    """

    peak: NonNegative
    warmup_steps: StepsOrZero
    total_steps: Steps
    floor: NonNegative = 0.0
    start: NonNegative = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("warmup_steps", "below", "total_steps")

    def _rate(self, t: jax.Array) -> jax.Array:
        length = self.total_steps - self.warmup_steps
        after = _anneal(self.peak, self.floor, self.total_steps - t, length)
        return _rise(self.start, after, t, self.warmup_steps)

    def _verdict(self) -> Verdict:
        return _PERSISTS if self.floor > 0 else _ENDS


class warmup_stable_decay(Schedule):
    """A linear rise from `start` to `peak`, a plateau, and a line to `floor` at `total_steps`.

    `total_steps` includes the first `warmup_steps` and the last `decay_steps`. Either may be 0.

    >>> print(warmup_stable_decay(1.0, 2, 10, decay_steps=4)(jnp.array([1, 2, 6, 8, 10])))
    [0.5 1.  1.  0.5 0. ]
    """

    peak: NonNegative
    warmup_steps: StepsOrZero
    total_steps: Steps
    decay_steps: StepsOrZero
    floor: NonNegative = 0.0
    start: NonNegative = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        spare = self.total_steps - self.warmup_steps - self.decay_steps
        if not isinstance(spare, jax.core.Tracer) and np.min(spare) < 0:
            raise ValueError(
                f"warmup_steps is {self.warmup_steps} and decay_steps is {self.decay_steps}, but "
                f"together they must be at most total_steps, which is {self.total_steps}."
            )

    def _rate(self, t: jax.Array) -> jax.Array:
        after = _blend(self.floor, self.peak, _fraction(self.total_steps - t, self.decay_steps))
        return _rise(self.start, after, t, self.warmup_steps)

    def _verdict(self) -> Verdict:
        return _PERSISTS if self.floor > 0 else _ENDS


class warm_restarts(Schedule):
    """Cosines from `peak` to `floor`, the first `period` steps long, each `growth` times the last.

    >>> print(warm_restarts(1.0, period=2, growth=2)(jnp.array([0, 1, 2, 4, 6])).round(3))
    [1.  0.5 1.  0.5 1. ]
    """

    peak: NonNegative
    period: Steps
    growth: Growth = 1
    floor: NonNegative = 0.0

    def _rate(self, t: jax.Array) -> jax.Array:
        grows = self.growth > 1
        growth = jnp.where(grows, self.growth, 2)
        # Cycle n has length period·growthⁿ, and starts when `reach` equals that length. The
        # logarithm only finds the nearest start: a comparison decides which side of it t is on.
        reach = self.period + t * (growth - 1)
        nearest = self.period * growth ** jnp.round(jnp.log(reach / self.period) / jnp.log(growth))
        length = jnp.where(nearest > reach, nearest / growth, nearest)
        elapsed = jnp.where(grows, (reach - length) / (growth - 1), t % self.period)
        length = jnp.where(grows, length, self.period)
        return _anneal(self.peak, self.floor, length - elapsed, length)


class cyclical(Schedule):
    """A triangular wave: from `floor` up to `peak` and back in each `period` steps.

    >>> print(cyclical(1.0, period=4)(jnp.arange(6)))
    [0.  0.5 1.  0.5 0.  0.5]
    """

    peak: NonNegative
    period: Steps
    floor: NonNegative = 0.0

    def _rate(self, t: jax.Array) -> jax.Array:
        elapsed = t % self.period
        height = 2 * jnp.minimum(elapsed, self.period - elapsed) / self.period
        return _blend(self.floor, self.peak, height)


class warmup(Schedule):
    """A linear rise from `start` to `schedule(0)`, then `schedule(t − warmup_steps)`.

    `schedule` is a number or any Optax schedule. The warm-up may be 0 steps long.

    >>> print(warmup(inverse_time(1.0, decay=1.0), warmup_steps=2)(jnp.arange(4)))
    [0.  0.5 1.  0.5]
    """

    schedule: Rate
    warmup_steps: StepsOrZero
    start: NonNegative = 0.0

    def __call__(self, step: ArrayLike) -> jax.Array:
        # An integer step stays one if it can: the wrapped schedule may use it as an index.
        # Subtracting last keeps an unsigned one from wrapping around.
        after = evaluate(self.schedule, jnp.maximum(step, self.warmup_steps) - self.warmup_steps)
        dtype = jax.dtypes.canonicalize_dtype(float)
        rounded = self.astype(dtype)
        after, t = jnp.asarray(after, dtype), jnp.asarray(step, dtype)
        return _rise(rounded.start, after, t, rounded.warmup_steps)

    def _verdict(self) -> Verdict:
        return robbins_monro(self.schedule)


class _Scaled(Schedule):
    schedule: Rate
    factor: Positive

    def __call__(self, step: ArrayLike) -> jax.Array:
        return jnp.multiply(self.schedule(step), self.factor)

    def _verdict(self) -> Verdict:
        return robbins_monro(self.schedule)


def linear_scaling(learning_rate: Rate, batch_size: Positive, base_batch_size: Positive) -> Rate:
    """The linear scaling rule: a rate tuned at `base_batch_size`, moved to `batch_size`.

    η = learning_rate·batch_size / base_batch_size. A number gives a number, and a schedule gives a
    schedule of the same length in steps. The rule holds only below the critical batch size.

    >>> linear_scaling(0.1, batch_size=1024, base_batch_size=256)
    0.4
    """
    factor = positive("batch_size", batch_size) / positive("base_batch_size", base_batch_size)
    if callable(learning_rate):
        return _Scaled(learning_rate, factor)
    return non_negative("learning_rate", learning_rate) * factor


def robbins_monro(schedule: Rate) -> Verdict:
    """Whether Ση = ∞ and Ση² < ∞, the classical conditions for SGD to converge despite noise.

    The verdict comes from the formula, so `schedule` is a number or one of the schedules here,
    with concrete arguments.

    >>> robbins_monro(exponential(0.1))
    Verdict(satisfied=False, reason='Ση is finite: the rate falls geometrically')
    >>> bool(robbins_monro(warmup(inverse_time(0.1, decay=0.01), warmup_steps=100)))
    True
    """
    if not callable(schedule):
        schedule = constant(schedule)
    if not isinstance(schedule, Schedule):
        raise TypeError(
            f"The formula of {schedule!r} is unknown, and partial sums cannot decide the "
            "Robbins–Monro conditions. Pass a number or a schedule from jaxsgd.schedules."
        )
    if any(isinstance(x, jax.core.Tracer) or np.shape(x) for x in jax.tree.leaves(schedule)):
        raise TypeError(
            f"{schedule!r} has traced or batched arguments, but a verdict needs single values. "
            "Ask for it outside jit and vmap."
        )
    return _ZERO if getattr(schedule, "peak", None) == 0 else schedule._verdict()


def _power_law(power: float) -> Verdict:
    decay = f"the rate falls as t^-{power:g}"
    if power > 1:
        return Verdict(False, f"Ση is finite: {decay}, faster than 1/t")
    if power <= 0.5:
        return Verdict(False, f"Ση² is infinite: {decay}, no faster than 1/√t")
    return Verdict(True, f"Ση is infinite and Ση² is finite: {decay}")


def _geometric(factor: Factor) -> Verdict:
    return Verdict(False, "Ση is finite: the rate falls geometrically") if factor < 1 else _PERSISTS


def _blend(low: _Rounded, high: _Rounded, weight: jax.Array) -> jax.Array:
    # Built up from `low`, which would be lost in rounding if it were a difference from `high`.
    return low + (high - low) * weight


def _fraction(part: jax.Array, whole: _Rounded) -> jax.Array:
    """part / whole within [0, 1], with finite values and derivatives when `whole` is 0."""
    ratio = part / jnp.where(whole > 0, whole, 1)
    # Not `clip`, which halves the derivative at either end.
    return jnp.where(part < 0, 0, jnp.where(part > whole, 1, ratio))


def _anneal(peak: _Rounded, floor: _Rounded, remaining: jax.Array, length: _Rounded) -> jax.Array:
    # sin²(x/2) is (1 − cos x)/2 without the cancellation at the end of the descent.
    return _blend(floor, peak, jnp.sin(jnp.pi / 2 * _fraction(remaining, length)) ** 2)


def _rise(start: _Rounded, after: jax.Array, t: jax.Array, steps: _Rounded) -> jax.Array:
    """`after`, which holds its first value until `steps`, approached in a line from `start`."""
    return jnp.where(t < steps, _blend(start, after, _fraction(t, steps)), after)
