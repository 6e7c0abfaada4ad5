"""Watching a run, interrupting it, and ending it early."""

import dataclasses
import itertools
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsgd as sg
from jaxsgd.runtime import tiles

OPTIONS = {"steps": 100, "batch_size": 5, "record_every": 7}
SPACE = sg.grid(sg.adam, learning_rate=[0.01, 0.1, 0.3])


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def keyboard_interrupt():
    raise KeyboardInterrupt


def at_step(step, action):
    return lambda record: record["step"] == step and action()


def assert_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.fixture
def stretches(monkeypatch):
    """The steps of each segment that runs."""
    seen, advance = [], tiles._Runs.advance

    def counting(self, *limits):
        before, seconds = self.step, advance(self, *limits)
        seen.append(self.step - before)
        return seconds

    monkeypatch.setattr(tiles._Runs, "advance", counting)
    return seen


def test_a_callback_gets_each_record_as_python_numbers(logistic, engine):
    seen, probes = [], [sg.probes.grad_norm, sg.probes.path]
    options = {"engine": engine, "probes": probes, **OPTIONS}
    run = sg.train(logistic, sg.adam(0.1), callback=seen.append, **options)
    names = ["step", "grad_norm", "train_loss", "val_loss"]
    assert {name: [record[name] for record in seen] for name in seen[0]} == {
        name: run.history[name].tolist() for name in names
    }
    assert {type(x) for record in seen for x in record.values()} == {int, float}
    assert_equal(run.history, sg.train(logistic, sg.adam(0.1), **options).history)


def test_a_sweep_tells_whose_record_it_is_on_the_calling_thread(logistic, engine):
    seen, threads = {}, set()

    def log(record):
        threads.add(threading.current_thread())
        seen.setdefault((record["config"], record["seed"]), []).append(record["val_loss"])

    result = sg.sweep(logistic, SPACE, seeds=[4, 9], callback=log, engine=engine, **OPTIONS)
    assert threads == {threading.current_thread()}
    assert seen == {
        (config, seed): result.history.val_loss.sel(config=config, seed=seed).values.tolist()
        for config, seed in itertools.product(range(3), [4, 9])
    }


def test_a_callback_leaves_a_sweep_on_the_lanes(logistic, ran):
    sg.sweep(logistic, SPACE, seeds=16, callback=lambda record: None, **OPTIONS)
    assert {task.choice.engine.name for task in ran} == {"lanes"}


def test_a_callback_hears_of_no_record_after_a_stop(bowl, engine):
    seen, space = [], sg.grid(sg.sgd, learning_rate=[0.5, 0.01])
    stop = sg.Stop("train_loss", target=0.01)
    sg.sweep(bowl, space, seeds=1, steps=30, stop=stop, callback=seen.append, engine=engine)
    assert [[x["step"] for x in seen if x["config"] == c][-1] for c in (0, 1)] == [4, 30]


@pytest.mark.parametrize("press", [ctrl_c, keyboard_interrupt])
def test_ctrl_c_in_train_keeps_the_run(logistic, engine, press):
    options = {"engine": engine, "keep_best": "val_loss", **OPTIONS}
    with pytest.raises(sg.Interrupted) as caught:
        sg.train(logistic, sg.adam(0.1), callback=at_step(21, press), **options)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    run, whole = caught.value.run, sg.train(logistic, sg.adam(0.1), **options)
    assert run.steps == run.history["step"][-1] == 21
    rest = sg.resume(logistic, sg.adam(0.1), run, steps=79, engine=engine)
    assert_equal((rest.params, rest.history, rest.best), (whole.params, whole.history, whole.best))


def test_a_run_that_is_interrupted_between_records_gets_a_last_one(bowl, monkeypatch):
    advance = tiles._Runs.advance

    def pressing(self, *limits):
        seconds = advance(self, *limits)
        if self.step == 3 and limits == (1, self._program.max_intervals):
            ctrl_c()
        return seconds

    monkeypatch.setattr(tiles, "_SEGMENT_SECONDS", 0)
    monkeypatch.setattr(tiles._Runs, "advance", pressing)
    with pytest.raises(sg.Interrupted) as caught:
        sg.train(bowl, sg.sgd(0.5), steps=100, record_every=50)
    assert caught.value.run.params == 0.125
    assert caught.value.run.history["step"].tolist() == [0, 3]


