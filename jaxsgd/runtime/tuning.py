"""Tuning as a strategy: its table grows by the trials that the tuners ask for."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsgd.core.checks import as_count
from jaxsgd.core.display import show_where
from jaxsgd.core.tracing import Tracing
from jaxsgd.results.labels import ConfigTable
from jaxsgd.results.result import Result
from jaxsgd.results.scores import DIVERGED, Criterion
from jaxsgd.runtime.conditions import Study
from jaxsgd.runtime.fingerprints import new_run_table
from jaxsgd.runtime.groups import Group, Request, factory_parameters, make_groups
from jaxsgd.runtime.memory import bytes_in_flight, kept_bytes, require_memory
from jaxsgd.runtime.planner import Plan, check_records
from jaxsgd.runtime.strategies import AllAtOnce, Goal
from jaxsgd.runtime.tuner import GLIMPSE, MOST_SEEDS, RATE, Answer, Ask, Asking, Tuner, round_size
from jaxsgd.spaces import Search, Space, points
from jaxsgd.storage.table import GroupRuns, RunTable
from jaxsgd.training.family import Problems

FIRST_SEED = 2**31  # The search's seeds are from here on, and the comparison's are below.

# Says what is minimized in a condition.
Judge = Callable[[dict[str, Any]], Criterion]


class _Cell(NamedTuple):
    """One optimizer in one condition, with the place of each of its trials in the table."""

    name: str
    where: dict[str, Any]
    tuner: Tuner
    places: list[int]


class Tuning:
    """Runs a tuner for each optimizer and condition, all in the same rounds.

    Attributes:
        plan, run_table: Their lists of groups are replaced, in place, as trials are added.
        on_growth: Is called after that, so that a store can fill in what it has of the new runs.
    """

    def __init__(
        self,
        problems: Problems,
        optimizers: Mapping[str, Search],
        conditions: Mapping[str, Any] | None,
        judge: Judge,
        runs: int,
        seed: int,
        request: Request,
    ) -> None:
        self._searches = {name: _with_rate(x, conditions or {}) for name, x in optimizers.items()}
        spaces = {name: _example(search, {}) for name, search in self._searches.items()}
        self.study = Study(problems, spaces, conditions, request.options)
        self._judge, self._runs, self._tracing = judge, runs, Tracing()
        # One shape of tile serves every round, so that only the first compiles.
        grid = 1, round_size(runs)
        self._request = request._replace(conditions=tuple(self.study.conditions), grid=grid)
        self._cells = []
        for name, search in self._searches.items():
            for values in itertools.product(*self.study.conditions.values()):
                where = dict(zip(self.study.conditions, values, strict=True))
                glimpse = self._glimpse(_example(search, where))
                tuner = Tuner(search, runs, glimpse, np.random.default_rng(seed))
                self._cells.append(_Cell(name, where, tuner, []))
        for cell in self._cells:
            judge(cell.where)
        seeds = FIRST_SEED + (seed * MOST_SEEDS + np.arange(MOST_SEEDS)) % FIRST_SEED
        self.plan, self.run_table = Plan(seeds, [], None, 0, []), RunTable(seeds, [])
        self.on_growth: Callable[[], None] = lambda: None
        self._rounds: list[int] = []
        self._asking = [cell.tuner.asks() for cell in self._cells]
        self._asks = dict(enumerate(map(next, self._asking)))
        self._grow()

    def rounds(self, groups: list[GroupRuns]) -> Iterator[list[Goal]]:
        while self._asks:
            table = ConfigTable(self.run_table)
            for share in sorted({ask.share for ask in self._asks.values()}):
                wanted = np.zeros((len(table.configs), MOST_SEEDS), bool)
                for number, ask in self._asks.items():
                    if ask.share == share:
                        wanted[self._places(number, ask), : ask.seeds] = True
                pairs = zip(groups, table.split(wanted), strict=True)
                yield [Goal(own, _step(group_runs.records, share)) for group_runs, own in pairs]
            answers = {number: self._answer(table, number, x) for number, x in self._asks.items()}
            asks = {number: _send(self._asking[number], x) for number, x in answers.items()}
            self._asks = {number: ask for number, ask in asks.items() if ask}
            self._grow()

    def steps_left(self, group_runs: GroupRuns) -> float:
        """The group's part of the whole budget."""
        share = len(group_runs.ids) / sum(len(cell.places) for cell in self._cells)
        return share * len(self._cells) * self._runs * group_runs.steps

    def chosen(self) -> dict[str, Space]:
        """For each optimizer, its best configuration in each condition."""
        return {
            name: self._space(name, [(x, x.tuner.best) for x in self._cells if x.name == name])
            for name in self._searches
        }

    def doubts(self) -> list[str]:
        """What is wrong with the choices, in sentences."""
        return [
            f"{cell.name}{show_where(cell.where)}: {doubt}."
            for cell in self._cells
            for doubt in cell.tuner.doubts()
        ]

    def _glimpse(self, example: Space) -> float:
        """The share of a run that a glimpse takes, which must end at a record."""
        own, part = next(self.study.parts(self._request, example))
        settings, steps = own.settings(
            **{n: x for n, x in part.static.items() if n == "batch_size"}
        )
        return _step(settings.record_steps(0, steps), GLIMPSE) / steps

    def _places(self, number: int, ask: Ask) -> list[int]:
        return [self._cells[number].places[trial] for trial in ask.trials]

    def _answer(self, table: ConfigTable, number: int, ask: Ask) -> Answer:
        judge, found = self._judge(self._cells[number].where), {}
        rows = []
        for place in self._places(number, ask):
            group_runs, row = table.find(table.configs[place])
            if group_runs not in found:
                step = _step(group_runs.records, ask.share)
                ats = judge.at if ask.share == 1 else step, 0
                costs, initial = (judge._replace(at=at).costs(group_runs) for at in ats)
                each = [Criterion("train_loss", 1, at).costs(group_runs) for at in (0, step)]
                losses = np.stack(each, axis=1)[..., : ask.seeds]
                found[group_runs] = costs, initial, step / group_runs.steps, losses
            costs, initial, share, losses = found[group_runs]
            rows.append((costs[row, : ask.seeds], initial[row, : ask.seeds], share, losses[row]))
        return Answer(*map(np.array, zip(*rows, strict=True)))

    def _space(self, name: str, trials: Sequence[tuple[_Cell, int]]) -> Space:
        rows = [cell.where | cell.tuner.values(trial) for cell, trial in trials]
        return points(self._searches[name].factory, rows)

    def _grow(self) -> None:
        """Plan the groups again with the new trials, and copy the earlier runs into them."""
        count = known = sum(len(cell.places) for cell in self._cells)
        for cell in self._cells:
            cell.places.extend(range(count, count := count + len(cell.tuner) - len(cell.places)))
        if count == known:
            return
        self._rounds.append(known)
        groups, notes = list[Group](), list[str]()
        for name in self._searches:
            cells = (cell for cell in self._cells if cell.name == name)
            trials = sorted((x, (cell, k)) for cell in cells for k, x in enumerate(cell.places))
            places, space = (
                np.array([x for x, _ in trials]),
                self._space(name, [x for _, x in trials]),
            )
            for own, part in self.study.parts(self._request, space):
                part = part._replace(indices=places[part.indices])
                groups += make_groups(own, self._tracing, notes, name, space, part)
        for group in groups:
            where = {name: group.points.at(0)[name] for name in group.conditions}
            check_records(group, self._judge(where).metric)
        kept = [kept_bytes(x, len(x.points.indices), 2, parked=True) for x in groups]
        require_memory(sum(kept) + max(map(bytes_in_flight, groups)), count)
        for note in dict.fromkeys(notes if not known else ()):
            warnings.warn(note, stacklevel=4)
        self.plan.groups[:] = groups
        grown = new_run_table(self.plan).groups
        for new in grown:
            new.pruned[:] = True  # So a run that the search does not ask for is not pending.
            new.rounds = tuple(self._rounds)
            for old in (old for old in self.run_table.groups if old.space == new.space):
                _copy_runs(old, new)
        self.run_table.groups[:] = grown
        self.on_growth()


