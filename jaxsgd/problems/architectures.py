"""The convolutional, recurrent and attention models of the suite, in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsgd.core.trees import PyTree
from jaxsgd.problems.networks import Layer, dense, forward

_CHANNELS, _HIDDEN, _WIDTH, _HEADS = 25, 32, 32, 2


def init_cnn(key: jax.Array) -> PyTree:
    """Three strided convolutions of 25 channels and a dense layer, as in the MNIST-1D paper."""
    *keys, last = jax.random.split(key, 4)
    shapes = (5, 1, _CHANNELS), (3, _CHANNELS, _CHANNELS), (3, _CHANNELS, _CHANNELS)
    kernels = map(jax.nn.initializers.he_normal(), keys, shapes)
    convolutions = [{"w": kernel, "b": jnp.zeros(_CHANNELS)} for kernel in kernels]
    return [*convolutions, dense(last, 5 * _CHANNELS, (10,), "xavier", 1.0)]


def cnn(params: PyTree, x: jax.Array) -> jax.Array:
    for layer in params[:-1]:
        axes = "NWC", "WIO", "NWC"
        x = jax.lax.conv_general_dilated(x, layer["w"], (2,), "SAME", dimension_numbers=axes)
        x = jax.nn.relu(x + layer["b"][None, None])
    return forward(params[-1], x.reshape(len(x), -1))


def init_gru(key: jax.Array) -> PyTree:
    sizes = {"input": (4, 3 * _HIDDEN), "hidden": (_HIDDEN, 3 * _HIDDEN), "output": (_HIDDEN, 10)}
    return _layers(key, sizes)


def gru(params: PyTree, x: jax.Array) -> jax.Array:
    def step(state: jax.Array, inputs: jax.Array) -> tuple[jax.Array, None]:
        given = jnp.split(forward(params["input"], inputs), 3, axis=1)
        own = jnp.split(forward(params["hidden"], state), 3, axis=1)
        reset, keep = (jax.nn.sigmoid(a + b) for a, b in zip(given[:2], own[:2], strict=True))
        return keep * state + (1 - keep) * jnp.tanh(given[2] + reset * own[2]), None

    state, _ = jax.lax.scan(step, jnp.zeros((len(x), _HIDDEN)), x.swapaxes(0, 1))
    return forward(params["output"], state)


def init_transformer(key: jax.Array, vocabulary: int, length: int) -> PyTree:
    """A causal transformer of two blocks, with layer normalization before each branch."""
    tokens, places, head, *blocks = jax.random.split(key, 5)
    sizes = dict.fromkeys(("query", "key", "value", "mix"), (_WIDTH, _WIDTH))
    sizes |= {"up": (_WIDTH, 2 * _WIDTH), "down": (2 * _WIDTH, _WIDTH)}
    return {
        "tokens": jax.random.normal(tokens, (vocabulary, _WIDTH)),
        "places": jax.random.normal(places, (length, _WIDTH)),
        "blocks": [_layers(own, sizes) for own in blocks],
        "head": dense(head, _WIDTH, (vocabulary,), "xavier", 1.0),
    }


def transformer(params: PyTree, tokens: jax.Array) -> jax.Array:
    rows, length = tokens.shape
    x = (params["tokens"][tokens] + params["places"][None]).reshape(-1, _WIDTH)
    is_earlier = np.tri(length, dtype=bool)[None, None]
    for block in params["blocks"]:
        normal = jax.nn.standardize(x)
        query, key, value = (
            forward(block[name], normal).reshape(rows, length, _HEADS, -1)
            for name in ("query", "key", "value")
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
        weights = jax.nn.softmax(jnp.where(is_earlier, scores, -1e9))
        x += forward(block["mix"], jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(x.shape))
        x += forward([block["up"], block["down"]], jax.nn.standardize(x))
    return forward(params["head"], jax.nn.standardize(x)).reshape(rows, length, -1)


def _layers(key: jax.Array, sizes: dict[str, tuple[int, int]]) -> dict[str, Layer]:
    pairs = zip(sizes.items(), jax.random.split(key, len(sizes)), strict=True)
    return {name: dense(own, a, (b,), "xavier", 1.0) for (name, (a, b)), own in pairs}
