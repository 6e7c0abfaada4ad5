"""A swept or bound float behaves as the Python float that it stands for."""

import inspect
import numbers
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsgd as sg

pytestmark = pytest.mark.filterwarnings("ignore:.* cannot be traced")
MATRIX = sg.Problem(lambda key: {"w": jnp.ones((3, 2))}, lambda p, batch: jnp.sum(p["w"] ** 2))


def by_hand(optimizer, steps):
    """Descend p²/2 from 1 in plain Optax."""

    def step(carry, _):
        updates, state = optimizer.update(carry[0], carry[1], carry[0])
        return (carry[0] + updates, state), None

    start = jnp.float32(1)
    return jax.lax.scan(step, (start, optimizer.init(start)), length=steps)[0][0]


def clipped_if(test):
    return lambda x: optax.chain(*[optax.clip(x)] * bool(test(x)), sg.sgd(0.5))


FACTORIES = {
    "isinstance": (clipped_if(lambda x: isinstance(x, float)), [None, 0.01]),
    "type": (clipped_if(lambda x: type(x) is float), [0.01, 0.02]),
    "abstract": (clipped_if(lambda x: isinstance(x, numbers.Real) and x > 0), [0.0, 0.01]),
    "low end": (clipped_if(lambda x: np.isscalar(x) and x < 0.1), [0.01, 0.5]),
    "number": (lambda x: sg.sgd(x / 4 if isinstance(x, float) else x), [0.1, 0.2]),
    "schedule": (
        lambda x: sg.sgd(sg.schedules.cosine(x, 10) if isinstance(x, float) else x),
        [0.1, 0.2],
    ),
    "called": (lambda x: optax.sgd(x if isinstance(x, float) else x(0)), [0.1, 0.2]),
    "in update": (
        lambda x: optax.stateless(lambda g, _: -g * (x if isinstance(x, float) else 0.0)),
        [0.1, 0.2],
    ),
    "complement": (lambda x: optax.sgd(1e7 * (1 - x)), [0.99999999, 0.999999995]),
    "average": (lambda x: optax.rmsprop(1e-6, x, eps=1e-20), [0.99999999, 0.9]),
    "in a branch": (
        lambda x: optax.apply_if_finite(optax.rmsprop(1e-6, x, eps=1e-20), 1),
        [0.99999999, 0.9],
    ),
    "ours": (lambda x: sg.rmsprop(1e-6, x), [0.99999999, 0.9999]),
    "ours in a chain": (lambda x: optax.chain(sg.rmsprop(1e-6, x)), [0.99999999, 0.9999]),
    "compared": (lambda x: optax.sgd(jnp.where(x < 1, 0.1, 0.0)), [0.9, 0.99999999, 1.0]),
    "zero": (lambda x: sg.sgd(0.1 if isinstance(x, float) and x == 0 else 0.2), [-1.0, 0.0, 2.0]),
    "between": (
        lambda x: optax.sgd(0.1, x if isinstance(x, float) and 0 < x < 1 else None),
        [0.0, 0.5, 0.7, 0.9, 1.0],
    ),
    "tiny": (lambda x: optax.sgd(x * 1e49), [1e-50, 2e-50]),
}


@pytest.mark.parametrize("name", FACTORIES)
def test_a_sweep_and_train_equal_plain_optax(bowl, engine, name):
    factory, values = FACTORIES[name]
    result = sg.sweep(bowl, sg.grid(factory, x=values), seeds=1, steps=10, engine=engine)
    expected = [by_hand(factory(x), 10) for x in values]
    np.testing.assert_allclose([result.params(i, 0) for i in result.configs], expected, rtol=1e-5)
    if engine == "xla":
        np.testing.assert_allclose(
            sg.train(bowl, factory(values[0]), steps=10).params, expected[0], 1e-5
        )


def test_adam_moves_with_a_decay_that_float32_rounds_to_one(bowl, fit):
    p, m, v = 1.0, 0.0, 0.0
    for t in range(1, 6):
        m, v = 0.9 * m + 0.1 * p, 0.99999999 * v + 1e-8 * p**2
        p -= 0.1 * m / (1 - 0.9**t) / np.sqrt(v / (1 - 0.99999999**t))
    found = fit(bowl, sg.adam, {"learning_rate": 0.1, "b2": 0.99999999}, steps=5)
    assert found.params == pytest.approx(p, rel=1e-5)


