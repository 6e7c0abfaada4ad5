"""Eight small problems of different kinds, on which to benchmark an optimizer."""

import importlib.util
import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsgd.core.trees import PyTree
from jaxsgd.problems import architectures
from jaxsgd.problems.losses import Batch, classification_metrics
from jaxsgd.problems.networks import dense, forward
from jaxsgd.problems.quadratics import quadratic
from jaxsgd.problems.supervised import logistic_regression, mlp_classifier
from jaxsgd.training.problem import Problem

_SORTED = 6  # The digits that the transformer sorts.


class Task(NamedTuple):
    """A problem of the suite, with the metric to tune on and the budget of one run."""

    problem: Problem
    metric: str
    steps: int
    batch_size: int


def suite(names: Iterable[str] | None = None) -> dict[str, Task]:
    """The problems of `jaxsgd.benchmark`, or those of them that are named. Nothing is downloaded.

    They are `quadratic`, `logistic`, `mlp`, `cnn`, `autoencoder`, `recurrent`, `transformer` and
    `factorization`. The data comes from scikit-learn and mnist1d, which the extra `suite` installs.
    """
    names = list(_TASKS) if names is None else [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in names if name not in _TASKS]:
        raise KeyError(f"the suite has no problem {unknown[0]!r}; choose from {list(_TASKS)}.")
    for name in names:
        package = {"quadratic": "jax", "transformer": "jax", "cnn": "mnist1d"}.get(name, "sklearn")
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f'the data of {name!r} comes from {package}. Install jaxsgd with the extra "suite".'
            )
    return {name: _TASKS[name]() for name in names}


def _quadratic() -> Task:
    """100 curvatures from 1 to 0.01, with gradient noise that is proportional to them."""
    curvatures = 1 / np.arange(1, 101)
    # With the optimum at the origin, weight decay alone would solve it.
    optimum = np.random.default_rng(0).normal(size=100).astype(np.float32)
    centred = quadratic(curvatures, noise=curvatures)

    def loss(theta: jax.Array, errors: jax.Array) -> Any:
        return centred.loss(theta - optimum, errors)

    def evaluate(theta: jax.Array, _: jax.Array) -> dict[str, jax.Array]:
        return {"loss": jnp.sum(curvatures * (theta - optimum) ** 2) / 2}

    problem = Problem(lambda key: jnp.zeros(100), loss, centred.data, centred.eval_data, evaluate)
    return Task(problem, "full_loss", 2000, 4)


def _logistic() -> Task:
    from sklearn.datasets import load_breast_cancer

    problem = logistic_regression(*load_breast_cancer(return_X_y=True), validation=0.4)
    return Task(problem, "val_loss", 1000, 16)


def _mlp() -> Task:
    x, y = _digits()
    return Task(mlp_classifier(x, y, hidden=(64, 64), scaling=None), "val_loss", 900, 32)


def _cnn() -> Task:
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        from mnist1d.data import make_dataset

        made = make_dataset()
    finally:  # It seeds the global generators.
        random.setstate(states[0])
        np.random.set_state(states[1])  # noqa: NPY002
    data, val = ((made[f"x{part}"][..., None], made[f"y{part}"]) for part in ("", "_test"))
    model = architectures.init_cnn, architectures.cnn
    return Task(_classifier(*model, data, val), "val_loss", 800, 50)


def _autoencoder() -> Task:
    def init(key: jax.Array) -> PyTree:
        sizes = zip(jax.random.split(key, 4), (64, 32, 8, 32), (32, 8, 32, 64), strict=True)
        return [dense(own, inputs, (outputs,), "xavier", 1.0) for own, inputs, outputs in sizes]

    def loss(params: PyTree, x: jax.Array) -> jax.Array:
        return jnp.mean((forward(params, x, "tanh") - x) ** 2)

    x, _ = _digits()
    return Task(Problem(init, loss, x[:1440], {"val": x[1440:]}), "val_loss", 1800, 32)


def _recurrent() -> Task:
    """A GRU reads each digit as 16 groups of four pixels."""
    x, y = _digits()
    x, model = x.reshape(-1, 16, 4), (architectures.init_gru, architectures.gru)
    problem = _classifier(*model, (x[:1440], y[:1440]), (x[1440:], y[1440:]))
    return Task(problem, "val_loss", 450, 32)


def _transformer() -> Task:
    """It reads some digits, and then predicts them in order, one by one."""
    digits = np.random.default_rng(0).integers(10, size=(3500, _SORTED))
    tokens = np.concatenate([digits, np.sort(digits)], axis=1)

    def loss(params: PyTree, tokens: jax.Array) -> jax.Array:
        logits = architectures.transformer(params, tokens[:, :-1])[:, -_SORTED:]
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(tokens[:, -_SORTED:], 10)).mean()

    def init(key: jax.Array) -> PyTree:
        return architectures.init_transformer(key, 10, 2 * _SORTED - 1)

    return Task(Problem(init, loss, tokens[:3200], {"val": tokens[3200:]}), "val_loss", 400, 16)


def _factorization() -> Task:
    """A model of rank 8 fills in the pixels of 500 digits that it has not seen."""
    matrix = _digits()[0][:500]
    places = np.random.default_rng(0).permutation(matrix.size)
    rows = *np.unravel_index(places, matrix.shape), matrix.flat[places]

    def init(key: jax.Array) -> PyTree:
        pairs = zip(jax.random.split(key), matrix.shape, strict=True)
        return [0.1 * jax.random.normal(own, (size, 8)) for own, size in pairs]

    def loss(factors: PyTree, batch: Batch) -> jax.Array:
        row, column, value = batch
        return jnp.mean((jnp.sum(factors[0][row] * factors[1][column], axis=1) - value) ** 2)

    data, val = (tuple(x[part] for x in rows) for part in (slice(25_600), slice(25_600, None)))
    return Task(Problem(init, loss, data, {"val": val}), "val_loss", 2000, 128)


def _digits() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    return x[order] / 16, y[order]


def _classifier(
    init: Callable[[jax.Array], PyTree], apply: Callable[..., jax.Array], data: PyTree, val: PyTree
) -> Problem:
    def evaluate(params: PyTree, batch: Batch) -> dict[str, jax.Array]:
        return classification_metrics(apply(params, batch[0]), batch[1])

    def loss(params: PyTree, batch: Batch) -> jax.Array:
        return evaluate(params, batch)["loss"]

    return Problem(init, loss, data, {"val": val}, evaluate)


_TASKS = {
    make.__name__[1:]: make
    for make in (
        *(_quadratic, _logistic, _mlp, _cnn),
        *(_autoencoder, _recurrent, _transformer, _factorization),
    )
}
