"""Go on from runs that have been trained already."""

import collections
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxsgd.core.trees import has_tracer
from jaxsgd.results.result import Result
from jaxsgd.runtime.program import Program
from jaxsgd.storage.layout import Layout, Leaf, to_plain
from jaxsgd.storage.table import Checkpoint, history_dtype
from jaxsgd.training.endings import has_ended, is_counter
from jaxsgd.training.problem import Problem
from jaxsgd.training.run import Run, require_carry
from jaxsgd.training.settings import Settings, options_of
from jaxsgd.training.step import Carry


class Start(NamedTuple):
    """Where runs go on from.

    Attributes:
        runs: The earlier run for each seed.
        is_branch: Whether the hyperparameters may be new ones.
        sources: For each leaf of the carry that is taken over, its place in the earlier carries.
    """

    step: int
    runs: list[Run]
    is_branch: bool
    sources: dict[int, int] = {}  # noqa: RUF012

    @classmethod
    def of(cls, start: Any, seeds: Any, options: dict[str, Any], *, is_branch: bool) -> Self:
        """Check a `Run`, or for a branch also a `Result` of one configuration."""
        runs = [start] * len(seeds)
        if isinstance(start, Result) and is_branch:
            if len(start.configs) > 1:
                raise ValueError(
                    f"start has {len(start.configs)} configurations, and a sweep branches from "
                    f"one. Choose it, as in start=result.sel(config={start.configs[0]})."
                )
            runs = [start.run(int(start.configs[0]), int(seed)) for seed in seeds]
        elif not isinstance(start, Run):
            raise TypeError(
                f"cannot go on from a {type(start).__name__}. Pass the Run that train returned, or "
                "result.run(config, seed). To continue a whole sweep, give its store more steps."
            )
        steps = {_last_step(run, options) for run in dict.fromkeys(runs)}
        if len(steps) > 1:
            raise ValueError(
                f"the runs of start end at different steps, {sorted(steps)}. Finish its sweep, "
                "with no stop, or choose seeds that agree."
            )
        return cls(steps.pop(), runs, is_branch)

    def options(self, problem: Problem, given: dict[str, Any]) -> dict[str, Any]:
        """The options of the earlier runs, apart from those that are `given`."""
        options = options_of(self.runs[0].settings, problem)
        if "probes" not in given and (lost := [x for x in options["probes"] if isinstance(x, str)]):
            raise ValueError(
                f"the run had your own probe {lost[0]}, which a store or a copy cannot hold. Give "
                "all of its probes again, as probes=[...]."
            )
        return options | given

    def steps(self) -> np.ndarray:
        """The steps of the records so far."""
        steps = np.asarray(self.runs[0].history["step"])
        return steps[steps <= self.step]

    def onto(self, carry: Layout, settings: Settings, renewed: Collection[int] = ()) -> Self:
        """Find the `sources` for a new carry. A branch takes the `renewed` leaves from its own."""
        run = self.runs[0]
        earlier = Layout.of(require_carry(run))
        new, old = (x.structure.unflatten(range(len(x.leaves))) for x in (carry, earlier))
        changed = {
            "best": settings.keep_best != run.settings.keep_best,
            "plateau": settings.stop != run.settings.stop,
        }
        changed["latest"] = any(changed.values())
        sources: dict[int, int] = {}
        for field in Carry._fields:
            wanted, given = (
                _by_key(layout, jax.tree.leaves(getattr(places, field)), field == "opt_state")
                for layout, places in ((carry, new), (earlier, old))
            )
            if field == "opt_state" and wanted.keys() != given.keys():
                given = _with_counters(wanted, given, run, old.step)
            if field in ("params", "state", "opt_state"):
                _require_same(field, wanted, given, carry, earlier)
            if not changed.get(field):
                sources |= {place: given[key] for key, place in wanted.items() if key in given}
        return self._replace(
            sources={a: b for a, b in sources.items() if not (self.is_branch and a in renewed)}
        )

    def checkpoint(self, program: Program, configs: np.ndarray, seeds: np.ndarray) -> Checkpoint:
        """Some runs as they start. `None` stands for a leaf of the carry that begins afresh."""
        own, places = np.unique(seeds, return_inverse=True)
        runs, taken = [self.runs[seed] for seed in own], len(self.steps())
        leaves = [to_plain(run.carry) for run in runs]
        carry: list[Any] = [None] * len(program.carry.leaves)
        for place, source in self.sources.items():
            carry[place] = np.stack([each[source] for each in leaves])[places]
        history = []
        for leaf in program.record.leaves:  # A record that is new is NaN up to here.
            values = np.full((len(runs), taken, *leaf.shape), np.nan, history_dtype(leaf.dtype))
            for row, run in zip(values, runs, strict=True):
                for known in to_plain(run.history.get(leaf.path[0])):
                    if known.shape[1:] == leaf.shape:
                        row[...] = np.asarray(known)[:taken]
            history.append(values[places])
        return Checkpoint(self.step, configs, seeds, history, [], carry)

    def require_schedule(self, optimizer: Any, carry: Layout, steps: int) -> None:
        """Refuse an optimizer whose schedule has ended by the start."""
        leaves = to_plain(self.runs[0].carry)
        state = carry.build(
            [
                leaves[self.sources[place]] if place in self.sources else np.zeros(x.shape, x.dtype)
                for place, x in enumerate(carry.leaves)
            ]
        )
        if has_ended(optimizer, state.params, state.opt_state, steps):
            raise ValueError(
                f"the optimizer's schedule has ended by step {self.step}, so the run would go on "
                "at a rate of 0. A schedule counts from the first step of the whole run. Give it "
                f"one that lasts until step {self.step + steps}."
            )


