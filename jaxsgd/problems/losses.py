"""The losses and metrics of the ready-made models, as means over a batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

Batch = tuple[jax.Array, jax.Array]  # The inputs, and their targets or labels.


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """From one logit per row for two classes, or from one per row and class."""
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    if logits.ndim == 1:
        return optax.sigmoid_binary_cross_entropy(logits, labels).mean()
    # A mask, because the gradient of a gather is a scatter, which vectorizes poorly over runs.
    is_label = labels[:, None] == jax.lax.broadcasted_iota(labels.dtype, logits.shape, 1)
    return -jnp.where(is_label, jax.nn.log_softmax(logits), 0).sum(axis=1).mean()


def decide(logits: jax.Array) -> jax.Array:
    """The index of the likeliest class."""
    return (logits > 0).astype(jnp.int32) if logits.ndim == 1 else logits.argmax(axis=1)


def classification_metrics(logits: jax.Array, labels: jax.Array) -> dict[str, jax.Array]:
    loss = cross_entropy(logits, labels)
    accuracy = jnp.mean(decide(logits) == labels, dtype=loss.dtype)
    # NaN outputs decide for the first class, which would score its share of the rows.
    return {"loss": loss, "accuracy": jnp.where(jnp.isnan(loss), jnp.nan, accuracy)}


def regression_metrics(
    predictions: jax.Array, targets: jax.Array, scale: np.ndarray
) -> dict[str, jax.Array]:
    """The loss of scaled targets, and the mean absolute error in their own units."""
    errors = jnp.abs(predictions - targets).reshape(len(targets), -1).mean(axis=0)
    return {"loss": optax.l2_loss(predictions, targets).mean(), "mae": (errors * scale).mean()}
