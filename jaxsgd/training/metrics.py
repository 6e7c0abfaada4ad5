"""Which way is better, for a metric known by its name."""

import math
import re
from collections.abc import Collection

import jax.numpy as jnp
from jax.typing import DTypeLike

_SIGNS = {"min": 1, "max": -1}
_WORDS = {
    "min": "loss error err mse rmse mae mape nll perplexity ppl regret wer cer",
    "max": "accuracy acc auc auroc auprc f1 precision recall r2 reward return likelihood iou dice",
}
# These are minimized too, but may only qualify another word, as in `acc_norm`.
_WEAK = {"norm", "gap", "risk", "distance"}
_REVERSING = {"neg", "negative", "minus", "inv", "inverse"}
# The longer names of some metrics, and what may follow a name without changing its direction.
_SUFFIXES = re.compile(
    r"(?:(?<=error)_rate|(?:(?<=f1)|(?<=r2)|(?<=auc)|(?<=accuracy)|(?<=dice))_score)?"
    r"(?:_(?:macro|micro|at|top\d*|\d+))*$"
)


def direction(metric: str, mode: str | None = None) -> int:
    """Return 1 if `metric` is minimized and -1 if it is maximized.

    Only the last word of the name decides, since those before it may be the name of a set.

    >>> direction("val_loss"), direction("high_risk_dice"), direction("val_score", "max")
    (1, -1, -1)
    """
    if mode is None:
        name = re.sub(r"[\W_]+", "_", re.sub(r"(?<=norm)\..*", "", metric.lower()))  # Per leaf.
        *before, last = _SUFFIXES.sub("", name.replace("cross_entropy", "loss")).split("_")
        mode = next((mode for mode, words in _WORDS.items() if last in words.split()), None)
        if last in _WEAK and set(before).isdisjoint(_WORDS["max"].split()):
            mode = "min"
        if mode is None or _REVERSING.intersection(before):
            raise ValueError(
                f"the name {metric!r} does not say whether lower or higher is better. Pass "
                'mode="min" or mode="max".'
            )
    if mode not in _SIGNS:
        raise ValueError(f'mode must be "min" or "max", got {mode!r}.')
    return _SIGNS[mode]


def reaching(target: float, dtype: DTypeLike) -> float:
    """The highest cost that counts as `target`: a mean that should equal it may be rounded off."""
    is_rounded = jnp.issubdtype(dtype, jnp.floating) and math.isfinite(target)
    return target + 2 * float(jnp.finfo(dtype).eps) * abs(target) if is_rounded else target


def require_metric(metric: str, recorded: Collection[str], where: str = "") -> None:
    """Refuse a metric that is not among the `recorded` scalars."""
    if not isinstance(metric, str):
        raise TypeError(
            f"a metric is one name here, got {metric!r}. Only compare takes one for each problem; "
            "for the rest, choose a problem with sel."
        )
    if metric not in recorded:
        raise ValueError(
            f"no scalar metric {metric!r} is recorded{where}; choose from {sorted(recorded)}. "
            "Evaluation metrics are named <set>_<metric> and need eval_data."
        )
