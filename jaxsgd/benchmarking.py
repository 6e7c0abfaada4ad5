"""Is my optimizer better than a tuned AdamW? Tune it and some baselines alike, on the suite."""

import dataclasses
import inspect
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import optax

from jaxsgd import optimizers as ours
from jaxsgd.api import tune
from jaxsgd.problems.tasks import Task, suite
from jaxsgd.results.overall import OverallComparison
from jaxsgd.results.tuned import Tuned
from jaxsgd.runtime.groups import factory_parameters
from jaxsgd.runtime.tuning import as_searches
from jaxsgd.schedules import warmup_cosine
from jaxsgd.spaces import Factory, Search, log_uniform, search

Optimizers = Factory | Search | Mapping[str, Factory | Search]
_BASELINES = {
    "adamw": search(ours.adamw, weight_decay=log_uniform(1e-3, 10), b1=1 - log_uniform(0.02, 0.5)),
    "sgd": search(ours.sgd, momentum=1 - log_uniform(0.01, 1)),
    "rmsprop": search(ours.rmsprop),
}
_WARMUP = 20  # The run is this many times as long as its warm-up.
_RECORDS = 16
_RATIOS = 1.1, 1.5


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Benchmark(OverallComparison):
    """What `benchmark` returns: an `OverallComparison` with a condition for each problem.

    Attributes:
        result: What `tune` returned, with the curves, the chosen values and the search.
    """

    result: Tuned

    def _notes(self) -> list[str]:
        return [
            *super()._notes(),
            *(self._within(ratio) for ratio in _RATIOS),
            *self.result.doubts,
            "These problems are small, and do not settle what happens at scale.",
        ]

    def _within(self, ratio: float) -> str:
        """One point of the performance profile."""
        counts = self.profile().loc[:ratio].iloc[-1] * len(self.conditions)
        shown = ", ".join(f"{name} {count:.0f}" for name, count in counts.items())
        return f"Problems on which each is within {ratio - 1:.0%} of the best: {shown}."


def benchmark(
    optimizers: Optimizers,
    *,
    baselines: Optimizers | None = None,
    problems: Iterable[str] | Mapping[str, Task] | None = None,
    runs: int = 32,
    **options: Any,
) -> Benchmark:
    """Tune some optimizers and the baselines alike on `problems.suite()`, and compare them.

    Every factory gets as its `learning_rate` a schedule that warms up for 5% of the run and then
    falls as a cosine. One that declares `total_steps` gets a number, and makes its own.

    Args:
        optimizers: As for `tune`.
        baselines: Likewise. The verdict sets all others against the first. By default they are
            AdamW, SGD with momentum and RMSprop.
        problems: The names of some of the suite's problems, or named `Task`s of your own.
        runs: The budget of each optimizer on each problem, in full-length runs.
        **options: Options of `tune`, such as `seeds`, `store` and `progress`.
    """
    own, others = (
        as_searches(optimizers),
        as_searches(_BASELINES if baselines is None else baselines),
    )
    if taken := own.keys() & others.keys():
        raise ValueError(
            f'{taken.pop()!r} is the name of a baseline. Name yours, as in {{"mine": factory}}.'
        )
    tasks = dict(problems) if isinstance(problems, Mapping) else suite(problems)
    if len(tasks) < 2 or not all(isinstance(task, Task) for task in tasks.values()):
        raise ValueError("problems must be two or more names or Tasks. For one problem, use tune.")
    if {"steps", "epochs", "batch_size"} & {*options, *(n for x in own.values() for n in x.ranges)}:
        raise TypeError("each problem has its own steps and batch size. Give Tasks with others.")
    each: dict[str, Any] = {
        field: {name: getattr(x, field) for name, x in tasks.items()} for field in Task._fields
    }
    each["record_every"] = {name: max(1, x.steps // _RECORDS) for name, x in tasks.items()}
    named, metrics = each.pop("problem"), each.pop("metric")
    searches = {name: scheduled(x) for name, x in (own | others).items()}
    try:
        with warnings.catch_warnings():  # The report has the doubts.
            warnings.filterwarnings("ignore", category=UserWarning, module=__name__)
            result = tune(named, searches, metrics, runs=runs, **each | options)
    except TypeError as error:
        if warmup_cosine.__name__ in str(error):
            error.add_note(
                "benchmark gives each factory a schedule as its learning_rate. Apply it with "
                "optax.scale_by_learning_rate, or declare a parameter total_steps to get a number."
            )
        raise
    judged = {name: options[name] for name in ("mode", "at") if name in options}
    compared = result.compare(metrics, baseline=next(iter(others)), **judged)
    return Benchmark(**vars(compared), result=result)


def scheduled(given: Search) -> Search:
    """The search with the benchmark's schedule, unless its factory makes one or has no rate."""
    factory, (declared, takes_any) = given.factory, factory_parameters(given.factory)
    is_bound = "learning_rate" in getattr(factory, "keywords", ())
    if "total_steps" in declared or is_bound or not (takes_any or "learning_rate" in declared):
        return given

    def make(learning_rate: Any, total_steps: int, **values: Any) -> optax.GradientTransformation:
        schedule = warmup_cosine(learning_rate, total_steps // _WARMUP, total_steps)
        return factory(learning_rate=schedule, **values)

    kind = inspect.Parameter.KEYWORD_ONLY
    names = dict.fromkeys(["learning_rate", "total_steps", *declared, *given.ranges, *given.fixed])
    accepted = [x for x in names if takes_any or x in {*declared, "total_steps"}]
    vars(make)["__signature__"] = inspect.Signature([inspect.Parameter(x, kind) for x in accepted])
    return dataclasses.replace(given, factory=make)
