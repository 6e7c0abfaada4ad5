"""Pass or fail against hours studied: a logistic regression with two parameters."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxsgd.problems.inputs import as_numbers
from jaxsgd.problems.losses import Batch, classification_metrics, cross_entropy
from jaxsgd.problems.preparation import Scaler
from jaxsgd.training.problem import Problem

# The mean, standard deviation, size and label of each group, in the order that they are drawn.
_GROUPS = ((3.0, 1.0, 40, 0), (8.0, 1.0, 40, 1), (5.5, 0.5, 10, 0), (5.0, 0.5, 10, 1))


def study_hours_data(name: str = "simple") -> tuple[np.ndarray, np.ndarray]:
    """The raw hours and the labels (1 is a pass) of the `"simple"` or the `"complex"` set.

    >>> hours, passed = study_hours_data("simple")
    >>> hours[passed == 0].tolist()
    [1.0, 2.0, 2.5, 3.0, 3.5, 4.0]
    """
    if name == "simple":
        hours = np.array([1, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8, 9, 9.5, 10])
        return hours, (hours >= 5).astype(np.int32)
    if name == "complex":
        means, spreads, sizes, labels = map(np.array, zip(*_GROUPS, strict=True))
        hours = np.random.RandomState(42).normal(np.repeat(means, sizes), np.repeat(spreads, sizes))
        return hours, np.repeat(labels, sizes).astype(np.int32)
    raise ValueError(f'the study-hours sets are "simple" and "complex", got {name!r}.')


def study_hours(name: str = "simple", *, start: Sequence[float] = (0.0, 0.0)) -> Problem:
    """The model σ(wx + b) of passing, where x is the standardized hours.

    The parameters are the scalars `{"w": ..., "b": ...}`. It records `full_loss` and
    `full_accuracy` over all rows.

    Args:
        name: `"simple"` has 13 separable rows, and so no finite optimum. `"complex"` has 100 rows
            whose classes overlap.
        start: The initial `(w, b)`.

    >>> import jaxsgd as sg
    >>> run = sg.train(study_hours("simple"), sg.sgd(0.5), steps=10)
    >>> round(float(run.history["full_loss"][-1]), 4)
    0.3045
    """
    hours, passed = study_hours_data(name)
    if np.shape(start) != (2,):
        raise ValueError(f"start must be the pair (w, b), got {start!r}.")
    w, b = as_numbers(start, "start").tolist()
    rows = Scaler.fit(hours)(hours)[:, 0], passed
    return Problem(lambda key: {"w": w, "b": b}, _loss, rows, {"full": rows}, _evaluate)


def _loss(params: dict[str, jax.Array], batch: Batch) -> jax.Array:
    return cross_entropy(params["w"] * batch[0] + params["b"], batch[1])


def _evaluate(params: dict[str, jax.Array], batch: Batch) -> dict[str, jax.Array]:
    return classification_metrics(params["w"] * batch[0] + params["b"], batch[1])
