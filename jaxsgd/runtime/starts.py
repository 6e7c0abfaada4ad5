"""Go on from runs that have been trained already."""

import collections
import dataclasses
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import optax

from jaxsgd.core.fingerprint import digest, is_key
from jaxsgd.core.trees import has_tracer
from jaxsgd.engines.interface import SHARED
from jaxsgd.results.result import Result
from jaxsgd.runtime.program import Program
from jaxsgd.storage.layout import Layout, Leaf, to_plain
from jaxsgd.storage.table import Checkpoint, history_dtype
from jaxsgd.training.endings import has_ended
from jaxsgd.training.methods import with_own_noise
from jaxsgd.training.problem import Problem
from jaxsgd.training.run import Run, has_stopped, require_carry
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
    def of(
        cls, start: Any, seeds: Collection[int], options: Collection[str], *, is_branch: bool
    ) -> Self:
        """Check a `Run`, or for a branch also a `Result` of one configuration."""
        if isinstance(start, Result) and is_branch:
            if len(start.configs) > 1:
                raise ValueError(
                    f"start has {len(start.configs)} configurations, and a sweep branches from "
                    f"one. Choose it, as in start=result.sel(config={start.configs[0]})."
                )
            if missing := sorted(set(seeds) - set(start.seeds)):
                raise ValueError(
                    f"start has no run with seed {missing[0]}. Give seeds from {start.seeds}, or "
                    "branch them all from one run, start.run(config, seed)."
                )
            runs = [start.run(int(start.configs[0]), int(seed)) for seed in seeds]
        elif isinstance(start, Run):
            runs = [start] * len(seeds)
        else:
            raise TypeError(
                f"cannot go on from a {type(start).__name__}. Pass the Run that train returned, or "
                "result.run(config, seed). To continue a whole sweep, give its store more steps."
            )
        steps = {_last_step(run, options) for run in dict.fromkeys(runs)}
        if len(steps) > 1:
            raise ValueError(
                f"the runs of start end at different steps, {sorted(steps)}. Finish its sweep, "
                "with no stop, or branch from one of them, start.run(config, seed)."
            )
        # The carry of a run that ended early has the step at which that happened to be noticed.
        step = steps.pop()
        moved = {
            run: dataclasses.replace(
                run, carry=require_carry(run)._replace(step=jax.device_put(np.int32(step)))
            )
            for run in dict.fromkeys(runs)
        }
        runs = [moved[run] for run in runs]
        return cls(step, list(map(_with_seed, runs, seeds)) if is_branch else runs, is_branch)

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
        new, old = carry.places(), earlier.places()
        sources: dict[int, int] = {}
        for field in Carry._fields:
            wanted, given = (
                _by_key(layout, jax.tree.leaves(getattr(places, field)), field == "opt_state")
                for layout, places in ((carry, new), (earlier, old))
            )
            if field == "opt_state" and wanted.keys() != given.keys():
                given = _with_counters(wanted, given, to_plain(run.carry), old.step)
            if field in ("params", "state", "opt_state"):
                _require_same(field, wanted, given, carry, earlier)
            sources |= {place: given[key] for key, place in wanted.items() if key in given}
        afresh = {
            *jax.tree.leaves(_new_monitors(run, settings, new)),
            *(renewed if self.is_branch else ()),
        }
        return self._replace(sources={a: b for a, b in sources.items() if a not in afresh})

    def leaves(self, seed: int) -> dict[int, jax.Array]:
        """What the run at a place among the seeds hands over, by its place in the new carry."""
        leaves = to_plain(self.runs[seed].carry)
        return {place: leaves[source] for place, source in self.sources.items()}

    def kinds(self, program: Program) -> np.ndarray:
        """A number for each seed, which is the same where the counters that a tile shares are."""
        axes, known = program.carry_axes, {}
        for run, seed in {run: seed for seed, run in enumerate(self.runs)}.items():
            known[run] = digest([x for k, x in self.leaves(seed).items() if axes[k] == SHARED])
        return np.unique([known[run] for run in self.runs], return_inverse=True)[1]

    def checkpoint(self, program: Program, configs: np.ndarray, seeds: np.ndarray) -> Checkpoint:
        """Some runs as they start. `None` stands for a leaf of the carry that begins afresh."""
        own, places = np.unique(seeds, return_inverse=True)
        runs, taken = [self.runs[seed] for seed in own], len(self.steps())
        carry: list[Any] = [None] * len(program.carry.leaves)
        given = list(map(self.leaves, own))
        for place in self.sources:
            arrays = [leaves[place] for leaves in given]
            carry[place] = np.stack(arrays, dtype=program.carry.leaves[place].dtype)[places]
        # The earlier steps may have had another price, as with another batch size.
        prices = np.array([run.flops or program.flops for run in runs], np.float32)
        carry[program.places.flops[0]] = ((prices - np.float32(program.flops)) * self.step)[places]
        history = []
        for leaf in program.record.leaves:  # A record that is new is NaN up to here.
            values = np.full((len(runs), taken, *leaf.shape), np.nan, history_dtype(leaf.dtype))
            for row, run in zip(values, runs, strict=True):
                for known in to_plain(run.history.get(leaf.path[0])):
                    if known.shape[1:] == leaf.shape:
                        row[...] = np.asarray(known)[:taken]
            history.append(values[places])
        return Checkpoint(self.step, configs, seeds, history, [], carry)

    def require_schedule(
        self, optimizer: optax.GradientTransformation, program: Program, steps: int
    ) -> None:
        """Refuse an optimizer whose schedule has ended by the start."""
        carry = program.carry
        leaves = {k: np.zeros(x.shape, x.dtype) for k, x in enumerate(carry.leaves)}
        state = carry.build(list((leaves | self.leaves(0)).values()))
        if has_ended(optimizer, state.params, state.opt_state, program.batch.zeros(), steps):
            raise ValueError(
                f"the optimizer's schedule has ended by step {self.step}, so the run would go on "
                "at a rate of 0. A schedule counts from the first step of the whole run. Give it "
                f"one that lasts until step {self.step + steps}."
            )


