"""Figures of runs, sweeps and reports.

Each function draws what it is given and trains nothing. It takes an optional `ax`, returns
matplotlib objects and changes no global style. Matplotlib is imported by the first call.
"""

from jaxsgd.plot.comparisons import comparison, profile
from jaxsgd.plot.heatmaps import heatmap
from jaxsgd.plot.history import curves
from jaxsgd.plot.hours import (
    study_hours_data,
    study_hours_fit,
    study_hours_losses,
    study_hours_stability,
    study_hours_surface,
)
from jaxsgd.plot.landscape import animate, contours, surface
from jaxsgd.plot.palette import Style, styles
from jaxsgd.plot.reports import batch_variance, critical_batch_size, health, range_test, schedules
from jaxsgd.plot.searches import budget_curve, importance
from jaxsgd.plot.tuning import optimum, sensitivity

__all__ = [
    "Style",
    "animate",
    "batch_variance",
    "budget_curve",
    "comparison",
    "contours",
    "critical_batch_size",
    "curves",
    "health",
    "heatmap",
    "importance",
    "optimum",
    "profile",
    "range_test",
    "schedules",
    "sensitivity",
    "study_hours_data",
    "study_hours_fit",
    "study_hours_losses",
    "study_hours_stability",
    "study_hours_surface",
    "styles",
    "surface",
]
