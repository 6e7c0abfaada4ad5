"""The research set, written in Flax and Equinox as users write them. The data is random."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.workloads import Workload, rates

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def grid(
    init: Any, loss: Any, data: Any, batch_size: int, epochs: int, configs: int, make: Any
) -> Workload:
    """Two seeds of each learning rate, with the same Optax optimizer on both sides."""
    return Workload(init, loss, data, batch_size, epochs, 2, rates(configs, 1e-4, 3e-3), make, make)


def supervised(
    model: nn.Module, data: Any, *sizes: int, error: Any = cross_entropy, make: Any = optax.adam
) -> Workload:
    def loss(params: Any, batch: Any) -> jax.Array:
        return error(model.apply(params, batch[0]), batch[1]).mean()

    return grid(lambda key: model.init(key, data[0][:1]), loss, data, *sizes, make)


def labelled(rows: int, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).standard_normal((rows, *shape), np.float32)
    return x, x.reshape(rows, -1)[:, :10].argmax(axis=1).astype(np.int32)


def perceptron(*widths: int, activation: Callable[..., Any] = nn.relu) -> nn.Module:
    hidden = [layer for width in widths[:-1] for layer in (nn.Dense(width), activation)]
    return nn.Sequential([*hidden, nn.Dense(widths[-1])])


class Cnn1d(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for taps in (5, 3, 3):
            x = nn.relu(nn.Conv(25, (taps,), strides=2)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


class LeNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for channels in (6, 16):
            x = nn.relu(nn.Conv(channels, (5, 5), padding="VALID")(x))
            x = nn.max_pool(x, (2, 2), (2, 2))
        return perceptron(120, 84, 10)(x.reshape(len(x), -1))


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Conv(16, (3, 3))(x)
        for _ in range(2):
            branch = x
            for _ in range(2):
                branch = nn.Conv(16, (3, 3))(nn.relu(nn.GroupNorm(4)(branch)))
            x = nn.avg_pool(x + branch, (2, 2), (2, 2))
        return nn.Dense(10)(x.mean(axis=(1, 2)))


class Separable(nn.Module):
    """Depthwise and pointwise convolutions, as in a MobileNet."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.silu(nn.Conv(12, (3, 3))(x))
        for channels, stride in ((24, 2), (24, 1), (40, 2)):
            depthwise = nn.Conv(x.shape[-1], (3, 3), stride, 1, feature_group_count=x.shape[-1])
            x = nn.silu(nn.Conv(channels, (1, 1))(depthwise(x)))
        return nn.Dense(10)(x.mean(axis=(1, 2)))


