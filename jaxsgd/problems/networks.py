"""Dense networks. With no hidden layer, a network is a linear model."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxsgd.core.checks import as_count
from jaxsgd.core.fingerprint import label
from jaxsgd.core.trees import PyTree

Function = str | Callable[..., jax.Array]
Layer = dict[str, jax.Array]

_NOTE = "activation: "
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


def choose(
    name: str, value: Function, known: Mapping[str, Callable[..., jax.Array]]
) -> Callable[..., jax.Array]:
    """The function that `value` is or names."""
    if callable(value):
        return value
    if not isinstance(value, str) or value not in known:
        raise ValueError(f"{name} must be one of {list(known)} or a function, got {value!r}.")
    return known[value]


def as_widths(hidden: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(as_count("a width in hidden", width) for width in np.ravel(hidden).tolist())


def dense(
    key: jax.Array, inputs: int, outputs: tuple[int, ...], init: Function, scale: float | jax.Array
) -> Layer:
    """One layer. With `outputs=()` it gives one number per row, which no label broadcasts with."""
    w = choose("init", init, INITIALIZERS)(
        key, (inputs, *(outputs or (1,))), jnp.result_type(float)
    )
    return {"w": scale * w.reshape(inputs, *outputs), "b": jnp.zeros(outputs)}


def forward(params: PyTree, x: jax.Array, activation: Function = "relu") -> jax.Array:
    """Apply one layer, or a list of them."""
    *hidden, last = _layers(params)
    for layer in hidden:
        x = _activation(last, activation)(_affine(layer, x))
    return _affine(last, x)


def note_activation(
    layers: list[Layer], activation: Function
) -> list[Mapping[str, jax.Array | None]]:
    """Write the activation into the parameters, so that they are never used with another.

    It is a key with no array, which JAX, Optax and stores all carry along.
    """
    return [*layers[:-1], layers[-1] | {_NOTE + _name(activation): None}]


def penalize(loss: jax.Array, params: PyTree, l2: float | jax.Array | None) -> jax.Array:
    """Add `l2 / 2` times the squared weights. Biases go free, and `None` adds no work."""
    if l2 is None:
        return loss
    return loss + l2 / 2 * sum(jnp.sum(layer["w"] ** 2) for layer in _layers(params))


def _name(activation: Function) -> str:
    if isinstance(activation, str):
        return activation
    names = (name for name, function in ACTIVATIONS.items() if function is activation)
    return next(names, None) or f"function {label(activation)}"


def _activation(last: Mapping[str, object], given: Function) -> Callable[..., jax.Array]:
    """The activation that the parameters name, if they do, and otherwise the given one."""
    noted = next((key.removeprefix(_NOTE) for key in last if key.startswith(_NOTE)), None)
    if noted in (None, _name(given)):
        return choose("activation", given, ACTIVATIONS)
    if noted not in ACTIVATIONS:
        raise ValueError(
            f"these parameters were trained with the {noted} as their activation. Give it to the "
            "problem first, with problem.bind(activation=...)."
        )
    return ACTIVATIONS[noted]


def _layers(params: PyTree) -> Sequence[Mapping[str, jax.Array]]:
    return [params] if isinstance(params, Mapping) else params


def _affine(layer: Mapping[str, jax.Array], x: jax.Array) -> jax.Array:
    return x @ layer["w"] + layer["b"][None]
