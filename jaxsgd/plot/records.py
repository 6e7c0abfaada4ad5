"""Read one run, several runs or a sweep as the same kind of thing."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from jaxsgd.core.display import show_hyperparams
from jaxsgd.plot.facets import Names, Part, as_names, parts_of
from jaxsgd.results.result import Result
from jaxsgd.results.scores import DIVERGED, Criterion, paired, seed_mean
from jaxsgd.storage.table import GroupRuns
from jaxsgd.training.metrics import direction, require_metric
from jaxsgd.training.run import Run
from jaxsgd.training.settings import Settings

Runs = Run | Mapping[str, Run] | Result


class Records(NamedTuple):
    """Runs that share their steps: `values` is over (config, seed, step, ...).

    Attributes:
        flops: The mean operations of one of their steps, or 0 if that is unknown.
    """

    steps: np.ndarray
    values: np.ndarray
    diverged: np.ndarray
    settings: Settings
    flops: float


class Series(NamedTuple):
    """A line's chosen configuration, all of them if asked for, and words about them."""

    chosen: Records
    every: list[Records]
    notes: list[str]


class Reader:
    """Reads the records of each line. Of a sweep, the configuration best at `by` is chosen."""

    def __init__(self, runs: Runs, by: str, mode: str | None = None) -> None:
        self._by, self._mode, self._table = by, mode, None
        self._keys: list[np.ndarray] = []
        if isinstance(runs, Result):
            self._table = runs._table
            return
        named = {"run": runs} if isinstance(runs, Run) else runs
        if not (isinstance(named, Mapping) and named):
            got = "an empty dict" if isinstance(named, Mapping) else f"a {type(runs).__name__}"
            raise TypeError(f"got {got}. Pass a sweep's Result, a Run, or a dict of named Runs.")
        for label, run in named.items():
            if not isinstance(run, Run):
                raise TypeError(
                    f"{label!r} is a {type(run).__name__}. Pass the Run that train returned."
                )
        self._runs = [Part({"optimizer": str(label)}, run) for label, run in named.items()]

    def parts(self, hue: Names = None, panels: Names = None) -> tuple[list[Part], list[str]]:
        """The runs of each line, and the columns that its hue shows."""
        if self._table is not None:
            return parts_of(self._table, hue, panels)
        if unknown := {*as_names(hue), *as_names(panels)} - {"optimizer", "metric"}:
            raise ValueError(
                f'runs from train have no {unknown.pop()!r}. Split them by "metric", or by '
                '"optimizer", which is their name.'
            )
        return self._runs, as_names(hue) or ["metric" if panels == "optimizer" else "optimizer"]

    def require(self, name: str, *, scalar: bool = True) -> None:
        """Refuse a record that a run or the whole sweep lacks."""
        if self._table is not None:
            leaves = (leaf for x in self._table.groups for leaf in x.record.leaves)
            _require_record(name, {leaf.path[0]: leaf.shape for leaf in leaves}, scalar)
            return
        for _, run in self._runs:
            shapes = {key: x.shape[run.diverged.ndim + 1 :] for key, x in run.history.items()}
            _require_record(name, shapes, scalar)

    def read(self, runs: Run | np.ndarray, name: str, *, every: bool = False) -> Series | None:
        """The record `name` of a part's runs, unless they are of a problem that lacks it."""
        if isinstance(runs, Run):
            return _single(runs, name)
        assert self._table is not None
        table, best = self._table, int(self._table.configs[self._best(runs)])
        group_runs, row = table.find(best)
        if name not in group_runs.metrics():
            return None
        group_runs.require_history(name, "it has no curve")
        hyperparams = table.hyperparams(best).items()
        varied = {k: x for k, x in hyperparams if _varies(table.columns[k][runs])}
        notes = [show_hyperparams(varied)] if varied else []
        notes += show_diverged(table.join(GroupRuns.status_codes)[runs] == DIVERGED)
        groups = table.part(runs).groups if every else []
        chosen = _records(group_runs, name, slice(row, row + 1))
        return Series(chosen, [_records(x, name, slice(None)) for x in groups], notes)

    def _best(self, places: np.ndarray) -> int:
        """As `Result.best`; but if nothing finished well, the configuration that failed least."""
        assert self._table is not None
        table = self._table
        if len(places) == 1:  # Then `by` needs no direction.
            return int(places[0])
        if not self._keys:
            require_metric(self._by, table.metrics)
            costs = table.join(Criterion(self._by, direction(self._by, self._mode)).costs)
            means = table.within_conditions(lambda x: seed_mean(paired(x)), costs)
            self._keys = [means, np.isinf(costs).sum(axis=1)]
        if self._by not in table.find(table.configs[places[0]])[0].metrics():
            raise ValueError(
                f"some problems have no {self._by} to be tuned on. Name another as by."
            )
        return int(places[np.lexsort([key[places] for key in self._keys])[0]])


def show_diverged(diverged: np.ndarray) -> list[str]:
    if not diverged.any():
        return []
    return [
        f"{diverged.sum():,} of {diverged.size:,} runs diverged"
        if diverged.size > 1
        else "diverged"
    ]


def _single(run: Run, name: str) -> Series:
    steps, diverged = np.asarray(run.history["step"]), np.asarray(run.diverged).reshape(1, -1)
    values = np.asarray(run.history[name])  # A Run from `vmap` has leading axes, read as seeds.
    values = values.reshape(*diverged.shape, *values.shape[run.diverged.ndim :])
    steps, flops = steps.reshape(diverged.size, -1)[0], float(np.mean(run.flops))
    return Series(
        Records(steps, values, diverged, run.settings, flops), [], show_diverged(diverged)
    )


def _records(group_runs: GroupRuns, name: str, rows: slice) -> Records:
    reached, diverged = group_runs.reached[rows], group_runs.status_codes()[rows] == DIVERGED
    taken, sound = max(1, group_runs.taken(reached.max())), (reached >= 0) & ~diverged
    flops = group_runs.flops()[rows]
    return Records(
        group_runs.records[:taken].astype(np.int64),
        group_runs.metrics()[name][rows, :, :taken],
        diverged,
        group_runs.settings,
        float(flops[sound].mean() if sound.any() else flops.max()),
    )


def _varies(column: np.ndarray) -> bool:
    return bool((column != column[:1]).any() and (column == column).any())


def _require_record(name: str, shapes: Mapping[str, Collection[int]], scalar: bool) -> None:
    if name not in shapes:
        advice = "Evaluation metrics are named <set>_<metric> and need eval_data"
        if name == "path":
            advice = "Train or sweep with probes=[jaxsgd.probes.path]"
        known = sorted(set(shapes) - {"step"})
        raise ValueError(f"{name!r} was not recorded; the records are {known}. {advice}.")
    if scalar and shapes[name]:
        raise ValueError(
            f"each record of {name!r} is an array of shape {shapes[name]}, and a curve needs a "
            "scalar. Record a summary of it; draw a path with plot.contours."
        )
