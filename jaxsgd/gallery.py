"""Train the runs of the study-hours gallery, and draw it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

import jaxsgd as sg

if TYPE_CHECKING:
    from matplotlib.axes import Axes

METRIC, EPOCHS, BATCH_SIZE, SEEDS = "full_loss", 5, 10, 16
RATES = np.geomspace(0.01, 100, 17)
# Each method's factory and batch size. With no batch size, a step sees every row.
METHODS: dict[str, tuple[Any, int | None]] = {
    "GD": (sg.sgd, None),
    "SGD": (sg.sgd, BATCH_SIZE),
    "momentum": (sg.momentum, BATCH_SIZE),
    "NAG": (sg.nag, BATCH_SIZE),
    "AdaGrad": (sg.adagrad, BATCH_SIZE),
    "RMSprop": (sg.rmsprop, BATCH_SIZE),
    "Adam": (sg.adam, BATCH_SIZE),
    "AdamW": (sg.adamw, BATCH_SIZE),
}


def tune() -> sg.Result:
    """Give every method the same rates, seeds and epochs on the complex set."""
    spaces = {
        name: sg.grid(factory, learning_rate=RATES, batch_size=batch_size)
        for name, (factory, batch_size) in METHODS.items()
    }
    problem = sg.problems.study_hours("complex")
    return sg.sweep(problem, spaces, seeds=SEEDS, epochs=EPOCHS, record_every=1)


def tuned_figures(result: sg.Result) -> Iterator[tuple[str, Axes]]:
    yield "tuned-curves", sg.plot.study_hours_losses("complex", result)
    yield "tuned-learning-rates", sg.plot.sensitivity(result, METRIC)
    yield "tuned-comparison", sg.plot.comparison(result.compare(METRIC), gaps=True)


def tutorial_figures(name: str) -> Iterator[tuple[str, Axes]]:
    """The five figures of one set, at one untuned rate and with one row to a batch."""
    origin, corner = sg.problems.study_hours(name), sg.problems.study_hours(name, start=(-2, -2))
    walk: dict[str, Any] = {
        "steps": 50,
        "sampling": "replacement",
        "record_every": 1,
        "probes": [sg.probes.path],
    }

    def train(method: str, problem: sg.Problem, rate: float = 0.5, **options: Any) -> sg.Run:
        factory, batch_size = METHODS[method]
        return sg.train(problem, factory(rate), batch_size=batch_size and 1, **options)

    methods = "GD", "SGD", "momentum", "Adam"
    runs = {method: train(method, origin, epochs=50) for method in methods}
    walks = {method: train(method, corner, **walk) for method in methods}
    careful = train("SGD", corner, 0.2, **walk)
    yield f"{name}-1-data", sg.plot.study_hours_data(name)
    yield f"{name}-2-losses", sg.plot.study_hours_losses(name, runs)
    yield f"{name}-3-surface", sg.plot.study_hours_surface(name, walks)
    yield f"{name}-4-stability", sg.plot.study_hours_stability(name, careful)[0]
    yield f"{name}-5-fit", sg.plot.study_hours_fit(name, runs["SGD"])
