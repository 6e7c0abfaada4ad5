"""The diagnostics, on the digits MLP or one that is ten times as wide."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from scipy.sparse import linalg

import jaxsgd as sg
from benchmarks import peers, workloads
from benchmarks.interfaces.loops import Pair

DRAWS = 200


def _setting(scale: int) -> tuple[workloads.Workload, sg.Problem, Any]:
    init, loss = workloads.network(64, 64 * scale, 10)
    work = dataclasses.replace(workloads.mlp(), init=init, loss=loss)
    return work, work.problem(), init(jax.random.key(0))


def _gradient(problem: sg.Problem, params: Any, data: Any, rows: jax.Array) -> jax.Array:
    return ravel_pytree(jax.grad(problem.loss)(params, (data[0][rows], data[1][rows])))[0]


def _moments(problem: sg.Problem, params: Any, data: Any, batches: jax.Array) -> Any:
    """The mean and variance of the gradients of `batches`, which has axes (chunk, batch, row)."""

    def sums(rows: jax.Array) -> Any:
        grads = jax.vmap(functools.partial(_gradient, problem, params, data))(rows)
        return grads.mean(axis=0), (grads**2).mean(axis=0)

    mean, square = (x.mean(axis=0) for x in jax.lax.map(sums, batches))
    return mean, square - mean**2


def _draws(problem: sg.Problem, key: jax.Array, size: int, count: int = DRAWS) -> jax.Array:
    return jax.random.randint(key, (count // 50, 50, size), 0, problem.rows)


def check_gradient(scale: int) -> Pair:
    """`check_gradient`.

    By hand: one central difference in float64, at one fixed step, along each of as many directions.
    """
    _, problem, params = _setting(scale)
    loss, gradient = jax.jit(problem.loss), jax.jit(jax.grad(problem.loss))

    def by_hand() -> list[Any]:
        rng, errors = np.random.default_rng(0), []
        with jax.enable_x64():
            leaves, tree = jax.tree.flatten(jax.tree.map(lambda x: np.asarray(x, float), params))
            batch = tuple(leaf[:64] for leaf in problem.data)
            for index, grad in enumerate(jax.tree.leaves(gradient(tree.unflatten(leaves), batch))):
                for _ in range(grad.size if grad.size <= 16 else 3):
                    step = 1e-6 * rng.normal(size=grad.shape)
                    moved = (
                        [*leaves[:index], leaves[index] + s, *leaves[index + 1 :]]
                        for s in (step, -step)
                    )
                    up, down = (float(loss(tree.unflatten(point), batch)) for point in moved)
                    errors.append((up - down) / 2 - np.vdot(grad, step))
        return errors

    return lambda: sg.check_gradient(problem, params), by_hand


def gradient_noise(scale: int) -> Pair:
    """`gradient_noise`."""
    _, problem, params = _setting(scale)
    moments, rows = (
        jax.jit(functools.partial(_moments, problem)),
        np.arange(1792).reshape(-1, 64, 1),
    )
    return lambda: sg.diagnostics.gradient_noise(problem, params), lambda: moments(
        params, problem.data, rows
    )


def batch_variance(scale: int) -> Pair:
    """`batch_variance`."""
    _, problem, params = _setting(scale)

    @jax.jit
    def by_hand(params: Any, data: Any) -> Any:
        drawn = [_draws(problem, jax.random.key(0), size, 2 * DRAWS) for size in (4, 32)]
        return [
            _moments(problem, params, data, x)[1].sum()
            for x in (*drawn, jnp.arange(1792).reshape(-1, 64, 1))
        ]

    options = {"batch_sizes": [4, 32], "sampling": "replacement", "draws": DRAWS}
    return lambda: sg.diagnostics.batch_variance(problem, params, **options), lambda: by_hand(
        params, problem.data
    )


def check_unbiasedness(scale: int) -> Pair:
    """`check_unbiasedness`."""
    _, problem, params = _setting(scale)

    @jax.jit
    def by_hand(params: Any, data: Any) -> jax.Array:
        mean, variance = _moments(
            problem, params, data, _draws(problem, jax.random.key(0), 8, 1000)
        )
        return (mean - _gradient(problem, params, data, jnp.arange(1792))) / jnp.sqrt(
            variance / 1000
        )

    options = {"batch_size": 8, "sampling": "replacement"}
    return lambda: sg.diagnostics.check_unbiasedness(problem, params, **options), lambda: by_hand(
        params, problem.data
    )


def sharpness(scale: int) -> Pair:
    """`sharpness`.

    By hand: SciPy's `eigsh` on a jitted Hessian-vector product, to the same tolerance.
    """
    _, problem, params = _setting(scale)
    flat, unravel = ravel_pytree(params)

    @jax.jit
    def product(flat: jax.Array, data: Any, vector: jax.Array) -> jax.Array:
        return jax.jvp(jax.grad(lambda x: problem.loss(unravel(x), data)), (flat,), (vector,))[1]

    hessian = linalg.LinearOperator(
        (flat.size,) * 2, lambda v: np.array(product(flat, problem.data, v)), dtype=np.float32
    )
    return lambda: sg.diagnostics.sharpness(problem, params).value, lambda: linalg.eigsh(
        hessian, 1, which="LA", tol=1e-4
    )[0]


def range_test(scale: int) -> Pair:
    """`range_test`."""
    work, problem, _ = _setting(scale)
    step = peers.make_step(dataclasses.replace(work, theirs=optax.sgd))

    @jax.jit
    def by_hand(data: Any) -> jax.Array:
        def body(params: Any, item: Any) -> Any:
            batch = data[0][item[1]], data[1][item[1]]
            params = step(item[0], params, optax.sgd(1.0).init(params), batch)[0]
            return params, work.loss(params, (data[0][:512], data[1][:512]))

        rows = jax.random.randint(jax.random.key(0), (300, 32), 0, problem.rows)
        return jax.lax.scan(
            body, work.init(jax.random.key(0)), (jnp.geomspace(1e-6, 1e2, 300), rows)
        )[1]

    return lambda: sg.diagnostics.range_test(problem, batch_size=32), lambda: by_hand(problem.data)


@functools.cache
def batch_size_sweep(scale: int) -> sg.Result:
    space = sg.grid(
        sg.sgd, learning_rate=np.geomspace(3e-3, 1, 20 * scale), batch_size=[1, 4, 16, 64, 256]
    )
    return sg.sweep(sg.problems.quadratic(np.ones(16), noise=1.0), space, seeds=8, steps=120)


@functools.cache
def probed_run(scale: int) -> sg.Run:
    probes = [sg.probes.grad_norm, sg.probes.update_ratio, sg.probes.path]
    problem = sg.problems.study_hours("complex")
    return sg.train(
        problem, sg.sgd(0.2), steps=1000 * scale, batch_size=8, record_every=1, probes=probes
    )


def critical_batch_size(scale: int) -> Pair:
    """`critical_batch_size`, 800 runs."""
    result = batch_size_sweep(scale)
    return lambda: sg.diagnostics.critical_batch_size(result, "full_loss", 0.2), None


def health(scale: int) -> Pair:
    """`health`, 1,000 records."""
    run = probed_run(scale)
    return lambda: sg.diagnostics.health(run), None


CASES = [
    check_gradient,
    gradient_noise,
    batch_variance,
    check_unbiasedness,
    sharpness,
    range_test,
    critical_batch_size,
    health,
]
