"""The mean and variance of per-example gradients, as a pure function in bounded memory."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxsgd.core.chunks import even_size
from jaxsgd.core.rows import coupling
from jaxsgd.core.trees import PyTree
from jaxsgd.training.data import count_rows, shared_rows
from jaxsgd.training.precision import widen
from jaxsgd.training.problem import Problem, declared, with_batch_size

_CHUNK_ELEMENTS = 2**22  # Gradient entries held at once: 16 MB in float32.
_CACHED_ELEMENTS = 2**19  # A CPU passes over a chunk several times, so it should stay in the cache,
_FEWEST = 8  # but hold enough gradients to outweigh the running sums that it is added to.
_CHUNK_ROWS = 1024


class Moments(NamedTuple):
    """The mean of `size` gradients, and each leaf's mean squared distance from it."""

    mean: PyTree
    variances: PyTree
    size: int

    @property
    def variance(self) -> jax.Array:
        """tr Σ, if the gradients are the whole population."""
        return optax.tree.sum(self.variances)

    @property
    def squared_norm(self) -> jax.Array:
        """‖∇R‖², if the gradients are the whole population."""
        return optax.tree.sum(jax.tree.map(_squared_norm, self.mean))

    def estimates(self) -> tuple[jax.Array, jax.Array]:
        """Unbiased estimates of tr Σ and ‖∇R‖², if the gradients are independent draws.

        The second can be negative where noise hides the gradient. One draw gives NaN.
        """
        variance = self.variance * (self.size / (self.size - 1) if self.size > 1 else jnp.nan)
        return variance, self.squared_norm - variance / self.size


def batch_gradient(
    problem: Problem, params: PyTree, state: PyTree, batch: PyTree, key: jax.Array
) -> PyTree:
    """The gradient of a batch's loss, in float32 or wider. The state is held fixed."""
    grads = jax.grad(lambda params: problem.objective(params, state, batch, key)[0])(params)
    return widen(optax.tree.conj(grads))


class NoExamples(ValueError):
    """The loss is not a mean of one term for each row, so its rows have no gradients."""


def require_examples(
    problem: Problem, params: PyTree, state: PyTree, batch: PyTree, key: jax.Array
) -> None:
    """Refuse a loss for which the gradients of single rows do not average to that of the batch."""
    if (rows := shared_rows(batch) or 0) < 2:
        return
    problem = with_batch_size(problem, rows)
    if node := coupling(lambda rows: problem.objective(params, state, rows, key)[0], batch):
        raise NoExamples(
            f"the loss is not a mean of one term for each row: its rows meet at {node.name}, as "
            "they do in batch statistics or in a division by the sum of a mask. So one example has "
            "no gradient of its own. Measure whole batches with diagnostics.batch_variance, or "
            "divide by the number of rows times a constant."
        )


def is_mean(
    problem: Problem, params: PyTree, state: PyTree, batch: PyTree, key: jax.Array
) -> jax.Array:
    """Whether a batch's loss is the mean of its rows' losses, and not their sum or a multiple."""
    rows = count_rows(batch)

    def alone(item: tuple[PyTree, jax.Array]) -> jax.Array:
        row = jax.tree.map(lambda leaf: leaf[None], item[0])
        return with_batch_size(problem, 1).objective(params, state, row, item[1])[0]

    each = jax.lax.map(alone, (batch, jax.random.split(key, rows)), batch_size=chunk_size(params))
    whole = with_batch_size(problem, rows).objective(params, state, batch, key)[0]
    # With dropout the two differ by chance, and in half precision by rounding.
    chance = 8 * each.std() / rows**0.5 if "key" in declared(problem, "loss") else 0
    return ~(jnp.abs(whole - each.mean()) > chance + 0.1 * jnp.abs(each).mean())


def example_moments(
    problem: Problem, params: PyTree, state: PyTree, batch: PyTree, key: jax.Array
) -> Moments:
    """The moments of the gradients of a batch's rows. Each row has a key of its own.

    >>> problem = Problem(lambda key: 0.0, lambda p, x: jnp.mean((p - x) ** 2) / 2, [1.0, 3.0])
    >>> found = example_moments(problem, 0.0, None, problem.data, jax.random.key(0))
    >>> float(found.mean), float(found.variance)
    (-2.0, 1.0)
    """

    def gradient(item: tuple[PyTree, jax.Array]) -> PyTree:
        row, index = item
        alone = jax.tree.map(lambda leaf: leaf[None], row)
        return batch_gradient(problem, params, state, alone, jax.random.fold_in(key, index))

    return moments(gradient, (batch, jnp.arange(count_rows(batch))), chunk_size(params))


def moments(function: Callable[[PyTree], PyTree], items: PyTree, most: int) -> Moments:
    """The moments of `function` over the rows of `items`, with at most `most` results at once."""
    count = count_rows(items)
    size, function = even_size(count, most), jax.jit(jax.vmap(function))
    # Squares are taken about the first chunk's mean. About zero, they would cancel when the noise
    # is small beside the gradient.
    first = function(jax.tree.map(lambda leaf: leaf[:size], items))
    shift = jax.tree.map(lambda leaf: leaf.mean(axis=0), first)

    def about_shift(values: PyTree) -> tuple[PyTree, PyTree]:
        offsets = jax.tree.map(lambda leaf, centre: leaf - centre[None], values, shift)
        return (
            jax.tree.map(lambda leaf: leaf.mean(axis=0), offsets),
            jax.tree.map(lambda leaf: _squared_norm(leaf) / len(leaf), offsets),
        )

    def add(totals: PyTree, start: int | jax.Array, size: int = size) -> tuple[PyTree, None]:
        chunk = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), items)
        return optax.tree.add_scale(totals, size / count, about_shift(function(chunk))), None

    totals = about_shift(first)
    if size < count:
        starts = size * jnp.arange(1, count // size)
        totals, _ = jax.lax.scan(add, optax.tree.scale(size / count, totals), starts)
    if rest := count % size:
        totals, _ = add(totals, count - rest, rest)
    offset, squares = totals
    variances = jax.tree.map(lambda s, o: jnp.maximum(s - _squared_norm(o), 0), squares, offset)
    return Moments(optax.tree.add(shift, offset), variances, count)


def chunk_size(params: PyTree, batch_size: int = 1) -> int:
    """How many gradients, each of `batch_size` rows, to compute at once."""
    size = optax.tree.size(params)
    most = min(_CHUNK_ELEMENTS // size, _CHUNK_ROWS // batch_size)
    if jax.default_backend() == "cpu":
        most = min(most, max(_CACHED_ELEMENTS // size, _FEWEST))
    return max(1, most)


def _squared_norm(leaf: jax.Array) -> jax.Array:
    return jnp.sum((leaf * leaf.conj()).real)
