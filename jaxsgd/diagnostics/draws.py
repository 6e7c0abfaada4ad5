"""Independent batches, drawn as the training loop draws them."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxsgd.core.chunks import even_size
from jaxsgd.core.trees import PyTree
from jaxsgd.diagnostics.point import Point
from jaxsgd.probes.moments import batch_gradient, chunk_size
from jaxsgd.training.data import take_rows
from jaxsgd.training.problem import Problem, draws_batches, with_batch_size
from jaxsgd.training.sampling import Sampler
from jaxsgd.training.settings import resolve


def check_batching(problem: Problem, batch_size: int | None, sampling: str) -> int | None:
    """Refuse what `train` would refuse, and return the batch size that it would use."""
    return resolve(problem, steps=1, batch_size=batch_size, sampling=sampling)[0].batch_size


def sized(point: Point, batch_size: int | None) -> Point:
    """Tell the batch size to the problem's functions that declare it, as `train` does."""
    return point._replace(problem=with_batch_size(point.problem, batch_size))


def draw(
    point: Point, key: jax.Array, batch_size: int | None, sampling: str, *, any_step: bool = False
) -> PyTree:
    """The first batch of a run with a random seed, or with `any_step` that of a random step."""
    problem = point.problem
    if not (problem.rows and batch_size):
        return problem.draw(key, point.step) if draws_batches(problem) else problem.data
    seed, place = jax.random.bits(key, (2,), jnp.uint32)
    stride = math.gcd(batch_size, problem.rows)  # Batches start at the multiples of this.
    offset = place % (problem.rows // stride) * stride if any_step else jnp.uint32(0)
    rows = Sampler(problem.rows, batch_size, sampling).batches(seed, (jnp.uint32(0), offset), 1)
    return take_rows(problem.data, rows[0])


def drawn_gradient(
    point: Point, key: jax.Array, batch_size: int | None, sampling: str, *, any_step: bool = False
) -> PyTree:
    """The gradient of a batch from `draw`."""
    point, (for_batch, for_loss) = sized(point, batch_size), jax.random.split(key)
    batch = draw(point, for_batch, batch_size, sampling, any_step=any_step)
    return batch_gradient(point.problem, point.params, point.state, batch, for_loss)


def over_keys(
    function: Callable[[jax.Array], jax.Array], keys: jax.Array, point: Point, rows: int | None
) -> jax.Array:
    """Map a function that takes a gradient of `rows` rows over `keys`, in bounded memory."""
    size = even_size(len(keys), chunk_size(point.params, rows or 1))
    return jax.lax.map(function, keys, batch_size=size)