class UntilSeparated:
    """Take the runs of more and more seeds to their ends, until one optimizer wins.

    Each look at the results is a chance to be wrong, so `compare` shares its error rate among them.
    """

    def __init__(self, run_table: RunTable, counts: list[int], arguments: dict[str, Any]) -> None:
        self._run_table, self._counts, self._arguments = run_table, counts, arguments
        self._count = counts[0]
        for group_runs in run_table.groups:
            group_runs.looks = len(counts)

    def rounds(self, groups: list[GroupRuns]) -> Iterator[list[Goal]]:
        for count in self._counts:
            self._count = count
            wanted = np.arange(self._counts[-1]) < self._count
            yield [Goal(np.broadcast_to(wanted, x.reached.shape), x.steps) for x in groups]
            if self._count < self._counts[-1] and self._is_decided():
                break
        for group_runs in groups:  # So that a store does not wait for the other seeds.
            group_runs.pruned[:] = self._count < self._counts[-1]
        yield [Goal(np.zeros(x.reached.shape, bool), x.steps) for x in groups]

    def steps_left(self, group_runs: GroupRuns) -> float:
        return AllAtOnce().steps_left(group_runs)

    def so_far(self) -> RunTable:
        """The table without the seeds that were not needed."""
        return ConfigTable(self._run_table).select({"seed": self._run_table.seeds[: self._count]})

    def doubts(self) -> list[str]:
        """A sentence for each choice that diverged on some of the new seeds, but not on all."""
        table, found = ConfigTable(self.so_far()), []
        counts = (table.join(GroupRuns.status_codes) == DIVERGED).sum(axis=1)
        for place in np.flatnonzero((counts > 0) & (counts < self._count)):
            where = table.values_at(int(place), ["optimizer", *table.conditions])
            found.append(
                f"{where.pop('optimizer')}{show_where(where)}: the choice diverged on "
                f"{counts[place]} of {self._count} new seeds. Raise runs, or limit the rate."
            )
        return found

    def _is_decided(self) -> bool:
        result = Result(self.so_far())
        if len(result.optimizers) == 1 or (result.status == "diverged").any("seed").all():
            return True
        return result.compare(**self._arguments).winner is not None


