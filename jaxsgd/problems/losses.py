"""The losses and metrics of the ready-made models, as means over a batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

Batch = tuple[jax.Array, ...]  # The inputs, their targets or labels, and perhaps their weights.


def cross_entropy(logits: jax.Array, labels: jax.Array, *weights: jax.Array) -> jax.Array:
    """From one logit per row for two classes, or from one per row and class."""
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    if logits.ndim == 1:
        return _weighted(optax.sigmoid_binary_cross_entropy(logits, labels), weights).mean()
    # A mask, because the gradient of a gather is a scatter, which vectorizes poorly over runs.
    is_label = labels[:, None] == jax.lax.broadcasted_iota(labels.dtype, logits.shape, 1)
    return -_weighted(
        jnp.where(is_label, jax.nn.log_softmax(logits), 0).sum(axis=1), weights
    ).mean()


def squared_error(predictions: jax.Array, targets: jax.Array, *weights: jax.Array) -> jax.Array:
    return _weighted(optax.l2_loss(predictions, targets), weights).mean()


def decide(logits: jax.Array) -> jax.Array:
    """The index of the likeliest class."""
    return (logits > 0).astype(jnp.int32) if logits.ndim == 1 else logits.argmax(axis=1)


def classification_metrics(
    logits: jax.Array, labels: jax.Array, *weights: jax.Array
) -> dict[str, jax.Array]:
    loss = cross_entropy(logits, labels, *weights)
    accuracy = _weighted((decide(logits) == labels).astype(loss.dtype), weights).mean()
    # NaN outputs decide for the first class, which would score its share of the rows.
    return {"loss": loss, "accuracy": jnp.where(jnp.isnan(loss), jnp.nan, accuracy)}


def regression_metrics(
    scale: np.ndarray, predictions: jax.Array, targets: jax.Array, *weights: jax.Array
) -> dict[str, jax.Array]:
    """The loss of scaled targets, and the mean absolute error in their own units."""
    errors = _weighted(jnp.abs(predictions - targets), weights).reshape(len(targets), -1)
    loss = squared_error(predictions, targets, *weights)
    return {"loss": loss, "mae": (errors.mean(axis=0) * scale).mean()}


def _weighted(values: jax.Array, weights: tuple[jax.Array, ...]) -> jax.Array:
    """The weights of a whole set have a mean of 1, so a batch's plain mean is unbiased."""
    return values * weights[0].reshape(-1, *(1,) * (values.ndim - 1)) if weights else values
