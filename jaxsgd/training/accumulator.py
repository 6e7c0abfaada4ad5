"""The mean of the batch losses between two records."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsgd.core.trees import Numeric, PyTree, select
from jaxsgd.training.data import count_rows
from jaxsgd.training.settings import Settings

_PLAIN_SUM = 1024  # Float32 adds this many losses accurately with no compensation.


class LossAccumulator(NamedTuple):
    """The batch losses, or the values of another metric, since step `since`.

    An interval ends at each multiple of `record_every`, whether or not a record is taken there.

    Attributes:
        error: What rounding has lost from `total`.
        rows: With a loader, the rows so far, by which the losses are weighted.
        before: The total and the weight of the interval before.
    """

    total: jax.Array
    error: jax.Array
    since: Numeric
    rows: jax.Array | None
    before: tuple[jax.Array, jax.Array]

    @classmethod
    def start(cls, settings: Settings) -> Self:
        zero = jnp.zeros((), float)
        return cls(zero, zero, np.int32(0), zero if settings.has_loader else None, (zero, zero))

    def add(self, loss: jax.Array, batch: PyTree, step: jax.Array, settings: Settings) -> Self:
        """Add the loss of the batch that took the run to `step`."""
        losses, loss = self, jax.lax.convert_element_type(loss, self.total.dtype)
        if self.rows is not None:
            rows = count_rows(batch)
            losses, loss = self._replace(rows=self.rows + rows), loss * rows
        if settings.record_every > _PLAIN_SUM:
            total, error = add_exactly(self.total, self.error, loss)
            losses = losses._replace(total=total, error=error)
        else:
            losses = losses._replace(total=self.total + loss)
        return losses if settings.record_at is None else losses.close(step, settings)[1]

    def close(self, step: jax.Array, settings: Settings) -> tuple[jax.Array, Self]:
        """The mean loss at a record, and the accumulator that goes on from there."""
        steps, zero = step - self.since, jnp.zeros_like(self.total)
        weight = steps.astype(zero.dtype) if self.rows is None else self.rows
        total, count = (
            jnp.where(steps < settings.shortest_interval, now + before, now)
            for now, before in zip((self.total, weight), self.before, strict=True)
        )
        rows = None if self.rows is None else zero
        fresh = type(self)(zero, zero, step, rows, (self.total, weight))
        # A run that ends between two records may be resumed, and must then finish the interval.
        is_regular = (step % settings.record_every == 0) & (steps > 0)
        return total / jnp.maximum(count, 1), select(is_regular, fresh, self)


def add_exactly(total: jax.Array, error: jax.Array, term: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One step of Kahan summation: the new total, and what rounding has lost from it."""
    term = term - error
    after = total + term
    return after, (after - total) - term