@pytest.mark.parametrize("press", [ctrl_c, keyboard_interrupt])
def test_ctrl_c_loses_no_batch_of_an_iterator(press):
    class Numbers:
        count = -1

        def __iter__(self):
            return self

        def __next__(self):
            if self.count == 49 and not pressed:
                pressed.append(True)
                press()
            self.count += 1
            return np.full(1, float(self.count))

    pressed = []
    problem = sg.Problem(lambda key: 0.0, lambda p, x: -p * x.mean(), Numbers())
    with pytest.raises(sg.Interrupted) as caught:
        sg.train(problem, sg.sgd(1.0), steps=500)
    run = caught.value.run
    assert 0 < run.steps < 100
    assert sg.resume(problem, sg.sgd(1.0), run, steps=200 - run.steps).params == sum(range(200))


def test_an_error_in_a_callback_or_a_loader_comes_after_the_store_is_written(logistic, tmp_path):
    with pytest.raises(ZeroDivisionError) as caught:
        sg.train(
            logistic, sg.adam(0.1), callback=at_step(14, lambda: 1 / 0), store=tmp_path, **OPTIONS
        )
    assert sg.load(tmp_path).run(0, 0).steps == caught.value.run.steps == 14
    batches = (np.full(1, 1 / (40 - i)) for i in range(100))
    problem = sg.Problem(lambda key: 0.0, lambda p, x: p * x.mean(), batches)
    with pytest.raises(ZeroDivisionError):
        sg.train(problem, sg.sgd(1.0), steps=100, store=tmp_path / "loader")
    assert sg.load(tmp_path / "loader").run(0, 0).steps == 40


def test_a_step_of_unknown_cost_is_tried_alone_first(engine, stretches):
    def data(key, step):
        return jax.lax.while_loop(lambda x: x < passes[0], lambda x: x + 1, 0.0)

    passes = np.array([4.0], np.float32)
    problem = sg.Problem(lambda key: 1.0, lambda p, x: (p - x) ** 2, data)
    for _ in range(2):  # What an earlier call measured says nothing about this one.
        stretches.clear()
        sg.sweep(problem, sg.grid(sg.sgd, learning_rate=0.1), seeds=1, steps=10**4, engine=engine)
        assert all(steps <= 16**k for k, steps in enumerate(filter(None, stretches)))


def test_runs_that_are_all_nan_end_there(bowl, fit, stretches):
    done = fit(bowl, hyperparams={"learning_rate": 1e30}, steps=2 * 10**9, record_every=10**4)
    assert sum(stretches) <= 2**20
    assert done.diverged
    assert np.isnan(done.history["train_loss"]).tolist() == [False] + [True] * 200_000


def test_a_nan_loss_with_sound_parameters_goes_on(fit, monkeypatch):
    monkeypatch.setattr(tiles, "_SEGMENT_SECONDS", 0)
    loss = lambda p, step: p + jnp.where(step < 5, jnp.nan, 0)  # noqa: E731
    assert fit(sg.Problem(lambda key: 0.0, loss, lambda key, step: step), steps=10).params == -5


def test_nan_in_a_row_that_is_not_read_again_does_not_end_a_run(fit, monkeypatch):
    monkeypatch.setattr(tiles, "_SEGMENT_SECONDS", 0)
    loss = lambda p, row: p[row] * jnp.where(row == 0, jnp.nan, 1)  # noqa: E731
    problem = sg.Problem(lambda key: jnp.zeros(5), loss, lambda key, step: jnp.minimum(step, 4))
    assert fit(problem, steps=10).history["train_loss"][-1] == -2.5


@pytest.mark.parametrize(("progress", "shown"), [(None, False), (True, True)])
def test_train_has_a_bar(bowl, capsys, progress, shown):
    sg.train(bowl, sg.sgd(0.1), steps=100, progress=progress)
    assert ("100/100" in capsys.readouterr().err) == shown


@pytest.mark.parametrize(
    "option", [{"store": "run"}, {"callback": print}, {"progress": True}, {"engine": "lanes"}]
)
def test_what_needs_the_host_is_refused_under_jit(bowl, option):
    with pytest.raises(TypeError, match=f"{next(iter(option))}.*not under jit"):
        jax.jit(lambda: sg.train(bowl, sg.sgd(0.1), steps=1, **option))()


def test_lanes_say_what_keeps_a_run_from_them(logistic):
    streamed = dataclasses.replace(logistic, data=iter([logistic.data]))
    with pytest.raises(ValueError, match="does not support a data loader"):
        sg.train(streamed, sg.sgd(0.1), steps=1, engine="lanes")


def test_debug_nans_sees_an_eager_run(bowl):
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        sg.train(bowl, sg.sgd(1e30), steps=10)
