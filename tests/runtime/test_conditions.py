"""Sweeps over conditions and problems, and what is done with their results afterwards."""

import dataclasses
import functools
import pickle
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxsgd as sg

RATES = np.array([0.05, 0.1, 0.2, 0.4])
SPACE = sg.grid(sg.sgd, learning_rate=RATES)


class Model(NamedTuple):
    z: jnp.ndarray
    a: jnp.ndarray


def towards(target, rows=4):
    """Gradient descent leaves (1 - rate x curvature)^steps of the way to the target."""

    def loss(model, batch, curvature=1.0, training=True):
        return curvature * jnp.mean((model.z - batch) ** 2) / 2 + 0 * model.a.sum()

    data = np.full(rows, float(target))
    return sg.Problem(lambda key: Model(0.0, jnp.zeros(2)), loss, data, {"val": data})


def test_each_condition_reaches_what_takes_it():
    made = []

    def make(target):
        made.append(target)
        return towards(target)

    def factory(learning_rate, scale, **rest):
        assert not rest
        return sg.sgd(scale * learning_rate)

    conditions = {
        "target": [1.0, 2.0],
        "curvature": [1.0, 2.0],
        "scale": [1.0, 0.5],
        "steps": [3, 5],
    }
    space = sg.grid(factory, learning_rate=RATES)
    plan = sg.plan(make, space, conditions=conditions, seeds=2)
    assert (plan.runs, plan.compilations, made) == (128, 2, [1.0, 2.0])
    result = sg.sweep(make, space, conditions=conditions, seeds=2)
    assert result.conditions == conditions
    x = result.to_frame()
    left = (1 - x.scale * x.learning_rate * x.curvature) ** x.step
    assert_allclose(x.val_loss, x.curvature * (x.target * left) ** 2 / 2, rtol=2e-3)
    assert len(x) == 64 * (4 + 6)
    assert result.hyperparams(5) == {"learning_rate": 0.1}


@pytest.fixture(scope="module")
def curvatures():
    """The best rate is 0.4 at a curvature of 2, and 0.1 at one of 9, where 0.4 diverges."""
    conditions = {"curvature": [2.0, 9.0]}
    return sg.sweep(towards(1), SPACE, conditions=conditions, seeds=2, steps=6)


def test_nothing_chooses_among_conditions(curvatures):
    assert curvatures.sel(curvature=9).best("val_loss").hyperparams == {"learning_rate": 0.1}
    ranked = curvatures.summary("val_loss")
    assert ranked.learning_rate.tolist() == [0.4, 0.2, 0.1, 0.05, 0.1, 0.05, 0.2, 0.4]
    assert curvatures.steps_summary("val_loss", 0.01).curvature.tolist() == [2] * 4 + [9] * 4
    for choose in (
        lambda: curvatures.best("val_loss"),
        lambda: curvatures.pivot("val_loss", "optimizer", "learning_rate", tune=True),
        lambda: sg.plot.contours(towards(1), curvatures),
    ):
        with pytest.raises(ValueError, match=r"never tuned. Take one with sel\(curvature=2\)"):
            choose()
    assert "condition curvature: 2, 9" in repr(curvatures)
    assert "in each condition" in curvatures._repr_html_()


def test_halving_keeps_survivors_in_every_condition():
    conditions, halving = (
        {"curvature": [2.0, 9.0], "target": [1, 1000]},
        sg.Halving("val_loss", rungs=1),
    )
    result = sg.sweep(towards, SPACE, conditions=conditions, seeds=1, steps=8, halving=halving)
    survivors = result.summary().query("ok == 1")
    assert survivors.learning_rate.tolist() == [0.4, 0.4, 0.1, 0.1]


