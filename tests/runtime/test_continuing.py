"""Going on from a run equals one longer run, or is refused."""

import dataclasses
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsgd as sg
from jaxsgd.runtime import tiles

OPTIONS = {"batch_size": 5, "record_every": 4}
SPACE = sg.grid(sg.adam, learning_rate=[0.01, 0.1])


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-6), actual, expected)


def ends(run):
    return run.params, run.history, run.best, run.opt_state


@pytest.mark.parametrize("via", ["memory", "selection", "pickle", "store"])
def test_a_run_of_a_sweep_goes_on_as_train_would(logistic, engine, tmp_path, via):
    space = sg.grid(optax.adam, learning_rate=[0.01, 0.1], l2=[0.0, 0.3])
    options = {"keep_best": "val_loss", "probes": [sg.probes.grad_norm(per_leaf=True)], **OPTIONS}
    result = sg.sweep(logistic, space, seeds=3, steps=12, engine=engine, store=tmp_path, **options)
    result = {
        "memory": lambda: result,
        "selection": lambda: result.sel(l2=0.3, seed=[1, 2]),
        "pickle": lambda: pickle.loads(pickle.dumps(result)),
        "store": lambda: sg.load(tmp_path),
    }[via]()
    run = sg.resume(logistic, optax.adam(0.1), result.run(3, 2), steps=8)
    run = sg.resume(logistic, optax.adam(0.1), run, steps=4)
    whole = sg.train(logistic.bind(l2=0.3), optax.adam(0.1), steps=24, seed=2, **options)
    assert_close(ends(run), ends(whole))


def test_a_run_of_a_sweep_serves_the_diagnostics_and_plots(logistic):
    space = sg.grid(sg.adam, learning_rate=np.geomspace(1e-3, 1, 4))
    halving = sg.Halving("val_loss", rungs=1)
    result = sg.sweep(logistic, space, seeds=1, steps=32, halving=halving, **OPTIONS)
    pruned = result.run(0, 0)
    assert (pruned.steps, pruned.history["step"].tolist()) == (8, [0, 4, 8])
    assert sg.diagnostics.health(pruned).history["step"].tolist() == [0, 4, 8]
    assert len(sg.plot.curves(pruned, "val_loss").lines[0].get_xdata()) == 3
    whole = sg.train(logistic, sg.adam(1e-3), steps=32, **OPTIONS)
    assert_close(ends(sg.resume(logistic, sg.adam(1e-3), pruned, steps=24)), ends(whole))


def test_a_run_without_parameters_has_its_records_and_cannot_go_on(bowl):
    run = sg.sweep(bowl, SPACE, seeds=1, steps=3, keep_params=False).run(0, 0)
    assert (run.params, len(run.history["step"])) == (None, 4)
    with pytest.raises(ValueError, match="keep_params=False"):
        sg.resume(bowl, sg.adam(0.1), run, steps=1)
    with pytest.raises(ValueError, match="keep_params=False"):
        sg.diagnostics.sharpness(bowl, run)


def test_a_probe_of_the_users_is_asked_for_again(bowl, tmp_path):
    def size(snapshot):
        return snapshot.params

    sg.train(bowl, sg.sgd(0.5), steps=1, probes=[size], store=tmp_path)
    run = sg.load(tmp_path).run(0, 0)
    with pytest.raises(ValueError, match=r"your own probe size.*probes="):
        sg.resume(bowl, sg.sgd(0.5), run, steps=1)
    history = sg.resume(bowl, sg.sgd(0.5), run, steps=1, probes=[size]).history
    assert history["size"].tolist() == [1, 0.5, 0.25]


@pytest.mark.parametrize("first", [20, 22])
def test_more_steps_on_a_store_equal_one_longer_sweep(logistic, engine, tmp_path, ran, first):
    options = {"seeds": 2, "engine": engine, "keep_best": "val_loss", **OPTIONS}
    short = sg.sweep(logistic, SPACE, steps=first, store=tmp_path, **options)
    ran.clear()
    longer = sg.sweep(logistic, SPACE, steps=41, store=tmp_path, **options)
    assert {task.start for task in ran} == {first}
    whole = sg.sweep(logistic, SPACE, steps=41, **options)
    assert longer.history.identical(whole.history)
    jax.tree.map(np.testing.assert_array_equal, *(ends(x.run(1, 1)) for x in (longer, whole)))
    ran.clear()
    assert sg.load(tmp_path).history.identical(whole.history)
    again = sg.sweep(logistic, SPACE, steps=first, store=tmp_path, **options)
    assert again.history.identical(short.history)
    assert sg.load(tmp_path).history.identical(whole.history)
    assert not ran


