"""The result of a sweep: labelled views of its table."""

import dataclasses
import functools
import os
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsgd.core.display import html_page, show_count, show_value, show_where
from jaxsgd.core.trees import PyTree
from jaxsgd.results import averages, compare, labels, optimum, pivots, searches
from jaxsgd.results.evaluation import Evaluation
from jaxsgd.results.intervals import deviation
from jaxsgd.results.runs import model_in_classes, problem_in, problem_of, run_of, to_jax
from jaxsgd.results.scores import (
    DIVERGED,
    OK,
    At,
    Criterion,
    as_at,
    lowest,
    paired,
    seed_mean,
    shared_seeds,
)
from jaxsgd.storage.table import STATUSES, GroupRuns, RunTable
from jaxsgd.storage.writer import save
from jaxsgd.training.family import Family, Problems, for_problem
from jaxsgd.training.metrics import direction, require_metric
from jaxsgd.training.run import Run

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_HTML_ROWS = 20
_SHOWN = 10


@dataclasses.dataclass(frozen=True)
class Winner:
    """What `Result.best` returns.

    Attributes:
        config: The id of the best configuration.
        optimizer: The name of its space.
        hyperparams: The values that it was given, apart from the conditions.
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

    def __init__(self, run_table: RunTable, like: Family | None = None) -> None:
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
        return self._table.metrics

    @property
    def conditions(self) -> dict[str, list[Any]]:
        """The values of each condition."""
        table = self._table
        return {
            name: [table.values_at(places[0], [name])[name] for places in table.places_by([name])]
            for name in table.conditions
        }

    @functools.cached_property
    def history(self) -> "xr.Dataset":
        """The records, over `(config, seed, step)`.

        `optimizer`, each condition and hyperparameter, `batch_size` and `steps` (the run's length)
        are coordinates on `config`. NaN stands where a run took no record: after it was pruned, or
        at the steps of configurations with another batch size or length.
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
        """The values that a configuration was given, apart from the conditions."""
        return self._table.hyperparams(config)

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
        restore = functools.partial(self._in_classes, group_runs, row)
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

    def scores(self, metric: str, *, mode: str | None = None, at: At = "last") -> "xr.DataArray":
        """Each run's score, over `(config, seed)`.

        A run that diverged, or whose metric is NaN, has the worst score there is: an infinity,
        which no mean drops. A pruned or pending run has NaN.

        Args:
            mode: `"min"` or `"max"`, if the metric's name does not say.
            at: Score the `"last"` record, the `"best"` one, the one at a step such as `500`, or the
                mean of the last few, as in `("last", 5)`.
        """
        criterion = self._criterion(metric, mode, at)
        return self._table.label(criterion.sign * self._table.join(criterion.costs), metric)

    def best(self, metric: str, *, mode: str | None = None, at: At = "last") -> Winner:
        """The configuration with the best mean score, among those that never diverged.

        While runs are pending, every mean is over the seeds that all of them have finished. Among
        several conditions there is no best, so choose one with `sel`.
        """
        self._table.require_one_condition("best")
        criterion = self._criterion(metric, mode, at)
        costs = self._mean_costs(criterion)
        if (place := lowest(costs)) is None:
            raise self._table.nothing_finished(metric)
        config = int(self.configs[place])
        group_runs, _ = self._table.find(config)
        return Winner(
            config,
            group_runs.space,
            self.hyperparams(config),
            criterion.sign * float(costs[place]),
        )

    def compare(
        self,
        metric: str | Mapping[str, str],
        *,
        report: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None = None,
        baseline: str | None = None,
        level: float = 0.95,
        mode: str | None = None,
        report_mode: str | None = None,
        at: At = "last",
    ) -> Any:
        """Tune each optimizer on `metric`, and say whether one of them is better than the rest.

        Seeds are paired. The intervals allow for the number of optimizers and for the luck of
        tuning, so a larger grid does not buy a win. With named problems, a metric or a mode may be
        a dict with one for each.

        Args:
            report: The metric to compare the tuned optimizers on, if it is not `metric`. Of a list,
                the first is compared and the others are shown.
            baseline: An optimizer to set each of the others against.
            level: The confidence with which the intervals of all the gaps hold together.
            mode, report_mode: `"min"` or `"max"`, if the metric's name does not say.
            at: As in `scores`. The `"best"` record is the one at which `metric` was best.

        Returns:
            A `Comparison`. For several conditions, an `OverallComparison` with one for each.
        """
        given = {"metric": metric, "report": report, "mode": mode, "report_mode": report_mode}

        def criteria(where: dict[str, Any], part: labels.ConfigTable) -> list[Criterion]:
            own = {name: for_problem(value, where, name) for name, value in given.items()}
            reports = own["report"] or own["metric"]
            first, *others = [reports] if isinstance(reports, str) else reports
            for name in (own["metric"], first, *others):
                require_metric(name, part.metrics, show_where(self._table.varying(where)))
            tuning = reported = self._criterion(own["metric"], own["mode"], at)
            if first != tuning.metric:
                reported = self._criterion(first, own["report_mode"], at)._replace(judge=tuning)
            elif own["report_mode"] is not None:
                raise ValueError(
                    "report_mode is for a report that differs from the metric. Use mode."
                )
            shown = (self._shown(name, tuning) for name in others)
            return [tuning, reported, *shown]

        return compare.compare(self._table, criteria, level, baseline)

    def optimum(
        self,
        metric: str,
        hyperparam: str = "learning_rate",
        *,
        level: float = 0.95,
        mode: str | None = None,
        at: At = "last",
    ) -> "pd.DataFrame":
        """The best value of a hyperparameter for each optimizer and condition, between grid points.

        The `value` is the lowest point of a parabola through the scores around the best one, on a
        logarithmic scale if the grid has one. Other hyperparameters are tuned at each point. `low`
        and `high` bound it over seeds, and `score` is that of the best configuration.

        It is `bracketed` if worse values lie on both sides. Otherwise the interval is open on one
        side, and the grid needs extending there or the sweep needs more seeds.
        """
        return optimum.optima(self._table, self._criterion(metric, mode, at), hyperparam, level)

    def budget_curve(
        self, metric: str, *, band: float = 0.8, mode: str | None = None, at: At = "last"
    ) -> "pd.DataFrame":
        """The best `score` so far against the full-length `runs` that tuning has spent.

        There is a curve for each optimizer and condition. The trials of a sweep, or of one round of
        a search, could have come in any order. The score is the median over those orders, and `low`
        and `high` bound their central `band`.
        """
        return searches.budget_curve(self._searched._table, self._criterion(metric, mode, at), band)

    def importance(
        self, metric: str, *, mode: str | None = None, at: At = "last"
    ) -> "pd.DataFrame":
        """How much each hyperparameter matters, for each optimizer and condition, from 0 to 1.

        A model of the configurations' ranks is fitted. The number is the share of its variance that
        the hyperparameter causes, alone or with others, over the range of values that was tried.
        """
        return searches.importance(self._searched._table, self._criterion(metric, mode, at))

    def pivot(
        self,
        metric: str,
        rows: str | None = None,
        columns: str | None = None,
        *,
        tune: bool = False,
        mode: str | None = None,
        at: At = "last",
    ) -> "xr.DataArray":
        """The mean score over seeds, on two sorted axes.

        A cell with a diverged seed is the worst infinity. One that is empty or unfinished is NaN.

        Args:
            rows, columns: Hyperparameters, conditions or `"optimizer"`. Not needed if two vary.
            tune: If further hyperparameters vary, give the best of each cell instead of an error.
        """
        criterion = self._criterion(metric, mode, at)
        costs = pivots.pivot(self._table, self._mean_costs(criterion), rows, columns, tune)
        return (criterion.sign * costs).rename(metric)

    def summary(self, metric: str | None = None, *, mode: str | None = None) -> "pd.DataFrame":
        """A row for each configuration: its values, its runs by status, and its last records.

        Each metric is a mean over all seeds, with its standard deviation. One diverged seed makes
        that mean the worst there is. Given a `metric`, each condition's rows are ranked by it.
        """
        ranking = None if metric is None else self._criterion(metric, mode)
        codes, columns = self._table.join(GroupRuns.status_codes), {}
        for code, status in enumerate(STATUSES.tolist()):
            if code in (OK, DIVERGED) or (codes == code).any():
                columns[status] = (codes == code).sum(axis=1)
        for name in self.metrics:
            sign = ranking.sign if ranking and name == metric else _known_direction(name)
            costs = self._table.join(Criterion(name, sign or 1).costs)
            means = self._table.within_conditions(lambda x: seed_mean(paired(x)), costs)
            # With no direction there is no worst value.
            columns[name] = sign * means if sign else np.where(np.isinf(means), np.nan, means)
            if len(self.seeds) > 1:
                columns[f"{name}_std"] = self._table.within_conditions(
                    lambda x: deviation(paired(x)), costs
                )
        frame = self._table.frame(columns)
        if ranking is None:
            return frame
        means = ranking.sign * columns[ranking.metric]
        # Finished configurations, then unfinished ones, then those that failed.
        return frame.iloc[self._table.ranked(means, columns["diverged"], np.isinf(means))]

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
        Each condition's rows are ranked by it.
        """
        steps = self.steps_to(metric, target, mode=mode).values

        def on_shared_seeds(statistic: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
            def of_condition(steps: np.ndarray) -> np.ndarray:
                seeds = shared_seeds(np.where(np.isinf(steps), 0, steps))
                return statistic(steps[:, seeds] if seeds.any() else steps)

            return self._table.within_conditions(of_condition, steps)

        reached = on_shared_seeds(lambda x: np.isfinite(x).mean(axis=1))
        medians = on_shared_seeds(lambda x: np.median(x, axis=1))
        frame = self._table.frame({"reached": reached, "median_steps": medians})
        return frame.iloc[self._table.ranked(-reached, medians)]

    def to_frame(self) -> "pd.DataFrame":
        """A tidy table with a row for each record of each run.

        Its columns are `config`, `seed` and `step`, those of `history`'s coordinates, the run's
        `status`, its floating-point operations so far as `compute`, and the scalar metrics.
        """
        return self._table.records()

    def evaluate(self, problem: Problems, sets: Mapping[str, PyTree] | None = None) -> "Result":
        """A result that also has the metrics of the final models on new rows, as `<set>_<metric>`.

        They stand at the last record, and with `keep_best` at the best one too.

        Args:
            problem: What `sweep` was given, or the same with another `evaluate`.
            sets: Named rows. By default they are each problem's `eval_data`, and only metrics that
                the result lacks are added. With named problems, it may have a dict for each.
        """
        evaluation = Evaluation(Family(problem), sets, self.seeds)
        groups = list(map(evaluation, self._run_table.groups))
        if not evaluation.has_added:
            raise ValueError(
                f"there is nothing to add to {self.metrics} ({self._table.show_statuses()}). Give "
                'new rows, as in evaluate(problem, {"test": rows}), or a problem with new metrics.'
            )
        return Result(RunTable(self.seeds, groups), self._like)

    def mean(self, *conditions: str) -> "Result":
        """The result of averaging each seed's records over some conditions, such as folds.

        A run has diverged if any of its parts has. The mean has no models.
        """
        if not conditions or not set(conditions) <= set(self._table.conditions):
            raise ValueError(
                f"mean needs the names of conditions, got {list(conditions)}. This result has "
                f"{self._table.conditions}."
            )
        return Result(RunTable(self.seeds, averages.averaged(self._table, conditions)))

    def sel(self, **coordinates: Any) -> "Result":
        """The part with the given `optimizer`, conditions, hyperparameters, `config` or `seed`.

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
        sizes, table = list(map(len, self._table.cells)), self.summary(metric)
        each = min(max(1, _HTML_ROWS // len(sizes)), max(sizes))
        table = table[np.concatenate([np.arange(size) < each for size in sizes])]
        note = f"The best {each} by {metric}{' in each condition' * (len(sizes) > 1)}."
        return html_page(self._headlines(), table, [note])

    @property
    def _searched(self) -> "Result":
        """The runs among which tuning chooses."""
        return self

    def _headlines(self) -> list[str]:
        lines = [
            f"Result: {show_count(len(self.configs), 'configuration')} x "
            f"{show_count(len(self.seeds), 'seed')} ({self._table.show_statuses()})",
            f"  metrics: {', '.join(self.metrics)}",
        ]
        for name, values in self.conditions.items():
            shown = [*map(show_value, values[:_SHOWN]), *["..."] * (len(values) > _SHOWN)]
            lines.append(f"  condition {name}: {', '.join(shown)}")
        for space in self.optimizers:
            groups = [
                group_runs for group_runs in self._run_table.groups if group_runs.space == space
            ]
            names = dict.fromkeys(
                name for group_runs in groups for name in self.hyperparams(group_runs.ids[0])
            )
            steps = sorted({group_runs.steps for group_runs in groups})
            length = f"{steps[0]:,}" + (f" to {steps[-1]:,}" if len(steps) > 1 else "")
            count = sum(len(group_runs.pruned) for group_runs in groups)
            lines.append(
                f"  {space}: {count:,} over {', '.join(names) or 'nothing'}; {length} steps"
            )
        return lines

    def _criterion(self, metric: str, mode: str | None, at: At = "last") -> Criterion:
        require_metric(metric, self.metrics)
        return Criterion(metric, direction(metric, mode), as_at(at))

    def _shown(self, metric: str, judge: Criterion) -> Criterion:
        """For a metric that is shown but not ranked, and so needs no direction."""
        require_metric(metric, self.metrics)
        if metric == judge.metric:
            return judge
        return Criterion(metric, _known_direction(metric) or 1, judge.at, judge)

    def _mean_costs(self, criterion: Criterion) -> np.ndarray:
        costs = self._table.join(criterion.costs)
        return self._table.within_conditions(lambda x: seed_mean(paired(x)), costs)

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
            raise ValueError(
                "no parameters were kept. Sweep with keep_params=True, and take no mean."
            )
        if group_runs.reached[run] < group_runs.steps:
            status = STATUSES[group_runs.status_codes()[run]]
            raise ValueError(f"that run did not finish ({status}), so it has no final parameters.")
        ends = group_runs.outcome.build(to_jax([array[run] for array in group_runs.outcomes]))
        model = ends["best"] if best else ends
        return self._in_classes(group_runs, row, model)[part]

    def _in_classes(self, group_runs: GroupRuns, row: int, model: dict[str, Any]) -> dict[str, Any]:
        if self._like is None:
            return model
        like = problem_in(self._like, group_runs, row)
        return model_in_classes(problem_of(like, group_runs, row, ["init"]), model)


def _known_direction(metric: str) -> int | None:
    try:
        return direction(metric)
    except ValueError:
        return None