def test_a_store_takes_more_conditions_and_gives_their_classes_back(tmp_path, ran):
    def run(rows):
        make = functools.partial(towards, 1)
        options = {"seeds": 2, "epochs": 3, "batch_size": 2, "store": tmp_path}
        return sg.sweep(make, SPACE, conditions={"rows": rows}, **options)

    run([4, 8])
    ran.clear()
    result = run([6, 8, 4])
    assert {task.group for task in ran} == {0}
    loaded = sg.load(tmp_path, like=functools.partial(towards, 1))
    assert loaded.history.identical(result.history)
    assert loaded.conditions == {"rows": [6, 8, 4]}
    assert loaded.params(loaded.sel(rows=6).configs[1], 0).z == pytest.approx(1 - 0.9**9)
    assert pickle.loads(pickle.dumps(result)).conditions == loaded.conditions


def test_problems_may_differ_in_their_metrics_and_options(logistic):
    scored = dataclasses.replace(towards(1), evaluate=lambda m, x: {"accuracy": m.z + 0 * x[0]})
    spaces = {"fast": SPACE, "slow": sg.grid(sg.sgd, learning_rate=RATES / 100)}
    problems, steps = {"a": logistic, "b": scored}, {"a": 20, "b": 3}
    result = sg.sweep(problems, spaces, seeds=6, steps=steps)
    assert result.history.sel(step=20)["val_accuracy"].isnull().all()
    overall = result.compare({"a": "train_loss", "b": "val_accuracy"})
    assert (overall.winner, overall.mean_ranks) == ("fast", {"fast": 1, "slow": 2})
    assert overall.comparisons[1]["fast"].score.mean == pytest.approx(1 - 0.6**3)
    tested = result.evaluate(problems, {"a": {"test": logistic.data}, "b": {"test": [0.0]}})
    assert {"test_loss", "test_accuracy"} < set(tested.metrics)
    with pytest.raises(ValueError, match="'val_loss' is recorded with problem='b'"):
        result.compare("val_loss")


@pytest.mark.parametrize(
    ("problem", "arguments", "message"),
    [
        (towards(1), {"conditions": {"widht": [1, 2]}}, "nothing takes the condition 'widht'"),
        (towards(1), {"conditions": {"steps": [1, 2]}}, "both an option and a condition"),
        (towards(1), {"conditions": {"learning_rate": [1.0]}}, "both a condition and an axis"),
        (towards(1), {"conditions": {"curvature": [1.0, 1.0]}}, "Give each value once"),
        (towards(1), {"conditions": {"curvature": [lambda: 1, lambda: 2]}}, "in place of lambdas"),
        (towards(1), {"conditions": {"seed": [1, 2]}}, "results use it"),
        (towards(1), {"conditions": ["curvature"]}, "must be a dict"),
        (towards, {}, "needs 'target', which is not a condition"),
        (lambda n: n, {"conditions": {"n": [1]}}, "returned a int"),
        ({"a": 1}, {}, "dict from names to problems"),
        ({"a": towards(1)}, {"batch_size": {"b": 1}}, "none for 'a'"),
    ],
)
def test_bad_studies_are_refused_before_anything_compiles(
    problem, arguments, message, compilations
):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        sg.sweep(problem, SPACE, seeds=1, steps=1, **arguments)
    assert not compilations


def test_a_mean_over_folds_of_unequal_length():
    options = {"conditions": {"rows": [4, 5], "curvature": [1.0, 9.0]}, "seeds": 2, "batch_size": 2}
    result = sg.sweep(functools.partial(towards, 1), SPACE, epochs=4, **options)
    mean = result.mean("rows")
    assert mean.conditions == {"curvature": [1.0, 9.0]}
    left = 1 - RATES
    expected = (left**16 + left**20) / 4
    assert_allclose(mean.sel(curvature=1).scores("val_loss")[:, 0], expected, rtol=1e-4)
    assert mean.sel(curvature=9).status[:, 0].values.tolist() == ["ok", "ok", "ok", "diverged"]
    with pytest.raises(ValueError, match="each of its values once"):
        result.sel(config=list(range(15))).mean("rows")


