"""The table of optimizers that every property is checked against."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import optax
import pytest

from jaxsgd import optimizers as sg

# The rules as published, in float64 NumPy. Each takes the gradient, the parameters, a dict for its
# memory and the step from 1, and returns the update.


def sgd(g, p, memory, t, learning_rate, momentum=0.0, nesterov=False):
    v = memory["v"] = momentum * memory.get("v", 0) + g
    return -learning_rate * (g + momentum * v if nesterov else v)


def averaged(g, p, memory, t, learning_rate, decay):
    v = memory["v"] = decay * memory.get("v", 0) + (1 - decay) * g
    return -learning_rate * v


def adagrad(g, p, memory, t, learning_rate, initial_accumulator_value, eps, eps_in_sqrt=False):
    s = memory["s"] = memory.get("s", initial_accumulator_value) + abs(g) ** 2
    return -learning_rate * g / (np.sqrt(s + eps) if eps_in_sqrt else np.sqrt(s) + eps)


def rmsprop(g, p, memory, t, learning_rate, decay, eps, eps_in_sqrt=False, momentum=0.0):
    s = memory["s"] = decay * memory.get("s", 0) + (1 - decay) * abs(g) ** 2
    step = -learning_rate * g / (np.sqrt(s + eps) if eps_in_sqrt else np.sqrt(s) + eps)
    memory["v"] = momentum * memory.get("v", 0) + step
    return memory["v"]


def adam(g, p, memory, t, learning_rate, b1, b2, eps, weight_decay=0.0):
    m = memory["m"] = b1 * memory.get("m", 0) + (1 - b1) * g
    v = memory["v"] = b2 * memory.get("v", 0) + (1 - b2) * abs(g) ** 2
    direction = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps)
    return -learning_rate * (direction + weight_decay * p)


def optax_averaged(learning_rate, decay):
    return optax.chain(optax.ema(decay, debias=False), optax.sgd(learning_rate))


@dataclasses.dataclass
class Case:
    factory: Callable
    rule: Callable
    twin: Callable | None  # Optax's version.
    slots: tuple[str, ...]
    numbers: dict[str, float]
    flags: dict[str, bool] = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        self.numbers = {"learning_rate": 0.05, **self.numbers}

    def __call__(self, **changes):
        return self.factory(**{**self.numbers, **self.flags, **changes})

    def reference(self, **changes):
        """A function `(grad, params) -> update` that keeps its own state."""
        memory, steps = {}, iter(range(1, 10**6))
        settings = {**self.numbers, **self.flags, **changes}

        def update(g, p, **overrides):
            return self.rule(g, p, memory, next(steps), **{**settings, **overrides})

        return update


BETA, DECAY, INSIDE = {"momentum": 0.8}, {"decay": 0.95, "eps": 1e-4}, {"eps_in_sqrt": True}
SUM = {"initial_accumulator_value": 0.0, "eps": 1e-4}
ADAM = {"b1": 0.85, "b2": 0.99, "eps": 1e-4}
CASES = {
    "sgd": Case(sg.sgd, sgd, optax.sgd, (), {}),
    "heavy_ball": Case(sg.sgd, sgd, optax.sgd, ("trace",), BETA),
    "momentum": Case(sg.momentum, averaged, optax_averaged, ("ema",), {"decay": 0.8}),
    "nag": Case(
        sg.nag, partial(sgd, nesterov=True), partial(optax.sgd, nesterov=True), ("trace",), BETA
    ),
    "adagrad": Case(sg.adagrad, adagrad, None, ("sum_of_squares",), SUM),
    "adagrad_inside": Case(
        partial(sg.adagrad, **INSIDE),
        partial(adagrad, **INSIDE),
        optax.adagrad,
        ("sum_of_squares",),
        {**SUM, "initial_accumulator_value": 0.1},
    ),
    "rmsprop": Case(sg.rmsprop, rmsprop, optax.rmsprop, ("nu",), DECAY, {"eps_in_sqrt": False}),
    "rmsprop_inside_momentum": Case(
        sg.rmsprop, rmsprop, optax.rmsprop, ("nu", "trace"), {**DECAY, "momentum": 0.5}, INSIDE
    ),
    "adam": Case(sg.adam, adam, optax.adam, ("mu", "nu"), ADAM),
    "adamw": Case(sg.adamw, adam, optax.adamw, ("mu", "nu"), {**ADAM, "weight_decay": 0.1}),
}


def pytest_generate_tests(metafunc):
    """`case` is each optimizer in turn, and `twinned` each that Optax has too."""
    if "case" in metafunc.fixturenames:
        metafunc.parametrize("case", CASES.values(), ids=CASES)
    if "twinned" in metafunc.fixturenames:
        cases = {name: case for name, case in CASES.items() if case.twin}
        metafunc.parametrize("twinned", cases.values(), ids=cases)


@pytest.fixture
def nnx():
    """Flax NNX, which uses private parts of JAX and so fails to import with the newest."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture
def descend():
    """Minimizes ½‖p − target‖² with a new target each step. Returns the path and the state."""

    def run(optimizer, params, targets, **extra_args):
        def step(carry, target):
            params, state = carry
            grads = jax.tree.map(lambda p, t: p - t, params, target)
            updates, state = optimizer.update(grads, state, params, **extra_args)
            params = optax.apply_updates(params, updates)
            return (params, state), params

        (_, state), path = jax.lax.scan(step, (params, optimizer.init(params)), targets)
        return path, state

    return run


@pytest.fixture
def follow():
    """The same descent under a NumPy reference rule."""

    def run(reference, params, targets):
        path = []
        for target in targets:
            params = params + reference(params - target, params)
            path.append(params)
        return np.array(path)

    return run
