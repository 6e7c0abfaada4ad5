"""Which way is better, for a metric known by its name."""

import re
from collections.abc import Collection

_WORDS = {
    "min": "loss error err mse rmse mae nll perplexity entropy regret distance gap norm risk",
    "max": "accuracy acc auc auroc f1 precision recall r2 reward likelihood iou",
}


def direction(metric: str, mode: str | None = None) -> int:
    """Return 1 if `metric` is minimized and -1 if it is maximized.

    >>> direction("val_loss"), direction("test_accuracy"), direction("val_score", "max")
    (1, -1, -1)
    """
    if mode is None:
        words = set(re.split(r"[\W_]+", metric.lower()))
        modes = [mode for mode, known in _WORDS.items() if words & set(known.split())]
        if len(modes) != 1 or words & {"neg", "negative"}:
            raise ValueError(
                f"the name {metric!r} does not say whether lower or higher is better. Pass "
                'mode="min" or mode="max".'
            )
        (mode,) = modes
    if mode not in _WORDS:
        raise ValueError(f'mode must be "min" or "max", got {mode!r}.')
    return 1 if mode == "min" else -1


def require_metric(metric: str, recorded: Collection[str]) -> None:
    """Refuse a metric that is not among the `recorded` scalars."""
    if metric not in recorded:
        raise ValueError(
            f"no scalar metric {metric!r} is recorded; choose from {sorted(recorded)}. Evaluation "
            "metrics are named <set>_<metric> and need eval_data."
        )
