"""The critical batch size (McCandlish et al., 2018), from a sweep over batch sizes."""

import dataclasses
import math

import numpy as np
from numpy.typing import ArrayLike

from jaxsgd.diagnostics.report import Columns, Report
from jaxsgd.results.result import Result
from jaxsgd.results.scores import shared_seeds

_RESAMPLES = 200
_REACH = 100.0  # The knee is sought this far beyond the sizes tried, on either side.
_KNEES = 801
_COARSE = 0.25  # A gap between records that is this share of the steps to the target.


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class CriticalBatchSize(Report):
    """The fit of steps = `min_steps` · (1 + `knee` / batch size).

    Attributes:
        value: The critical batch size: `knee` if it lies among the sizes that reached the target,
            else NaN.
        interval: A confidence interval for it. An end that the data leave open is 0 or infinity.
        knee: The fitted knee, even if it is an extrapolation. `predict` draws the curve.
        min_steps: The fitted steps at an infinite batch size.
        batch_sizes: The sizes tried, in increasing order.
        steps: The mean steps to the target of each size's best configuration.
        censored: Where no configuration got there on every seed. `steps` is then a lower bound.
        configs: The index of each size's best configuration.
        seed_steps: That configuration's steps for each seed, which are infinite for "never".
        caveats: What makes the estimate less trustworthy than its interval says.
    """

    metric: str
    target: float
    value: float
    interval: tuple[float, float]
    confidence: float
    knee: float
    min_steps: float
    batch_sizes: np.ndarray
    steps: np.ndarray
    censored: np.ndarray
    configs: np.ndarray
    seed_steps: np.ndarray
    caveats: tuple[str, ...]

    def predict(self, batch_size: ArrayLike) -> np.ndarray:
        """The steps to the target that the fit expects at these batch sizes."""
        return self.min_steps * (1 + self.knee / np.asarray(batch_size, float))

    def _summary(self) -> str:
        sizes = self.batch_sizes[~self.censored]
        if self.knee > sizes[-1]:
            verdict = f"above {sizes[-1]}, where steps are still falling. Try larger batches"
        elif self.knee < sizes[0]:
            verdict = f"below {sizes[0]}, where steps have levelled off. Try smaller batches"
        else:
            verdict = f"{self.value:.3g}"
        low, high = self.interval
        headline = (
            f"Critical batch size for {self.metric} = {self.target:g}: {verdict} "
            f"({self.confidence:.0%} interval {low:.3g} to {high:.3g})."
        )
        return "\n".join([headline, *self.caveats])

    def _columns(self) -> Columns:
        return {
            "batch_size": self.batch_sizes,
            "config": self.configs,
            "steps": self.steps,
            "censored": self.censored,
            "fit": self.predict(self.batch_sizes),
        }


