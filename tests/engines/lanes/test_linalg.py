"""Cholesky factors and triangular solves against XLA."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxsgd.engines.lanes.normalize import Unsupported

from .harness import check, draw_varying, on_lanes

pytestmark = pytest.mark.usefixtures("x64")

RUNS = 8
CASES = [(1, "f4", 1e-4), (2, "f8", 1e-12), (5, "f4", 1e-4), (19, "f8", 1e-11)]


def draw_batch(rng):
    return (RUNS, *rng.integers(1, 4, rng.integers(3)))


@pytest.mark.parametrize(("size", "dtype", "tolerance"), CASES)
def test_cholesky(size, dtype, tolerance):
    rng = np.random.default_rng(size)
    roots, weights = rng.normal(size=(2, *draw_batch(rng), size, size)).astype(dtype)
    a = roots @ roots.mT + np.eye(size, dtype=dtype)
    # Some of the matrices are not positive definite.
    a[..., -1, -1] *= np.where(rng.random(a.shape[:-2]) < 0.2, -1, 1)

    def factors(a, weights):
        gradient = jax.grad(lambda a: (jnp.linalg.cholesky(a) * weights).sum())(a)
        lower = lax.linalg.cholesky(a + jnp.triu(weights, 1), symmetrize_input=False)
        return gradient, lower, jnp.linalg.cholesky(a, upper=True), jnp.linalg.cholesky(a * 0)

    check(factors, *draw_varying(rng, [a, weights]), widths=[8], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("size", "dtype", "tolerance"), CASES)
def test_triangular_solve_with_every_option(size, dtype, tolerance):
    rng = np.random.default_rng(size)
    batch = draw_batch(rng)
    a = (rng.normal(size=(*batch, size, size)) / size + 2 * np.eye(size)).astype(dtype)
    b = rng.normal(size=(*batch, size, rng.integers(1, 6))).astype(dtype)
    names = ["left_side", "lower", "transpose_a", "unit_diagonal"]
    options = [dict(zip(names, f, strict=True)) for f in itertools.product([False, True], repeat=4)]
    differentiated = rng.choice(options, 2)

    def solve(a, b, option):
        # The triangle that is not used must not reach the result.
        used = np.tri(size, dtype=bool) if option["lower"] else np.tri(size, dtype=bool).T
        a = jnp.where(np.broadcast_to(used, a.shape), a, np.nan)
        b = b if option["left_side"] else b.mT
        return lax.linalg.triangular_solve(a, b, conjugate_a=size > 2, **option)

    def solutions(a, b):
        gradient = jax.grad(lambda a, b, option: (solve(a, b, option) ** 2).sum(), (0, 1))
        return [solve(a, b, o) for o in options], [gradient(a, b, o) for o in differentiated]

    check(solutions, *draw_varying(rng, [a, b]), widths=[8], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("seed", range(2))
def test_solvers_that_differentiate_implicitly(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(2, 7)
    roots, b = rng.normal(size=(RUNS, size, size)), rng.normal(size=(RUNS, size))

    def loss(roots, b):
        a = roots @ roots.T + jnp.eye(size)
        iterated, _ = jax.scipy.sparse.linalg.cg(lambda x: a @ x, b, tol=1e-12)
        return iterated @ jax.scipy.linalg.solve(a, b**2, assume_a="pos")

    args, varying = draw_varying(rng, [roots, b])
    check(jax.value_and_grad(loss, (0, 1)), args, varying, widths=[8], rtol=1e-8, atol=1e-8)


def test_empty_and_uniform_systems():
    def solutions(a):
        solve = jax.scipy.linalg.cho_solve
        return [solve((jnp.linalg.cholesky(a[:n, :n]), True), a[:n, :m]) for n, m in sizes]

    sizes = [(0, 2), (3, 0), (17, 17)]
    check(solutions, [np.eye(17) + 0.5], [False], widths=[4], atol=1e-12)


def test_large_matrices_are_refused():
    with pytest.raises(Unsupported, match="cholesky with more than 128 rows"):
        on_lanes(jnp.linalg.cholesky, [np.eye(129)], [False])
