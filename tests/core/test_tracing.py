import dataclasses
import functools
import gc
import importlib
import json
import pathlib
import subprocess
import sys
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from absl import flags

import jaxsgd as sg
from jaxsgd.core.cache import CACHE

SLOPE = 1.0


def slope_of(loss, entry):
    problem = sg.Problem(lambda key: 0.0, loss)
    if entry == "train":
        return -sg.train(problem, sg.sgd(1.0), steps=1).params
    return -sg.sweep(problem, sg.grid(sg.sgd, learning_rate=1.0), seeds=1, steps=1).params(0, 0)


def helper(p):
    return SLOPE * p


class Model:
    def __init__(self):
        self.slope = 1.0

    def loss(self, p, batch):
        return self.slope * p


@pytest.mark.parametrize("entry", ["train", "sweep"])
def test_a_changed_global_is_not_served_from_the_cache(entry, monkeypatch):
    loss = lambda p, batch: helper(p)  # noqa: E731
    assert slope_of(loss, entry) == 1
    monkeypatch.setattr(sys.modules[__name__], "SLOPE", 2.0)
    assert slope_of(loss, entry) == 2


def test_changed_closures_arrays_and_attributes_are_seen():
    table, array, space, model = {"a": 1.0}, np.ones(1), types.SimpleNamespace(a=1.0), Model()
    losses = [
        lambda p, batch: table["a"] * p,
        lambda p, batch: array[0] * p,
        functools.partial(lambda p, batch, config: config.a * p, config=space),
        model.loss,
    ]
    assert [slope_of(loss, "train") for loss in losses] == [1] * 4
    table["a"] = array[0] = space.a = model.slope = 3.0
    assert [slope_of(loss, "train") for loss in losses] == [3] * 4


@dataclasses.dataclass
class Derived:
    slope: dataclasses.InitVar[float]

    def __post_init__(self, slope):
        self.hidden = slope


class Slotted:
    __slots__ = ("hidden",)


class Base:
    hidden = 1.0

    @staticmethod
    def scaled(p):
        return SLOPE * p


class Heir(Base):
    pass


def test_changes_are_seen_wherever_an_object_keeps_them(monkeypatch):
    package = types.ModuleType("a_package")
    package.inner = types.ModuleType("a_package.inner")
    series = pd.Series({"hidden": 1.0})
    holders = [Derived(1.0), Slotted(), package.inner, series]
    losses = [lambda p, batch, x=x: x.hidden * p for x in (holders[0], holders[1], series, Heir())]
    losses += [lambda p, batch: package.inner.hidden * p, lambda p, batch: Heir.scaled(p)]
    for value in (1.0, 2.0):
        monkeypatch.setattr(sys.modules[__name__], "SLOPE", value)
        monkeypatch.setattr(Base, "hidden", value)
        for holder in holders:
            holder.hidden = value
        assert [slope_of(loss, "train") for loss in losses] == [value] * 6


def test_new_rates_seeds_and_data_compile_nothing(logistic, compilations):
    def run(rate, seed, scale):
        problem = dataclasses.replace(logistic, data=(scale * np.ones((9, 3)), np.ones(9)))
        optimizer = sg.adam(sg.schedules.cosine(rate, 10))
        return sg.train(problem, optimizer, steps=10, batch_size=2, seed=seed)

    run(0.1, 0, 1.0)
    compilations.clear()
    run(0.2, 1, 2.0)
    assert not compilations


def test_an_equal_optax_optimizer_compiles_nothing(bowl, compilations):
    first = sg.train(bowl, optax.sgd(0.25), steps=2)
    compilations.clear()
    assert sg.train(bowl, optax.sgd(0.25), steps=2).params.item() == first.params.item()
    assert not compilations
    assert sg.train(bowl, optax.sgd(0.5), steps=2).params == 0.25


def towards(target):
    """A problem that ends at `target()`, which is read while the loss is traced."""
    return sg.Problem(lambda key: 0.0, lambda p, batch: (p - target()) ** 2)


def test_a_model_that_makes_its_own_lambda_compiles_once_and_is_never_stale(compilations):
    def final(factor):
        def init(key):
            return jnp.ones(()), jax.tree_util.Partial(lambda x: factor * x)

        problem = sg.Problem(init, lambda model, batch: model[1](model[0]))
        weight, function = sg.train(problem, sg.sgd(1.0), steps=1, engine="xla").params
        return float(weight), function(1)

    assert final(2) == (-1, 2)
    compilations.clear()
    assert final(2) == (-1, 2)
    assert not compilations
    assert final(3) == (-2, 3)


