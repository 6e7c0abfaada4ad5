"""Which engine and tile a group gets: by the model of their speed, and by timing close rivals."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsgd as sg
from jaxsgd.core.cache import CACHE
from jaxsgd.engines import choice, hardware
from jaxsgd.engines.lanes import engine as lanes
from jaxsgd.engines.lanes.target import Target
from jaxsgd.runtime import driver

TARGETS = [
    Target.of("x86_64", "znver4", "+avx512f"),
    Target.of("x86_64", "haswell", "+avx2"),
    Target.of("aarch64", "neoverse-n1"),
]


def network(width, rows=64):
    def init(key):
        return [jax.random.normal(k, (width, width)) / width for k in jax.random.split(key)]

    def loss(params, x):
        return jnp.mean((jnp.tanh(x @ params[0]) @ params[1] - x) ** 2)

    return sg.Problem(init, loss, np.random.default_rng(0).standard_normal((rows, width), "f4"))


def group_of(problem, configs, batch_size=32):
    space = sg.grid(sg.adam, learning_rate=np.geomspace(1e-4, 1e-2, configs))
    return sg.plan(problem, space, seeds=1, steps=100, batch_size=batch_size).groups[0]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.cpu)
def test_a_tiny_model_fills_its_vectors_with_runs_and_a_larger_one_with_itself(target, monkeypatch):
    monkeypatch.setattr(lanes, "host", lambda: dataclasses.replace(target, cache_bytes=2**20))
    monkeypatch.setattr(hardware, "cores", lambda: 2)
    assert 4 * group_of(network(3), 256).tile.lanes >= target.vector_bytes
    space = sg.grid(sg.adam, learning_rate=np.geomspace(1e-4, 1e-2, 256))
    plan = sg.plan(network(256), space, seeds=1, steps=100, batch_size=32, engine="lanes")
    assert plan.groups[0].tile.lanes <= 2


@pytest.mark.parametrize(
    ("width", "configs", "threads"), [(256, 1, 8), (256, 4, 2), (256, 8, 1), (16, 1, 1)]
)
def test_free_cores_help_with_a_step_that_repays_it(width, configs, threads, monkeypatch):
    monkeypatch.setattr(lanes, "host", lambda: TARGETS[0])
    monkeypatch.setattr(hardware, "cores", lambda: 8)
    group = group_of(network(width), configs, 64)
    assert (group.engine.name, group.tile.threads) == ("lanes", threads)


def test_a_run_on_several_threads_agrees_with_xla(monkeypatch, ran):
    monkeypatch.setattr(hardware, "cores", lambda: 3)
    runs = [
        sg.train(network(200), sg.sgd(0.5), steps=5, batch_size=50, engine=name)
        for name in ("lanes", "xla")
    ]
    assert ran[0].choice.tile.threads > 1
    np.testing.assert_allclose(runs[0].params, runs[1].params, atol=1e-6)


@pytest.fixture
def trials(monkeypatch):
    """Makes every sweep count as long, and lists the choices that are timed. XLA always wins."""
    timed, time = [], driver._Driver.time

    def rigged(self, tasks):
        timed.append(tasks[0].choice)
        time(self, tasks)
        return float(tasks[0].choice.engine.name != "xla")

    monkeypatch.setattr(choice, "_TRIAL_SHARE", 1e12)
    monkeypatch.setattr(choice, "_DOUBT", 1e12)
    monkeypatch.setattr(driver._Driver, "time", rigged)
    return timed


def test_only_a_long_sweep_times_rivals(logistic):
    group = group_of(logistic, 64, 8)
    assert len(choice.worth_timing(group.choose(1, 64), group.program.cost, 1, 64, 10**4)) == 1
    assert len(choice.worth_timing(group.choose(1, 64), group.program.cost, 1, 64, 10**9)) > 1


def test_the_fastest_rival_runs_and_a_store_keeps_to_it(trials, ran, tmp_path, monkeypatch):
    problem, space = network(5), sg.grid(sg.adam, learning_rate=[0.01, 0.02])
    options = {"seeds": 1, "steps": 40, "batch_size": 8, "record_every": 4}
    records = []
    whole = sg.sweep(problem, space, callback=records.append, **options)
    assert [x.engine.name for x in trials] == ["lanes", "lanes", "xla"]
    assert ran[-1].choice.engine.name == "xla"
    assert len(records) == 2 * 11  # The trials tell no one of their records.

    def interrupt(record):
        if record["step"] == 8:
            raise KeyboardInterrupt

    with pytest.raises(sg.Interrupted):
        sg.sweep(problem, space, store=tmp_path, callback=interrupt, **options)
    assert len(trials) == 3  # This process knows the verdict.

    CACHE.cache_clear()
    monkeypatch.setattr("jaxsgd.runtime.tasks._COMPILE_SECONDS", -1e9)  # A new choice would tempt.
    ran.clear()
    resumed = sg.sweep(problem, space, store=tmp_path, **options)
    assert len(trials) == 3
    assert {task.choice.engine.name for task in ran} == {"xla"}
    assert resumed.history.identical(whole.history)


def test_an_engine_that_is_named_is_never_timed(trials):
    space = sg.grid(sg.adam, learning_rate=[0.01, 0.02, 0.03])
    sg.sweep(network(3), space, seeds=1, steps=4, engine="lanes")
    assert not trials
