import collections
import copy
import dataclasses
import errno
import json
import os
import pathlib
import pickle
import shutil
import signal
import threading

import equinox as eqx
import filelock
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsgd as sg
from jaxsgd.engines.lanes import kernel
from jaxsgd.runtime import observers, tiles
from jaxsgd.storage import writer
from jaxsgd.training import loop, sampling

OPTIONS = {"steps": 40, "batch_size": 5, "record_every": 8}
SPACE = sg.grid(sg.adam, learning_rate=[0.01, 0.1])


@pytest.fixture
def store(logistic, tmp_path):
    sg.sweep(logistic, SPACE, seeds=2, store=tmp_path / "store", **OPTIONS)
    return tmp_path / "store"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".lock"}


def runs_in(tasks):
    return sum(len(task.configs) * len(task.seeds) for task in tasks)


def interrupt_after(monkeypatch, segments):
    """Press Ctrl-C after some segments of one step each."""
    observe, left = observers.Saver.observe, [segments]

    def counting(self, group_runs, stretch):
        observe(self, group_runs, stretch)
        left[0] -= 1
        if left[0] == 0:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(tiles, "_SEGMENT_SECONDS", 0)
    monkeypatch.setattr(observers.Saver, "observe", counting)


def test_a_finished_store_runs_nothing_and_is_not_rewritten(logistic, store, ran):
    before = contents(store)
    again = sg.sweep(logistic, SPACE, seeds=2, store=store, **OPTIONS)
    assert not ran
    assert contents(store) == before
    assert again.history.identical(sg.sweep(logistic, SPACE, seeds=2, **OPTIONS).history)
    assert sg.load(store).history.identical(again.history)


def test_only_new_points_seeds_and_optimizers_run(logistic, store, ran):
    spaces = {
        "sgd": sg.grid(sg.sgd, learning_rate=0.1),
        "adam": sg.grid(sg.adam, learning_rate=[0.1, 0.03, 0.01]),
    }
    result = sg.sweep(logistic, spaces, seeds=[7, 1, 0], store=store, **OPTIONS)
    assert runs_in(ran) == 12 - 4
    fresh = sg.sweep(logistic, spaces, seeds=[7, 1, 0], **OPTIONS)
    np.testing.assert_allclose(result.history.val_loss, fresh.history.val_loss, rtol=1e-5)
    assert sg.load(store).history.identical(result.history)


def test_a_smaller_request_forgets_nothing(logistic, store, ran):
    space = sg.grid(sg.adam, learning_rate=[0.5, 0.1, 0.1])
    assert sg.sweep(logistic, space, seeds=[1], store=store, **OPTIONS).status.shape == (3, 1)
    assert runs_in(ran) == 1
    whole = sg.load(store)
    assert whole.history.learning_rate.values.tolist() == [0.5, 0.1, 0.1, 0.01]
    assert (whole.status == "pending").values.tolist() == [[0, 1], [0, 0], [0, 0], [0, 0]]


def changes(problem):
    x, y = problem.data
    scaled = lambda p, batch: 1.000001 * problem.loss(p, batch)  # noqa: E731
    shifted = lambda key: jax.tree.map(lambda leaf: leaf + 1, problem.init(key))  # noqa: E731
    return {
        "the data": {"problem": dataclasses.replace(problem, data=(x.at[3, 1].add(1e-3), y))},
        "the evaluation data": {"problem": dataclasses.replace(problem, eval_data={"val": (x, y)})},
        "loss": {"problem": dataclasses.replace(problem, loss=scaled)},
        "init": {"problem": dataclasses.replace(problem, init=shifted)},
        "evaluate": {
            "problem": dataclasses.replace(problem, evaluate=lambda p, b: {"loss": p["b"]})
        },
        "optimizer": {"spaces": {"adam": sg.grid(sg.adamw, learning_rate=[0.01, 0.1])}},
        "steps was 40 and is 32": {"steps": 32},
        "sampling was 'reshuffle' and is 'fixed'": {"sampling": "fixed"},
        "halving was None": {"halving": sg.Halving("val_loss")},
        "in its place": {"spaces": sg.grid(sg.sgd, learning_rate=0.1)},
    }