def test_a_last_record_between_two_counts_only_for_the_run_that_ends_there(tmp_path):
    """The loss is lowest at step 5, which a run with a record every 4 steps passes by."""
    loss = lambda p, batch: -p + jax.lax.stop_gradient(p + (p - 5) ** 2)  # noqa: E731
    problem = sg.Problem(lambda key: 0.0, loss, eval_data={"val": [0.0]})
    options = {"keep_best": "val_loss", "stop": sg.Stop("val_loss", target=0), "record_every": 4}
    short = sg.train(problem, sg.sgd(1.0), steps=5, store=tmp_path, **options)
    assert (short.best.step, short.best.params, short.stopped_at) == (5, 5, 5)
    longer = sg.train(problem, sg.sgd(1.0), steps=12, store=tmp_path, **options)
    assert (longer.best.step, longer.params, longer.stopped_at) == (4, 12, -1)
    assert longer.history["val_loss"].tolist() == [25, 1, 9, 49]


def test_a_store_keeps_its_default_record_interval(bowl, tmp_path):
    for steps in (1000, 2500):
        run = sg.train(bowl, sg.sgd(1e-3), steps=steps, store=tmp_path)
    assert run.history["step"].tolist() == list(range(0, 2501, 2))
    assert run.params == pytest.approx(0.999**2500, rel=1e-4)


def test_living_runs_take_no_counter_from_runs_that_were_left_as_nan(bowl, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "_SEGMENT_SECONDS", 0)

    def factory(rate):
        return sg.sgd(sg.schedules.inverse_time(rate, 1.0))

    def run(rates, steps):
        space = sg.grid(factory, rate=rates)
        return sg.sweep(bowl, space, seeds=1, steps=steps, record_every=1, store=tmp_path)

    run([1e30, 2e30], 20)
    run([0.5], 20)
    expected = np.prod(1 - 0.5 / np.arange(1, 41))
    assert run([1e30, 0.5, 2e30, 3e30], 40).params(2, 0) == pytest.approx(expected, rel=1e-5)


def decaying(learning_rate, total_steps):
    return sg.sgd(sg.schedules.cosine(learning_rate, total_steps))


@pytest.mark.parametrize(
    ("factory", "options", "message"),
    [
        (decaying, {}, "depends on their length"),
        (lambda learning_rate, total_steps: optax.sgd(learning_rate / total_steps), {}, "length"),
        (sg.sgd, {"keep_params": False}, "nothing to go on from"),
        (sg.sgd, {"halving": sg.Halving("train_loss")}, "rungs"),
    ],
)
def test_more_steps_are_refused_where_they_would_differ(bowl, tmp_path, factory, options, message):
    space = sg.grid(factory, learning_rate=[0.1, 0.2])
    sg.sweep(bowl, space, seeds=1, steps=16, store=tmp_path, **options)
    with pytest.raises(sg.StoreError, match=f"steps was 16 and is 32.*{message}"):
        sg.sweep(bowl, space, seeds=1, steps=32, store=tmp_path, **options)


def test_a_stored_run_knows_its_optimizers_floats(bowl, tmp_path, ran):
    run = sg.train(bowl, sg.sgd(0.5), steps=3, store=tmp_path)
    ran.clear()
    assert sg.train(bowl, sg.sgd(0.5), steps=3, store=tmp_path).params == run.params == 0.125
    assert not ran
    with pytest.raises(sg.StoreError, match="optimizer"):
        sg.train(bowl, sg.sgd(0.25), steps=3, store=tmp_path)


@pytest.mark.parametrize("make", [list, iter], ids=["sized", "iterator"])
def test_a_stored_run_goes_on_in_a_new_loader(tmp_path, make):
    class Loader:
        def __iter__(self):
            return (np.full(1 + (i == 6), 2.0**i) for i in range(7))

    def run(steps):
        data = Loader() if make is list else iter([*Loader()] * 2)
        problem = sg.Problem(lambda key: 0.0, lambda p, x: -p * x.mean(), data)
        return sg.train(problem, sg.sgd(1.0), steps=steps, record_every=1, store=tmp_path).params

    assert [run(steps) for steps in (2, 6, 10)] == [3, 63, 127 + 7]


injected = optax.inject_hyperparams(optax.sgd)


