import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsgd as sg
from jaxsgd.engines import xla
from jaxsgd.engines.lanes import engine as lanes
from jaxsgd.engines.lanes import kernel
from jaxsgd.runtime import tiles


def assert_same_run(result, config, seed, run):
    def close(actual, expected):
        np.testing.assert_allclose(actual, expected, rtol=2e-4, atol=2e-6)

    history = result.history.sel(config=config, seed=seed, step=np.asarray(run.history["step"]))
    for name, values in run.history.items():
        close(history[name], values)
    jax.tree.map(close, result.params(config, seed), run.params)


@pytest.mark.parametrize(("seeds", "configs"), [([5, 2, 900], 37), (range(35), 1), ([0], 3)])
def test_each_run_equals_train_on_grids_that_tiles_do_not_divide(
    logistic, engine, monkeypatch, seeds, configs
):
    monkeypatch.setattr(xla, "_MAX_CPU_RUNS", 8)
    monkeypatch.setattr(lanes, "_TILE_SECONDS", 0)
    rates, options = np.geomspace(0.2, 0.01, configs), {"epochs": 3, "batch_size": 5}
    space = sg.grid(sg.adam, learning_rate=rates)
    result = sg.sweep(logistic, space, seeds=seeds, engine=engine, **options)
    for config, rate in enumerate(rates):
        for seed in seeds:
            run = sg.train(logistic, sg.adam(rate), seed=seed, **options)
            assert_same_run(result, config, seed, run)


@pytest.mark.parametrize(
    "options",
    [
        {"steps": 20},
        {"steps": 20, "batch_size": 3, "sampling": "replacement", "record_every": 1},
        {"steps": 20, "batch_size": 12, "microbatch_size": 5, "eval_batch_size": 4},
        {"steps": 90, "batch_size": 9, "sampling": "fixed", "keep_best": "val_loss",
         "stop": sg.Stop("val_loss", patience=2)},
    ],
)  # fmt: skip
def test_options_mean_what_they_do_in_train(logistic, engine, options):
    space = sg.grid(sg.nag, learning_rate=[0.01, 0.3], l2=[0.0, 0.1])
    result = sg.sweep(logistic, space, seeds=2, engine=engine, **options)
    for config in range(4):
        values = result.hyperparams(config)
        problem, optimizer = logistic.bind(l2=values["l2"]), sg.nag(values["learning_rate"])
        run = sg.train(problem, optimizer, seed=1, **options)
        assert_same_run(result, config, 1, run)
        if run.best:
            best = result.params(config, 1, best=True)
            np.testing.assert_allclose(best["w"], run.best.params["w"], rtol=2e-4)
            assert result.stopped_at.fillna(-1)[config, 1] == run.stopped_at


def test_float64(x64, bowl, engine):
    result = sg.sweep(bowl, sg.grid(sg.sgd, learning_rate=[0.1]), seeds=1, steps=50, engine=engine)
    np.testing.assert_allclose(result.params(0, 0), 0.9**50, rtol=1e-13)
    np.testing.assert_allclose(result.history.train_loss[0, 0, -1], 0.9**98 / 2, rtol=1e-13)


def test_a_swept_float_widens_nothing():
    problem = sg.Problem(lambda key, scale: scale * jnp.ones(2, jnp.bfloat16), lambda p, b: p.sum())
    result = sg.sweep(
        problem, sg.grid(sg.sgd, learning_rate=0.1, scale=[1.0, 2.0]), seeds=1, steps=1
    )
    assert result.params(1, 0).dtype == jnp.bfloat16


def test_short_segments_change_no_bit(logistic, engine, monkeypatch):
    def run():
        space = sg.grid(sg.adam, learning_rate=[0.01, 0.1])
        return sg.sweep(logistic, space, seeds=2, epochs=4, batch_size=3, engine=engine).history

    whole = run()
    monkeypatch.setattr(tiles, "_SEGMENT_SECONDS", 0)
    assert run().identical(whole)


def test_state_keys_fresh_data_and_hyperparameters_of_init(engine):
    def init(key, width, scale):
        return scale * jax.random.normal(key, (width,)), {"key": key, "seen": 0.0}

    def loss(w, state, x, key):
        kept = jax.random.bernoulli(key, 0.5, w.shape)
        state = {"key": jax.random.split(state["key"])[0], "seen": state["seen"] + x.sum()}
        return jnp.mean((w * kept - x.mean()) ** 2), state

    data = lambda key, step, batch_size: jax.random.normal(key, (batch_size,)) + step  # noqa: E731
    problem = sg.Problem(init, loss, data, has_state=True)
    space = sg.grid(sg.sgd, learning_rate=0.1, width=[2, 5], scale=[1.0, 3.0])
    result = sg.sweep(problem, space, seeds=3, steps=8, batch_size=4, engine=engine)
    run = sg.train(problem.bind(width=5, scale=3.0), sg.sgd(0.1), steps=8, batch_size=4, seed=2)
    assert_same_run(result, 3, 2, run)
    assert result.state(3, 2)["key"] == run.state["key"]