def test_any_change_is_refused_by_name_and_the_store_is_untouched(logistic, store):
    before = contents(store)
    for message, change in changes(logistic).items():
        request = {"problem": logistic, "spaces": SPACE, "seeds": 2, **OPTIONS, **change}
        with pytest.raises(sg.StoreError, match=f"another experiment.*{message}"):
            sg.sweep(store=store, **request)
    assert contents(store) == before


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_changed_constant_in_a_closure_is_refused(tmp_path, wrap):
    def run(weights):
        loss = wrap(lambda p, batch: jnp.sum(weights * p**2))
        sg.sweep(sg.Problem(lambda key: 1.0, loss), SPACE, seeds=1, steps=2, store=tmp_path)

    run(np.ones(5000))
    run(np.ones(5000))
    with pytest.raises(sg.StoreError, match=r"'adam': loss\."):
        run(np.where(np.arange(5000) == 2500, 2.0, 1.0))


@pytest.mark.parametrize("then", ["xla", "lanes"])
def test_ctrl_c_keeps_its_work_for_either_engine(
    logistic, tmp_path, engine, then, monkeypatch, ran
):
    request = {"seeds": 2, "store": tmp_path, **OPTIONS}
    threads = threading.active_count()
    with monkeypatch.context() as patch:
        interrupt_after(patch, 12)
        with pytest.raises(sg.Interrupted) as caught:
            sg.sweep(logistic, SPACE, engine=engine, **request)
    assert threading.active_count() == threads
    assert (caught.value.result.status == "pending").any()
    assert sg.load(tmp_path).history.identical(caught.value.result.history)
    ran.clear()
    resumed = sg.sweep(logistic, SPACE, engine=then, **request).history
    assert max(task.start for task in ran) > 0
    whole = sg.sweep(logistic, SPACE, engine=then, seeds=2, **OPTIONS).history
    np.testing.assert_allclose(resumed.val_loss, whole.val_loss, rtol=0 if then == engine else 1e-5)
    assert not list(tmp_path.glob("checkpoint-*"))


def test_halving_goes_on_from_a_store(logistic, tmp_path, engine, monkeypatch, ran):
    space = sg.grid(sg.adam, learning_rate=np.geomspace(1e-3, 1, 9))
    request = {"seeds": 2, "engine": engine, "halving": sg.Halving("val_loss", factor=2), **OPTIONS}
    whole = sg.sweep(logistic, space, **request)
    with monkeypatch.context() as patch:
        interrupt_after(patch, 36)
        with pytest.raises(sg.Interrupted):
            sg.sweep(logistic, space, store=tmp_path, **request)
    assert sg.sweep(logistic, space, store=tmp_path, **request).history.identical(whole.history)
    ran.clear()
    assert sg.sweep(logistic, space, store=tmp_path, **request).status.identical(whole.status)
    assert sg.load(tmp_path).status.identical(whole.status)
    assert not ran


def test_odd_leaves_and_names_make_the_round_trip(tmp_path):
    Pair = collections.namedtuple("Pair", "z a")

    def init(key):
        params = {"../x y": [jnp.ones(2, jnp.bfloat16), (1j,)], "pair": Pair(2.0, 3.0), "no": None}
        return params, key

    problem = sg.Problem(init, lambda p, state, batch: (p["pair"].z, state), has_state=True)
    space = {"../$a<b>": sg.grid(lambda act, shape: optax.sgd(0.5), act=[jnp.tanh], shape=[(1, 2)])}
    sg.sweep(problem, space, seeds=[4], steps=2).save(tmp_path / "store")
    result = sg.load(tmp_path / "store")
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
    assert result.optimizers == ["../$a<b>"]
    assert result.hyperparams(0) == {"act": "tanh", "shape": (1, 2)}
    assert result.state(0, 4) == jax.random.key(4)
    params = result.params(0, 4)
    assert params["../x y"][0].dtype == jnp.bfloat16
    assert jax.tree.map(lambda leaf: leaf.tolist(), params) == {
        "../x y": [[1, 1], (1j,)],
        "pair": {"z": 1, "a": 3},
        "no": None,
    }