def cooldown(make, peak, start_step, total_steps):
    return make(optax.linear_schedule(peak, 0.0, total_steps - start_step, start_step))


@pytest.mark.parametrize("make", [sg.adam, optax.adam, optax.sgd])
def test_branches_equal_whole_runs_with_their_schedules(logistic, engine, make):
    trunk = sg.sweep(
        logistic, sg.grid(make, learning_rate=0.1, l2=0.2), seeds=[3, 5], steps=18, **OPTIONS
    )
    space = sg.grid(cooldown, make=[make], peak=0.1)
    result = sg.sweep(logistic, space, seeds=[5], steps=10, start=trunk, engine=engine)
    whole = sg.train(
        logistic.bind(l2=0.2), cooldown(make, 0.1, 18, 28), steps=28, seed=5, **OPTIONS
    )
    assert_close(result.params(0, 5), whole.params)
    assert result.history.step.values.tolist() == [0, 4, 8, 12, 16, 18, 20, 24, 28]
    assert_close(result.history.train_loss.drop_sel(step=18)[0, 0], whole.history["train_loss"])


@pytest.mark.parametrize(
    "factory",
    [sg.sgd, injected, lambda learning_rate: optax.MultiSteps(injected(learning_rate), 1)],
)
def test_a_branch_has_its_own_hyperparameters(bowl, engine, factory):
    trunk = sg.train(bowl, factory(0.5), steps=2)
    space = sg.grid(factory, learning_rate=[0.1, 0.2])
    result = sg.sweep(bowl, space, seeds=2, steps=1, start=trunk, engine=engine)
    assert_close([result.params(config, 1) for config in (0, 1)], [0.25 * 0.9, 0.25 * 0.8])


def test_branches_of_one_run_differ_by_their_seeds_and_may_record_more(logistic, tmp_path):
    trunk = sg.train(logistic, sg.adam(0.1), steps=8, seed=1, **OPTIONS)
    request = {"seeds": 2, "steps": 8, "probes": [sg.probes.grad_norm], "store": tmp_path}
    history = sg.sweep(logistic, SPACE, start=trunk, **request).history.sel(config=1)
    whole = sg.train(logistic, sg.adam(0.1), steps=16, seed=1, **OPTIONS)
    assert_close(history.val_loss[1], whole.history["val_loss"])
    assert (history.val_loss[0] != history.val_loss[1]).values.tolist() == [0, 0, 0, 1, 1]
    assert history.grad_norm[0].isnull().values.tolist() == [1, 1, 1, 0, 0]
    sg.train(logistic, sg.adam(0.1), steps=8, seed=1, store=tmp_path / ".trunk", **OPTIONS)
    sg.sweep(
        logistic, SPACE, start=sg.load(tmp_path / ".trunk").run(0, 1), **request | {"seeds": 3}
    )
    other = sg.train(logistic, sg.adam(0.2), steps=8, seed=1, **OPTIONS)
    with pytest.raises(sg.StoreError, match="start"):
        sg.sweep(logistic, SPACE, start=other, **request)


def test_halving_counts_its_rungs_from_the_branch(bowl):
    trunk, space = (
        sg.train(bowl, sg.sgd(0.01), steps=100),
        sg.grid(sg.sgd, learning_rate=[0.1, 0.2]),
    )
    halving = sg.Halving("train_loss", factor=2, rungs=1)
    result = sg.sweep(bowl, space, seeds=1, steps=20, start=trunk, halving=halving)
    assert [result.run(config, 0).steps for config in (0, 1)] == [110, 120]


def test_a_start_that_does_not_fit_is_refused(logistic, bowl):
    result = sg.sweep(bowl, SPACE, seeds=2, steps=2)
    for problem, space, seeds, start, message in [
        (bowl, SPACE, 2, result, "2 configurations"),
        (bowl, SPACE, 3, result.sel(config=0), "no run with seed 2"),
        (bowl, sg.grid(sg.sgd, learning_rate=0.1), 1, result.run(0, 0), "another optimizer's"),
        (logistic, SPACE, 1, result.run(0, 0), "another problem's"),
        (bowl, SPACE, 1, result.params(0, 0), "Pass the Run"),
    ]:
        with pytest.raises((ValueError, KeyError, TypeError), match=message):
            sg.sweep(problem, space, seeds=seeds, steps=1, start=start)


