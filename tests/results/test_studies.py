"""The overall verdict and `optimum` in simulations whose truth is known, and the tables."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxsgd as sg

from .made_up import made_up


def study(sizes, conditions, seeds):
    spaces = {f"opt{k}": size for k, size in enumerate(sizes)}
    blank = np.zeros((sum(sizes) * conditions, seeds))
    return made_up(spaces, conditions={"c": np.arange(float(conditions))}, val_loss=blank)


def winners(sizes, conditions, seeds, trials, shared=0.0, shape=np.positive, lead=0.0):
    """Conditions have scales far apart, and a `shared` part of their noise."""
    rng, result = np.random.default_rng(0), study(sizes, conditions, seeds)
    scales, found = np.geomspace(1, 1e4, conditions)[:, None, None], []
    for _ in range(trials):
        for k, (size, group_runs) in enumerate(zip(sizes, result._run_table.groups, strict=True)):
            noise = np.sqrt(shared) * rng.normal(size=(size, seeds))
            noise = noise + np.sqrt(1 - shared) * rng.normal(size=(conditions, size, seeds))
            losses = scales * (shape(noise) - lead * (k == 0))
            group_runs.metrics()["val_loss"][..., -1] = losses.reshape(-1, seeds)
        found.append(result.compare("val_loss").winner)
    return found


@pytest.mark.parametrize(
    ("sizes", "conditions", "seeds", "options"),
    [
        ((1, 1), 4, 2, {}),
        ((1, 1), 2, 3, {"shape": np.round}),
        ((1, 1), 4, 5, {"shape": np.exp}),
        ((1, 1, 1), 6, 8, {"shared": 0.9}),
        ((2, 1), 16, 3, {}),
        ((16, 1), 12, 8, {}),
    ],
)
def test_equal_optimizers_yield_an_overall_winner_no_more_often_than_the_level(
    sizes, conditions, seeds, options
):
    assert winners(sizes, conditions, seeds, 120, **options).count(None) >= 0.95 * 120


def test_a_lead_that_is_small_in_each_condition_is_found_over_many():
    assert winners((1, 1, 1), 12, 8, 20, lead=1.0).count("opt0") >= 18


SCORES = np.array(  # Over (optimizer, condition).
    [[1.0, 10.0, 4.0, 2.0], [2.0, 20.0, 2.0, 2.0], [4.0, 30.0, 8.0, 6.0]]
)
NAMES = ["a_1 & co", "[b]|*", "c$"]


@pytest.fixture
def known():
    noise = np.array([[0, 1, -1, 0], [0, 1, -1, 0], [1, 0, 0, -1]])[:, None] / 64
    losses = (SCORES[..., None] + noise).reshape(12, 4)
    conditions = {"set": ["50%", "x", "y", "z"]}
    return made_up(
        dict.fromkeys(NAMES, 1), conditions=conditions, val_loss=losses, val_accuracy=1 / losses
    )


def test_ranks_and_the_profile(known):
    overall = known.compare("val_loss")
    assert_allclose(list(overall.mean_ranks.values()), stats.rankdata(SCORES, axis=0).mean(axis=1))
    assert [x.firsts for x in overall.standings] == [3, 2, 0]
    assert (
        overall.verdict
        == "a_1 & co is best over these 4 conditions, though [b]|* is better with set='y'."
    )
    profile = overall.profile()
    assert profile.index.tolist() == [1, 2, 3, 4]
    assert (4 * profile.values.T).tolist() == [[3, 4, 4, 4], [2, 4, 4, 4], [0, 0, 2, 4]]
    assert known.compare("val_accuracy").profile().iloc[0].tolist() == [0.75, 0.5, 0]
    assert overall.to_frame().loc[("y", "c$"), "gap"] == 6


def test_a_baseline_is_what_the_others_are_set_against(known):
    compared = known.sel(set="x").compare("val_loss", baseline="[b]|*")
    assert compared.verdict == "Against [b]|*: a_1 & co is better; c$ is worse."
    expected = stats.ttest_rel(compared["c$"].scores, compared["[b]|*"].scores)
    assert_allclose(compared["c$"].versus[1:], expected.confidence_interval(0.975), rtol=1e-4)
    assert known.compare("val_loss", baseline="c$").verdict.endswith("a_1 & co, [b]|* are better.")
    with pytest.raises(KeyError, match="not among the optimizers"):
        known.compare("val_loss", baseline="adam")


def test_tables_keep_text_as_text(known):
    overall = known.compare("val_loss", report=["val_loss", "val_accuracy"])
    latex, markdown = overall.to_latex().splitlines(), overall.to_markdown().splitlines()
    assert latex[3] == r"set & metric & a\_1 \& co & {[}b{]}\textbar{}{*} & c\$ \\"
    assert latex[5] == (
        r"50\% & val\_loss & $\mathbf{1.000} \pm 0.013$ & $2.000 \pm 0.013$ & $4.000 \pm 0.013$ \\"
    )
    assert markdown[0] == r"| set | metric | a\_1 \& co | \[b\]\|\* | c\$ |"
    assert markdown[10] == "| mean rank |  | **1.38** | 1.62 | 3.00 |"
    assert "&amp; co" in overall._repr_html_()


@pytest.mark.parametrize(("failed", "winner"), [((...,), "a"), ((0,), None)])
def test_a_failure_counts_only_if_it_is_total(failed, winner):
    status = {(config, *failed): "diverged" for config in (2, 3)}
    options = {"conditions": {"c": [1, 2]}, "val_loss": np.ones((4, 3)), "status": status}
    overall = made_up({"a": 1, "b": 1}, **options).compare("val_loss")
    assert (overall.winner, overall.mean_ranks) == (winner, {"a": 1, "b": 2})
    assert "diverged" in overall.to_latex()


def test_scores_at_a_step_and_over_the_last_records():
    losses = [[[9, 1, 5, 3]], [[9, 2, 1, 1e9]], [[9, 0.5, np.nan, np.nan]]]
    result = made_up(val_loss=losses, status={1: "diverged", 2: "pruned"})
    result._run_table.groups[0].reached[2] = 10
    assert_allclose(result.scores("val_loss", at=10)[:, 0], [1, 2, 0.5])
    assert_allclose(result.scores("val_loss", at=20)[:, 0], [5, 1, np.nan])
    assert_allclose(result.scores("val_loss", at=("last", 2))[:, 0], [4, np.inf, np.nan])
    for at, message in {
        15: r"nearest are at \[10, 20\]",
        ("last", 4): "3 records",
        -1: "a step",
    }.items():
        with pytest.raises(ValueError, match=message):
            result.best("val_loss", at=at)


LOG_RATES = np.log(np.geomspace(1e-3, 1, 9))


def coverage(curve, seeds, noise, trials=200):
    rng, result, covered = np.random.default_rng(1), made_up(val_loss=np.zeros((9, seeds))), 0
    for _ in range(trials):
        truth = rng.uniform(-4, -3)
        losses = curve(LOG_RATES - truth)[:, None] + noise * rng.normal(size=(9, seeds))
        result._run_table.groups[0].metrics()["val_loss"][..., -1] = losses + rng.normal(size=seeds)
        found = result.optimum("val_loss").iloc[0]
        covered += found.low <= np.exp(truth) <= found.high
    return covered / trials


@pytest.mark.parametrize(("seeds", "noise"), [(3, 0.1), (8, 0.02), (8, 1.5)])
def test_the_interval_covers_a_known_optimum_at_about_its_level(seeds, noise):
    assert 0.9 <= coverage(np.square, seeds, noise) <= 0.99
    assert coverage(lambda x: 2 * (np.exp(x) - x), seeds, noise) >= 0.9


def test_the_optimum_of_each_condition_with_the_other_axes_tuned():
    space = sg.grid(sg.sgd, momentum=[0.0, 0.9], learning_rate=np.exp(LOG_RATES))
    curves = [(LOG_RATES - np.log(best)) ** 2 + worse for best in (0.02, 5) for worse in (1, 0)]
    losses = np.concatenate(curves)[:, None] + np.zeros(2)
    result = made_up({"sgd": space}, conditions={"width": [8, 16]}, val_loss=losses)
    found = result.optimum("val_loss")
    assert_allclose(found.loc["sgd", 8][["value", "low", "high"]].tolist(), 0.02, rtol=1e-4)
    assert found.loc["sgd", 16][["value", "high", "bracketed"]].tolist() == [1, np.inf, False]
    with pytest.raises(ValueError, match="'width' is a condition"):
        result.optimum("val_loss", "width")


def test_an_optimum_beside_divergence_lies_between_its_neighbours():
    result = made_up(val_loss=[[3, 3], [2, 2], [1, 1], [1, 1]], status={3: "diverged"})
    assert result.optimum("val_loss").iloc[0].tolist() == pytest.approx([0.1, 0.01, 1, True, 1])


def test_a_zero_does_not_make_a_logarithmic_grid_linear():
    decays = np.geomspace(1e-5, 0.1, 5)
    space = sg.grid(sg.adamw, weight_decay=[0, *decays])
    losses = np.append(30, np.log(decays / 2e-3) ** 2)[:, None] + np.zeros(2)
    found = made_up({"adamw": space}, val_loss=losses).optimum("val_loss", "weight_decay")
    assert found.value.item() == pytest.approx(2e-3, rel=1e-4)
    losses[0] = -1
    found = made_up({"adamw": space}, val_loss=losses).optimum("val_loss", "weight_decay")
    assert found.iloc[0].tolist() == pytest.approx([0, 0, 1e-5, True, -1])
