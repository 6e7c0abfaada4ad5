"""Measure the theory of SGD on a problem, and say why a run failed."""

from jaxsgd.diagnostics.batch_size import CriticalBatchSize, critical_batch_size
from jaxsgd.diagnostics.bias import Unbiasedness, check_unbiasedness
from jaxsgd.diagnostics.curvature import Sharpness, sharpness
from jaxsgd.diagnostics.gradient_check import GradientCheck, LeafCheck, check_gradient
from jaxsgd.diagnostics.health import Finding, Health, health
from jaxsgd.diagnostics.noise import BatchVariance, GradientNoise, batch_variance, gradient_noise
from jaxsgd.diagnostics.range_test import RangeTest, range_test

__all__ = [
    "BatchVariance",
    "CriticalBatchSize",
    "Finding",
    "GradientCheck",
    "GradientNoise",
    "Health",
    "LeafCheck",
    "RangeTest",
    "Sharpness",
    "Unbiasedness",
    "batch_variance",
    "check_gradient",
    "check_unbiasedness",
    "critical_batch_size",
    "gradient_noise",
    "health",
    "range_test",
    "sharpness",
]
