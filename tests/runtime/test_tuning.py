"""`tune` on problems whose best hyperparameters are known."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxsgd as sg
from jaxsgd.engines.lanes import kernel
from jaxsgd.runtime import tasks


def bowl_of(curvature):
    """Gradient descent solves it in one step at the rate 1 / curvature."""
    return sg.Problem(lambda key: 1.0, lambda x, batch, h=curvature: h * x**2 / 2)


def full_runs(search):
    rows = search.to_frame().groupby(["optimizer", "config", "seed"]).last()
    return (rows.step / rows.steps).groupby("optimizer").sum()


def test_the_rate_needs_no_range():
    curvatures = [1e8, 1.0, 1e-5, 1e-11]
    tuned = sg.tune(bowl_of(1.0), sg.sgd, "train_loss", conditions={"h": curvatures}, steps=4)
    rates = np.array([tuned.chosen(h=h)["learning_rate"] for h in curvatures])
    assert_allclose(rates * curvatures, 1, rtol=0.2)
    assert not tuned.doubts
    assert set(tuned.seeds).isdisjoint(tuned.search.seeds)


def test_a_rate_that_starts_badly_under_a_decaying_schedule_is_found():
    def decaying(learning_rate, total_steps):
        return sg.sgd(sg.schedules.cosine(learning_rate, total_steps))

    # Early on the noise in the steep direction favours low rates. In the end the flat one decides.
    problem = sg.problems.quadratic([1.0, 0.003], noise=[30.0, 0.0], start=[0.0, 30.0])
    options = {"steps": 1600, "record_every": 100}
    space = sg.grid(decaying, learning_rate=np.geomspace(1e-4, 3, 28))
    dense = sg.sweep(problem, space, seeds=32, **options)
    early, late = (
        dense.best("full_loss", at=x).hyperparams["learning_rate"] for x in (100, "last")
    )
    assert early < late / 20
    chosen = sg.tune(problem, decaying, "full_loss", **options).chosen()["learning_rate"]
    assert late / 2 < chosen < 2 * late


@pytest.fixture(scope="module")
def six():
    """A search of the rate and six further hyperparameters, of which `kind` matters most."""

    def loss(x, batch, a, b, c, beta, depth, kind):
        misses = (
            a - 0.3,
            b - 0.8,
            jnp.log10(c) / 4,
            jnp.log10(1 - beta) / 3 + 2 / 3,
            (depth - 2) / 4,
        )
        return x**2 + sum(miss**2 for miss in misses) + (kind != "good")

    ranges = {
        "a": sg.uniform(0, 1),
        "b": sg.uniform(0, 1),
        "c": sg.log_uniform(1e-3, 10),
        "beta": 1 - sg.log_uniform(1e-3, 1),
        "depth": sg.uniform(1, 2, integer=True),
        "kind": sg.choice(["bad", "good"]),
    }
    searches = {make.__name__: sg.search(make, **ranges) for make in (sg.sgd, sg.adagrad)}
    problem = sg.Problem(lambda key: 1.0, loss)
    return sg.tune(problem, searches, "train_loss", runs=128, steps=16, seeds=1)


def test_six_further_hyperparameters_within_an_equal_budget(six):
    assert (six.scores("train_loss") < 0.03).all()
    assert six.chosen("sgd")["kind"] == "good"
    assert full_runs(six.search).between(90, 128).all()


@pytest.mark.xfail(reason="A search seldom tries a bad choice again, so its importance is too low.")
def test_the_importance_of_a_choice_that_a_search_soon_leaves(six):
    assert "kind" in six.importance("train_loss").loc["sgd"].nlargest(2).index


def test_later_rounds_compile_nothing(logistic, engine, compilations, monkeypatch):
    kernels, seen = [], []
    init, make_tasks = kernel.Kernel.__init__, tasks.make_tasks
    monkeypatch.setattr(kernel.Kernel, "__init__", lambda *x: kernels.append(init(*x)))

    def counting(plan, *rest):
        if plan.seeds[0] >= 2**31:
            seen.append(len(kernels) + len(compilations))
        return make_tasks(plan, *rest)

    monkeypatch.setattr("jaxsgd.runtime.driver.make_tasks", counting)
    search = sg.search(sg.sgd, momentum=sg.uniform(0, 0.9), batch_size=sg.choice([3, 9]))
    sg.tune(logistic, search, runs=32, epochs=17, engine=engine)
    assert len(seen) > 5
    assert seen[0] < seen[1] == seen[-1]


def test_it_is_seeded_and_goes_on_from_a_store(logistic, tmp_path, ran):
    search = sg.search(sg.adam, l2=sg.log_uniform(1e-3, 1))
    tune = functools.partial(sg.tune, logistic, search, runs=24, epochs=16, batch_size=8, seeds=3)
    whole, records = tune(), []

    def interrupt(record):
        records.append(record)
        if len(records) == 150:
            raise KeyboardInterrupt

    with pytest.raises(sg.Interrupted) as caught:
        tune(store=tmp_path, callback=interrupt)
    assert 16 <= len(caught.value.result.configs) < len(whole.search.configs)
    resumed = tune(store=tmp_path)
    assert resumed.search.history.identical(whole.search.history)
    ran.clear()
    assert tune(store=tmp_path).history.identical(whole.history)
    assert not ran
    assert sg.load(tmp_path).history.identical(whole.history)
    stored = sg.load(tmp_path / "search")
    assert stored.budget_curve("val_loss").equals(whole.search.budget_curve("val_loss"))
    assert tune(seed=1).chosen() != whole.chosen()


def test_it_says_when_nothing_trains_or_the_best_is_not_bracketed():
    flat = sg.Problem(lambda key: 1.0, lambda x, batch: jax.lax.stop_gradient(x))
    broken = sg.Problem(lambda key: 1.0, lambda x, batch: jnp.sqrt(-x))
    for problem in (flat, broken):
        with pytest.warns(UserWarning, match="sgd: nothing trained"):
            sg.tune(problem, sg.sgd, "train_loss", runs=16, steps=4)
    narrow = sg.search(sg.sgd, learning_rate=sg.log_uniform(1e-4, 1e-2))
    with pytest.warns(UserWarning, match="not bracketed: it is the highest tried. Widen its range"):
        assert "not bracketed" in repr(sg.tune(bowl_of(1.0), narrow, "train_loss", steps=4))


def test_seeds_are_added_until_there_is_a_winner_and_the_intervals_allow_for_that(tmp_path):
    problem = sg.problems.quadratic(np.ones(4), noise=1.0)
    fixed = {str(x): sg.search(sg.sgd, learning_rate=x) for x in (0.1, 0.2)}
    options = {"seeds": 2, "max_seeds": 256, "steps": 64, "store": tmp_path}
    tuned = sg.tune(problem, fixed, "full_loss", **options)
    assert 2 < len(tuned.seeds) < 256
    spaces = {name: sg.grid(sg.sgd, **x.fixed) for name, x in fixed.items()}
    plain = sg.sweep(problem, spaces, seeds=len(tuned.seeds), steps=64)
    expected = plain.compare("full_loss", level=1 - 0.05 / 8)["0.2"].gap  # There are eight looks.
    for result in (tuned, sg.load(tmp_path)):
        assert result.compare("full_loss").winner == "0.1"
        assert_allclose(result.compare("full_loss")["0.2"].gap, expected, rtol=1e-4)


def test_equal_optimizers_yield_a_winner_no_more_often_than_the_level():
    """Each condition is a study of its own, in which both optimizers add their own noise."""

    def noisy(salt, learning_rate, key, study):
        own = jax.random.fold_in(key, (2 * study + salt).astype(int))
        return optax.chain(optax.add_noise(1.0, 0.0, own), sg.sgd(learning_rate))

    def salted(salt):
        return lambda learning_rate, key, study: noisy(salt, learning_rate, key, jnp.asarray(study))

    problem, studies = sg.problems.quadratic(np.ones(8)), np.arange(40.0)
    options = {"runs": 16, "seeds": 4, "steps": 16, "conditions": {"study": studies}}
    tuned = sg.tune(problem, {"a": salted(0), "b": salted(1)}, "full_loss", **options)
    overall = tuned.compare("full_loss")
    assert overall.winner is None
    # At a true rate of 5%, more than 6 of 40 has a chance of 0.3%.
    assert sum(compared.winner is not None for compared in overall.comparisons) <= 6
    assert all(entry.contenders == 1 for x in overall.comparisons for entry in x.entries)


@pytest.mark.parametrize(
    ("optimizers", "options", "message"),
    [
        (sg.adam(0.1), {}, "must be a factory or a search"),
        ({"a": sg.adam(0.1)}, {}, "pass jaxsgd.adam, not"),
        (sg.grid(sg.adam, learning_rate=[0.1]), {}, "For a grid of your own, use sweep"),
        (lambda lr: sg.sgd(lr), {}, "Name its parameter 'lr' 'learning_rate'"),
        (sg.search(sg.adam, beta=sg.uniform(0, 1)), {}, "nothing takes the hyperparameter 'beta'"),
        (sg.search(sg.adam, batch_size=sg.choice(range(1, 9))), {"runs": 16}, "needs runs=27"),
        (sg.adam, {"runs": 4}, "at least 16"),
        (sg.adam, {"metric": "test_loss"}, "no scalar metric 'test_loss'"),
        (sg.adam, {"max_seeds": 2}, "more than max_seeds"),
    ],
)
def test_bad_requests_are_refused_before_anything_runs(logistic, optimizers, options, message, ran):
    with pytest.raises((TypeError, ValueError), match=message):
        sg.tune(logistic, optimizers, steps=4, **options)
    assert not ran


@pytest.mark.parametrize("seed", range(3))
def test_a_metric_with_ties_does_not_lead_to_absurd_rates(logistic, seed):
    def evaluate(params, batch):
        return {"accuracy": jnp.mean((batch[0] @ params["w"] + params["b"] > 0) == batch[1])}

    problem = dataclasses.replace(logistic, evaluate=evaluate)
    options = {"runs": 24, "epochs": 16, "batch_size": 8, "seed": seed}
    assert (
        1e-3 < sg.tune(problem, sg.adam, "val_accuracy", **options).chosen()["learning_rate"] < 30
    )


@pytest.mark.parametrize("kinds", [["sgd", "adam"], ["adam", "sgd"]])
def test_each_value_of_a_choice_finds_its_own_rate(kinds):
    problem = sg.problems.quadratic([1e6, 1e2])
    search = sg.search(
        lambda learning_rate, kind: getattr(sg, kind)(learning_rate), kind=sg.choice(kinds)
    )
    assert sg.tune(problem, search, "full_loss", steps=100).chosen()["kind"] == "adam"


@pytest.mark.parametrize("options", [{"epochs": 1}, {"epochs": 2, "record_every": 9}])
def test_short_runs_keep_to_the_budget_and_still_search_every_range(logistic, options):
    search = sg.search(sg.sgd, momentum=sg.uniform(0, 0.99), l2=sg.choice([0.0, 0.01, 0.1]))
    with warnings.catch_warnings(action="ignore"):  # So few runs may well end at an edge.
        tuned = sg.tune(logistic, search, runs=16, batch_size=2, **options)
    assert full_runs(tuned.search).item() <= 16
    assert tuned.search.summary().momentum.nunique() > 2
    assert (
        tuned.sel(optimizer="sgd").budget_curve("val_loss").equals(tuned.budget_curve("val_loss"))
    )


def test_a_choice_of_rates_tries_each_once_and_names_its_edge():
    search = sg.search(sg.sgd, learning_rate=sg.choice([1e-4, 1e-3, 1e-2]))
    with pytest.warns(UserWarning, match="it is the highest tried"):
        assert len(sg.tune(bowl_of(1.0), search, "train_loss", steps=16).search.configs) == 3
