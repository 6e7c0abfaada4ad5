"""Stochastic optimization in JAX: which optimizer, at which settings, and why."""

from jaxsgd import diagnostics, plot, probes, problems, schedules, theory
from jaxsgd.api import Interrupted, load, merge, plan, resume, sweep, train, tune
from jaxsgd.benchmarking import Benchmark, benchmark
from jaxsgd.diagnostics.gradient_check import check_gradient
from jaxsgd.optimizers import (
    adagrad,
    adam,
    adamw,
    averaged,
    current_learning_rate,
    decay_mask,
    momentum,
    nag,
    nesterov_iterate,
    per_leaf,
    rmsprop,
    sgd,
)
from jaxsgd.results.comparison import Comparison, Entry
from jaxsgd.results.intervals import Estimate
from jaxsgd.results.overall import OverallComparison, Standing
from jaxsgd.results.result import Result, Winner
from jaxsgd.results.tuned import Tuned
from jaxsgd.runtime.planner import Plan
from jaxsgd.runtime.strategies import Halving
from jaxsgd.spaces import (
    Range,
    Search,
    Space,
    choice,
    grid,
    log_uniform,
    points,
    sample,
    search,
    uniform,
)
from jaxsgd.storage.files import StoreError
from jaxsgd.training.monitors import Best, Stop
from jaxsgd.training.optimizer import with_eval_params
from jaxsgd.training.problem import Problem
from jaxsgd.training.run import OutOfData, Run

__all__ = [
    "Benchmark",
    "Best",
    "Comparison",
    "Entry",
    "Estimate",
    "Halving",
    "Interrupted",
    "OutOfData",
    "OverallComparison",
    "Plan",
    "Problem",
    "Range",
    "Result",
    "Run",
    "Search",
    "Space",
    "Standing",
    "Stop",
    "StoreError",
    "Tuned",
    "Winner",
    "adagrad",
    "adam",
    "adamw",
    "averaged",
    "benchmark",
    "check_gradient",
    "choice",
    "current_learning_rate",
    "decay_mask",
    "diagnostics",
    "grid",
    "load",
    "log_uniform",
    "merge",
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
    "search",
    "sgd",
    "sweep",
    "theory",
    "train",
    "tune",
    "uniform",
    "with_eval_params",
]
