"""More architectures, with odd sizes. The data is random."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.research.models import alone, cross_entropy, grid, labelled, perceptron, supervised
from benchmarks.workloads import Workload, standardized

ATOMS, BONDS = 23, 26


class CharLstm(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        return nn.Dense(83)(nn.RNN(nn.OptimizedLSTMCell(100))(nn.Embed(83, 37)(tokens)))


class Mixer(nn.Module):
    """An MLP-Mixer on 7 by 7 patches."""

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        rows, height, width, channels = images.shape
        x = images.reshape(rows, height // 7, 7, width // 7, 7, channels).swapaxes(2, 3)
        x = nn.Dense(72)(x.reshape(rows, -1, 7 * 7 * channels))
        for _ in range(3):
            across_patches = perceptron(50, x.shape[1], activation=nn.gelu)
            x += across_patches(nn.LayerNorm()(x).swapaxes(1, 2)).swapaxes(1, 2)
            x += perceptron(150, 72, activation=nn.gelu)(nn.LayerNorm()(x))
        return nn.Dense(10)(nn.LayerNorm()(x).mean(axis=1))


class GraphNetwork(nn.Module):
    """Message passing on one molecule: its atoms' elements, then each bond's two ends."""

    @nn.compact
    def __call__(self, molecule: jax.Array) -> jax.Array:
        elements, first, second = jnp.split(molecule, [ATOMS, ATOMS + BONDS])
        senders, receivers = jnp.concatenate([first, second]), jnp.concatenate([second, first])
        x = nn.Embed(9, 37)(elements)
        for _ in range(3):
            messages = nn.silu(nn.Dense(37)(jnp.concatenate([x[senders], x[receivers]], axis=-1)))
            received = jax.ops.segment_sum(messages, receivers, ATOMS)
            update = nn.silu(nn.Dense(37)(jnp.concatenate([x, received], axis=-1)))
            x = nn.LayerNorm()(x + update)
        return perceptron(37, 1, activation=nn.silu)(x.mean(axis=0))[0]


def rotary(x: jax.Array) -> jax.Array:
    """Rotate pairs of features by their position. The axes are (row, position, head, feature)."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 10_000 ** (-jnp.arange(half) / half)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


class Decoder(nn.Module):
    """RMSNorm, rotary grouped-query attention, SwiGLU and a tied embedding."""

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embedding = nn.Embed(150, 108)
        x = embedding(tokens)
        for _ in range(2):
            h = nn.RMSNorm()(x)
            q, k, v = (nn.DenseGeneral((heads, 18), use_bias=False)(h) for heads in (6, 2, 2))
            h = jax.nn.dot_product_attention(rotary(q), rotary(k), v, is_causal=True)
            x += nn.DenseGeneral(108, axis=(-2, -1), use_bias=False)(h)
            gate, up = jnp.split(nn.Dense(2 * 290, use_bias=False)(nn.RMSNorm()(x)), 2, axis=-1)
            x += nn.Dense(108, use_bias=False)(nn.silu(gate) * up)
        return embedding.attend(nn.RMSNorm()(x))


class Experts(nn.Module):
    """Every expert sees every row, and the router mixes the two that it scores highest."""

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = nn.relu(nn.Dense(50)(x))
        scores = nn.softmax(nn.Dense(7)(x))
        weights, chosen = jax.lax.top_k(scores, 2)
        routes = nn.one_hot(chosen, 7)
        gates = jnp.einsum("bk,bke->be", weights / weights.sum(axis=1, keepdims=True), routes)
        w_in = self.param("w_in", nn.initializers.lecun_normal(batch_axis=0), (7, 50, 100))
        w_out = self.param("w_out", nn.initializers.lecun_normal(batch_axis=0), (7, 100, 50))
        hidden = nn.gelu(jnp.einsum("bd,edh->beh", x, w_in))
        x += jnp.einsum("be,bed->bd", gates, jnp.einsum("beh,ehd->bed", hidden, w_out))
        imbalance = 7 * routes.mean(axis=(0, 1)) @ scores.mean(axis=0)
        return nn.Dense(10)(nn.LayerNorm()(x)), imbalance


