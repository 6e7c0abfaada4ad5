"""Ready-made problems: models over your own arrays, and small problems with known answers."""

from jaxsgd.problems.hours import study_hours, study_hours_data
from jaxsgd.problems.preparation import Scaler
from jaxsgd.problems.quadratics import finite_sum, quadratic
from jaxsgd.problems.supervised import (
    Supervised,
    linear_regression,
    logistic_regression,
    mlp_classifier,
)
from jaxsgd.problems.tasks import Task, suite

__all__ = [
    "Scaler",
    "Supervised",
    "Task",
    "finite_sum",
    "linear_regression",
    "logistic_regression",
    "mlp_classifier",
    "quadratic",
    "study_hours",
    "study_hours_data",
    "suite",
]