def doubling(seeds: Sequence[int], most: int | None) -> tuple[list[int], list[int]]:
    """All the seeds that a comparison may take, and how many of them it has at each look."""
    counts, most = [len(seeds)], len(seeds) if most is None else as_count("max_seeds", most, 2**16)
    if most < len(seeds) or len(seeds) > 2**16:
        raise ValueError(f"{len(seeds)} seeds are more than max_seeds, {min(most, 2**16)}, allows.")
    while counts[-1] < most:
        counts.append(min(2 * counts[-1], most))
    listed = [*seeds, *range(max(seeds) + 1, max(seeds) + 1 + most - len(seeds))]
    if max(listed) >= FIRST_SEED:
        raise ValueError("the seeds from 2**31 on are those of the search. Compare on lower ones.")
    return listed, counts


def as_searches(optimizers: object) -> dict[str, Search]:
    """Name a factory or a search, and make a search of each factory."""
    is_one = isinstance(optimizers, Search) or callable(optimizers)
    named: Any = {None: optimizers} if is_one else optimizers
    if not isinstance(named, Mapping) or not named or isinstance(optimizers, Space):
        raise TypeError(
            'optimizers must be a factory or a search, or a dict of them, such as {"adam": '
            f"jaxsgd.adam}}; got {optimizers!r}. For a grid of your own, use sweep."
        )
    searches = {k: x if isinstance(x, Search) else Search(x, {}, {}) for k, x in named.items()}
    return {x.name if name is None else str(name): x for name, x in searches.items()}


def _with_rate(search: Search, conditions: Mapping[str, Any]) -> Search:
    """The search, with the learning rate if the factory takes one that nothing else sets."""
    declared, takes_any = factory_parameters(search.factory)
    is_bound = RATE in getattr(search.factory, "keywords", ())
    if is_bound or RATE in {*search.ranges, *search.fixed, *conditions}:
        return search
    if RATE in declared or takes_any:
        return dataclasses.replace(search, ranges={RATE: None} | search.ranges)
    for name in {"lr", "step_size", "stepsize"} & {*declared} - {*search.ranges, *search.fixed}:
        raise TypeError(
            f"the rate of {search.name} would not be tuned. Name its parameter {name!r} {RATE!r}, "
            "or give it a range or a value with jaxsgd.search."
        )
    return search


def _example(search: Search, where: dict[str, Any]) -> Space:
    """One point with the names of a search, by which to check them."""
    values = {n: x.quantile(np.array([0.5]))[0] if x else 1.0 for n, x in search.ranges.items()}
    return points(search.factory, [where | search.fixed | values])


def _send(asking: Asking, answer: Answer) -> Ask | None:
    try:
        return asking.send(answer)
    except StopIteration:
        return None


def _step(records: np.ndarray, share: float) -> int:
    """The record after step 0 that is nearest to a share of the run."""
    return int(records[1 + np.abs(records[1:] - share * records[-1]).argmin()])


def _copy_runs(old: GroupRuns, new: GroupRuns) -> None:
    is_here = np.isin(old.points.indices, new.points.indices)
    rows = np.searchsorted(new.points.indices, old.points.indices)
    for checkpoint in old.checkpoints(is_here[:, None]):
        new.absorb(checkpoint._replace(configs=rows[checkpoint.configs]))
