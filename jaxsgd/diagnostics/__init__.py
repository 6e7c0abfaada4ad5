"""Measure the theory of SGD on a problem, and say why a run failed."""

from jaxsgd.diagnostics.batch_size import CriticalBatchSize, critical_batch_size
from jaxsgd.diagnostics.curvature import Sharpness, sharpness
from jaxsgd.diagnostics.health import Finding, Health, health
from jaxsgd.diagnostics.range_test import RangeTest, range_test

__all__ = [
    "CriticalBatchSize",
    "Finding",
    "Health",
    "RangeTest",
    "Sharpness",
    "critical_batch_size",
    "health",
    "range_test",
    "sharpness",
]