def test_stored_models_are_evaluated_on_new_rows_and_metrics(curvatures, tmp_path):
    curvatures.save(tmp_path / "a")
    tested = sg.load(tmp_path / "a").evaluate(towards(1), {"test": [2.0, 4.0]})
    x = tested.sel(curvature=2).summary()
    z = 1 - (1 - 2 * RATES) ** 6
    assert_allclose(x.test_loss, ((z - 2) ** 2 + (z - 4) ** 2) / 2, rtol=1e-5)
    assert tested.sel(curvature=2).best("test_loss").hyperparams == {"learning_rate": 0.4}
    other = dataclasses.replace(towards(1), evaluate=lambda m, x, step: {"z": m.z, "at": step})
    tested.evaluate(other).save(tmp_path / "b")
    x = sg.load(tmp_path / "b").history.isel(step=-1)
    assert_allclose(x["val_z"][:4, 0], z, rtol=1e-5)
    assert (x["val_at"] == 6).all()

    with pytest.raises(ValueError, match="has test_loss already"):
        tested.evaluate(towards(1), {"test": [0.0]})
    with pytest.raises(ValueError, match="nothing to add"):
        curvatures.evaluate(towards(1))
    with pytest.raises(ValueError, match="trained on other data"):
        curvatures.evaluate(towards(2), {"test": [0.0]})
    stored = sg.load(tmp_path / "b")
    for needs_records in (
        functools.partial(stored.scores, at=3),
        functools.partial(stored.scores, at="best"),
        functools.partial(stored.steps_to, target=1),
        functools.partial(sg.plot.curves, stored),
    ):
        with pytest.raises(ValueError, match="not recorded throughout"):
            needs_records("test_loss")
    options = {"conditions": {"curvature": [2.0]}, "seeds": 3, "steps": 6}
    with pytest.raises(sg.StoreError, match="then evaluated on rows"):
        sg.sweep(towards(1), SPACE, store=tmp_path / "b", **options)


def test_evaluation_afterwards_equals_that_in_training_also_for_the_best_model():
    rng = np.random.default_rng(0)
    x, y = 50 + 9 * rng.normal(size=(90, 3)), rng.choice(["no", "yes"], 90)
    make = functools.partial(sg.problems.mlp_classifier, x[:60], y[:60], hidden=8)
    space = sg.grid(sg.adam, learning_rate=[0.03, 0.1])
    options = {"seeds": 3, "steps": 30, "record_every": 3, "keep_best": "val_loss"}
    during = sg.sweep(make(test=(x[60:], y[60:])), space, **options)
    after = sg.sweep(make(), space, **options).evaluate(make(), {"test": (x[60:], y[60:])})
    for at in ("last", "best"):
        first, second = (r.compare("val_loss", report="test_loss", at=at) for r in (during, after))
        assert_allclose(second["adam"].scores, first["adam"].scores, rtol=1e-4)


def test_merged_parts_equal_one_sweep(curvatures, tmp_path):
    def part(rates, seeds, curvature):
        space = sg.grid(sg.sgd, learning_rate=rates)
        return sg.sweep(
            towards(1), space, conditions={"curvature": curvature}, seeds=seeds, steps=6
        )

    part(RATES[:3], [0], [2.0]).save(tmp_path)
    parts = sg.load(tmp_path), part(RATES[2:], [1, 0], [2.0]), part(RATES, 2, [9.0])
    merged = sg.merge(*parts)
    assert (merged.status == "pending").values.sum(axis=1).tolist() == [1, 1, 0, 0, 0, 0, 0, 0]
    whole = sg.merge(merged, curvatures)
    assert whole.configs.tolist() == list(range(8))
    assert_allclose(
        whole.history["val_loss"], curvatures.history["val_loss"], rtol=1e-4, atol=1e-12
    )
    assert whole.params(3, 1)["z"] == pytest.approx(curvatures.params(3, 1).z)
    run = sg.resume(towards(1), sg.sgd(0.05), whole.run(0, 1), steps=2)
    assert run.params.z == pytest.approx(1 - 0.9**8)