def test_a_variable_that_a_loop_assigns_again_is_read_in_every_call(fit):
    def ends(steps):
        found = []
        for target in (1.0, 2.0):
            problem = sg.Problem(lambda key: 0.0, lambda p, batch: (p - target) ** 2)  # noqa: B023
            found.append(fit(problem, steps=steps).params)
        return found

    assert ends(10) == ends(500) == [1, 2]


class Holder:
    def __init__(self, cfg):
        self.cfg = cfg

    def target(self):
        return self.cfg.target


def test_flags_modules_and_installed_packages_are_read_in_every_call(fit, tmp_path, monkeypatch):
    (folder := tmp_path / "my-packages").mkdir()
    (folder / "installed.py").write_text("target = 0.0\ndef read():\n    return target\n")
    monkeypatch.syspath_prepend(folder)
    installed, options = importlib.import_module("installed"), flags.FlagValues()
    del sys.modules["installed"]
    flags.DEFINE_float("target", 0.0, "", flag_values=options)
    options.mark_as_parsed()
    readers = [
        lambda: options.target,
        lambda: Holder(installed).target(),
        Holder(installed).target,
        installed.read,
    ]
    for value in (1.0, 2.0):
        options.target = installed.target = value
        assert [fit(towards(read), steps=3).params for read in readers] == [value] * 4


def test_every_function_of_the_user_is_read_in_every_call(fit):
    cfg = types.SimpleNamespace()
    problem = sg.Problem(
        init=lambda key: cfg.start,
        loss=lambda p, x: -p * x,
        data=lambda key, step: cfg.slope,
        eval_data={"val": [0.0]},
        evaluate=lambda p, rows: {"loss": p + cfg.offset},
    )

    def factory():
        scaled = sg.sgd(lambda step: cfg.rate)
        return sg.with_eval_params(scaled, lambda opt_state, p: cfg.factor * p)

    values = {"start": 1.0, "slope": 1.0, "offset": 1.0, "rate": 1.0, "factor": 1.0, "note": 1.0}
    probes = [lambda snapshot: {"note": cfg.note}]
    for name in values:
        values[name] = 3.0
        vars(cfg).update(values)
        history = fit(problem, factory, {}, steps=1, probes=probes).history
        end = cfg.factor * (cfg.start + cfg.rate * cfg.slope)
        assert (history["val_loss"][-1], history["note"][-1]) == (end + cfg.offset, cfg.note)


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_custom_derivative_is_read_in_every_call(fit, kind):
    slope = [1.0]
    if kind == "jvp":
        through = jax.custom_jvp(lambda x: x)
        through.defjvps(lambda tangent, value, x: slope[0] * tangent)
    else:
        through = jax.custom_vjp(lambda x: x)
        through.defvjp(lambda x: (x, None), lambda _, g: (slope[0] * g,))
    problem = sg.Problem(lambda key: 0.0, lambda p, batch: -through(p))
    for slope[0] in (1.0, 3.0):
        assert fit(problem, steps=2).params == slope[0]


def test_a_custom_derivative_may_close_over_the_batch_and_a_hyperparameter(fit):
    def loss(p, x, scale):
        through = jax.custom_vjp(lambda p: p)
        through.defvjp(lambda p: (p, None), lambda _, g: (scale * x.mean() * g,))
        return -through(p)

    problem = sg.Problem(lambda key: 0.0, loss, [1.0, 3.0])
    for scale in (1.0, 3.0):
        assert fit(problem, sg.sgd, {"learning_rate": 0.5, "scale": scale}, steps=1).params == scale


def test_diagnostics_read_the_loss_in_every_call():
    scale = np.ones(1)
    problem = sg.Problem(lambda key: 1.0, lambda p, x: scale[0] * jnp.mean(x * p**2), [1.0, 3.0])
    suggestions = []
    for scale[0] in (1.0, 10.0):
        assert sg.diagnostics.sharpness(problem).value == pytest.approx(4 * scale[0])
        assert sg.diagnostics.gradient_noise(problem).variance == pytest.approx(4 * scale[0] ** 2)
        assert sg.check_gradient(problem).leaves[0].gradient == pytest.approx(4 * scale[0])
        suggestions.append(sg.diagnostics.range_test(problem).suggestion)
        shifted = sg.diagnostics.check_unbiasedness(
            problem, batch_size=2, transform=lambda g: g + scale[0]
        )
        assert shifted.bias == pytest.approx(scale[0])
    assert suggestions[0] > 5 * suggestions[1]


