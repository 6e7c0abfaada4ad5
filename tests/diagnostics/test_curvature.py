import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxsgd as sg
from jaxsgd.diagnostics import sharpness


def diagonal(curvatures):
    return sg.Problem(lambda key, h: jnp.ones_like(h), lambda x, _, h: jnp.sum(h * x**2) / 2).bind(
        h=jnp.asarray(curvatures, float)
    )


@pytest.mark.parametrize(
    "curvatures",
    [
        np.linspace(-50, 2, 200),
        np.linspace(-5, -1, 200),
        np.geomspace(1e-3, 1e3, 200),
        np.geomspace(1e25, 1e30, 200),
        np.geomspace(1e-30, 1e-25, 200),
        np.append(np.zeros(199), 3),
        np.full(200, -2),
        np.zeros(200),
        np.append(np.ones(200_000), 1.01),
    ],
    ids=["saddle", "peak", "wide", "huge", "tiny", "rank one", "identity", "zero", "hidden spike"],
)
def test_the_largest_eigenvalue_of_awkward_spectra(curvatures):
    report = sharpness(diagonal(curvatures))
    assert report.converged
    np.testing.assert_allclose(report.value, curvatures.max(), rtol=1e-4)


def test_a_network_in_uneven_chunks_against_its_dense_hessian():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(53, 4)), rng.integers(3, size=53)
    problem = sg.problems.mlp_classifier(x, y, hidden=6, activation="tanh", validation=0)
    flat, unravel = ravel_pytree(problem.init(jax.random.key(3)))
    dense = jax.jit(jax.hessian(lambda v: problem.loss(unravel(v), problem.data)))(flat)
    report = sharpness(problem, seed=3, chunk_size=10)
    assert report.value == pytest.approx(np.linalg.eigvalsh(dense)[-1], rel=1e-4)


def test_state_keys_streams_half_precision_and_complex_parameters():
    def loss(p, scale, batch, key):
        return scale * batch * (jnp.sum(p["z"].imag ** 2) + p["x"] ** 2 / 2), scale

    def init(key):
        return {"z": jnp.ones(2, complex), "x": jnp.bfloat16(1)}, 1.001

    problem = sg.Problem(init, loss, lambda key, step: 3.0, has_state=True)
    assert sharpness(problem).value == pytest.approx(6.006, rel=1e-4)


def test_it_says_when_it_has_not_converged():
    report = sharpness(diagonal(np.linspace(0, 1, 200)), iterations=5)
    assert not report.converged
    assert report.value < 1
    assert "at least" in repr(report)
    assert "not finite" in repr(sharpness(diagonal(np.full(200, np.nan))))


def test_a_second_call_compiles_nothing(compilations):
    def loss(x, batch):
        return jnp.mean(batch * x**4)

    def measure(rows, x):
        return sharpness(sg.Problem(lambda key: 1.0, loss, rows), x)

    first = measure([1.0, 1.0], 1.0)
    compilations.clear()
    second = measure([1.0, 3.0], 2.0)
    assert (first.value, second.value) == pytest.approx((12, 96))
    assert not compilations


@pytest.mark.parametrize(
    ("method", "factory"),
    [
        ("gd", sg.sgd),
        ("heavy_ball", lambda learning_rate: sg.sgd(learning_rate, 0.9)),
        ("nesterov", sg.nag),
        ("averaged", sg.momentum),
    ],
)
def test_training_is_stable_just_below_the_rate_and_not_above(method, factory):
    problem = sg.problems.quadratic([0.5, 7.0])
    rate = sharpness(problem).stable_rate(method)
    runs = [sg.train(problem, factory(rate * factor), steps=600) for factor in (0.98, 1.02)]
    assert [bool(run.diverged) for run in runs] == [False, True]


@pytest.mark.parametrize("rate", [0.1, 0.2])
def test_the_edge_of_stability(rate):
    """Full-batch descent has no sampling error: the 10% is the width of the phenomenon."""

    def init(key):
        keys, bounds = jax.random.split(key, 4), (0.4, 0.4, 0.1, 0.1)
        return [
            jax.random.uniform(key, shape, minval=-bound, maxval=bound)
            for key, shape, bound in zip(keys, [(100,)] * 3 + [()], bounds, strict=True)
        ]

    def loss(p, batch):
        hidden = jnp.tanh(batch[0][:, None] * p[0][None] + p[1][None])
        return jnp.mean((hidden @ p[2] + p[3] - batch[1]) ** 2) / 2

    x = np.linspace(-1, 1, 20)
    problem = sg.Problem(init, loss, (x, np.cos(5 * np.arccos(x))))
    run = sg.train(
        problem, sg.sgd(rate), steps=20_000, record_every=500, probes=sg.probes.sharpness
    )
    late = run.history["sharpness"][-10:]
    assert run.history["sharpness_converged"].all()
    assert run.history["sharpness"][0] < 0.75 * 2 / rate
    assert float(np.median(late)) == pytest.approx(2 / rate, rel=0.1)
    assert sharpness(problem, run).value == pytest.approx(float(late[-1]), rel=1e-3)
