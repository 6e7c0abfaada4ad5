import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import stop_gradient

import jaxsgd as sg
from jaxsgd import check_gradient

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(100, 6)), RNG.integers(3, size=100)


def float32_only(fn):
    """`fn`, in a form that cannot be traced in float64."""
    return lambda x: fn(jax.lax.add(x, jnp.zeros(x.shape, jnp.float32)))


CASES = {
    "large point": (lambda x: x**2, 100.0, "ok"),
    "large offset": (lambda x: x**2 + 1000, 1.0, "ok"),
    "relu at 0": (jax.nn.relu, 0.0, "kink"),
    "small and wrong": (lambda x: 1e-4 * stop_gradient(x * x), 1.0, "wrong"),
    "nan gradient": (lambda x: jnp.where(x > 0, jnp.sqrt(x), 0.0), -1.0, "not finite"),
    "nan value": (lambda x: x + jnp.nan, 1.0, "not finite"),
    "float32 overflow": (lambda x: jnp.log(1 + jnp.exp(x)), 100.0, "not finite"),
    "minimum": (lambda x: x**2, 0.0, "ok"),
    "inflection": (lambda x: x**3, 0.0, "ok"),
    "constant": (lambda x: 0 * x + 3, 2.0, "ok"),
    "near a pole": (jnp.log, 1e-6, "ok"),
    "huge point": (jnp.log, 1e12, "ok"),
    "tiny point": (lambda x: x + 1, 1e-20, "ok"),
    "fine detail": (lambda x: jnp.sin(1000 * x), 0.3, "ok"),
    "near a kink": (lambda x: jnp.abs(x - 1.01), 1.0, "ok"),
    "dead relu": (jax.nn.relu, -0.01, "ok"),
    "curved kink": (lambda x: jnp.abs(x - 1) + jnp.exp(x), 1.0, "kink"),
    "jump": (lambda x: x + jnp.sign(x), 0.0, "kink"),
    "wrong beside a kink": (lambda x: jnp.abs(x) + 0.1 * stop_gradient(x), 0.0, "wrong"),
    "one percent off": (lambda x: jnp.exp(x) + 0.01 * stop_gradient(jnp.exp(x)), 1.0, "wrong"),
}


@pytest.mark.parametrize("precision", ["float64", "float32"])
@pytest.mark.parametrize("case", CASES)
def test_verdicts(case, precision):
    fn, x, status = CASES[case]
    report = check_gradient(float32_only(fn) if precision == "float32" else fn, jnp.float32(x))
    assert (report.status, report.precision) == (status, precision), report
    assert report.ok == bool(report) == (status in ("ok", "kink"))
    assert not jax.config.jax_enable_x64


def test_the_report_gives_the_true_slope():
    (leaf,) = check_gradient(lambda x: 1e-4 * stop_gradient(x * x), 1.0).leaves
    assert (leaf.gradient, leaf.numerical) == (0, pytest.approx(2e-4))


def test_an_error_that_float32_would_round_away():
    assert check_gradient(lambda x: 1e8 + stop_gradient(x * x), 1.0).status == "wrong"


def test_float64_parameters_get_a_tighter_tolerance(x64):
    assert check_gradient(jnp.sin, 1.0, jnp.cos).ok
    assert not check_gradient(jnp.sin, 1.0, lambda x: jnp.cos(x) * (1 + 1e-5)).ok
    assert check_gradient(jnp.sin, 1.0, lambda x: jnp.cos(x) * (1 + 1e-5), rtol=1e-4).ok


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_hidden_rounding_is_not_called_wrong(dtype):
    def fn(x):
        return jnp.sum(jnp.tanh(x.astype(dtype)).astype(x.dtype))

    status = check_gradient(fn, jnp.linspace(0.1, 1, 5)).status
    assert status == "ok" if dtype == jnp.float32 else status in ("ok", "unresolved")


