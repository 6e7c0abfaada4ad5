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

__all__ = [
    "Scaler",
    "Supervised",
    "finite_sum",
    "linear_regression",
    "logistic_regression",
    "mlp_classifier",
    "quadratic",
    "study_hours",
    "study_hours_data",
]
