import numpy as np
import pytest

import jaxsgd as sg

OPTIONS = {"seeds": 3, "steps": 64, "batch_size": 4, "record_every": 4}


def test_survivors_are_the_leaders_and_end_as_in_a_full_sweep(logistic, engine, ran):
    spaces = {
        "adam": sg.grid(sg.adam, learning_rate=np.geomspace(1e-3, 1, 32)),
        "sgd": sg.grid(sg.sgd, learning_rate=np.geomspace(1e-3, 1, 8), momentum=[None, 0.9]),
    }
    full = sg.sweep(logistic, spaces, engine=engine, **OPTIONS).history
    ran.clear()
    result = sg.sweep(logistic, spaces, engine=engine, halving=sg.Halving("val_loss"), **OPTIONS)

    expected = []
    for name in spaces:
        loss = full.val_loss.mean("seed").where(full.optimizer == name, drop=True)
        for step in (4, 16):
            loss = loss.sortby(loss.sel(step=step))[: len(loss) // 4]
        expected += loss.config.values.tolist()
    finished = (result.status == "ok").all("seed")
    assert sorted(expected) == result.configs[finished].tolist()
    assert (result.status[~finished] == "pruned").all()
    np.testing.assert_allclose(
        result.history.val_loss[finished], full.val_loss[finished], rtol=1e-4
    )
    steps = sum(len(t.configs) * len(t.seeds) * (t.stop - max(t.start, 0)) for t in ran)
    assert steps == 3 * (48 * 4 + 12 * 12 + 3 * 48)


def test_diverged_configurations_never_survive(bowl, engine):
    space = sg.grid(sg.sgd, learning_rate=[1e3, 1e4, 1e5, 0.1])
    halving = sg.Halving("train_loss", factor=2, rungs=1)
    result = sg.sweep(bowl, space, seeds=1, steps=40, halving=halving, engine=engine)
    assert result.status.values.ravel().tolist() == ["diverged"] * 3 + ["ok"]
    assert result.history.train_loss[:3, 0, 21:].isnull().all()


@pytest.mark.parametrize(
    "rates", [[0.9, 0.8, 0.7, 1e-3, 2e-3, 3e-3], [1e-3, 0.7, 2e-3, 0.9, 3e-3, 0.8]]
)
def test_runs_that_have_stopped_are_complete_whatever_their_neighbours(bowl, engine, rates):
    rules = {"halving": sg.Halving("train_loss"), "stop": sg.Stop("train_loss", target=0.1)}
    space = sg.grid(sg.sgd, learning_rate=rates)
    result = sg.sweep(bowl, space, seeds=1, steps=64, engine=engine, **rules)
    assert result.status[:, 0].values.tolist() == ["ok" if x > 0.5 else "pruned" for x in rates]
    np.testing.assert_allclose(result.params(rates.index(0.7), 0), 0.3**2, rtol=1e-5)


def test_a_factor_of_one_is_refused():
    with pytest.raises(ValueError, match="at least 2"):
        sg.Halving("val_loss", factor=1)
