"""Optimizers that are Optax transformations, and pytrees of their hyperparameters."""

from jaxsgd.optimizers.adaptive import adagrad, rmsprop
from jaxsgd.optimizers.averaging import averaged
from jaxsgd.optimizers.descent import momentum, nag, sgd
from jaxsgd.optimizers.inspection import current_learning_rate, nesterov_iterate
from jaxsgd.optimizers.masks import decay_mask
from jaxsgd.optimizers.moments import adam, adamw
from jaxsgd.optimizers.rates import per_leaf

__all__ = [
    "adagrad",
    "adam",
    "adamw",
    "averaged",
    "current_learning_rate",
    "decay_mask",
    "momentum",
    "nag",
    "nesterov_iterate",
    "per_leaf",
    "rmsprop",
    "sgd",
]