def test_batch_sizes_share_a_budget_of_examples(logistic, engine):
    def scaled(rate, batch_size, total_steps):
        return sg.sgd(sg.schedules.cosine(rate * batch_size, total_steps))

    space = sg.grid(scaled, rate=[0.01, 0.02], batch_size=[4, 10])
    result = sg.sweep(logistic, space, seeds=1, epochs=2, engine=engine)
    assert result.history.steps.values.tolist() == [19, 8, 19, 8]
    assert_same_run(result, 3, 0, sg.train(logistic, scaled(0.02, 10, 8), epochs=2, batch_size=10))


def test_a_diverged_run_leaves_its_neighbours_alone(bowl, engine):
    space = sg.grid(sg.sgd, learning_rate=[0.1, 1e30, 0.2, 2.2])
    result = sg.sweep(bowl, space, seeds=1, steps=100, engine=engine)
    assert result.status.values.ravel().tolist() == ["ok", "diverged", "ok", "diverged"]
    np.testing.assert_allclose(result.params(2, 0), 0.8**100, rtol=1e-4)


def test_a_tile_whose_runs_have_all_stopped_takes_no_more_steps(bowl, engine):
    space, stop = sg.grid(sg.sgd, learning_rate=0.5), sg.Stop("train_loss", target=1e-3)
    options = {"steps": 2 * 10**9, "record_every": 10**4}
    result = sg.sweep(bowl, space, seeds=1, stop=stop, engine=engine, **options)
    assert result.stopped_at.item() == 10**4
    assert np.ptp(result.history.train_loss.values[0, 0, 1:]) == 0


def test_new_floats_seeds_and_data_compile_nothing(logistic, engine, compilations, monkeypatch):
    traces = []

    def run(rates, seeds, data):
        def loss(params, batch):
            traces.append(None)
            return logistic.loss(params, batch)

        problem = sg.Problem(logistic.init, loss, data)
        space = sg.grid(sg.adam, learning_rate=rates, b1=rates[0])
        sg.sweep(problem, space, seeds=seeds, steps=5, batch_size=4, engine=engine)
        return len(traces)

    assert run([0.1, 0.2], [0, 1], logistic.data) == 1
    compilations.clear()
    monkeypatch.delattr(kernel, "Kernel")
    assert run([0.3, 0.4], [7, 8], jax.tree.map(np.flip, jax.device_get(logistic.data))) == 2
    assert not compilations


def test_groups_share_one_initializer(logistic):
    spaces = {
        "a": sg.grid(sg.adam, learning_rate=0.1),
        "b": sg.grid(sg.nag, learning_rate=0.1, momentum=0.5),
    }
    first, second = sg.plan(logistic, spaces, seeds=1, steps=1).groups
    assert first.program.initialize is second.program.initialize


def test_a_factory_that_branches_on_a_float_still_sweeps(bowl, engine):
    def factory(peak, momentum, total_steps):
        return optax.sgd(optax.warmup_cosine_decay_schedule(0.0, peak, 2, total_steps), momentum)

    space = sg.grid(factory, peak=[0.1, 0.2], momentum=[0.1, 0.5, 0.9])
    with pytest.warns(UserWarning, match="^peak cannot be traced"):
        assert sg.plan(bowl, space, seeds=1, steps=10).compilations == 2
    with pytest.warns(UserWarning, match="^peak cannot be traced"):
        result = sg.sweep(bowl, space, seeds=1, steps=10, engine=engine)
    assert_same_run(result, 4, 0, sg.train(bowl, factory(0.2, 0.5, 10), steps=10))


@pytest.mark.parametrize(
    "factory",
    [
        lambda rate: optax.lbfgs(rate),
        lambda rate: optax.MultiSteps(sg.adam(rate), 3),
        lambda rate: optax.apply_if_finite(optax.lion(rate / 10), 2),
        lambda rate: optax.chain(optax.add_noise(rate, 0.5, key=0), optax.clip(0.1), sg.sgd(rate)),
        lambda rate: optax.chain(sg.sgd(rate), optax.contrib.reduce_on_plateau(patience=1)),
        lambda rate: optax.contrib.schedule_free_adamw(rate),
        lambda rate: optax.inject_hyperparams(optax.adam)(rate),
    ],
)
def test_optimizers_of_optax(logistic, factory):
    options = {"steps": 6, "batch_size": 20}
    result = sg.sweep(logistic, sg.grid(factory, rate=[0.05, 0.3]), seeds=2, **options)
    assert_same_run(result, 1, 1, sg.train(logistic, factory(0.3), seed=1, **options))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mixed_precision_runs_on_lanes(logistic, dtype):
    space, options = sg.grid(sg.sgd, learning_rate=[0.1]), {"steps": 9, "compute_dtype": dtype}
    params = sg.sweep(logistic, space, seeds=1, engine="lanes", **options).params(0, 0)
    expected = sg.train(logistic, sg.sgd(0.1), **options).params
    np.testing.assert_allclose(params["w"], expected["w"], rtol=1e-2, atol=1e-3)


