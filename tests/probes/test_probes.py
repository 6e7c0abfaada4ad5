import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import jaxsgd as sg
from jaxsgd import probes

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(24, 3)), RNG.normal(1.0, size=24)
DESIGN = np.column_stack([np.ones(24), X])  # In the order of the leaves: b, w.
PROBLEM = sg.Problem(
    lambda key: {"w": jax.random.normal(key, (3,)), "b": 0.5},
    lambda p, batch: jnp.mean((batch[0] @ p["w"] + p["b"] - batch[1]) ** 2) / 2,
    (X, Y),
)
OPTIONS = {"steps": 6, "batch_size": 8, "sampling": "fixed", "record_every": 1}


def halved_loss(snapshot: probes.Snapshot):
    return snapshot.loss / 2


CHEAP = [
    probes.grad_norm(per_leaf=True),
    functools.partial(probes.param_norm, per_leaf=True),
    probes.update_ratio,
    probes.learning_rate,
    probes.path,
    probes.grad_histogram,
]
COSTLY = [probes.sharpness, probes.noise_scale, halved_loss]


@pytest.fixture(scope="module")
def run():
    return sg.train(PROBLEM, sg.sgd(0.1), probes=CHEAP + COSTLY, engine="xla", **OPTIONS)


def linear(gradient):
    gradient = jnp.asarray(gradient)
    return sg.Problem(lambda key: jnp.zeros_like(gradient), lambda p, _: p @ gradient)


def test_every_probe_matches_numpy(run):
    theta = np.asarray(run.history["path"][0], float)
    for step in range(7):
        rows = slice(step % 3 * 8, step % 3 * 8 + 8)
        errors = DESIGN @ theta - Y
        each = errors[:, None] * DESIGN
        g = each[rows].mean(axis=0)
        expected = {
            "path": theta,
            "grad_norm": np.linalg.norm(g),
            "grad_norm.b": abs(g[0]),
            "grad_norm.w": np.linalg.norm(g[1:]),
            "param_norm": np.linalg.norm(theta),
            "param_norm.w": np.linalg.norm(theta[1:]),
            "update_ratio": 0.1 * np.linalg.norm(g) / np.linalg.norm(theta),
            "current_learning_rate": 0.1,
            "grad_histogram": np.histogram(abs(g), [0, *probes.HISTOGRAM_EDGES, np.inf])[0] / 4,
            "sharpness": np.linalg.eigvalsh(DESIGN.T @ DESIGN / 24)[-1],
            "sharpness_converged": 1,
            "noise_scale": each.var(axis=0).sum() / np.sum(each.mean(axis=0) ** 2),
            "halved_loss": np.mean(errors[rows] ** 2) / 4,
        }
        for name, value in expected.items():
            np.testing.assert_allclose(run.history[name][step], value, rtol=1e-4, err_msg=name)
        theta = theta - 0.1 * g


def test_probes_leave_the_run_alone(run, engine):
    if engine == "lanes":
        run = sg.train(PROBLEM, sg.sgd(0.1), probes=CHEAP[:-1], engine=engine, **OPTIONS)
    bare = sg.train(PROBLEM, sg.sgd(0.1), engine=engine, **OPTIONS)
    np.testing.assert_array_equal(ravel_pytree(bare.params)[0], ravel_pytree(run.params)[0])
    np.testing.assert_array_equal(bare.history["train_loss"], run.history["train_loss"])
    np.testing.assert_array_equal(run.history["path"][-1], ravel_pytree(run.params)[0])


@pytest.mark.parametrize(("engine", "measured"), [("lanes", CHEAP), ("xla", COSTLY)])
def test_a_sweep_records_what_train_does(run, engine, measured):
    space = sg.grid(sg.sgd, learning_rate=[0.3, 0.1])
    result = sg.sweep(PROBLEM, space, seeds=2, probes=measured, engine=engine, **OPTIONS)
    assert len(result.history) > len(measured)
    for name, values in result.history.sel(config=1, seed=0).items():
        np.testing.assert_allclose(values, run.history[name], rtol=1e-4, err_msg=name)


