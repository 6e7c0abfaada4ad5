"""The result of a sweep: labelled views of its table."""

import dataclasses
import functools
import os
import pathlib
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsgd.core.display import html_page
from jaxsgd.core.trees import PyTree
from jaxsgd.results import compare, labels, pivots
from jaxsgd.results.comparison import Comparison
from jaxsgd.results.intervals import deviation
from jaxsgd.results.runs import model_in_classes, run_of, to_jax
from jaxsgd.results.scores import DIVERGED, OK, Criterion, lowest, paired, seed_mean, shared_seeds
from jaxsgd.storage.table import STATUSES, GroupRuns, RunTable
from jaxsgd.storage.writer import save
from jaxsgd.training.metrics import direction, require_metric
from jaxsgd.training.problem import Problem
from jaxsgd.training.run import Run

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_HTML_ROWS = 20


@dataclasses.dataclass(frozen=True)
class Winner:
    """What `Result.best` returns.

    Attributes:
        config: The id of the best configuration.
        optimizer: The name of its space.
        hyperparams: The values that it was given.
        score: Its mean over seeds.
    """

    config: int
    optimizer: str
    hyperparams: dict[str, Any]
    score: float


class Result:
    """What `sweep` and `load` return.

    Attributes:
        configs: The id of each configuration. It stays the same in a selection and in a store.
        seeds: The value of each seed.
    """

    def __init__(self, run_table: RunTable, like: Problem | None = None) -> None:
        self._run_table, self._like = run_table, like
        self._table = labels.ConfigTable(run_table)
        self.configs, self.seeds = self._table.configs, run_table.seeds

    @property
    def optimizers(self) -> list[str]:
        """The names of the spaces, in order."""
        return list(dict.fromkeys(group_runs.space for group_runs in self._run_table.groups))

    @property
    def metrics(self) -> list[str]:
        """The names of the scalar records."""
        found = (
            item for group_runs in self._run_table.groups for item in group_runs.metrics().items()
        )
        return list(dict.fromkeys(name for name, values in found if values.ndim == 3))

    @functools.cached_property
    def history(self) -> "xr.Dataset":
        """The records, over `(config, seed, step)`.

        `optimizer`, each hyperparameter, `batch_size` and `steps` (the run's length) are
        coordinates on `config`. NaN stands where a run took no record: after it was pruned, or at
        the steps of configurations with another batch size.
        """
        return self._table.history()

    @functools.cached_property
    def status(self) -> "xr.DataArray":
        """`"ok"`, `"diverged"`, `"pruned"` or `"pending"`, over `(config, seed)`."""
        return self._table.label(STATUSES[self._table.join(GroupRuns.status_codes)], "status")

    @property
    def stopped_at(self) -> "xr.DataArray":
        """The step at which `stop` ended each run; NaN if it did not."""

        def steps(group_runs: GroupRuns) -> np.ndarray:
            if (at := group_runs.ends()["stopped_at"]) is None:
                return np.full(group_runs.reached.shape, np.nan)
            return np.where((at >= 0) & (group_runs.reached >= 0), at, np.nan)

        return self._table.label(self._table.join(steps), "stopped_at")

    def hyperparams(self, config: int) -> dict[str, Any]:
        """The values that a configuration was given."""
        group_runs, row = self._table.find(config)
        return group_runs.points.at(row)

    def run(self, config: int, seed: int) -> Run:
        """One run as `train` would return it, for `resume`, `health`, the plots and `predict`.

        A pruned or unfinished run is given as far as it got. It remembers the hyperparameters that
        the sweep gave the problem, and `resume` binds those that are not bound already. After
        `keep_params=False` it has its records, and `None` for its parameters.

        Args:
            config: The configuration's id.
            seed: The seed's value.
        """
        group_runs, row, column = self._find(config, seed)
        if group_runs.reached[row, column] < 0:
            raise ValueError("that run is pending and has no records. Finish the sweep first.")
        run = run_of(group_runs, group_runs.checkpoint(np.array([row]), np.array([column])), seed)
        if self._like is None or run.params is None:
            return run
        restore = functools.partial(model_in_classes, self._like, group_runs, row)
        best = run.best and run.best._replace(**restore(run.best._asdict()))
        return dataclasses.replace(run, best=best, **restore(vars(run)))

    def params(self, config: int, seed: int, *, best: bool = False) -> PyTree:
        """A run's final parameters, or with `best` those that `keep_best` chose.

        Args:
            config: The configuration's id.
            seed: The seed's value.
        """
        return self._model("params", config, seed, best)

    def state(self, config: int, seed: int, *, best: bool = False) -> PyTree:
        """The model state that goes with `params`."""
        return self._model("state", config, seed, best)

    def scores(self, metric: str, *, mode: str | None = None, at: str = "last") -> "xr.DataArray":
        """Each run's score, over `(config, seed)`.

        A run that diverged, or whose metric is NaN, has the worst score there is: an infinity,
        which no mean drops. A pruned or pending run has NaN.

        Args:
            mode: `"min"` or `"max"`, if the metric's name does not say.
            at: Score the `"last"` record, or the `"best"` one.
        """
        criterion = self._criterion(metric, mode, at)
        return self._table.label(criterion.sign * self._table.join(criterion.costs), metric)

    def best(self, metric: str, *, mode: str | None = None, at: str = "last") -> Winner:
        """The configuration with the best mean score, among those that never diverged.

        While runs are pending, every mean is over the seeds that all of them have finished.
        """
        criterion = self._criterion(metric, mode, at)
        costs = self._mean_costs(criterion)
        if (place := lowest(costs)) is None:
            raise self._table.nothing_finished(metric)
        config = int(self.configs[place])
        group_runs, row = self._table.find(config)
        return Winner(
            config,
            group_runs.space,
            group_runs.points.at(row),
            criterion.sign * float(costs[place]),
        )

    def compare(
        self,
        metric: str,
        *,
        report: str | None = None,
        level: float = 0.95,
        mode: str | None = None,
        report_mode: str | None = None,
        at: str = "last",
    ) -> Comparison:
        """Tune each optimizer on `metric`, and say whether one of them is better than the rest.

        Seeds are paired. The intervals allow for the number of optimizers and for the luck of
        tuning, so a larger grid does not buy a win.

        Args:
            report: The metric to compare the tuned optimizers on, if it is not `metric`.
            level: The confidence with which the intervals of all the gaps hold together.
            mode, report_mode: `"min"` or `"max"`, if the metric's name does not say.
            at: Score the `"last"` record, or the one at which `metric` was `"best"`.
        """
        tuning = reported = self._criterion(metric, mode, at)
        if report not in (None, metric):
            reported = self._criterion(str(report), report_mode, at)._replace(judge=tuning)
        elif report_mode is not None:
            raise ValueError("report_mode is for a report that differs from the metric. Use mode.")
        return compare.compare(self._table, tuning, reported, level)

    def pivot(
        self,
        metric: str,
        rows: str | None = None,
        columns: str | None = None,
        *,
        tune: bool = False,
        mode: str | None = None,
        at: str = "last",
    ) -> "xr.DataArray":
        """The mean score over seeds, on two sorted axes.

        A cell with a diverged seed is the worst infinity. One that is empty or unfinished is NaN.

        Args:
            rows, columns: Hyperparameters, or `"optimizer"`. Not needed if exactly two vary.
            tune: If further axes vary, give the best of each cell instead of an error.
        """
        criterion = self._criterion(metric, mode, at)
        costs = pivots.pivot(self._table, self._mean_costs(criterion), rows, columns, tune)
        return (criterion.sign * costs).rename(metric)

    def summary(self, metric: str | None = None, *, mode: str | None = None) -> "pd.DataFrame":
        """A row for each configuration: its values, its runs by status, and its last records.

        Each metric is a mean over all seeds, with its standard deviation. One diverged seed makes
        that mean the worst there is. Given a `metric`, the rows are ranked by it, best first.
        """
        ranking = None if metric is None else self._criterion(metric, mode)
        codes, columns = self._table.join(GroupRuns.status_codes), {}
        for code, status in enumerate(STATUSES.tolist()):
            if code in (OK, DIVERGED) or (codes == code).any():
                columns[status] = (codes == code).sum(axis=1)
        for name in self.metrics:
            sign = ranking.sign if ranking and name == metric else _known_direction(name)
            costs = paired(self._table.join(Criterion(name, sign or 1).costs))
            means = seed_mean(costs)
            # With no direction there is no worst value.
            columns[name] = sign * means if sign else np.where(np.isinf(means), np.nan, means)
            if len(self.seeds) > 1:
                columns[f"{name}_std"] = deviation(costs)
        frame = self._table.frame(columns)
        if ranking is None:
            return frame
        means = ranking.sign * columns[ranking.metric]
        # Finished configurations, then unfinished ones, then those that failed.
        return frame.iloc[np.lexsort((means, columns["diverged"], np.isinf(means)))]

    def steps_to(self, metric: str, target: float, *, mode: str | None = None) -> "xr.DataArray":
        """The first recorded step at which a run is as good as `target`, over `(config, seed)`.

        "Never" is infinity, which no mean drops. A run that diverged never reached the target,
        whatever it passed on the way. A pending run has NaN.
        """
        criterion = self._criterion(metric, mode)
        if not np.isfinite(target):
            raise ValueError(f"target must be a finite number, got {target}.")
        steps = self._table.join(lambda group_runs: criterion.first_step(group_runs, float(target)))
        return self._table.label(steps, f"steps_to_{metric}")

    def steps_summary(
        self, metric: str, target: float, *, mode: str | None = None
    ) -> "pd.DataFrame":
        """For each configuration, the share of seeds that `reached` the target, and `median_steps`.

        The median counts every seed, so it is infinite unless more than half of them got there.
        The rows are ranked by it.
        """
        steps = self.steps_to(metric, target, mode=mode).values
        if (seeds := shared_seeds(np.where(np.isinf(steps), 0, steps))).any():
            steps = steps[:, seeds]
        columns = {"reached": np.isfinite(steps).mean(axis=1), "median_steps": np.median(steps, 1)}
        order = np.lexsort((-columns["reached"], columns["median_steps"]))
        return self._table.frame(columns).iloc[order]

    def sel(self, **coordinates: Any) -> "Result":
        """The part with the given `optimizer`, hyperparameters, `config` or `seed`.

        Each is a value, a list of values, or a slice that includes both ends. A float matches up
        to rounding.
        """
        return Result(self._table.select(coordinates), self._like)

    def save(self, store: str | os.PathLike[str]) -> None:
        """Write to a new store, for `load` to read or a `sweep` to extend."""
        save(pathlib.Path(store).expanduser(), self._run_table)

    def __repr__(self) -> str:
        return "\n".join(self._headlines())

    def _repr_html_(self) -> str:
        metric = "val_loss" if "val_loss" in self.metrics else "train_loss"
        table = self.summary(metric).head(_HTML_ROWS)
        return html_page(self._headlines(), table, [f"The best {len(table)} by {metric}."])

    def _headlines(self) -> list[str]:
        lines = [
            f"Result: {len(self.configs):,} configurations x {len(self.seeds):,} seeds "
            f"({self._table.show_statuses()})",
            f"  metrics: {', '.join(self.metrics)}",
        ]
        for space in self.optimizers:
            groups = [
                group_runs for group_runs in self._run_table.groups if group_runs.space == space
            ]
            names = dict.fromkeys(name for group_runs in groups for name in group_runs.points.at(0))
            steps = sorted({group_runs.steps for group_runs in groups})
            length = f"{steps[0]:,}" + (f" to {steps[-1]:,}" if len(steps) > 1 else "")
            count = sum(len(group_runs.pruned) for group_runs in groups)
            lines.append(
                f"  {space}: {count:,} over {', '.join(names) or 'nothing'}; {length} steps"
            )
        return lines

    def _criterion(self, metric: str, mode: str | None, at: str = "last") -> Criterion:
        require_metric(metric, self.metrics)
        if at not in ("last", "best"):
            raise ValueError(f'at must be "last" or "best", got {at!r}.')
        return Criterion(metric, direction(metric, mode), at)

    def _mean_costs(self, criterion: Criterion) -> np.ndarray:
        return seed_mean(paired(self._table.join(criterion.costs)))

    def _find(self, config: int, seed: int) -> tuple[GroupRuns, int, int]:
        group_runs, row = self._table.find(config)
        if seed not in self.seeds:
            raise KeyError(f"no run has seed {seed!r}. The seeds are {self.seeds}.")
        return group_runs, row, int(np.argmax(self.seeds == seed))

    def _model(self, part: str, config: int, seed: int, best: bool) -> PyTree:
        group_runs, row, column = self._find(config, seed)
        run = row, column
        ends = group_runs.ends()["best"] if best else group_runs.ends()
        if ends is None:
            raise ValueError('no best parameters were kept. Sweep with keep_best="val_loss".')
        if part not in ends:
            raise ValueError("no parameters were kept. Sweep with keep_params=True, or use train.")
        if group_runs.reached[run] < group_runs.steps:
            status = STATUSES[group_runs.status_codes()[run]]
            raise ValueError(f"that run did not finish ({status}), so it has no final parameters.")
        ends = group_runs.outcome.build(to_jax([array[run] for array in group_runs.outcomes]))
        model = ends["best"] if best else ends
        return (model_in_classes(self._like, group_runs, row, model) if self._like else model)[part]


def _known_direction(metric: str) -> int | None:
    try:
        return direction(metric)
    except ValueError:
        return None
