"""Dense networks. With no hidden layer, a network is a linear model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsgd.training.data import PyTree
from jaxsgd.training.settings import as_count

Function = str | Callable[..., jax.Array]

INITIALIZERS = {
    "xavier": jax.nn.initializers.variance_scaling(1.0, "fan_avg", "uniform"),
    "he": jax.nn.initializers.variance_scaling(2.0, "fan_in", "normal"),
    "zeros": jax.nn.initializers.zeros,
}
ACTIVATIONS = {
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
}


def choose(name: str, value: Function, known: Mapping[str, Any]) -> Callable[..., jax.Array]:
    """The function that `value` is or names."""
    if callable(value):
        return value
    if not isinstance(value, str) or value not in known:
        raise ValueError(f"{name} must be one of {list(known)} or a function, got {value!r}.")
    return known[value]


def as_widths(hidden: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(as_count("a width in hidden", width) for width in np.ravel(hidden).tolist())


def dense(
    key: jax.Array, inputs: int, outputs: tuple[int, ...], init: Function, scale: Any
) -> dict[str, jax.Array]:
    """One layer. With `outputs=()` it gives one number per row, which no label broadcasts with."""
    w = choose("init", init, INITIALIZERS)(
        key, (inputs, *(outputs or (1,))), jnp.result_type(float)
    )
    return {"w": scale * w.reshape(inputs, *outputs), "b": jnp.zeros(outputs)}


def forward(params: PyTree, x: jax.Array, activation: Function = "relu") -> jax.Array:
    """Apply one layer, or a list of them."""
    *hidden, last = _layers(params)
    for layer in hidden:
        x = choose("activation", activation, ACTIVATIONS)(_affine(layer, x))
    return _affine(last, x)


def penalize(loss: jax.Array, params: PyTree, l2: Any) -> jax.Array:
    """Add `l2 / 2` times the squared weights. Biases go free, and a fixed 0 adds no work."""
    if isinstance(l2, int | float) and l2 == 0:
        return loss
    return loss + l2 / 2 * sum(jnp.sum(layer["w"] ** 2) for layer in _layers(params))


def _layers(params: PyTree) -> Sequence[Mapping[str, jax.Array]]:
    return [params] if isinstance(params, Mapping) else params


def _affine(layer: Mapping[str, jax.Array], x: jax.Array) -> jax.Array:
    return x @ layer["w"] + layer["b"][None]
