"""Architectures chosen without knowledge of the engines, with odd sizes. The data is random."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.research.architectures import text
from benchmarks.research.models import alone, cross_entropy, grid, labelled, perceptron, supervised
from benchmarks.workloads import Workload, standardized

VOCABULARIES = (1900, 730, 310, 97, 29, 7)


class VisionTransformer(nn.Module):
    """A class token and learned positions, on 6 by 6 patches."""

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        rows, height, width, channels = images.shape
        x = images.reshape(rows, height // 6, 6, width // 6, 6, channels).swapaxes(2, 3)
        x = nn.Dense(44)(x.reshape(rows, -1, 6 * 6 * channels))
        token = self.param("token", nn.initializers.zeros, (1, 1, 44))
        x = jnp.concatenate([jnp.tile(token, (rows, 1, 1)), x], axis=1)
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:])
        for _ in range(3):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x))
            x += perceptron(130, 44, activation=nn.gelu)(nn.LayerNorm()(x))
        return nn.Dense(10)(nn.LayerNorm()(x[:, 0]))


class DiagonalRecurrence(nn.Module):
    """A real linear recurrence with a learned decay for each state, as a parallel scan."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def compose(earlier: Any, later: Any) -> tuple[jax.Array, jax.Array]:
            return earlier[0] * later[0], later[0] * earlier[1] + later[1]

        log_rate = self.param("log_rate", lambda key: jax.random.uniform(key, (58,), minval=-4))
        decay = jnp.exp(-jnp.exp(log_rate))
        inputs = jnp.sqrt(1 - decay**2) * nn.Dense(58, use_bias=False)(x)
        decays = jnp.broadcast_to(decay, inputs.shape)
        _, states = jax.lax.associative_scan(compose, (decays, inputs), axis=1)
        skip = self.param("skip", nn.initializers.ones, x.shape[-1:])
        return nn.Dense(x.shape[-1])(states) + skip * x


class StateSpace(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(41, 29)(tokens)
        for _ in range(2):
            x += nn.glu(nn.Dense(2 * 29)(nn.gelu(DiagonalRecurrence()(nn.LayerNorm()(x)))))
        return nn.Dense(41)(nn.LayerNorm()(x))


class Flow(eqx.Module):
    """The log density of one point under RealNVP's affine coupling layers."""

    couplings: list[eqx.nn.MLP]

    def __init__(self, key: jax.Array) -> None:
        self.couplings = [
            # The parameters hold only arrays, so the activations are wrapped as empty pytrees.
            eqx.nn.MLP(
                7,
                2 * 7,
                44,
                2,
                activation=jax.tree_util.Partial(jax.nn.leaky_relu),
                final_activation=jax.tree_util.Partial(lambda x: x),
                key=k,
            )
            for k in jax.random.split(key, 5)
        ]

    def __call__(self, x: jax.Array) -> jax.Array:
        log_determinant = 0.0
        for coupling in self.couplings:
            kept, changed = jnp.split(x, 2)
            shift, log_scale = jnp.split(coupling(kept), 2)
            log_scale = jnp.tanh(log_scale)
            x = jnp.concatenate([changed * jnp.exp(log_scale) + shift, kept])
            log_determinant += log_scale.sum()
        return jax.scipy.stats.norm.logpdf(x).sum() + log_determinant


class NeuralOde(nn.Module):
    """Six steps of the classical Runge-Kutta method through a field that depends on time."""

    def setup(self) -> None:
        self.encoder, self.head = nn.Dense(29), nn.Dense(10)
        self.field = perceptron(90, 90, 29, activation=nn.tanh)

    def slope(self, t: jax.Array, x: jax.Array) -> jax.Array:
        return self.field(jnp.concatenate([x, jnp.full((len(x), 1), t)], axis=1))

    def step(self, x: jax.Array, t: jax.Array) -> tuple[jax.Array, None]:
        dt = 1 / 6
        k1 = self.slope(t, x)
        k2 = self.slope(t + dt / 2, x + dt / 2 * k1)
        k3 = self.slope(t + dt / 2, x + dt / 2 * k2)
        k4 = self.slope(t + dt, x + dt * k3)
        return x + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4), None

    def __call__(self, x: jax.Array) -> jax.Array:
        solve = nn.scan(NeuralOde.step, variable_broadcast="params", split_rngs={"params": False})
        x, _ = solve(self, self.encoder(x), jnp.arange(6) / 6)
        return self.head(x)


