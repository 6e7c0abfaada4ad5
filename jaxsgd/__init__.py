"""Stochastic optimization in JAX: which optimizer, at which settings, and why."""

from jaxsgd import diagnostics, plot, problems, schedules, theory
from jaxsgd.diagnostics.gradient_check import check_gradient
from jaxsgd.optimizers import (
    adagrad,
    adam,
    adamw,
    current_learning_rate,
    decay_mask,
    momentum,
    nag,
    nesterov_iterate,
    per_leaf,
    rmsprop,
    sgd,
)
from jaxsgd.sweeps.comparison import Comparison
from jaxsgd.sweeps.halving import Halving
from jaxsgd.sweeps.planner import Plan
from jaxsgd.sweeps.result import Result
from jaxsgd.sweeps.spaces import Space, choice, grid, log_uniform, points, sample, uniform
from jaxsgd.sweeps.store.files import StoreError
from jaxsgd.sweeps.sweep import Interrupted, load, plan, sweep
from jaxsgd.training import probes
from jaxsgd.training.monitors import Stop
from jaxsgd.training.optimizer import with_eval_params
from jaxsgd.training.problem import Problem
from jaxsgd.training.train import OutOfData, Run, resume, train

__all__ = [
    "Comparison",
    "Halving",
    "Interrupted",
    "OutOfData",
    "Plan",
    "Problem",
    "Result",
    "Run",
    "Space",
    "Stop",
    "StoreError",
    "adagrad",
    "adam",
    "adamw",
    "check_gradient",
    "choice",
    "current_learning_rate",
    "decay_mask",
    "diagnostics",
    "grid",
    "load",
    "log_uniform",
    "momentum",
    "nag",
    "nesterov_iterate",
    "per_leaf",
    "plan",
    "plot",
    "points",
    "probes",
    "problems",
    "resume",
    "rmsprop",
    "sample",
    "schedules",
    "sgd",
    "sweep",
    "theory",
    "train",
    "uniform",
    "with_eval_params",
]