def test_a_stopped_run_says_so_and_goes_on_with_another_stop(bowl):
    run = sg.train(
        bowl, sg.sgd(0.5), steps=1000, record_every=2, stop=sg.Stop("train_loss", target=0.01)
    )
    assert repr(run).startswith("Run(stopped at step 6 of 1000,")
    with pytest.raises(ValueError, match=r"stopped at step 6.*stop=None"):
        sg.resume(bowl, sg.sgd(0.5), run, steps=4)
    whole = sg.train(bowl, sg.sgd(0.5), steps=10, record_every=2)
    assert_close(ends(sg.resume(bowl, sg.sgd(0.5), run, steps=4, stop=None)), ends(whole))
    traced = jax.jit(lambda rate: sg.resume(bowl, sg.sgd(rate), run, steps=4, stop=None))(0.5)
    assert_close(ends(traced), ends(whole))
    stop = sg.Stop("train_loss", target=1e-6)
    assert sg.resume(bowl, sg.sgd(0.5), run, steps=100, stop=stop).stopped_at == 12


@pytest.mark.parametrize(
    "optimizer",
    [
        sg.sgd(sg.schedules.cosine(0.1, 20)),
        sg.adamw(sg.schedules.warmup_cosine(0.1, 5, 100)),
        optax.adamw(optax.cosine_decay_schedule(0.1, 20)),
        optax.MultiSteps(optax.sgd(optax.linear_schedule(0.1, 0.0, 5), momentum=0.9), 4),
    ],
)
def test_a_schedule_that_has_ended_is_refused(bowl, optimizer):
    run = sg.train(bowl, optimizer, steps=100)
    with pytest.raises(ValueError, match=r"schedule has ended by step 100.*until step 150"):
        sg.resume(bowl, optimizer, run, steps=50)


def test_a_branch_whose_schedule_counts_from_the_branch_is_refused(bowl):
    trunk = sg.train(bowl, sg.sgd(0.01), steps=100)
    space = sg.grid(lambda peak: sg.sgd(sg.schedules.cosine(peak, 20)), peak=[0.1, 0.2])
    with pytest.raises(ValueError, match="schedule has ended"):
        sg.sweep(bowl, space, seeds=1, steps=20, start=trunk)


@pytest.mark.parametrize(
    "optimizer",
    [
        sg.sgd(0.0),
        sg.sgd(sg.schedules.cosine(0.1, 2, floor=0.01)),
        sg.sgd(sg.schedules.cyclical(0.1, 4)),
        optax.MultiSteps(sg.adam(0.1), 3),
        optax.lbfgs(),
        sg.adam(optax.exponential_decay(1.0, 1, 0.01)),
        optax.contrib.schedule_free_adamw(0.1),
    ],
)
def test_a_pause_in_the_steps_is_not_the_end_of_a_schedule(logistic, optimizer):
    run = sg.resume(logistic, optimizer, sg.train(logistic, optimizer, steps=4), steps=1)
    assert_close(run.params, sg.train(logistic, optimizer, steps=5).params)


def test_a_store_gives_back_the_models_own_classes(tmp_path):
    class Model(eqx.Module):
        z: jax.Array
        layers: list
        act: object = eqx.field(static=True)

    def init(key, width, act):
        return Model(jnp.ones(width), [eqx.nn.Linear(width, 1, key=key)], act)

    problem = sg.Problem(init, lambda m, batch: m.layers[0](m.act(m.z))[0] ** 2)
    space = sg.grid(sg.adam, learning_rate=0.1, width=[2, 3], act=[jnp.tanh])
    result = sg.sweep(problem, space, seeds=1, steps=4, keep_best="train_loss", store=tmp_path)
    loaded = sg.load(tmp_path, like=problem.bind(act=jnp.tanh)).sel(width=3)
    for best in (False, True):
        assert eqx.tree_equal(loaded.params(1, 0, best=best), result.params(1, 0, best=best))
    assert eqx.tree_equal(loaded.run(1, 0).best, result.run(1, 0).best)
    more = sg.resume(problem.bind(act=jnp.tanh), sg.adam(0.1), loaded.run(1, 0), steps=2)
    assert_close(
        more.params, sg.train(problem.bind(width=3, act=jnp.tanh), sg.adam(0.1), steps=6).params
    )
    with pytest.raises(ValueError, match=r"bind\(act=tanh\)"):
        sg.load(tmp_path, like=problem).params(0, 0)
    with pytest.raises(ValueError, match="problem that it was trained on"):
        sg.load(tmp_path, like=dataclasses.replace(problem, init=lambda key: 1.0)).params(0, 0)