def test_any_pytree_and_a_report_per_leaf():
    params = {"<b>": jnp.ones(3), "z": jnp.array([1 + 2j]), "n": 3, "f": jnp.sin, "e": jnp.ones(0)}
    params["half"] = jnp.ones(2, jnp.bfloat16)

    def fn(p):
        wrong = p["<b>"].at[1].set(stop_gradient(p["<b>"][1]))
        return p["f"](wrong).sum() + (p["z"] ** p["n"]).imag.sum() + (p["half"] ** 2).sum()

    report = check_gradient(fn, params)
    frame = report.to_frame()
    assert frame.status.tolist() == ["wrong", "ok", "ok", "ok"]
    assert frame.loc[0, ["leaf", "direction"]].tolist() == ["params['<b>']", "[1]"]
    assert "1 of 4 leaves" in repr(report)
    assert "<b>" not in report._repr_html_()
    assert "&lt;b&gt;" in report._repr_html_()


def test_functions_that_cannot_be_compiled():
    assert check_gradient(lambda x: x**2 if x > 0 else -x, 2.0).ok
    assert check_gradient(lambda x: math.log(x), 0.01, lambda x: 1 / x).ok
    assert check_gradient(lambda x: np.sum(np.asarray(x) ** 3), np.ones(3), lambda x: 3 * x**2).ok


def test_a_clear_pass_takes_four_evaluations():
    points = set()

    def fn(x):
        points.add(float(x))
        return math.exp(x)

    assert check_gradient(fn, 1.0, np.exp).status == "ok"
    assert len(points - {1.0}) == 4


def test_one_wrong_entry_in_a_million():
    x = jnp.asarray(RNG.normal(size=(1000, 1000)), jnp.float32)
    calls = []

    def fn(x):
        jax.debug.callback(lambda: calls.append(1))
        return jnp.sum(x**2) / 2

    assert check_gradient(fn, x).ok
    assert len(calls) < 50
    assert not check_gradient(fn, x, lambda x: x.at[3, 4].add(1.0), directions=1).ok


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_networks_pass(activation):
    problem = sg.problems.mlp_classifier(X, Y, hidden=(32, 8), activation=activation)
    for seed in range(3):
        assert check_gradient(problem, seed=seed).ok


def test_a_relu_network_in_float32_is_not_called_wrong():
    problem = sg.problems.mlp_classifier(X, Y, hidden=(64, 20))

    def loss(params):
        return problem.loss(jax.tree.map(float32_only(lambda x: x), params), problem.data)

    for seed in range(4):
        params = problem.init(jax.random.key(seed))
        assert check_gradient(loss, params).status != "wrong"
    assert check_gradient(loss, params, jax.grad(lambda p: 1.1 * loss(p))).status == "wrong"


def test_many_kinks_at_once():
    weights = jnp.asarray(RNG.normal(size=200), jnp.float32)
    assert check_gradient(lambda x: weights @ jax.nn.relu(x), jnp.zeros(200)).status == "kink"


def test_a_problem_with_state_keys_and_fresh_data_compiles_once(compilations):
    def loss(w, state, batch, key):
        keep = jax.random.bernoulli(key, 0.5, batch.shape)
        return jnp.mean(jnp.tanh((batch * keep) @ w * state)), state + 1

    def data(key, step):
        return jax.random.normal(key, (8, 3))

    problem = sg.Problem(lambda key: (jnp.ones(3), 2.0), loss, data, has_state=True)
    assert check_gradient(problem).status == "ok"
    compilations.clear()
    assert check_gradient(problem, np.arange(3.0, dtype="f4"), seed=1).status == "ok"
    assert not compilations


def test_a_hand_derived_gradient_of_a_problem():
    problem = sg.problems.study_hours("complex", start=(1, -1))
    x, y = problem.data

    def gradient(p):
        residual = jax.nn.sigmoid(p["w"] * x + p["b"]) - y
        return {"w": jnp.mean(residual * x), "b": jnp.mean(residual)}

    assert check_gradient(problem, gradient=gradient).ok


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((jnp.sin, jnp.ones(2)), "real scalar"),
        ((jnp.sin, 1), "no floating-point leaves"),
        ((jnp.sin, 1.0, 0.5), "gradient must be a function"),
        ((jnp.sum, jnp.ones(2), lambda x: x[:, None]), r"shape \(2, 1\) for params"),
        ((lambda p: p["a"], {"a": 1.0}, lambda p: {"b": 1.0}), r"nothing for params\['a'\]"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_gradient(*arguments)
