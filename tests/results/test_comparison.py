"""`compare` against SciPy, against simulations whose truth is known, and in its corner cases."""

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxsgd as sg

from .made_up import made_up, rates


def normal(rng, configs, seeds):
    return rng.normal(size=(configs, seeds))


def correlated(rng, configs, seeds):
    """A shared effect of the seed, and noise that changes slowly along the grid."""
    noise = normal(rng, configs + 3, seeds)
    return 3 * rng.normal(size=seeds) + sum(noise[i : i + configs] for i in range(4)) / 2


def right_skewed(rng, configs, seeds):
    return np.exp(normal(rng, configs, seeds))


def left_skewed(rng, configs, seeds):
    return -right_skewed(rng, configs, seeds)


def discrete(rng, configs, seeds):
    return rng.binomial(4, 0.5, (configs, seeds))


def comparisons(sizes, seeds, noise, repeats, truth=0.0, **options):
    """Comparisons of fresh noise, with `test_loss` a slightly noisier copy of `val_loss`."""
    rng, shape = np.random.default_rng(0), (sum(sizes), seeds)
    spaces = {f"opt{index}": size for index, size in enumerate(sizes)}
    result = made_up(spaces, val_loss=np.zeros(shape), test_loss=np.zeros(shape))
    for _ in range(repeats):
        val = noise(rng, *shape) + np.reshape(truth, (-1, 1))
        for name, values in {"val_loss": val, "test_loss": val + normal(rng, *shape) / 4}.items():
            for group_runs in result._run_table.groups:
                group_runs.metrics()[name][..., -1] = values[group_runs.points.indices]
        yield result.compare("val_loss", **options)


def claims(*args, **options):
    return np.mean([x.winner is not None for x in comparisons(*args, **options)])


@pytest.mark.parametrize("noise", [normal, correlated, right_skewed, left_skewed, discrete])
@pytest.mark.parametrize(
    ("sizes", "seeds"),
    [((8, 8), 5), ((64, 4), 3), ((64, 4), 16), ((64, 1), 8), ((1, 1, 1), 4), ((32, 4, 4, 2, 1), 8)],
)
def test_equal_optimizers_yield_a_winner_no_more_often_than_the_level(sizes, seeds, noise):
    assert claims(sizes, seeds, noise, 150) <= 0.05


def test_luck_in_tuning_does_not_carry_over_to_the_report():
    assert claims((64, 4), 8, normal, 300, report="test_loss") <= 0.05


def test_the_simulation_would_catch_an_uncorrected_test():
    found = comparisons((64, 1), 16, normal, 100)
    assert np.mean([stats.ttest_rel(*(x.scores for x in c.entries))[1] < 0.05 for c in found]) > 0.2


def test_with_nothing_to_correct_the_level_is_exact():
    low, high = stats.binom.interval(0.999, 1000, 0.2)
    assert low <= 1000 * claims((1, 1), 4, normal, 1000, level=0.8) <= high


@pytest.mark.parametrize("noise", [normal, correlated])
def test_a_real_difference_is_found(noise):
    bowl = np.linspace(-8, 7, 16) ** 2
    truth = np.concatenate([bowl + 4, bowl, bowl + 4])
    winners = [x.winner for x in comparisons((16, 16, 16), 8, noise, 100, truth)]
    assert set(winners) <= {"opt1", None}
    assert winners.count("opt1") >= 90


def test_intervals_are_scipys():
    rng = np.random.default_rng(1)
    scores = (rng.normal(size=6) + normal(rng, 3, 6) / 10 + [[1], [2], [0]]).astype(np.float32)
    comparison = made_up({"a": 1, "b": 1, "c": 1}, val_accuracy=scores).compare("val_accuracy")
    assert (comparison.winner, comparison.mode) == ("b", "max")
    frame = comparison.to_frame()
    assert frame.index.tolist() == ["b", "a", "c"]
    own = stats.ttest_1samp(scores[0], 0).confidence_interval(0.95)
    gap = stats.ttest_rel(scores[1], scores[0]).confidence_interval(1 - 0.05 / 3)
    found = frame.loc["a", ["low", "high", "gap_low", "gap_high"]].tolist()
    assert_allclose(found, [*own, *gap], atol=1e-5)


def test_it_tunes_on_one_metric_and_reports_another():
    result = made_up(
        {"a": 2, "b": 1},
        val_loss=[[1, 1], [2, 2], [3, 3]],
        test_accuracy=[[0.5, 0.5], [1, 1], [0.75, 0.75]],
    )
    comparison = result.compare("val_loss", report="test_accuracy")
    assert (comparison.winner, comparison["a"].config) == ("b", 0)
    assert (comparison["a"].score.mean, comparison["a"].gap.mean) == (0.5, 0.25)


def test_the_report_does_not_pick_its_own_best_record():
    result = made_up(val_loss=[[[3, 1, 2]]], test_loss=[[[0, 5, 1]]])
    assert result.compare("val_loss", report="test_loss", at="best")["sgd"].score.mean == 5


