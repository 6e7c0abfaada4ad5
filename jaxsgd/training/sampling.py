"""All the randomness of a run, as pure functions of its seed.

Rows come from a swap-or-not shuffle (Hoang, Morris and Rogaway, 2012). It gives the row at any
position of any epoch in a few hundred integer operations that vectorize, with no sort and no
state, and it is exact on every domain size.
"""

import enum
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

MODES = ("reshuffle", "replacement", "fixed")
_GOLDEN = np.uint32(0x9E3779B9)
# Two rows keep their distance through a round half of the time, so log2(n) rounds hide it, and
# each further round halves what is left.
_SPARE_ROUNDS = 20
_TICKETS = 2**31 - 1


class Stream(enum.IntEnum):
    """The independent key streams of a seed. `INIT` is `jax.random.key(seed)`."""

    INIT = 0
    LOSS = 1
    DATA = 2
    EVALUATION = 3
    FACTORY = 4
    UPDATE = 5


def as_seed(seed: object) -> np.uint32 | jax.Array:
    """Check a seed, and return it as uint32."""
    dtype = getattr(seed, "dtype", type(seed))
    if (
        isinstance(seed, int | np.generic | np.ndarray | jax.Array)
        and np.shape(seed) == ()
        and jnp.issubdtype(dtype, jnp.integer)
    ):
        if isinstance(seed, jax.core.Tracer):
            return seed.astype(jnp.uint32)
        if 0 <= int(seed) < 2**32:
            return np.uint32(int(seed))
    raise ValueError(f"a seed must be one integer from 0 to 2**32 - 1, got {seed!r}.")


def stream_key(seed: ArrayLike, stream: Stream, step: ArrayLike | None = None) -> jax.Array:
    """The key of one stream, or of one step of it."""
    words = jnp.stack([np.uint32(stream), jnp.asarray(seed, jnp.uint32)])
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    return key if step is None else jax.random.fold_in(key, step)


class Sampler(NamedTuple):
    """How batches are cut from a table of `rows` rows.

    If it `is_weighted`, it gives tickets in place of rows, and `Weights.rows` says whose they are.
    """

    rows: int
    batch_size: int
    mode: str
    is_weighted: bool = False

    def cursor(self, step: ArrayLike) -> np.ndarray:
        """The (epoch, offset) at which `step` starts. On the host, where positions have 64 bits."""
        position = np.asarray(step, np.int64) * self.batch_size
        return np.stack(np.divmod(position, self.rows), axis=-1).astype(np.uint32)

    def batches(
        self, seed: ArrayLike, cursor: jax.Array | np.ndarray | tuple[int, int], steps: int
    ) -> jax.Array:
        """The rows of `steps` batches from `cursor` on, with shape (steps, batch_size).

        >>> Sampler(rows=5, batch_size=2, mode="fixed").batches(0, (0, 0), steps=3).tolist()
        [[0, 1], [2, 3], [4, 0]]
        """
        rows = np.uint32(self.rows)
        count = steps * self.batch_size
        position = cursor[1] + lax.iota(jnp.uint32, count + -count % 16)  # Whole vectors.
        epoch, index = cursor[0] + lax.div(position, rows), lax.rem(position, rows)
        if self.mode != "fixed" or self.is_weighted:
            seed = jnp.asarray(seed, jnp.uint32)
            key = mix(mix(mix(seed ^ _GOLDEN) + epoch * _GOLDEN) ^ seed)
        if self.mode != "fixed":
            if self.mode == "replacement":  # Each draw has a shuffle of its own.
                key = mix(key + mix(index))
            rounds = self.rows.bit_length() + _SPARE_ROUNDS
            index = lax.fori_loop(
                np.uint32(0), np.uint32(rounds), functools.partial(_swap, rows, key), index
            )
        if self.is_weighted:  # An epoch takes one ticket from each of `rows` equal strata.
            stratum = np.uint32(_TICKETS // self.rows)
            index = index * stratum + lax.rem(mix(~key + mix(index)), stratum)
        return index[:count].astype(jnp.int32).reshape(steps, self.batch_size)

    def sample(self, most: int) -> np.ndarray:
        """The rows of up to `most` batches from all over the table, the same for every seed."""
        count = min(most, -(-self.rows // self.batch_size))
        if self.mode == "fixed":  # Its batches are runs of rows, and a loss may rely on that.
            firsts = np.arange(count) * -(-self.rows // self.batch_size) // count * self.batch_size
            rows = (firsts[:, None] + np.arange(self.batch_size)) % self.rows
        else:
            size = min(count * self.batch_size, self.rows)
            rows = np.random.default_rng(0).choice(self.rows, size, replace=False)
        if self.is_weighted:
            rows = rows * (_TICKETS // self.rows) + _TICKETS // self.rows // 2
        return np.resize(rows, (count, self.batch_size)).astype(np.int32)


class Weights(NamedTuple):
    """How often each row is drawn. Row `i` holds the tickets from `ends[i - 1]` up to `ends[i]`."""

    ends: jax.Array

    @classmethod
    def of(cls, weights: ArrayLike, rows: int) -> "Weights":
        shares = np.cumsum(as_weights(weights, rows, "weights"))
        tickets = _TICKETS // rows * rows
        return cls(jax.device_put((shares / shares[-1] * tickets).round().astype(np.int32)))

    def rows(self, tickets: ArrayLike) -> jax.Array:
        return jnp.searchsorted(self.ends, tickets, side="right", method="scan_unrolled")

    def typical_rows(self) -> jax.Array:
        """As many rows as the table has, each about as often as its weight says."""
        stratum = _TICKETS // len(self.ends)
        return self.rows(jnp.arange(len(self.ends), dtype=jnp.int32) * stratum + stratum // 2)


def as_weights(weights: Any, rows: int, name: str) -> np.ndarray:
    """Check one weight for each row, and scale them to a mean of 1."""
    array = np.asarray(weights)
    if array.shape not in ((rows,), (rows, 1)) or array.dtype.kind in "cmMSU":
        raise ValueError(
            f"{name} must be one number for each of the {rows} rows, got "
            + (f"{array.dtype} of shape {array.shape}." if array.ndim else f"{weights!r}.")
        )
    array = array.astype(float).ravel()
    if (wrong := ~np.isfinite(array) | (array < 0)).any() or not array.any():
        raise ValueError(
            f"{name} holds {array[wrong.argmax()]} in row {wrong.argmax()}. Weights must be finite "
            "and at least 0, and not all 0."
        )
    return array / array.mean()


def _swap(rows: np.uint32, key: jax.Array, round: jax.Array, index: jax.Array) -> jax.Array:
    """One round: reflect the rows about a random pivot, and let each pair flip one coin."""
    noise = mix(key + round * _GOLDEN)
    pivot = lax.rem(noise, rows)
    partner = lax.min(pivot - index, pivot - index + rows)  # The difference wraps when negative.
    heads = mix(lax.max(index, partner) ^ noise) >= np.uint32(2**31)
    return lax.select(heads, partner, index)


def mix(x: jax.Array) -> jax.Array:
    """A bijection of 32-bit words that avalanches: the finalizer of MurmurHash3."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = lax.mul(x ^ lax.shift_right_logical(x, np.uint32(shift)), np.uint32(multiplier))
    return x ^ lax.shift_right_logical(x, np.uint32(16))