def summing(batches, **more):
    return sg.Problem(lambda key: 0.0, lambda p, x: -p * x.mean(), batches, **more)


def counting():
    return (np.full(1, float(i)) for i in range(1, 1000))


class Shuffled:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 5

    def __iter__(self):
        return iter(self.rng.normal(size=(5, 1)))


def test_a_loader_that_shuffles_goes_on_with_the_same_batches(tmp_path):
    whole, problem = sg.train(summing(Shuffled()), sg.sgd(1.0), steps=30), summing(Shuffled())
    first = sg.train(problem, sg.sgd(1.0), steps=17, store=tmp_path)
    assert sg.resume(problem, sg.sgd(1.0), first, steps=13).params == whole.params
    assert sg.resume(summing(Shuffled()), sg.sgd(1.0), first, steps=13).params == whole.params
    assert (
        sg.train(summing(Shuffled()), sg.sgd(1.0), steps=30, store=tmp_path).params == whole.params
    )


def test_an_iterator_is_past_the_steps_that_a_store_supplied(tmp_path):
    for _ in range(2):
        problem = summing(counting())
        run = sg.train(problem, sg.sgd(1.0), steps=10, store=tmp_path)
        assert sg.resume(problem, sg.sgd(1.0), run, steps=5).params == 120


def test_an_iterator_keeps_the_batches_after_a_stop():
    problem = summing(counting(), eval_data={"val": [1.0]})
    run = sg.train(problem, sg.sgd(1.0), steps=100, stop=sg.Stop("val_loss", target=-15))
    assert sg.resume(problem, sg.sgd(1.0), run, steps=3, stop=None).params == 36


@pytest.mark.parametrize(("patience", "stopped_at"), [(10, 10), (3, 6)])
def test_more_patience_goes_on_counting_and_the_same_starts_anew(patience, stopped_at):
    problem = summing([1.0], eval_data={"val": [-1.0]})
    run = sg.train(problem, sg.sgd(1.0), steps=100, stop=sg.Stop("val_loss", patience=3))
    stop = sg.Stop("val_loss", patience=patience)
    assert sg.resume(problem, sg.sgd(1.0), run, steps=100, stop=stop).stopped_at == stopped_at


@pytest.mark.parametrize(
    "make",
    [
        optax.sgd,
        optax.adam,
        lambda rate: optax.MultiSteps(optax.sgd(rate), 5),
        lambda rate: optax.apply_if_finite(optax.adam(rate), 3),
    ],
)
def test_a_stopped_run_gains_a_schedule_at_its_own_count(bowl, make):
    stop = sg.Stop("train_loss", target=0.4)
    run = sg.train(bowl, make(0.05), steps=1000, record_every=5, stop=stop)
    updates = int(run.stopped_at) // (5 if isinstance(make(0.05), optax.MultiSteps) else 1)
    schedule = optax.linear_schedule(0.05, 0.0, 30, updates)
    whole = sg.train(bowl, make(schedule), steps=int(run.stopped_at) + 20)
    assert_close(sg.resume(bowl, make(schedule), run, steps=20, stop=None).params, whole.params)


def test_branches_keep_the_counters_of_their_own_trunks(engine):
    init = lambda key: 2.0 ** jax.random.randint(key, (), 0, 6)  # noqa: E731
    problem, space = sg.Problem(init, lambda p, batch: p**2), sg.grid(optax.adam, learning_rate=0.1)
    trunk = sg.sweep(problem, space, seeds=6, steps=10, compute_dtype="float16")
    result = sg.sweep(
        problem, space, seeds=6, steps=5, start=trunk, compute_dtype=None, engine=engine
    )
    before, after = (
        [int(x.run(0, s).opt_state[0].count) for s in range(6)] for x in (trunk, result)
    )
    assert len(set(before)) > 1
    assert after == [count + 5 for count in before]


def test_diagnostics_measure_the_loss_that_a_stored_run_had(tmp_path):
    init = lambda key: optax.LookaheadParams(1.0, 1.0)  # noqa: E731
    problem = sg.Problem(init, lambda p, batch, scale=1.0: scale * (p.fast**2 + p.slow**2) / 2)
    space = sg.grid(lambda: optax.lookahead(sg.sgd(0.1), 2, 0.5), scale=3.0)
    sg.sweep(problem, space, seeds=1, steps=1, store=tmp_path)
    assert sg.diagnostics.sharpness(problem, sg.load(tmp_path).run(0, 0)).value == pytest.approx(3)