def _last_step(run: Run, options: dict[str, Any]) -> int:
    """The step that a run goes on from, which is where it stopped if it has."""
    require_carry(run)
    if run.diverged.shape:
        raise ValueError(
            f"this Run holds {run.diverged.size} runs. Resume it under jax.vmap, or take one out "
            "with jax.tree.map(lambda x: x[0], run)."
        )
    if run.stopped_at is None or has_tracer(run.stopped_at) or int(np.asarray(run.stopped_at)) < 0:
        return run.steps
    if options.get("stop", run.settings.stop) == run.settings.stop:
        raise ValueError(
            f"the run stopped at step {run.stopped_at}, by {run.settings.stop}. To go on from "
            "there, pass stop=None or another Stop."
        )
    return int(np.asarray(run.stopped_at))


def _by_key(layout: Layout, places: list[int], is_chained: bool) -> dict[Hashable, int]:
    """Know leaves by their paths, which are the same in a store as in the model's own classes.

    In an optimizer's state only the names count, so a chain may gain a link that has no state.
    """
    seen: collections.Counter[Hashable] = collections.Counter()
    keys: dict[Hashable, int] = {}
    for place in places:
        path = tuple(x for x in layout.leaves[place].path if isinstance(x, str) or not is_chained)
        keys[path, seen[path]] = place
        seen[path] += 1
    return keys


def _with_counters(
    wanted: dict[Any, int], given: dict[Any, int], run: Run, step: int
) -> dict[Hashable, int]:
    """Let an optimizer gain or lose a schedule, whose only state is its count of the steps."""
    counts = [x for x in jax.tree.leaves(run.opt_state) if is_counter(x)]
    if has_tracer(counts) or any(
        np.asarray(x) != np.asarray(require_carry(run).step) for x in counts
    ):
        return given
    others = {key: place for key, place in given.items() if key[0][-1] != "count"}
    return others | {key: step for key in wanted if key[0][-1] == "count"}


def _require_same(
    field: str, wanted: dict[Hashable, int], given: dict[Hashable, int], new: Layout, old: Layout
) -> None:
    def show(layout: Layout, place: int | None) -> str:
        leaf: Leaf | None = None if place is None else layout.leaves[place]
        return f"{leaf.name[1:]} as {leaf.dtype}{list(leaf.shape)}" if leaf else "no such leaf"

    for key in wanted | given:
        here, there = wanted.get(key), given.get(key)
        if here is None or there is None or new.leaves[here][2:5] != old.leaves[there][2:5]:
            whose, remedy = "problem", "Pass the problem that it was trained on, as it was bound."
            if field == "opt_state":
                whose = "optimizer"
                remedy = (
                    "Go on with the same kind. To start another from these parameters, train a "
                    "problem with init=lambda key: run.params."
                )
            raise ValueError(
                f"the run's state is another {whose}'s: it has {show(old, there)}, and this "
                f"{whose} has {show(new, here)}. {remedy}"
            )
