"""Edit what a loss reads in seeded, random ways, and print the result of a call after each edit."""

import gc
import json
import multiprocessing
import os
import sys
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np

import jaxsgd as sg

CALLS = 24
SCALE, ACTIVATION = 1.0, jnp.tanh
config, weights, options = types.ModuleType("config"), np.ones(3), {"power": 2, "terms": [0.5]}
config.shift, config.slope = 0.0, 1.0
cell = [np.zeros((), np.float32)]


class Model:
    gain = 1.0

    def __call__(self, x):
        return self.gain * ACTIVATION(x)


@jax.custom_vjp
def through(x):
    return x


through.defvjp(lambda x: (x, None), lambda _, g: (config.slope * g,))
model = Model()


def loss(p, x):
    bias = float(os.environ.get("JAXSGD_TEST_BIAS", 0)) + sum(options["terms"]) + cell[0]
    error = model(through(p) * weights) - x[:, None] + config.shift + bias
    return SCALE * jnp.mean(error ** options["power"])


def edit(rng):
    """Values come from a short list, so that earlier states come back."""
    value = float(rng.choice([0.25, 0.5, 1.0]))
    edits = [
        lambda: globals().update(SCALE=value),
        lambda: globals().update(ACTIVATION=[jnp.tanh, jnp.sin, jax.nn.softplus][rng.integers(3)]),
        lambda: globals().update(weights=rng.random(rng.integers(2, 4))),
        lambda: weights.put(0, value),
        lambda: setattr(config, rng.choice(["shift", "slope"]), value),
        lambda: setattr(rng.choice([Model, model]), "gain", value),
        lambda: options.update(power=6 - options["power"]),
        lambda: options["terms"].append(value - 0.6),
        lambda: os.environ.update(JAXSGD_TEST_BIAS=str(value)),
        lambda: cell[0].fill(value),
    ]
    edits[rng.integers(len(edits))]()


def call(entry):
    problem = sg.Problem(lambda key: 0.3, loss, [0.5, 1.0, 2.0])
    if entry == 0:
        return float(sg.train(problem, sg.sgd(0.05), steps=3).params)
    if entry == 1:
        return sg.diagnostics.gradient_noise(problem).squared_norm
    space = sg.grid(sg.sgd, learning_rate=0.05)
    return float(sg.sweep(problem, space, seeds=1, steps=3, engine="lanes").params(0, 0))


def forked(entry):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(call, [entry])


def cleared():
    """Whether a program is alive before `jax.clear_caches`, and after it."""
    problem, space = sg.Problem(lambda key: 1.0, lambda p, _: p), sg.grid(sg.sgd, learning_rate=0.1)
    program = weakref.ref(sg.plan(problem, space, seeds=1, steps=1).groups[0].program)
    for step in (gc.collect, jax.clear_caches):
        step(), gc.collect()
        yield program() is not None


def results(run):
    rng = np.random.default_rng(0)
    for _ in range(CALLS):
        edit(rng)
        yield run(int(rng.integers(3)))


if __name__ == "__main__":
    ways = {"--in-turn": results(call), "--forked": results(forked), "--cleared": cleared()}
    print(json.dumps(list(ways[sys.argv[1]])))
