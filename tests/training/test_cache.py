import dataclasses
import functools
import sys
import types

import numpy as np
import optax
import pandas as pd
import pytest

import jaxsgd as sg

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