class Tower(eqx.Module):
    layers: list[eqx.nn.Linear]

    def __init__(self, features: int, key: jax.Array) -> None:
        sizes = zip((features, 150, 150), (150, 150, 37), jax.random.split(key, 3), strict=True)
        self.layers = [eqx.nn.Linear(a, b, key=k) for a, b, k in sizes]

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers[:-1]:
            x = jax.nn.relu(layer(x))
        x = self.layers[-1](x)
        return x / jnp.linalg.norm(x)


class TwoTowers(eqx.Module):
    """The similarity of every query in a batch to every item, with a learned temperature."""

    queries: Tower
    items: Tower
    log_scale: jax.Array

    def __init__(self, key: jax.Array) -> None:
        first, second = jax.random.split(key)
        self.queries, self.items = Tower(100, first), Tower(72, second)
        self.log_scale = jnp.log(jnp.float32(10))

    def __call__(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.exp(self.log_scale) * jax.vmap(self.queries)(x) @ jax.vmap(self.items)(y).T


def text(rows: int, length: int, vocabulary: int) -> tuple[np.ndarray, np.ndarray]:
    """Tokens and their successors. Each token is the one before plus a step of Zipf's law."""
    steps = np.random.default_rng(0).zipf(1.5, (rows, length + 1))
    tokens = (steps.cumsum(axis=1) % vocabulary).astype(np.int32)
    return tokens[:, :-1], tokens[:, 1:]


def graph() -> Workload:
    rng, model = np.random.default_rng(0), GraphNetwork()
    elements = rng.integers(9, size=(480, ATOMS), dtype=np.int32)
    ends = rng.integers(ATOMS, size=(480, 2 * BONDS), dtype=np.int32)
    charges = np.take_along_axis(elements, ends, axis=1)
    energy = standardized((charges[:, :BONDS] * charges[:, BONDS:]).sum(axis=1))
    x, y = np.hstack([elements, ends]), energy + rng.standard_normal(480, np.float32)

    def loss(params: Any, batch: Any) -> jax.Array:
        return optax.huber_loss(jax.vmap(model.apply, (None, 0))(params, batch[0]), batch[1]).mean()

    return grid(lambda key: model.init(key, x[0]), loss, (x, y), 20, 3, 12, optax.adabelief)


def experts() -> Workload:
    model, (x, y) = Experts(), labelled(24_000, 45)
    x += 0.5 * np.random.default_rng(1).standard_normal(x.shape, np.float32)  # A floor to the loss.

    def loss(params: Any, batch: Any) -> jax.Array:
        logits, imbalance = model.apply(params, batch[0])
        return cross_entropy(logits, batch[1]).mean() + 0.01 * imbalance

    return grid(lambda key: model.init(key, x[:1]), loss, (x, y), 48, 1, 1, optax.nadam)


def towers() -> Workload:
    rng = np.random.default_rng(0)
    shared = rng.standard_normal((20_000, 6))
    x, y = (
        standardized(shared @ rng.standard_normal((6, n)) + 6 * rng.standard_normal((20_000, n)))
        for n in (100, 72)
    )

    def loss(model: TwoTowers, batch: Any) -> jax.Array:
        logits, matches = model(*batch), jnp.arange(len(batch[0]))
        return (cross_entropy(logits, matches) + cross_entropy(logits.T, matches)).mean() / 2

    return grid(TwoTowers, loss, (x, y), 50, 1, 1, optax.lion)


ODD: dict[str, Callable[[], Workload]] = {
    "mixer": lambda: supervised(Mixer(), labelled(480, 35, 35, 3), 48, 7, 3, make=optax.lamb),
    "lstm": lambda: supervised(CharLstm(), text(300, 45, 83), 20, 4, 5, make=optax.rmsprop),
    "graph": graph,
    "one-decoder": lambda: alone(
        supervised(Decoder(), text(1000, 17, 150), 20, 1, 1, make=optax.adamw), 8
    ),
    "one-experts": lambda: alone(experts(), 13),
    "one-towers": lambda: alone(towers(), 22),
}