@pytest.mark.parametrize(
    "slope",
    [
        lambda x: 2.0 if isinstance(x, float) else 0.0,
        lambda x: 2.0 if x > 0.5 else 0.0,
        lambda x: 2e8 * (1 - x),
    ],
)
@pytest.mark.parametrize("in_rule", [False, True])
def test_the_problem_sees_a_float_too(fit, slope, in_rule):
    def loss(p, batch, x):
        through = jax.custom_vjp(lambda p: p)
        through.defvjp(lambda p: (p, None), lambda _, g: (slope(x) * g,))
        return -through(p) if in_rule else -slope(x) * p

    problem = sg.Problem(lambda key: 0.0, loss)
    found = fit(problem, sg.sgd, {"learning_rate": 0.5, "x": 0.99999999}, steps=1)
    assert found.params == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize("config", [0, 1])
def test_an_edit_that_only_a_real_float_reaches_is_seen(bowl, config):
    cfg, rates = types.SimpleNamespace(), [0.25, 0.5]

    def factory(rate):
        return optax.sgd(rate / 2 if isinstance(rate, float) and rate == cfg.halved else rate)

    for cfg.halved, share in ((None, 1), (rates[config], 0.5)):
        result = sg.sweep(bowl, sg.grid(factory, rate=rates), seeds=1, steps=1)
        assert result.params(config, 0) == 1 - share * rates[config]


@pytest.mark.filterwarnings("error")
def test_a_shortcut_for_zero_costs_one_compilation_and_suits_a_store(bowl, tmp_path):
    for decays in ([0.5, 0.25], [0.5, 0.0, 0.25, 0.125]):
        space = sg.grid(optax.adamw, learning_rate=[0.1, 0.2], weight_decay=decays)
        assert sg.plan(bowl, space, seeds=1, steps=3).compilations <= 2
        result = sg.sweep(bowl, space, seeds=1, steps=3, store=tmp_path)
    for config in result.configs:
        expected = by_hand(optax.adamw(**result.hyperparams(config)), 3)
        np.testing.assert_allclose(result.params(config, 0), expected, 1e-5)


WARN = optax.noisy_sgd, optax.optimistic_adam  # With their defaults, these give a warning.


def takes_a_rate(factory):
    parameters = inspect.signature(factory).parameters if inspect.isfunction(factory) else {}
    required = [name for name, x in parameters.items() if x.default is x.empty]
    return required == ["learning_rate"] and factory.__module__.endswith("alias")


@pytest.mark.parametrize(
    "factory",
    [
        *(x for x in vars(optax).values() if takes_a_rate(x) and x not in WARN),
        lambda learning_rate: optax.MultiSteps(optax.adamw(learning_rate / 3), 2),
        lambda learning_rate: optax.adam(optax.cosine_decay_schedule(learning_rate, 10)),
        lambda learning_rate: optax.chain(
            sg.adam(sg.schedules.warm_restarts(0.1, learning_rate // 0.01))
        ),
        lambda learning_rate: optax.scale(-learning_rate * np.array([1.0, 2.0])),
        lambda learning_rate: optax.scale(-jnp.array([learning_rate, 1.0])),
    ],
)
def test_a_float_that_nothing_tests_shares_one_program(factory):
    space = sg.grid(factory, learning_rate=[0.1, 0.2])
    assert sg.plan(MATRIX, space, seeds=1, steps=10, engine="xla").compilations == 1


def test_a_value_between_the_extremes_is_checked_if_it_is_a_fraction(bowl):
    def factory(warmup):
        return sg.sgd(sg.schedules.warmup_cosine(0.1, warmup, 100))

    with pytest.raises(ValueError, match="not a fraction of the run"):
        sg.sweep(bowl, sg.grid(factory, warmup=[0.0, 0.1, 10.0]), seeds=1, steps=100)