class DeepFm(nn.Module):
    """Linear, pairwise and deep terms over one embedding for each categorical field."""

    @nn.compact
    def __call__(self, fields: jax.Array) -> jax.Array:
        small = nn.initializers.normal(0.05)
        columns = list(zip(VOCABULARIES, fields.T, strict=True))
        linear = sum(nn.Embed(size, 1, embedding_init=small)(ids) for size, ids in columns)
        x = jnp.stack([nn.Embed(size, 13, embedding_init=small)(ids) for size, ids in columns], 1)
        pairwise = (x.sum(axis=1) ** 2 - (x**2).sum(axis=1)).sum(axis=1) / 2
        return pairwise + (linear + perceptron(130, 60, 1)(x.reshape(len(x), -1)))[:, 0]


class TabularResNet(nn.Module):
    """Residual blocks of dense layers, each normalized by the statistics of the batch."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Dense(90)(x)
        for _ in range(7):
            x += perceptron(130, 90)(nn.BatchNorm(use_running_average=False)(x))
        return nn.Dense(10)(nn.relu(nn.BatchNorm(use_running_average=False)(x)))


def noisy(rows: int, features: int) -> tuple[np.ndarray, np.ndarray]:
    """Labelled rows, with noise that puts a floor to the loss."""
    x, y = labelled(rows, features)
    return x + 0.7 * np.random.default_rng(1).standard_normal(x.shape, np.float32), y


def flow() -> Workload:
    rng = np.random.default_rng(0)
    curved = np.sin(rng.standard_normal((3000, 3)) @ rng.standard_normal((3, 14)))
    x = standardized(curved + 0.3 * rng.standard_normal(curved.shape))

    def loss(model: Flow, batch: Any) -> jax.Array:
        return -jax.vmap(model)(batch[0]).mean()

    return grid(Flow, loss, (x, x), 60, 8, 14, optax.adamax)


def deepfm() -> Workload:
    rng = np.random.default_rng(0)
    ids = [(rng.zipf(1.2, 36_000) - 1) % size for size in VOCABULARIES]
    a, b, c, d, e, f = (rng.standard_normal(n)[i] for n, i in zip(VOCABULARIES, ids, strict=True))
    clicks = a * d + b * e + c + f + rng.logistic(size=36_000) > 0
    data = np.stack(ids, axis=1).astype(np.int32), clicks.astype(np.float32)
    error = optax.sigmoid_binary_cross_entropy
    return supervised(DeepFm(), data, 90, 1, 1, error=error, make=optax.amsgrad)


def tabular() -> Workload:
    model, (x, y) = TabularResNet(), noisy(36_000, 54)

    def loss(params: Any, batch: Any) -> jax.Array:
        logits, _ = model.apply({"params": params}, batch[0], mutable="batch_stats")
        return cross_entropy(logits, batch[1]).mean()

    make = functools.partial(optax.sgd, momentum=0.9, nesterov=True)
    return grid(lambda key: model.init(key, x[:2])["params"], loss, (x, y), 60, 1, 1, make)


HELD_OUT: dict[str, Callable[[], Workload]] = {
    "vit": lambda: supervised(
        VisionTransformer(), labelled(900, 24, 24, 3), 25, 2, 3, make=optax.adamw
    ),
    "state-space": lambda: supervised(StateSpace(), text(500, 50, 41), 25, 3, 5, make=optax.yogi),
    "flow": flow,
    "one-ode": lambda: alone(
        supervised(NeuralOde(), noisy(9000, 21), 36, 1, 1, make=optax.radam), 8
    ),
    "one-deepfm": lambda: alone(deepfm(), 15),
    "one-tabular": lambda: alone(tabular(), 5),
}