@pytest.mark.parametrize("entry", ["train", "sweep"])
def test_each_run_calls_its_own_callback(entry):
    def length():
        seen = []

        def loss(p, batch):
            jax.debug.callback(lambda value: seen.append(value), p)
            return p

        slope_of(loss, entry)
        jax.effects_barrier()
        return len(seen)

    assert length() == length() > 0


@pytest.mark.parametrize("entry", ["train", "sweep"])
@pytest.mark.parametrize(
    "mode", [lambda: jax.default_prng_impl("rbg"), lambda: jax.threefry_partitionable(False)]
)
def test_the_modes_of_jax_are_followed(entry, mode):
    def draw():
        return jax.random.uniform(jax.random.key(1), (3,))[1]

    before = slope_of(lambda p, batch: p * draw(), entry)
    with mode():
        assert slope_of(lambda p, batch: p * draw(), entry) == draw() != before


def test_a_plan_that_is_kept_hides_no_change():
    table = np.ones(3)  # JAX converts float64, and reuses the copy for as long as it is alive.
    problem = towards(lambda: jnp.asarray(table).mean())
    space = sg.grid(sg.sgd, learning_rate=0.5)
    kept = sg.plan(problem, space, seeds=1, steps=3), sg.sweep(problem, space, seeds=1, steps=3)
    table[:] = 2
    assert (kept[1].params(0, 0), sg.sweep(problem, space, seeds=1, steps=3).params(0, 0)) == (1, 2)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("convert", [np.array, jnp.asarray])
def test_a_closed_over_array_is_an_input_and_is_let_go(fit, wrap, convert, compilations):
    def run(value):
        table = convert(np.full(1000, value, np.float32))
        problem = sg.Problem(lambda key: 0.0, wrap(lambda p, batch: jnp.mean((p - table) ** 2)))
        return fit(problem, steps=3).params.item(), weakref.ref(table)

    first = run(1.0)
    compilations.clear()
    second = run(2.0)
    assert not compilations
    gc.collect()
    assert [(round(end, 4), table()) for end, table in (first, second)] == [(1, None), (2, None)]


def test_a_result_keeps_no_closed_over_array_and_a_plan_counts_it_once():
    def run(size):
        table = jnp.ones(size)

        def loss(p, rows):
            return jnp.mean((p - table[rows]) ** 2)

        problem = sg.Problem(lambda key: 0.0, loss, [0, 1], {"val": [2, 3, 4]})
        spaces = {name: sg.grid(getattr(sg, name), learning_rate=0.1) for name in ("sgd", "adam")}
        memory = sg.plan(problem, spaces, seeds=8, steps=1).memory
        return memory, weakref.ref(table), sg.sweep(problem, spaces, seeds=8, steps=1)

    small, large = run(10), run(10 + 10**6)
    gc.collect()
    assert (large[0] - small[0], large[1]()) == (4 * 10**6, None)


def test_clearing_the_caches_of_jax_clears_ours(bowl):
    space = sg.grid(sg.sgd, learning_rate=0.1)
    program = weakref.ref(sg.plan(bowl, space, seeds=1, steps=1).groups[0].program)
    gc.collect()
    assert program() is not None
    CACHE.cache_clear()  # Clearing all of JAX's would slow the other tests, so a process does that.
    gc.collect()
    assert program() is None
    assert fresh("--cleared") == [True, False]


def test_bound_floats_compile_nothing(logistic, compilations):
    first = sg.train(logistic.bind(l2=0.1), sg.sgd(0.1), steps=2)
    compilations.clear()
    second = sg.train(logistic.bind(l2=0.2), sg.sgd(0.1), steps=2)
    assert not compilations
    assert (np.asarray(first.params["w"]) != np.asarray(second.params["w"])).all()


def fresh(*arguments):
    script = pathlib.Path(__file__).with_name("edits.py")
    return json.loads(subprocess.check_output([sys.executable, script, *arguments]))


def test_random_edits_between_calls_give_what_a_fresh_process_gives():
    """The other process makes the same edits, and then forks for each call before JAX has run."""
    edited, expected = fresh("--in-turn"), fresh("--forked")
    assert len({round(value, 4) for value in expected}) > len(expected) / 2
    np.testing.assert_allclose(edited, expected, rtol=1e-6)