def test_what_lanes_lack_falls_to_xla_and_says_why():
    problem = sg.Problem(
        lambda key: jnp.diag(jnp.arange(3.0)), lambda w, _: jnp.linalg.eigh(w)[0][0]
    )
    space = sg.grid(sg.sgd, learning_rate=[0.1])
    assert "eigh" in sg.plan(problem, space, seeds=1, steps=9).groups[0].reason
    result = sg.sweep(problem, space, seeds=1, steps=9)
    assert_same_run(result, 0, 0, sg.train(problem, sg.sgd(0.1), steps=9))


def test_lanes_name_what_they_lack_but_take_any_initializer(bowl):
    space = sg.grid(sg.sgd, learning_rate=0.1)
    problem = sg.Problem(lambda key: jax.random.orthogonal(key, 3), lambda w, batch: jnp.sum(w**2))
    result = sg.sweep(problem, space, seeds=2, steps=3, engine="lanes")
    assert_same_run(result, 0, 1, sg.train(problem, sg.sgd(0.1), steps=3, seed=1))
    spectral = dataclasses.replace(problem, loss=lambda w, batch: jnp.linalg.eigvalsh(w)[0])
    with pytest.raises(ValueError, match="does not support the primitive eigh"):
        sg.sweep(spectral, space, seeds=1, steps=1, engine="lanes")


def test_parameters_need_not_be_kept(bowl):
    result = sg.sweep(bowl, sg.grid(sg.sgd, learning_rate=0.1), seeds=1, steps=3, keep_params=False)
    with pytest.raises(ValueError, match="keep_params=True"):
        result.params(0, 0)


@pytest.mark.parametrize(
    ("axes", "options", "message"),
    [
        ({}, {"seeds": [1, 2, 1]}, "seed 1 is repeated"),
        ({}, {"seeds": 0}, "seeds must be"),
        ({}, {"seeds": []}, "at least one seed"),
        ({}, {"seeds": [0.5]}, "seed must be one integer"),
        ({}, {"engine": "gpu"}, "engine must be"),
        ({}, {"sampling": "random"}, "sampling must be"),
        ({}, {"epochs": 1}, "got both"),
        ({}, {"halving": sg.Halving("test_loss")}, "no scalar metric"),
        ({"lr": 0.1}, {}, "nothing takes the hyperparameter 'lr'"),
        ({"batch_size": [0]}, {}, "batch_size must be"),
        ({"batch_size": [2.0]}, {}, "holds floats"),
        ({"batch_size": [2]}, {"batch_size": 2}, "Give it once"),
        ({"b2": [0.9, 1.0, 0.5]}, {}, "b2"),
    ],
)
def test_bad_requests_are_refused_before_anything_compiles(
    logistic, axes, options, message, compilations
):
    space = sg.grid(sg.adam, learning_rate=0.1, **axes)
    with pytest.raises((ValueError, TypeError), match=message):
        sg.sweep(logistic, space, **{"seeds": 1, "steps": 1, "engine": "xla", **options})
    assert not compilations


def test_a_sweep_that_cannot_fit_is_refused_before_it_is_expanded(bowl):
    axis = np.linspace(0.1, 0.9, 10**4)
    with pytest.raises(MemoryError, match=r"1,000,000,000,000 runs need about .* TB.*record_every"):
        sg.sweep(bowl, sg.grid(sg.adam, learning_rate=axis, b1=axis, b2=axis), seeds=1, steps=10)


def test_the_plan_tells_what_will_run(logistic, compilations):
    space = sg.grid(sg.sgd, learning_rate=[0.1, 0.2], momentum=[None, 0.5, 0.9])
    plan = sg.plan(logistic, space, seeds=5, steps=10, engine="xla")
    assert (plan.runs, plan.compilations, plan.engine) == (30, 2, "xla")
    assert plan.memory > 30 * 11 * 2 * 4
    assert "30 runs, 2 compilations" in repr(plan)
    assert not compilations


@pytest.mark.parametrize(("progress", "shown"), [(None, False), (False, False), (True, True)])
def test_the_bar_is_silent_off_a_terminal(bowl, capsys, monkeypatch, progress, shown):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    sg.sweep(bowl, sg.grid(sg.sgd, learning_rate=0.1), seeds=2, steps=50, progress=progress)
    assert ("100/100" in capsys.readouterr().err) == shown