def test_a_saved_result_can_be_extended_but_not_overwritten(logistic, tmp_path, ran):
    result = sg.sweep(logistic, SPACE, seeds=2, **OPTIONS)
    result.save(tmp_path)
    with pytest.raises(sg.StoreError, match="already holds a store"):
        result.save(tmp_path)
    ran.clear()
    sg.sweep(logistic, SPACE, seeds=3, store=tmp_path, **OPTIONS)
    assert runs_in(ran) == 2


def test_a_saved_selection_keeps_its_indices(logistic, tmp_path):
    result = sg.sweep(logistic, SPACE, seeds=2, **OPTIONS)
    result.sel(learning_rate=0.1).save(tmp_path)
    np.testing.assert_array_equal(sg.load(tmp_path).params(1, 0)["w"], result.params(1, 0)["w"])


def test_a_result_is_saved_with_the_constants_that_it_ran_on(tmp_path):
    weights = np.ones(3, np.float32)
    problem = sg.Problem(lambda key: 1.0, lambda p, batch: jnp.sum(weights * p**2))
    result = sg.sweep(problem, SPACE, seeds=1, steps=2)
    weights[:] = 5
    result.save(tmp_path)
    with pytest.raises(sg.StoreError, match="loss"):
        sg.sweep(problem, SPACE, seeds=1, steps=2, store=tmp_path)


def test_a_changed_callback_is_refused(tmp_path):
    def run(value):
        def read(config={"value": [value]}):  # noqa: B006
            return config["value"][0]

        def data(key, step):
            return jax.pure_callback(lambda: np.float32(read()), np.float32(0))

        problem = sg.Problem(lambda key: 1.0, lambda p, x: (p - x) ** 2, data)
        sg.sweep(problem, SPACE, seeds=1, steps=2, store=tmp_path)

    run(1.0)
    run(1.0)
    with pytest.raises(sg.StoreError, match="data"):
        run(2.0)


def test_a_second_writer_is_refused_and_a_reader_is_not(logistic, store):
    with filelock.FileLock(store / "writer.lock"):
        with pytest.raises(sg.StoreError, match="another call is writing"):
            sg.sweep(logistic, SPACE, seeds=3, store=store, **OPTIONS)
        assert (sg.load(store).status == "ok").all()


def test_a_full_disk_loses_nothing(logistic, store, monkeypatch):
    savez = np.savez

    def full(file, **arrays):
        if "step" not in arrays:
            return savez(file, **arrays)
        file.write(b"PK")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", full)
        patch.setattr(writer, "_FLUSH_SECONDS", np.inf)  # So it first writes when all is done.
        with pytest.raises(sg.StoreError, match="No space left") as caught:
            sg.sweep(logistic, SPACE, seeds=3, store=store, **OPTIONS)
    assert (caught.value.result.status == "ok").all()
    assert sg.load(store).status[0].values.tolist() == ["ok", "ok", "pending"]
    assert not list(store.glob("*.partial"))


def flip(data):
    middle = (
        data.index(b"\n", data.index(b"\x93NUMPY")) + 2 if b"NUMPY" in data else data.index(b"40")
    )
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize("pattern", ["runs-*", "index-*", "manifest.json"])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"", flip])
def test_damage_is_named_and_nothing_is_overwritten(logistic, store, pattern, damage):
    path = next(store.glob(pattern))
    path.write_bytes(damage(path.read_bytes()))
    before = contents(store)
    with pytest.raises(sg.StoreError, match=f"{path.name} is truncated or corrupt"):
        sg.load(store)
    with pytest.raises(sg.StoreError, match=f"{path.name} is truncated or corrupt"):
        sg.sweep(logistic, SPACE, seeds=2, store=store, **OPTIONS)
    assert contents(store) == before