def _last_step(run: Run, options: Collection[str]) -> int:
    """The step that a run goes on from, which is where it stopped if it has."""
    require_carry(run)
    if run.diverged.shape:
        raise ValueError(
            f"this Run holds {run.diverged.size} runs. Resume it under jax.vmap, or take one out "
            "with jax.tree.map(lambda x: x[0], run)."
        )
    if not has_stopped(run):
        return run.steps
    if "stop" not in options:
        raise ValueError(
            f"the run stopped at step {run.stopped_at}, by {run.settings.stop}. To go on from "
            "there, pass stop=None or a Stop."
        )
    return int(np.asarray(run.stopped_at))


def _with_seed(run: Run, seed: int) -> Run:
    """The run with the noise that its optimizer is to have under another seed."""
    carry = require_carry(run)
    if not any(map(is_key, jax.tree.leaves(carry.opt_state))):
        return run
    opt_state = with_own_noise(with_own_noise(carry.opt_state, run.seed), np.uint32(seed))
    return dataclasses.replace(run, carry=carry._replace(opt_state=opt_state))


def _new_monitors(run: Run, settings: Settings, places: Carry) -> list[Any]:
    """The places of what `keep_best` and `stop` cannot take over from an earlier run."""
    afresh: list[Any] = [places.latest]
    if settings.keep_best != run.settings.keep_best:
        afresh.append(places.best)
    old, new, plateau = run.settings.stop, settings.stop, places.plateau
    if plateau is None or new is None or (old == new and not has_stopped(run)):
        return afresh
    if old is None or (old.metric, old.mode) != (new.metric, new.mode):
        return [*afresh, plateau]
    # More patience goes on counting. The same again, or less, starts anew.
    goes_on = (new.patience or 0) > (old.patience or 0)
    return [*afresh, plateau.stopped_at, None if goes_on else plateau.waited]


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
    wanted: dict[Any, int], given: dict[Any, int], leaves: list[Any], step: int
) -> dict[Hashable, int]:
    """Let an optimizer gain or lose a schedule, whose only state is its count of the updates."""
    found = {key: place for key, place in given.items() if key[0][-1] != "count"}
    updates = next((place for key, place in given.items() if key[0][-1] == "gradient_step"), step)
    for path, number in (key for key in wanted if key[0][-1] == "count"):
        beside = [place for key, place in given.items() if key[0] == path] or [updates]
        counts = [leaves[place] for place in beside]
        if len(counts) > 1 and (has_tracer(counts) or np.ptp(counts)):
            return given  # They count different things, and nothing says which this one is.
        found[path, number] = beside[0]
    return found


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
                    "problem whose init returns run.params, with run.state if it has one."
                )
            raise ValueError(
                f"the run's state is another {whose}'s: it has {show(old, there)}, and this "
                f"{whose} has {show(new, here)}. {remedy}"
            )