@pytest.mark.parametrize(
    ("losses", "winner", "words"),
    [
        ([[1], [9]], None, "not separated from b: one seed"),
        ([[1, 2, 3], [1, 2, 3]], None, "not separated"),
        ([[1, 1, 1], [1, 1, 1]], None, "not separated"),
        ([[1, 1, 1], [1 + 2e-7] * 3], None, "not separated"),
        ([[1, 2, 3], [2, 3, 4]], None, "not separated"),
        ([[2, 2, 2], [1, 1, 1]], "b", "b is best"),
    ],
)
def test_one_seed_ties_and_no_variance(losses, winner, words):
    comparison = made_up({"a": 1, "b": 1}, val_loss=losses).compare("val_loss")
    assert comparison.winner == winner
    assert words in repr(comparison)


def test_an_optimizer_that_diverged_stays_in_the_table():
    losses = [[0, 0, 0], [1, 2, 3]]
    comparison = made_up({"a": 1, "b": 1}, val_loss=losses, status={0: "diverged"}).compare(
        "val_loss"
    )
    assert (comparison.winner, comparison["a"].config) == ("b", None)
    assert comparison.to_frame()["mean"].tolist() == [2, np.inf]
    assert "3 of 3 runs diverged" in repr(comparison)
    unlucky = made_up({"a": 1, "b": 1}, val_loss=losses, status={(0, 0): "diverged"})
    assert unlucky.compare("val_loss").verdict == "b leads, but is not separated from a."


def test_pruned_configurations_count_and_pending_ones_hold_back_the_verdict():
    losses = [[0, 0], [1, 1], [5, 5]]
    pruned = made_up({"a": 2, "b": 1}, val_loss=losses, status={0: "pruned"}).compare("val_loss")
    entry = pruned["a"]
    assert (pruned.winner, entry.config) == ("a", 1)
    assert (entry.configs, entry.contenders, entry.steps) == (2, 2, 20)
    pending = made_up({"a": 2, "b": 1}, val_loss=losses, status={0: "pending"}).compare("val_loss")
    assert pending.winner is None
    assert "2 of 4 runs are pending" in repr(pending)


def tuned_to(space, best, diverged=()):
    losses = np.ones((len(space), 2))
    losses[best] = 0
    status = dict.fromkeys(diverged, "diverged")
    return made_up({"a": space}, val_loss=losses, status=status).compare("val_loss")["a"]


def test_edges_and_divergence_on_a_grid():
    space = sg.grid(sg.sgd, momentum=[None, 0.0, 0.5, 0.9], learning_rate=[1.0, 0.1, 0.01])
    assert tuned_to(space, 0).edges == {"learning_rate": "high"}
    assert tuned_to(space, 4).flags == []
    assert tuned_to(space, 11).edges == {"momentum": "high", "learning_rate": "low"}
    near = [
        other for other in range(12) if other != 10 and tuned_to(space, 10, [other]).near_divergence
    ]
    assert near == [7, 9, 11]
    assert tuned_to(rates(64), 62).edges == tuned_to(rates(1), 0).edges == {}


def test_edges_and_divergence_in_a_sample():
    space = sg.sample(sg.sgd, 64, learning_rate=sg.uniform(0, 1), momentum=sg.uniform(0, 1))
    floats = next(space.groups()).floats
    by_rate = np.argsort(floats["learning_rate"])
    assert tuned_to(space, by_rate[-3]).edges["learning_rate"] == "high"
    points = np.stack(list(floats.values()), axis=1)
    centre = np.linalg.norm(points - 0.5, axis=1).argmin()
    by_distance = np.argsort(np.linalg.norm(points - points[centre], axis=1))
    assert tuned_to(space, centre, by_distance[1:2]).near_divergence
    assert tuned_to(space, centre, by_distance[10:]).flags == []


def test_misuse():
    result = made_up(val_loss=[[1, 2]])
    assert result.compare("val_loss").winner is None
    with pytest.raises(ValueError, match="between 0 and 1"):
        result.compare("val_loss", level=95)
    with pytest.raises(ValueError, match="report_mode"):
        result.compare("val_loss", report_mode="max")
    with pytest.raises(KeyError, match="choose from"):
        result.compare("val_loss")["adam"]


def test_two_implementations_of_one_rule_are_not_separated():
    problem = sg.Problem(lambda key: 0.0, lambda p, x: ((x - p) ** 2).mean(), np.arange(16.0))
    spaces = {
        name: sg.grid(factory, learning_rate=[0.01, 0.1])
        for name, factory in {"ours": sg.sgd, "optax": optax.sgd}.items()
    }
    comparison = sg.sweep(problem, spaces, seeds=4, steps=20, batch_size=4).compare("train_loss")
    assert comparison.winner is None
    assert comparison.to_frame()["steps"].tolist() == [160, 160]


def test_a_halved_sweep_compares_the_same_after_loading(tmp_path):
    problem = sg.Problem(lambda key: 0.0, lambda p, x: ((x - p) ** 2).mean(), np.arange(16.0))
    spaces = {"sgd": rates(16), "adam": sg.grid(sg.adam, learning_rate=[1e-4, 1e-3])}
    options = {"steps": 64, "batch_size": 4, "halving": sg.Halving("train_loss")}
    result = sg.sweep(problem, spaces, seeds=4, store=tmp_path / "store", **options)
    comparison = result.compare("train_loss")
    assert comparison.winner == "sgd"
    assert comparison["sgd"].steps == 4 * (12 * 4 + 3 * 16 + 64)
    assert repr(sg.load(tmp_path / "store").compare("train_loss")) == repr(comparison)