def test_a_pickle_in_a_store_is_not_loaded(store):
    path = next(store.glob("runs-*"))
    with np.load(path) as arrays:
        arrays = dict(arrays)
    np.savez(path, **arrays | {"seeds": arrays["seeds"].astype(object)})
    with pytest.raises(sg.StoreError, match="allow_pickle"):
        sg.load(store)


def test_a_newer_format_is_refused(store):
    (store / "manifest.json").write_text(json.dumps({"jaxsgd_store": 3}))
    with pytest.raises(sg.StoreError, match=r"format 3.*Upgrade"):
        sg.load(store)


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_a_folder_that_holds_other_things_is_left_alone(logistic, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(sg.StoreError, match="not a jaxsgd store"):
        sg.sweep(logistic, SPACE, seeds=1, store=tmp_path, **OPTIONS)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", ["store_v1", "store_v2"])
def test_a_store_of_each_format_opens_whole(tmp_path, name, saved_again):
    """Gradient descent on x²/2 from 1, for 8 steps with halving after 4."""
    result = sg.load(shutil.copytree(pathlib.Path(__file__).parent / name, tmp_path / name))
    if saved_again:
        result.save(tmp_path / "again")
        result = sg.load(tmp_path / "again")
    assert result.configs.tolist() == [0, 1, 2, 3]
    assert result.run(0, 3).history["step"].tolist() == [0, 1, 2, 3, 4]
    assert result.history.learning_rate.values.tolist() == [0.125, 0.25, 0.5, 1e6]
    assert result.seeds.tolist() == [3, 0]
    assert result.status[:, 0].values.tolist() == ["pruned", "ok", "ok", "diverged"]
    assert result.params(1, 3) == {"x": np.float32(0.75**8)}
    assert result.state(1, 3) == jax.random.key(3)
    np.testing.assert_array_equal(result.history.train_loss[2, 1, 1:], 0.25 ** np.arange(8) / 2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_new_result_is_as_good_as_the_result(logistic, tmp_path, duplicate, ran):
    result = sg.sweep(logistic, SPACE, seeds=2, **OPTIONS)
    again = duplicate(result)
    assert again.history.identical(result.history)
    again.save(tmp_path)
    ran.clear()
    assert sg.plan(logistic, SPACE, seeds=2, store=tmp_path, **OPTIONS).runs == 4
    sg.sweep(logistic, SPACE, seeds=2, store=tmp_path, **OPTIONS)
    assert not ran


def test_checks_and_logging_in_the_loss_do_not_change_the_experiment(tmp_path):
    seen = []

    def loss(p, batch):
        jax.debug.callback(lambda value: seen.append(value), p)
        return eqx.error_if(p, p > 1e9, "too large") ** 2

    for seeds in (1, 2):
        result = sg.sweep(
            sg.Problem(lambda key: 1.0, loss), SPACE, seeds=seeds, steps=2, store=tmp_path
        )
    assert seen
    assert (result.status == "ok").all()


def test_a_store_of_an_earlier_version_is_not_extended(tmp_path, bowl):
    store = shutil.copytree(pathlib.Path(__file__).parent / "store_v1", tmp_path / "v1")
    with pytest.raises(sg.StoreError, match=r"version of jaxsgd.*still reads"):
        sg.sweep(bowl, sg.grid(sg.sgd, learning_rate=0.5), seeds=1, steps=8, store=store)


def test_a_run_of_format_2_goes_on(tmp_path):
    run = sg.load(pathlib.Path(__file__).parent / "store_v2").run(1, 3)
    problem = sg.Problem(
        lambda key: ({"x": 1.0}, key), lambda p, s, batch: (p["x"] ** 2 / 2, s), has_state=True
    )
    assert sg.resume(problem, sg.sgd(0.25), run, steps=2).params == {"x": np.float32(0.75**10)}


def test_a_configuration_keeps_its_id(bowl, tmp_path):
    def ids(**rates):
        spaces = {name: sg.grid(sg.sgd, learning_rate=x) for name, x in rates.items()}
        return sg.sweep(bowl, spaces, seeds=1, steps=1, store=tmp_path).configs.tolist()

    assert ids(a=[0.1, 0.2]) == [0, 1]
    assert ids(b=[0.1], a=[0.05, 0.2, 0.2, 0.1]) == [2, 3, 1, 4, 0]
    assert ids(a=[0.2, 0.3, 0.2]) == [1, 5, 4]
    whole = sg.load(tmp_path)
    assert whole.configs.tolist() == [1, 5, 4, 2, 3, 0]
    rates = [whole.hyperparams(config)["learning_rate"] for config in range(6)]
    assert rates == [0.1, 0.2, 0.1, 0.05, 0.2, 0.3]
    assert [1 - whole.params(config, 0) for config in range(6)] == pytest.approx(rates, rel=1e-5)
    assert whole.best("train_loss").config == whole.summary("train_loss").index[0] == 1


@pytest.mark.parametrize("engine", ["auto", "xla", "lanes"])
@pytest.mark.parametrize("first", [1, 20])
def test_more_points_compile_nothing(logistic, tmp_path, engine, first, compilations, monkeypatch):
    def run(count, seeds):
        space = sg.grid(sg.adam, learning_rate=np.geomspace(1e-3, 1, 40)[:count])
        sg.sweep(logistic, space, seeds=seeds, store=tmp_path, engine=engine, **OPTIONS)

    run(first, 1)
    compilations.clear()
    monkeypatch.delattr(kernel, "Kernel")
    run(23, 1)
    run(40, 3)
    assert not compilations


def test_a_change_to_our_own_program_is_refused(logistic, store, monkeypatch):
    def refused(message):
        jax.clear_caches()
        with pytest.raises(sg.StoreError, match=message):
            sg.sweep(logistic, SPACE, seeds=3, store=store, **OPTIONS)

    with jax.threefry_partitionable(False):
        refused("jax_threefry_partitionable was True")
    for name, value in {"_GOLDEN": np.uint32(12345), "_SPARE_ROUNDS": 21}.items():
        with monkeypatch.context() as patch:
            patch.setattr(sampling, name, value)
            refused("the order of the rows")
    with monkeypatch.context() as patch:
        take = loop._take
        patch.setattr(loop, "_take", lambda array, index: take(array, index + (array.ndim > 1)))
        refused("the loop")
    jax.clear_caches()


@pytest.mark.parametrize("batch_size", [1, 8, 16, None])
def test_the_fingerprint_is_the_same_for_every_length(logistic, batch_size):
    def digests(steps):
        options = {"steps": steps, "batch_size": batch_size, "record_every": 3}
        return sg.plan(logistic, SPACE, seeds=1, **options).groups[0].program.digests

    assert all(digests(steps) == digests(1) for steps in (3, 15, 10**6))


def test_a_finished_store_in_a_read_only_folder_is_returned(logistic, store, monkeypatch, ran):
    def denied(*args, **options):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    before = contents(store)
    monkeypatch.setattr(filelock.FileLock, "acquire", denied)  # Permissions do not stop root.
    for seeds in (2, [1]):
        assert (sg.sweep(logistic, SPACE, seeds=seeds, store=store, **OPTIONS).status == "ok").all()
    with pytest.raises(sg.StoreError, match="Permission denied"):
        sg.sweep(logistic, SPACE, seeds=3, store=store, **OPTIONS)
    assert not ran
    assert contents(store) == before
