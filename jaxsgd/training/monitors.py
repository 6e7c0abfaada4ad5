"""What the loop watches: divergence, the best parameters so far, and when to stop."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxsgd.core.trees import Numeric, PyTree, all_finite, select
from jaxsgd.training.metrics import direction, reaching

BLOW_UP = 1e3
# A random walk from near zero, or a loss that follows a rising rate, grows by less than this over
# the last three quarters of a run.
_GROWTH = 300.0
_FEW_STEPS = 16  # In a run no longer than this, the early losses may all be small by chance.


class Guard(NamedTuple):
    """The losses that a run began with, by which to judge where it ends.

    Only the end counts, so a spike that recovers is not divergence.

    Attributes:
        first_loss: That of the first batch.
        reference: The size of the initial loss on the rows that the end is judged on.
        peak: The highest loss so far.
        recent, early: The peak at the last power of two of steps, and at the one before. So
            `early` covers the first quarter to half of the run, however long that turns out to be.
    """

    first_loss: jax.Array
    reference: jax.Array
    peak: jax.Array
    recent: jax.Array
    early: jax.Array

    def observe(self, loss: jax.Array, step: jax.Array) -> Self:
        is_power = step & (step - 1) == 0
        return self._replace(
            first_loss=jnp.where(step == 0, loss, self.first_loss),
            peak=jnp.where(loss > self.peak, loss, self.peak),
            recent=jnp.where(is_power, self.peak, self.recent),
            early=jnp.where(is_power, self.recent, self.early),
        )

    def has_blown_up(self, loss: jax.Array, step: jax.Array) -> jax.Array:
        """Whether a final loss is far above the initial one, and either large or still growing."""
        loss = loss.astype(self.reference.dtype)
        initial = jnp.fmax(jnp.abs(self.first_loss), self.reference)
        has_trend = (step > _FEW_STEPS) & (initial > 0) & (self.early > 0)
        is_growing = has_trend & (loss > _GROWTH * self.early)
        initial = jnp.where(initial > 0, initial, self.early)  # Zero has no scale.
        return ~jnp.isfinite(loss) | (loss > BLOW_UP * initial) & ((loss > BLOW_UP) | is_growing)


def is_sound(params: PyTree, state: PyTree) -> jax.Array:
    """Whether the parameters are finite. A state may well hold an infinity, but not NaN."""
    sound = all_finite(params)
    for leaf in jax.tree.leaves(state):
        sound &= (leaf == leaf).all() if jnp.issubdtype(leaf.dtype, jnp.inexact) else True
    return sound


@dataclasses.dataclass(frozen=True)
class Stop:
    """End a run at the first record that reaches `target`, or that completes a plateau.

    Args:
        metric: A recorded scalar, such as `"val_loss"`.
        target: Stop once the metric is at least this good.
        patience: Stop after this many records in a row with no improvement.
        min_delta: The smallest change that counts as an improvement.
        mode: `"min"` or `"max"`, if the metric's name does not say.
    """

    metric: str
    _: dataclasses.KW_ONLY
    target: float | None = None
    patience: int | None = None
    min_delta: float = 0.0
    mode: str | None = None

    def __post_init__(self) -> None:
        direction(self.metric, self.mode)
        if self.target is None and self.patience is None:
            raise ValueError("Stop needs a target, a patience, or both.")
        if (self.patience is not None and self.patience < 1) or self.min_delta < 0:
            raise ValueError(
                f"Stop needs patience >= 1 and min_delta >= 0, got {self.patience} and "
                f"{self.min_delta}."
            )


class Plateau(NamedTuple):
    """The progress that a `Stop` has seen. `stopped_at` is -1 until it fires."""

    lowest: Numeric
    waited: Numeric
    stopped_at: Any

    @classmethod
    def start(cls, dtype: DTypeLike) -> Self:
        return cls(np.array(np.inf, dtype), np.int32(0), np.int32(-1))

    def observe(self, stop: Stop, value: jax.Array, step: jax.Array) -> "Plateau":
        cost = (direction(stop.metric, stop.mode) * value).astype(self.lowest.dtype)
        improved = cost < self.lowest - stop.min_delta
        waited = jnp.where(improved, 0, self.waited + 1)
        done = reaches_target(stop, value)
        if stop.patience is not None:
            done |= waited >= stop.patience
        return Plateau(jnp.where(improved, cost, self.lowest), waited, jnp.where(done, step, -1))


def reaches_target(stop: Stop, value: jax.Array) -> jax.Array:
    sign = direction(stop.metric, stop.mode)
    return jnp.asarray(
        stop.target is not None and sign * value <= reaching(sign * stop.target, value.dtype)
    )


class Latest(NamedTuple):
    """What the monitors saw at the latest record.

    A run may end between two regular records. That last record counts for its outcome, and must
    not count if the run goes on, since one longer run would not have taken it. So it is kept here.

    Attributes:
        value: That of the metric of `keep_best`.
        stops: Whether it reached the target of `stop`.
    """

    step: Numeric
    value: jax.Array
    stops: jax.Array | np.ndarray | np.bool_


class Best(NamedTuple):
    """What `keep_best` keeps: the model at the record where the metric was best.

    Attributes:
        params, state: The model, as it was evaluated.
        step: The step of that record.
        value: The metric there.
    """

    params: PyTree
    state: PyTree
    step: jax.Array
    value: jax.Array


def better(best: Best, candidate: Best, sign: int) -> Best:
    return select(sign * candidate.value < sign * best.value, candidate, best)