def critical_batch_size(
    result: Result, metric: str, target: float, *, mode: str | None = None, confidence: float = 0.95
) -> CriticalBatchSize:
    """Find the batch size above which larger batches stop saving steps.

    Each batch size is represented by its fastest configuration, so sweep the learning rate too. A
    size that never reached the target enters the fit as a lower bound. The interval covers both
    the scatter about the curve (a profile F-test) and the choice of seeds (a bootstrap).

    Args:
        result: A sweep with `batch_size` as an axis. Record often: steps are read off the records.
        metric: A recorded scalar, such as `"val_loss"`.
        target: The value of it to reach.
        mode: `"min"` or `"max"`, if the metric's name does not say.
        confidence: The level of the interval.

    >>> import jaxsgd as sg
    >>> exact = sg.Problem(lambda key: 1.0, lambda x, _: x**2, lambda key, step, batch_size: 0)
    >>> space = sg.grid(sg.sgd, learning_rate=0.1, batch_size=[1, 2, 4])
    >>> result = sg.sweep(exact, space, seeds=1, steps=20, record_every=1)
    >>> report = critical_batch_size(result, "train_loss", 0.01)
    >>> report.steps.tolist(), report.value, report.interval[0]
    ([12.0, 12.0, 12.0], nan, 0.0)
    """
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, such as 0.95; got {confidence}.")
    runs = result.steps_to(metric, target, mode=mode)
    result._table.require_one_condition("critical_batch_size", apart_from=["batch_size"])
    if "batch_size" in runs.coords:  # As a condition, a full batch is `None`.
        known = result._table.join(lambda x: np.full(len(x.ids), x.batch_size or np.nan))
        runs = runs.assign_coords(batch_size=("config", known))
    else:
        raise ValueError(
            "the sweep has no batch sizes. Add an axis such as batch_size=[4, 16, 64]."
        )
    if (shared := shared_seeds(np.where(np.isinf(runs), 0, runs))).any():
        runs = runs[:, shared]
    runs = runs[runs.notnull().all("seed")]
    if (runs == 0).any():
        raise ValueError(f"some runs start with {metric} at {target:g}. Choose a harder target.")
    sizes = np.unique(runs.batch_size).astype(int)
    members = runs.batch_size.values == sizes[:, None]
    # A run that is merely slow needs more steps than it had. One that diverged tells nothing.
    slow = result.status.sel(config=runs.config, seed=runs.seed).values == "ok"
    bounds = np.where(np.isinf(runs.values) & slow, runs.steps.values[:, None], runs.values)
    rows, steps, censored = _fastest(runs.values, bounds, members)
    if (~censored).sum() < 3:
        raise ValueError(
            f"the batch sizes that reached {metric} = {target:g} on every seed are "
            f"{sizes[~censored].tolist()}, of {sizes.tolist()}; the fit needs three. Try more "
            "sizes, more steps or an easier target."
        )

    knees = np.geomspace(sizes[0] / _REACH, sizes[-1] * _REACH, _KNEES)
    errors, min_steps = _profile(knees, sizes, steps, censored)
    best = int(errors.argmin())
    plausible = [*np.flatnonzero(errors <= errors[best] * _slack(confidence, (~censored).sum()))]
    resampled = []
    for seeds in np.random.default_rng(0).choice(runs.shape[1], (_RESAMPLES, runs.shape[1])):
        _, *sample = _fastest(runs.values[:, seeds], bounds[:, seeds], members)
        resampled.append(_profile(knees, sizes, *sample)[0].argmin())
    plausible += [*np.quantile(resampled, [(1 - confidence) / 2, (1 + confidence) / 2])]
    ends = np.concatenate([[0, 0], knees[1:-1], [np.inf, np.inf]])  # Rounded outwards by a step.
    knee, reached, configs = float(knees[best]), sizes[~censored], runs.config.values[rows]
    return CriticalBatchSize(
        metric=metric,
        target=float(target),
        value=knee if reached[0] <= knee <= reached[-1] else math.nan,
        interval=(float(ends[int(min(plausible))]), float(ends[math.ceil(max(plausible)) + 2])),
        confidence=confidence,
        knee=knee,
        min_steps=float(min_steps[best]),
        batch_sizes=sizes,
        steps=steps,
        censored=censored,
        configs=configs,
        seed_steps=runs.values[rows],
        caveats=_caveats(result, configs[~censored], reached, steps[~censored]),
    )


def _fastest(
    steps: np.ndarray, bounds: np.ndarray, members: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each size: the row of its best configuration, its steps, and whether that is a bound."""
    means = np.where(members, steps.mean(axis=1), np.inf)
    censored = np.isinf(means.min(axis=1))
    means[censored] = np.where(members, bounds.mean(axis=1), np.inf)[censored]
    least = means.min(axis=1)
    rows = (members & (means == least[:, None])).argmax(axis=1)
    return rows, np.where(np.isinf(least), 1.0, least), censored


def _profile(
    knees: np.ndarray, sizes: np.ndarray, steps: np.ndarray, censored: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each knee, the least squared error in log steps, and the `min_steps` that attains it.

    A lower bound counts only while the curve passes beneath it.
    """
    levels = np.log(steps) - np.log1p(knees[:, None] / sizes)
    counted = np.broadcast_to(~censored, levels.shape)
    for _ in range(censored.sum() + 2):  # After the first, each round can only drop bounds.
        level = levels.mean(axis=1, where=counted, keepdims=True)
        counted = ~censored | (levels > level)
    return np.square(levels - level).sum(axis=1, where=counted), np.exp(level[:, 0])


def _slack(confidence: float, points: int) -> float:
    """The factor by which an F-test lets the squared error exceed its minimum."""
    from scipy import special

    return 1 + special.fdtri(1, points - 2, confidence) / (points - 2)


def _caveats(
    result: Result, configs: np.ndarray, sizes: np.ndarray, steps: np.ndarray
) -> tuple[str, ...]:
    coarse, untuned = [], []
    for config, size, count in zip(configs.tolist(), sizes.tolist(), steps, strict=True):
        history = result.sel(config=config).history
        if history.step[1] > max(1, _COARSE * count):
            coarse.append(size)
        if isinstance(rate := result.hyperparams(config).get("learning_rate"), float):
            alike = {name: history[name].item() for name in ("optimizer", "batch_size")}
            rivals = result.sel(**alike).status
            if rate in (rivals.learning_rate.values.min(), rivals.learning_rate.values.max()):
                untuned.append(size)
    found = {
        "the records are too far apart to count the steps. Lower record_every": coarse,
        "the best learning rate is at an end of those tried. Widen the grid": untuned,
    }
    return tuple(f"At batch sizes {where}, {what}." for what, where in found.items() if where)
