"""Quadratics, on which the theory of SGD is exact."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxsgd.problems.inputs import as_numbers
from jaxsgd.training.problem import Problem


def quadratic(
    curvatures: ArrayLike = 1.0, *, noise: ArrayLike | None = None, start: ArrayLike = 1.0
) -> Problem:
    """The loss Σ hθ²/2, with a gradient that is exact or has Gaussian noise.

    The parameters are one array. It records the exact `full_loss`, and `full_squared_distance`
    from the minimum at 0.

    Args:
        curvatures: h: a number, or one for each coordinate.
        noise: c, the variance of one example's gradient in each coordinate. Examples are always
            fresh, so with `batch_size=m` the variance is c/m. If it is given, a sweep can vary it.
        start: The initial θ.

    >>> import jaxsgd as sg
    >>> sg.train(quadratic([1.0, 4.0]), sg.sgd(0.25), steps=2).params.tolist()
    [0.5625, 0.0]
    """
    variance = _numbers(0.0 if noise is None else noise, "noise")
    if (variance < 0).any():
        raise ValueError(f"noise is a variance, so it must be 0 or more; got {noise!r}.")
    h, first, _ = _broadcast(curvatures=curvatures, start=start, noise=variance)

    def draw(
        key: jax.Array, step: jax.Array, batch_size: int = 1, noise: jax.typing.ArrayLike = variance
    ) -> jax.Array:
        spread = jnp.broadcast_to(jnp.sqrt(noise), h.shape)
        return spread[None] * jax.random.normal(key, (batch_size, *h.shape))

    def loss(theta: jax.Array, errors: jax.Array | None) -> jax.Array:
        exact = jnp.sum(h * theta**2) / 2
        return exact if errors is None else exact + jnp.sum(errors.mean(axis=0) * theta)

    def evaluate(theta: jax.Array, _: jax.Array) -> dict[str, jax.Array]:
        return {"loss": loss(theta, None), "squared_distance": jnp.sum(theta**2)}

    data = None if noise is None else draw
    return Problem(lambda key: first, loss, data, {"full": np.zeros((1, *h.shape))}, evaluate)


def finite_sum(
    minima: ArrayLike, *, curvatures: ArrayLike = 1.0, start: ArrayLike = 0.0
) -> Problem:
    """The mean of the quadratics Σ h(θ − a)²/2, with one row for each minimum a.

    Its rows are finite, so the sampling mode matters. It records `full_loss`, and
    `full_squared_distance` from the optimum, which is the mean of the minima.

    >>> import jaxsgd as sg
    >>> float(sg.train(finite_sum([1.0, 2.0, 3.0, 6.0]), sg.sgd(1.0), steps=1).params)
    3.0
    """
    rows = as_numbers(minima, "minima")
    optimum = rows.mean(axis=0)
    h, first, _ = _broadcast(curvatures=curvatures, start=start, minimum=optimum)
    if h.shape != optimum.shape:
        raise ValueError(
            f"curvatures and start give θ the shape {h.shape}, but each minimum has shape "
            f"{optimum.shape}. Pass minima of shape (rows, *θ.shape)."
        )

    def loss(theta: jax.Array, minima: jax.Array) -> jax.Array:
        return jnp.sum(h * jnp.mean((theta[None] - minima) ** 2, axis=0)) / 2

    def evaluate(theta: jax.Array, minima: jax.Array) -> dict[str, jax.Array]:
        return {"loss": loss(theta, minima), "squared_distance": jnp.sum((theta - optimum) ** 2)}

    return Problem(lambda key: first, loss, rows, {"full": rows}, evaluate)


def _numbers(value: ArrayLike, name: str) -> np.ndarray:
    return as_numbers(np.atleast_1d(value), name).reshape(np.shape(value))


def _broadcast(**named: ArrayLike) -> tuple[np.ndarray, ...]:
    arrays = {name: _numbers(value, name) for name, value in named.items()}
    try:
        return tuple(map(np.array, np.broadcast_arrays(*arrays.values())))
    except ValueError:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise ValueError(
            f"the shapes disagree: {shapes}. Give each as one number, or one per coordinate."
        ) from None
