"""Evaluate the models of a finished sweep on new rows or with new metrics."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from jaxsgd.core.chunks import even_size
from jaxsgd.core.display import show_where
from jaxsgd.core.fingerprint import digest
from jaxsgd.core.tracing import Tracing
from jaxsgd.core.trees import PyTree
from jaxsgd.results.runs import model_in_classes, problem_in, problem_of, to_jax
from jaxsgd.spaces import combined
from jaxsgd.storage.layout import Layout, to_plain
from jaxsgd.storage.requests import as_digest
from jaxsgd.storage.table import GroupRuns, history_dtype
from jaxsgd.training.family import Family, for_problem
from jaxsgd.training.problem import Problem, at_step, declared, require_evaluation, with_handles
from jaxsgd.training.records import Record, evaluate_sets

_CHUNK_BYTES = 2**27


class Evaluation:
    """Adds the metrics of some sets to groups of runs. With no `sets`, those of each problem."""

    def __init__(
        self, family: Family, sets: Mapping[str, PyTree] | None, seeds: np.ndarray
    ) -> None:
        self._family, self._sets, self._seeds = family, sets, seeds
        self._with_sets: dict[Hashable, tuple[Problem, str]] = {}
        self.has_added = False

    def __call__(self, group_runs: GroupRuns) -> GroupRuns:
        ends = group_runs.ends()
        if "params" not in ends:
            raise ValueError(
                "there are no models to evaluate: keep_params=False and mean drop them."
            )
        problem = self._problem(group_runs)
        roles = ["evaluate" if problem.evaluate else "loss"]
        conditions = group_runs.conditions
        require_evaluation(problem, [x for x in group_runs.points.at(0) if x not in conditions])
        taken = declared(problem, roles[0])
        columns = [values for name, values in group_runs.points.floats.items() if name in taken]
        kinds = combined(columns, len(group_runs.ids))[:, None]

        history, has_finished = dict(group_runs.metrics()), group_runs.reached == group_runs.steps
        known = set(history)
        for kind in np.unique(kinds[has_finished.any(axis=1)]):
            runs = np.nonzero(has_finished & (kinds == kind))
            bound = problem_of(problem, group_runs, int(runs[0][0]), ["init", *roles])
            for part in ("best", "final") if ends["best"] else ("final",):
                steps = (ends["best"]["step"] if part == "best" else group_runs.steps_taken())[runs]
                values = _measure(bound, group_runs, part, runs, steps, self._seeds)
                if self._sets is not None and (clash := values.keys() & known):
                    raise ValueError(
                        f"the result has {min(clash)} already. Name the set otherwise."
                    )
                for name in values.keys() - known:
                    shape, dtype = history["train_loss"].shape, history_dtype(values[name].dtype)
                    records = history.setdefault(name, np.full(shape, np.nan, dtype))
                    place = -1 if part == "final" else np.searchsorted(group_runs.records, steps)
                    records[(*runs, place)] = values[name]
        self.has_added |= len(history) > len(known)
        return _with_history(group_runs, history, digest(to_plain(problem.eval_data))[:12])

    def _problem(self, group_runs: GroupRuns) -> Problem:
        """The problem of a group, with the sets to evaluate."""
        where = group_runs.conditions_at(0)
        problem, sets = problem_in(self._family, group_runs, 0), self._sets
        if (key := (id(problem), where.get("problem"))) not in self._with_sets:
            if isinstance(sets, Mapping):
                own = self._own(
                    sets, where
                ).items()  # The problems' names may be inside or outside.
                sets = {name: problem.prepare(self._own(rows, where)) for name, rows in own}
            sets = problem.eval_data if sets is None else sets
            self._with_sets[key] = dataclasses.replace(problem, eval_data=sets), _data(problem)
        problem, data = self._with_sets[key]
        known = group_runs.fingerprint()
        if problem.rows and "calls" in known and known["the data"] != data:
            raise ValueError(
                f"the runs{show_where(where)} were trained on other data than this problem has. "
                "Give what sweep was given. If this is meant, pass "
                "dataclasses.replace(problem, data=None)."
            )
        return problem

    def _own(self, rows: PyTree, where: dict[str, Any]) -> PyTree:
        is_named = isinstance(rows, Mapping) and rows and set(rows) <= set(self._family.names)
        return for_problem(rows, where, "sets") if is_named else rows


def _data(problem: Problem) -> str:
    return as_digest(digest(to_plain((problem.data, problem.weights)))) if problem.rows else ""


def _measure(
    problem: Problem,
    group_runs: GroupRuns,
    part: str,
    runs: tuple[np.ndarray, ...],
    steps: np.ndarray,
    seeds: np.ndarray,
) -> dict[str, np.ndarray]:
    """The metrics of some runs' models, which go to the device a chunk at a time."""
    count, found = len(steps), []
    size = even_size(count, max(1, _CHUNK_BYTES // group_runs.outcome.nbytes))
    with Tracing() as tracing:
        referred = with_handles(problem, tracing)
        for first in range(0, count, size):
            rows = np.minimum(first + np.arange(size), count - 1)  # One shape, so one compilation.
            chunk = tuple(axis[rows] for axis in runs)
            ends = group_runs.outcome.build(to_jax([x[chunk] for x in group_runs.outcomes]))
            models = model_in_classes(problem, ends["best"] if part == "best" else ends, stacked=1)
            each = models, seeds[chunk[1]].astype(np.uint32), steps[rows].astype(np.int32)
            found.append(tracing.call(_each, referred, each, group_runs.settings.eval_batch_size))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *found)


def _each(problem: Problem, runs: PyTree, size: int) -> Record:
    def one(run: PyTree) -> Record:
        model, seed, step = run
        return evaluate_sets(at_step(problem, step), model["params"], model["state"], seed, size)

    return jax.lax.map(one, runs)


def _with_history(group_runs: GroupRuns, history: dict[str, np.ndarray], rows: str) -> GroupRuns:
    blank = group_runs.record.zeros()
    blank |= {name: np.zeros((), x.dtype) for name, x in history.items() if name not in blank}
    record, fingerprint = Layout.of(blank), group_runs.derived(f"evaluated on rows {rows}")
    added = *group_runs.added, *sorted(history.keys() - group_runs.metrics().keys())
    leaves = jax.tree.leaves(history)
    return group_runs.copy(record=record, history=leaves, fingerprint=fingerprint, added=added)
