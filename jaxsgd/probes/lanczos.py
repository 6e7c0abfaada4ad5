"""The largest eigenvalue of the Hessian, by Lanczos iteration on Hessian-vector products."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxsgd.core.chunks import in_chunks
from jaxsgd.core.trees import PyTree, like
from jaxsgd.probes.norms import norm
from jaxsgd.training.precision import widen
from jaxsgd.training.problem import Problem

# A random vector in many dimensions is nearly an eigenvector of "identity plus one spike", so the
# first few residuals prove nothing.
_MIN_ITERATIONS = 8


class Eigenvalue(NamedTuple):
    """An estimate from below. Some eigenvalue lies within `residual` of `value`."""

    value: jax.Array
    residual: jax.Array
    converged: jax.Array
    iterations: jax.Array


class _Lanczos(NamedTuple):
    previous: PyTree
    vector: PyTree
    diagonal: jax.Array
    off_diagonal: jax.Array  # Entry k couples vectors k - 1 and k.
    estimate: Eigenvalue


def hessian_product(
    problem: Problem,
    params: PyTree,
    state: PyTree,
    batch: PyTree,
    key: jax.Array,
    chunk_size: int | None,
    vector: PyTree,
) -> PyTree:
    """The Hessian of the loss of `batch` times `vector`, over chunks of rows.

    Both derivatives are in reverse mode, the only one that a `custom_vjp` has.
    """

    def product(batch: PyTree) -> PyTree:
        gradient = jax.grad(lambda p: problem.objective(p, state, batch, key)[0])
        slope = jax.grad(lambda p: _dot(optax.tree.conj(gradient(p)), vector))
        return optax.tree.conj(slope(params))

    if chunk_size is None:
        return product(batch)
    return in_chunks(product, batch, chunk_size, name="the sharpness")


def hessian_sharpness(
    problem: Problem,
    params: PyTree,
    state: PyTree,
    batch: PyTree,
    key: jax.Array,
    *,
    iterations: int,
    tolerance: float | jax.Array,
    chunk_size: int,
) -> Eigenvalue:
    """The largest eigenvalue of the Hessian of the loss of `batch`, in float32 or wider.

    Only rows of a table are cut into chunks: a data function's batch need not have a row axis.
    """
    problem, params, state, batch = lax.stop_gradient((problem, widen(params), state, batch))
    batch = jax.tree.map(lambda x: widen(x) if jnp.issubdtype(x.dtype, jnp.floating) else x, batch)
    product = functools.partial(
        hessian_product, problem, params, state, batch, key, chunk_size if problem.rows else None
    )
    with jax.default_matmul_precision("highest"):
        start = optax.tree.random_like(jax.random.key(0), params)
        return largest_eigenvalue(product, start, iterations, tolerance)


def largest_eigenvalue(
    product: Callable[[PyTree], PyTree],
    start: PyTree,
    iterations: int,
    tolerance: float | jax.Array,
) -> Eigenvalue:
    """The rightmost eigenvalue of a symmetric operator, to a relative `tolerance`.

    Only two Lanczos vectors are kept. They lose orthogonality, which makes copies of the
    eigenvalues that have converged and leaves the largest as it is (Paige, 1980).

    >>> scales = jnp.array([-9.0, 1.0, 2.0])
    >>> top = largest_eigenvalue(lambda v: scales * v, jnp.ones(3), 20, 1e-4)
    >>> print(f"{top.value:.3f}", top.converged)
    2.000 True
    """
    length = norm(start)
    enough = min(_MIN_ITERATIONS, optax.tree.size(start))

    def unfinished(lanczos: _Lanczos) -> jax.Array:
        value, _, converged, count = lanczos.estimate
        return (count < iterations) & ~converged & jnp.isfinite(value)

    def extend(lanczos: _Lanczos) -> _Lanczos:
        previous, vector, diagonal, off_diagonal, (*_, k) = lanczos
        image = optax.tree.add_scale(product(vector), -off_diagonal[k], previous)
        alpha = _dot(vector, image)
        image = optax.tree.add_scale(image, -alpha, vector)
        beta = norm(image)
        diagonal, off_diagonal = diagonal.at[k].set(alpha), off_diagonal.at[k + 1].set(beta)
        value, residual, rounding = _top_ritz_value(diagonal, off_diagonal, k + 1)
        small = residual <= jnp.maximum(tolerance * jnp.abs(value), rounding)
        converged = small & ((k + 1 >= enough) | (beta == 0))
        estimate = Eigenvalue(value, residual, converged, k + 1)
        return _Lanczos(vector, _divide(image, beta), diagonal, off_diagonal, estimate)

    zero, zeros = jnp.zeros_like(length), jnp.zeros(iterations + 1, length.dtype)
    nothing = Eigenvalue(zero, zero, jnp.bool_(False), jnp.int32(0))
    first = _Lanczos(
        optax.tree.zeros_like(start), _divide(start, length), zeros[1:], zeros, nothing
    )
    return lax.while_loop(unfinished, extend, first).estimate


def _top_ritz_value(
    diagonal: jax.Array, off_diagonal: jax.Array, size: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The top eigenvalue of the leading tridiagonal block, its residual and its rounding error."""
    used = jnp.arange(len(diagonal)) < size
    radius = norm((diagonal, off_diagonal))
    unit = jnp.where(radius > 0, radius, 1)
    # Scaled, the block's spectrum lies in (-2, 2), so padding of -2 never comes out on top.
    coupling = jnp.diag(jnp.where(used, off_diagonal[:-1] / unit, 0)[1:], 1)
    values, vectors = jnp.linalg.eigh(
        jnp.diag(jnp.where(used, diagonal / unit, -2)) + coupling + coupling.T
    )
    value = jnp.where(jnp.isfinite(radius), unit * values[-1], jnp.nan)
    residual = off_diagonal[size] * jnp.abs(vectors[size - 1, -1])
    return value, residual, 4 * jnp.finfo(unit.dtype).eps * radius


def _dot(a: PyTree, b: PyTree) -> jax.Array:
    """The inner product in which a complex number is a pair of real ones."""
    return jnp.real(optax.tree.vdot(a, b))


def _divide(tree: PyTree, length: jax.Array) -> PyTree:
    return like(optax.tree.scale(1 / jnp.where(length > 0, length, 1), tree), tree)