@pytest.mark.parametrize("size", [0.0, 1e-37, 1e-25, 1e25, 6e37, np.inf, np.nan])
def test_norms_span_the_whole_range_of_float32(size):
    grads = {"a": jnp.float32([3 * size]), "b": jnp.float32(-4 * size), "empty": jnp.zeros(0)}
    snapshot = probes.Snapshot(*[None] * len(probes.Snapshot._fields))._replace(grads=grads)
    np.testing.assert_allclose(jax.jit(probes.grad_norm)(snapshot)["grad_norm"], 5 * size, 1e-6)


def test_the_histogram_keeps_zeros_and_nan():
    problem = linear([0.0, 1.0, np.inf, np.nan])
    run = sg.train(problem, sg.sgd(0.1), steps=1, probes=probes.grad_histogram(edges=[1, 2]))
    assert run.history["grad_histogram"][0].tolist() == [0.25, 0.25, 0.5]


def test_the_rates_of_other_optimizers():
    def rates(optimizer):
        history = sg.train(PROBLEM, optimizer, steps=1, probes=probes.learning_rate).history
        return {name: float(x[0]) for name, x in history.items() if "rate" in name}

    assert rates(optax.inject_hyperparams(optax.lion)(0.25)) == {"current_learning_rate": 0.25}
    assert rates(sg.sgd(sg.per_leaf({"w": 0.5, "b": 0.25}))) == {
        "current_learning_rate.w": 0.5,
        "current_learning_rate.b": 0.25,
    }
    with pytest.raises(ValueError, match=r"cannot read .*inject_hyperparams"):
        rates(optax.lion(0.25))


def test_samples_and_streams_estimate_the_noise_scale():
    """Gradients are N(1, 4), so the scale is 4. From 4,096 of them its error is 6.6%."""

    def loss(p, x):
        return jnp.mean(p * x)

    table = sg.Problem(lambda key: 0.0, loss, RNG.normal(1, 2, 50_000))
    stream = sg.Problem(
        lambda key: 0.0, loss, lambda key, _: 1 + 2 * jax.random.normal(key, (4096,))
    )
    for problem in (table, stream):
        run = sg.train(problem, sg.sgd(0.1), steps=1, probes=probes.noise_scale(rows=4096))
        np.testing.assert_allclose(run.history["noise_scale"], 4, rtol=3 * 0.066)


def test_a_run_with_probes_can_be_differentiated():
    def final(rate):
        problem = sg.Problem(lambda key: 1.0, lambda x, _: x**2 / 2)
        measured = [probes.sharpness, probes.grad_norm]
        return sg.train(problem, sg.sgd(rate), steps=2, probes=measured).history["grad_norm"][-1]

    assert jax.grad(final)(0.25) == pytest.approx(-1.5)


def test_misuse_is_explained():
    with pytest.raises(TypeError, match="got row=, but takes the keyword options rows"):
        probes.sharpness(row=3)
    with pytest.raises(TypeError, match="got True, but takes the keyword options per_leaf"):
        probes.grad_norm(True)
    with pytest.raises(ValueError, match="positive and increasing"):
        sg.train(PROBLEM, sg.sgd(0.1), steps=1, probes=probes.grad_histogram(edges=[2, 1]))
    with pytest.raises(ValueError, match="two or more rows"):
        sg.train(linear([1.0]), sg.sgd(0.1), steps=1, probes=probes.noise_scale)


def test_an_injected_schedule_shows_the_rate_of_the_next_update(bowl):
    optimizer = optax.inject_hyperparams(optax.sgd)(lambda step: 0.5**step)
    run = sg.train(bowl, optimizer, steps=2, probes=[sg.probes.learning_rate])
    assert run.history["current_learning_rate"].tolist() == [1, 0.5, 0.25]


def test_a_run_with_probes_can_be_pickled_and_resumed(bowl):
    probes = [sg.probes.param_norm, sg.probes.grad_histogram(edges=np.array([0.3, 1.0]))]
    run = pickle.loads(pickle.dumps(sg.train(bowl, sg.sgd(0.5), steps=1, probes=probes)))
    assert run.settings.probes == tuple(probes)
    assert sg.resume(bowl, sg.sgd(0.5), run, steps=1).history["param_norm"].tolist() == [
        1,
        0.5,
        0.25,
    ]
