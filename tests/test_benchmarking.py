"""The suite's problems train, and `benchmark` tells a poor optimizer from a tuned baseline."""

import importlib
import random

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest

import jaxsgd as sg
from jaxsgd.__main__ import main


def test_every_problem_of_the_suite_trains_and_leaves_the_global_generators_alone():
    importlib.import_module("sklearn.datasets")  # Importing it draws a random number.
    states = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    tasks = sg.problems.suite()
    assert (random.getstate(), np.random.get_state()[1].tolist()) == states  # noqa: NPY002
    assert len(tasks) == 8
    for name, (problem, metric, steps, batch_size) in tasks.items():
        run = sg.train(problem, sg.adam(0.01), steps=steps // 2, batch_size=batch_size)
        assert run.history[metric][-1] < run.history[metric][0] / 2, name


def test_an_optimizer_that_moves_half_of_the_weights_is_worse_than_adamw():
    def lazy(learning_rate):
        def drop(grads, params):
            return optax.tree.mul(grads, jax.tree.map(every_other, grads))

        return optax.chain(optax.stateless(drop), optax.adam(learning_rate))

    def every_other(x):
        return np.arange(x.size).reshape(x.shape) % 2

    found = sg.benchmark(lazy, problems=["quadratic", "logistic"], baselines=sg.adamw, runs=16)
    assert found.verdict == "Against adamw, over these 2 conditions: lazy is worse."
    assert found.result.chosen("adamw", problem="quadratic").keys() == {"learning_rate"}
    assert repr(found).endswith("do not settle what happens at scale.")


def test_a_factory_that_cannot_take_a_schedule_is_told_what_to_declare():
    with pytest.raises(TypeError) as caught:
        sg.benchmark(
            lambda learning_rate: optax.scale(-learning_rate), problems=["quadratic", "mlp"]
        )
    assert "declare a parameter total_steps" in caught.value.__notes__[0]


def test_the_command_benchmarks_a_factory_that_it_is_given_by_name(tmp_path, capsys):
    main(
        [
            "--benchmark",
            "optax.lion",
            "--problems",
            "quadratic",
            "logistic",
            "--output",
            str(tmp_path),
        ]
    )
    assert "Against adamw, over these 2 conditions" in capsys.readouterr().out
    assert {x.name for x in tmp_path.iterdir()} == {"profile.png", "scores.png", "table.tex"}
    assert not plt.get_fignums()