class Autoencoder(nn.Module):
    """Strided convolutions down, and transposed ones up again."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for channels in (12, 20):
            x = nn.gelu(nn.Conv(channels, (4, 4), 2)(x))
        x = nn.gelu(nn.ConvTranspose(12, (4, 4), (2, 2))(x))
        return nn.ConvTranspose(3, (4, 4), (2, 2))(x)


class Vgg(eqx.Module):
    """Channels first, odd sizes, and pooling windows that overlap."""

    convolutions: list[eqx.nn.Conv2d]
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array) -> None:
        *keys, last = jax.random.split(key, 4)
        sizes = zip((3, 14, 14), (14, 14, 28), keys, strict=True)
        self.convolutions = [eqx.nn.Conv2d(a, b, 3, padding=1, key=k) for a, b, k in sizes]
        self.head = eqx.nn.Linear(28 * 4 * 4, 10, key=last)

    def __call__(self, x: jax.Array) -> jax.Array:
        for number, convolution in enumerate(self.convolutions):
            x = jax.nn.relu(convolution(x))
            x = eqx.nn.MaxPool2d(3, 2)(x) if number else x
        return self.head(x.ravel())


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(65, 64)(tokens) + nn.Embed(32, 64)(jnp.arange(32))
        for _ in range(2):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += perceptron(256, 64, activation=nn.gelu)(nn.LayerNorm()(x))
        return nn.Dense(65)(nn.LayerNorm()(x))


class Gru(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(10)(nn.RNN(nn.GRUCell(32))(x)[:, -1])


def transformer() -> Workload:
    tokens = np.random.default_rng(0).zipf(1.5, (320, 33)).clip(max=64).astype(np.int32)
    return supervised(Transformer(), (tokens[:, :-1], tokens[:, 1:]), 16, 3, 8, make=optax.adamw)


def factorization() -> Workload:
    rng, sizes = np.random.default_rng(0), (943, 1682)
    data = rng.integers(sizes, size=(25_600, 2), dtype=np.int32), rng.standard_normal(25_600, "f4")

    def init(key: jax.Array) -> Any:
        pairs = zip(jax.random.split(key), sizes, strict=True)
        return [0.1 * jax.random.normal(k, (size, 16)) for k, size in pairs]

    def loss(tables: Any, batch: Any) -> jax.Array:
        users, items = batch[0].T
        return optax.squared_error((tables[0][users] * tables[1][items]).sum(1), batch[1]).mean()

    return grid(init, loss, data, 256, 30, 16, optax.adam)


def pinn() -> Workload:
    model = perceptron(32, 32, 32, 1, activation=nn.tanh)
    x = np.random.default_rng(0).uniform(-1, 1, (1280, 2)).astype(np.float32)

    def loss(params: Any, batch: Any) -> jax.Array:
        hessians = jax.vmap(jax.hessian(lambda point: model.apply(params, point)[0]))(batch[0])
        return optax.squared_error(jnp.trace(hessians, axis1=1, axis2=2), batch[1]).mean()

    data = x, np.sin(3 * x).prod(axis=1)
    return grid(lambda key: model.init(key, x[0]), loss, data, 64, 30, 16, optax.adam)


def autoencoder() -> Workload:
    x, _ = labelled(480, 20, 20, 3)
    return supervised(Autoencoder(), (x, x), 24, 4, 6, error=optax.squared_error)


def vgg() -> Workload:
    def loss(model: Vgg, batch: Any) -> jax.Array:
        return cross_entropy(jax.vmap(model)(batch[0]), batch[1]).mean()

    return grid(Vgg, loss, labelled(400, 3, 19, 19), 40, 4, 10, optax.adam)


def alone(work: Workload, epochs: int) -> Workload:
    return dataclasses.replace(work, epochs=epochs, seeds=1, rates=work.rates[:1])


CONVOLUTIONAL: dict[str, Callable[[], Workload]] = {
    "cnn1d": lambda: supervised(Cnn1d(), labelled(4000, 40, 1), 100, 6, 16),
    "lenet": lambda: supervised(LeNet(), labelled(1280, 28, 28, 1), 64, 4, 8),
    "resnet": lambda: supervised(ResNet(), labelled(384, 16, 16, 3), 32, 3, 8),
}
SWEEPS = CONVOLUTIONAL | {
    "transformer": transformer,
    "gru": lambda: supervised(Gru(), labelled(1280, 28, 28), 32, 4, 16),
    "factorization": factorization,
    "pinn": pinn,
    "muon": lambda: supervised(
        perceptron(64, 64, 10), labelled(1792, 64), 32, 10, 16, make=optax.contrib.muon
    ),
    "mid": lambda: supervised(perceptron(256, 256, 10), labelled(1792, 64), 64, 24, 8),
}
SINGLE: dict[str, Callable[[], Workload]] = {
    "one-mlp": lambda: alone(supervised(perceptron(64, 10), labelled(1792, 64), 32, 1, 1), 1500),
    "one-cnn1d": lambda: alone(SWEEPS["cnn1d"](), 70),
    "one-transformer": lambda: alone(transformer(), 24),
}
MORE_CONVOLUTIONAL: dict[str, Callable[[], Workload]] = {
    "separable": lambda: supervised(Separable(), labelled(600, 18, 18, 3), 30, 4, 12),
    "autoencoder": autoencoder,
    "vgg": vgg,
}
ALL = SWEEPS | SINGLE | MORE_CONVOLUTIONAL