def test_merge_refuses_other_experiments_and_accepts_other_methods():
    def result(problem=None, space=SPACE, **options):
        return sg.sweep(problem or towards(1), space, **{"seeds": 1, "steps": 2, **options})

    first = result()
    private = sg.grid(
        optax.contrib.dpsgd, learning_rate=0.1, l2_norm_clip=1.0, noise_multiplier=1.0
    )
    assert sg.merge(first, result(space=private)).optimizers == ["sgd", "dpsgd"]
    other_loss = dataclasses.replace(towards(1), loss=lambda m, x: jnp.mean(jnp.abs(m.z - x)))
    renamed = {"sgd": sg.grid(sg.adam, learning_rate=RATES)}
    for message, second in {
        "differ in the data": result(towards(2)),
        "differ in loss": result(other_loss, {"other": SPACE}),
        "2 steps and those of the other 3": result(steps=3),
        r"conditions \[\] and another \['curvature'\]": result(conditions={"curvature": [1.0]}),
        "named 'sgd', which differs in optimizer": result(space=renamed),
        "named 'sgd', with other hyperparameters": result(
            space=sg.grid(sg.sgd, learning_rate=0.1, momentum=0.5)
        ),
        "nothing shows that it is the same": result(space={"other": SPACE}, batch_size=2),
        "only one of them has the metric t_loss": first.evaluate(towards(1), {"t": [0.0]}),
    }.items():
        with pytest.raises(ValueError, match=message):
            sg.merge(first, second)
    named = sg.merge({"one": first, "two": result(towards(2))})
    assert named.sel(problem="two").best("val_loss").score == pytest.approx(2 * 0.6**4)


def test_results_that_were_evaluated_or_averaged_differently_are_not_merged(curvatures):
    tested = (curvatures.evaluate(towards(1), {"test": [x]}) for x in (0.0, 1.0))
    with pytest.raises(ValueError, match="evaluated or averaged differently"):
        sg.merge(*(x.evaluate(towards(1), {"more": [2.0]}) for x in tested))
    with pytest.raises(ValueError, match="evaluated or averaged differently"):
        sg.merge(curvatures.mean("curvature"), curvatures.sel(curvature=2).mean("curvature"))


def test_functions_none_and_tuples_as_conditions_survive_a_store(tmp_path):
    def make(function, shape):
        return towards(function(1.0))

    conditions = {"function": [np.sin, np.cos], "shape": [None, (2, 3)]}
    options = {"conditions": conditions, "seeds": 2, "steps": 2}
    sg.sweep(make, {"a": SPACE}, store=tmp_path, **options)
    loaded = sg.load(tmp_path)
    merged = sg.merge(loaded, sg.sweep(make, {"b": SPACE}, **options))
    assert merged.conditions == conditions
    assert len(merged.compare("val_loss").to_frame()) == len(merged.optimum("val_loss")) == 8
    with pytest.raises(ValueError, match="a store keeps only the name"):
        loaded.evaluate(make, {"test": [0.0]})
    assert (
        "t_loss" in loaded.sel(function=np.cos).evaluate(make(np.cos, None), {"t": [0.0]}).metrics
    )


def test_compute_follows_a_change_of_batch_size_and_a_stop(logistic):
    small, large = (sg.train(logistic, sg.sgd(0.1), steps=6, batch_size=x) for x in (2, 32))
    ramped = sg.resume(logistic, sg.sgd(0.1), small, steps=2, batch_size=32)
    assert ramped.flops == pytest.approx((6 * small.flops + 2 * large.flops) / 8)
    stop = sg.Stop("val_loss", target=0.1)
    stopped = sg.sweep(towards(1), sg.grid(sg.sgd, learning_rate=0.5), seeds=1, steps=5, stop=stop)
    assert (stopped.to_frame().compute / float(stopped.run(0, 0).flops)).tolist() == [
        0,
        1,
        2,
        2,
        2,
        2,
    ]
