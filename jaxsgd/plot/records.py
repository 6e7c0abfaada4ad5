"""Read one run, several runs or a sweep as the same kind of thing."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxsgd.core.display import show_hyperparams
from jaxsgd.results.result import Result
from jaxsgd.results.scores import paired, seed_mean
from jaxsgd.training.metrics import direction
from jaxsgd.training.run import Run

Runs = Run | Mapping[str, Run] | Result


class Records(NamedTuple):
    """Runs that share their steps: `values` is over (config, seed, step, ...)."""

    steps: np.ndarray
    values: np.ndarray
    diverged: np.ndarray
    batch_size: float


class Series(NamedTuple):
    """An optimizer: its chosen configuration, all of them if asked for, and words about them."""

    name: str
    chosen: Records
    every: list[Records]
    notes: list[str]

    @property
    def label(self) -> str:
        return "\n".join([self.name, *self.notes])


def read(
    runs: Runs,
    name: str,
    *,
    by: str,
    mode: str | None = None,
    every: bool = False,
    scalar: bool = True,
) -> list[Series]:
    """The record `name` of each optimizer. Of a sweep, the configuration best at `by` is chosen."""
    if isinstance(runs, Result):
        sample = runs.sel(config=int(runs.configs[0])).history
        _require_record(name, sample)
        _require_scalar(name, sample[name].shape[3:] if scalar else ())
        costs = np.zeros((len(runs.configs), 1))
        if len(runs.configs) > len(runs.optimizers):  # Otherwise `by` needs no direction.
            costs = paired(runs.scores(by, mode=mode).values * direction(by, mode))
        return [_tuned(runs, x, name, costs, every) for x in runs.optimizers]
    named = {"run": runs} if isinstance(runs, Run) else runs
    if not (isinstance(named, Mapping) and named):
        got = "an empty dict" if isinstance(named, Mapping) else f"a {type(runs).__name__}"
        raise TypeError(f"got {got}. Pass a sweep's Result, a Run, or a dict of named Runs.")
    return [_single(str(label), run, name, scalar) for label, run in named.items()]


def show_diverged(diverged: np.ndarray) -> list[str]:
    if not diverged.any():
        return []
    return [
        f"{diverged.sum():,} of {diverged.size:,} runs diverged"
        if diverged.size > 1
        else "diverged"
    ]


def _single(label: str, run: Run, name: str, scalar: bool) -> Series:
    if not isinstance(run, Run):
        raise TypeError(f"{label!r} is a {type(run).__name__}. Pass the Run that train returned.")
    _require_record(name, run.history)
    steps, diverged = np.asarray(run.history["step"]), np.asarray(run.diverged).reshape(1, -1)
    values = np.asarray(run.history[name])  # A Run from `vmap` has leading axes, read as seeds.
    values = values.reshape(*diverged.shape, *values.shape[run.diverged.ndim :])
    _require_scalar(name, values.shape[3:] if scalar else ())
    size = run.settings.batch_size or np.nan
    records = Records(steps.reshape(diverged.size, -1)[0], values, diverged, size)
    return Series(label, records, [], show_diverged(diverged))


def _tuned(result: Result, optimizer: str, name: str, costs: np.ndarray, every: bool) -> Series:
    """Unless `every` is asked for, only the records of the best configuration are copied."""
    status = result.status
    own = np.flatnonzero(status.optimizer.values == optimizer)
    costs = costs[own]
    # As `Result.best`; but if nothing finished well, the configuration that failed least.
    best = int(result.configs[own[np.lexsort((seed_mean(costs), np.isinf(costs).sum(axis=1)))[0]]])
    varied = {k: x for k, x in result.hyperparams(best).items() if _varies(status[k].values[own])}
    notes = [show_hyperparams(varied)] if varied else []
    notes += show_diverged((status.values == "diverged")[own])
    (chosen,) = _by_batch_size(result.sel(config=best), name)
    groups = _by_batch_size(result.sel(optimizer=optimizer), name) if every else []
    return Series(optimizer, chosen, groups, notes)


def _by_batch_size(result: Result, name: str) -> list[Records]:
    history, diverged = result.history, result.status.values == "diverged"
    sizes = np.asarray(history.coords.get("batch_size", np.full(len(diverged), np.nan)), float)
    values, is_missing = history[name].values, np.isnan(history["train_loss"].values)

    def gather(rows: np.ndarray) -> Records:
        # Other batch sizes leave NaN at their own steps, where these runs took no record.
        taken = ~is_missing[rows].all(axis=(0, 1))
        taken[0] = True
        steps = history.step.values[taken]
        return Records(steps, values[rows][:, :, taken], diverged[rows], sizes[rows][0])

    codes = np.unique(sizes, return_inverse=True)[1]
    return [gather(codes == code) for code in np.unique(codes)]


def _varies(column: np.ndarray) -> bool:
    return bool((column != column[:1]).any() and (column == column).any())


def _require_record(name: str, history: Mapping[Any, object]) -> None:
    if name not in history:
        advice = "Evaluation metrics are named <set>_<metric> and need eval_data"
        if name == "path":
            advice = "Train or sweep with probes=[jaxsgd.probes.path]"
        known = sorted(set(history) - {"step"})
        raise ValueError(f"{name!r} was not recorded; the records are {known}. {advice}.")


def _require_scalar(name: str, shape: tuple[int, ...]) -> None:
    if shape:
        raise ValueError(
            f"each record of {name!r} is an array of shape {shape}, and a curve needs a scalar. "
            "Record a summary of it; draw a path with plot.contours."
        )
