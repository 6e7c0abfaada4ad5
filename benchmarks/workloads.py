"""The models and data of the benchmarks, written as a user would write them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets

import jaxsgd as sg


@dataclasses.dataclass(frozen=True)
class Workload:
    """A sweep. `ours` and `theirs` make the same optimizer from a learning rate."""

    init: Callable[..., Any]
    loss: Callable[..., Any]
    data: tuple[np.ndarray, np.ndarray]
    batch_size: int
    epochs: int
    seeds: int
    rates: np.ndarray
    ours: Callable[..., Any] = sg.adam
    theirs: Callable[..., Any] = optax.adam

    def problem(self) -> sg.Problem:
        return sg.Problem(self.init, self.loss, self.data)

    def sweep(self, **options: Any) -> sg.Result:
        options = {"seeds": self.seeds, "epochs": self.epochs, "progress": False, **options}
        space = sg.grid(self.ours, learning_rate=self.rates)
        return sg.sweep(self.problem(), space, batch_size=self.batch_size, **options)


def rates(count: int, low: float = 1e-4, high: float = 3e-2) -> np.ndarray:
    return np.geomspace(low, high, count)


def standardized(x: np.ndarray) -> np.ndarray:
    spread = x.std(axis=0)
    return ((x - x.mean(axis=0)) / np.where(spread > 0, spread, 1)).astype(np.float32)


def logistic(shape: tuple[int, ...]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def init(key: jax.Array) -> Any:
        return {"w": 0.1 * jax.random.normal(key, shape), "b": jnp.zeros(())}

    def loss(params: Any, batch: Any) -> jax.Array:
        logits = jnp.dot(batch[0], params["w"]) + params["b"]
        return optax.sigmoid_binary_cross_entropy(logits, batch[1]).mean()

    return init, loss


def network(
    *sizes: int,
    activation: Callable[..., Any] = jax.nn.relu,
    error: Callable[..., Any] = optax.softmax_cross_entropy_with_integer_labels,
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def init(key: jax.Array) -> Any:
        layers = zip(jax.random.split(key, len(sizes) - 1), itertools.pairwise(sizes), strict=True)
        return [(jax.random.normal(k, (a, b)) / a**0.5, jnp.zeros(b)) for k, (a, b) in layers]

    def loss(params: Any, batch: Any) -> jax.Array:
        x, y = batch
        for w, b in params[:-1]:
            x = activation(x @ w + b)
        return error(x @ params[-1][0] + params[-1][1], y).mean()

    return init, loss


def table(name: str, rows: int, labels: type = np.int32) -> tuple[np.ndarray, np.ndarray]:
    """Rows of one of scikit-learn's data sets, standardized."""
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    chosen = np.random.default_rng(0).permutation(len(x))[:rows]
    return standardized(x[chosen]), y[chosen].astype(labels)


def synthetic(rows: int, features: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).standard_normal((rows, features), np.float32)
    return x, x[:, :classes].argmax(axis=1).astype(np.int32)


def scalar() -> Workload:
    data = jax.device_get(sg.problems.study_hours("complex").data)
    return Workload(*logistic(()), data, batch_size=1, epochs=50, seeds=32, rates=rates(32))


def logreg() -> Workload:
    return Workload(*logistic((30,)), table("breast_cancer", 560, np.float32), 8, 40, 16, rates(32))


def softmax() -> Workload:
    return Workload(*network(64, 10), table("digits", 1792), 32, 10, 8, rates(16))


def mlp() -> Workload:
    return Workload(*network(64, 64, 10), table("digits", 1792), 32, 5, 8, rates(16))


def wide() -> Workload:
    return Workload(*network(784, 256, 10), synthetic(12_800, 784, 10), 128, 1, 4, rates(8))


def wine() -> Workload:
    """13-17-3, tanh, Nesterov."""
    model, theirs = (
        network(13, 17, 3, activation=jnp.tanh),
        functools.partial(optax.sgd, momentum=0.9, nesterov=True),
    )
    return Workload(*model, table("wine", 175), 7, 60, 5, rates(21, 1e-4, 0.1), sg.nag, theirs)


def diabetes() -> Workload:
    """10-23-11-1, GELU, Huber loss, RMSprop."""
    x, y = table("diabetes", 437, np.float32)
    model = network(10, 23, 11, 1, activation=jax.nn.gelu, error=optax.huber_loss)
    theirs = functools.partial(optax.rmsprop, eps_in_sqrt=False)
    return Workload(*model, (x, standardized(y)[:, None]), 19, 30, 6, rates(13), sg.rmsprop, theirs)


def iris() -> Workload:
    """4-9-3, SiLU, Optax's Lion, many seeds of one configuration."""
    model = network(4, 9, 3, activation=jax.nn.silu)
    return Workload(*model, table("iris", 150), 5, 40, 300, rates(1, 1e-3), optax.lion, optax.lion)


def autoencoder() -> Workload:
    """30-5-30, softplus, squared error, AdamW."""
    x, _ = table("breast_cancer", 561)
    model = network(30, 5, 30, activation=jax.nn.softplus, error=optax.l2_loss)
    return Workload(*model, (x, x), 33, 40, 3, rates(50), sg.adamw, optax.adamw)


def deep() -> Workload:
    """64-37-29-21-10, ELU, AdaGrad, few runs."""
    model = network(64, 37, 29, 21, 10, activation=jax.nn.elu)
    theirs = functools.partial(optax.adagrad, initial_accumulator_value=0.0, eps=1e-16)
    return Workload(
        *model, table("digits", 1775), 25, 10, 3, rates(5, 1e-3, 0.1), sg.adagrad, theirs
    )


SMALL = {make.__name__: make for make in (scalar, logreg, softmax, mlp)}
# The engines were not tuned on these.
HELD_OUT = {make.__name__: make for make in (wine, diabetes, iris, autoencoder, deep)}
ALL = SMALL | {"wide": wide} | HELD_OUT
