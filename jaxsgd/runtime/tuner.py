"""The search for one optimizer's best hyperparameters in one condition. It trains nothing itself.

It brackets the learning rate on a ladder, refines all hyperparameters in rounds, and then races
the best few on further seeds. Every decision follows from the costs that it asked for, so a search
that is made again on a store asks for the same runs.
"""

import itertools
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxsgd.results import intervals
from jaxsgd.results.surrogate import Surrogate
from jaxsgd.spaces import Range, Search

RATE = "learning_rate"
MOST_SEEDS = 16
_GLIMPSE, _RUNG = 1 / 16, 1 / 4  # Shares of a run.
_DECADES = 3  # Of a rate with no range, in one unit of its coordinate.
_LADDER, _LIMITS, _RANGE_RUNGS = range(-9, 7), range(-25, 23), range(8)
_BRACKETING, _EXPLORING = 0.6, 0.75  # Shares of the budget.
_LEVELS, _COMBINATIONS = 5, 12  # Of one integer, and of all static values. Each is compiled.
_CANDIDATES, _MODELLED, _DARING = 1024, 256, 2.0
_FAR = 0.3  # The share of the candidates that may lie anywhere in the ranges.
_FINALISTS, _APART = 4, 0.08
_STOPPED = np.finfo(float).max  # Behind every run that finished, and ahead of those that diverged.


class Ask(NamedTuple):
    """Take some trials through a `share` of the run, on the first `seeds` seeds."""

    trials: list[int]
    share: float = 1.0
    seeds: int = 1


class Answer(NamedTuple):
    """Costs over (trial, seed) there and at step 0, and the share of the run that each has had."""

    costs: np.ndarray
    initial: np.ndarray
    shares: np.ndarray


Asking = Generator[Ask, Answer, Any]


def round_size(runs: int) -> int:
    """The trials of a round. It is the same on every machine, and so is the search."""
    return max(8, runs // 64 * 8)


class Tuner:
    """Each trial is a point with one coordinate for each range, in which that spans 0 to 1.

    Attributes:
        best: The trial that it has chosen, once `asks` has ended.
    """

    def __init__(self, search: Search, runs: int, rng: np.random.Generator) -> None:
        self._search, self._runs, self._rng = search, runs, rng
        self._names = sorted(search.ranges, key=lambda name: name != RATE)
        self._has_rate = self._names[:1] == [RATE]
        self._is_free = self._has_rate and search.ranges[RATE] is None
        self._static, self._combinations = self._static_combinations()
        self._points: list[np.ndarray] = []
        self._costs: dict[int, float] = {}
        self._spent: dict[tuple[int, int], float] = {}
        self._initial, self.best = np.inf, 0
        self._midway: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._points)

    def values(self, trial: int) -> dict[str, Any]:
        """The hyperparameters of a trial."""
        found = dict(self._search.fixed)
        for name, place in zip(self._names, self._points[trial].tolist(), strict=True):
            spread = self._search.ranges[name]
            found[name] = 10 ** (_DECADES * place) if spread is None else _value(spread, place)
        return found

    def asks(self) -> Asking:
        yield from self._bracket()
        # Two rounds resolve one axis more finely than the seeds do.
        for _ in range(2 if len(self._names) == 1 else self._runs * bool(self._names)):
            size = round_size(self._runs)
            if self._left(_EXPLORING) < size / 2:
                break
            yield from self._refine(min(size, int(self._left(1)) - _FINALISTS))
        self.best = yield from self._race()

    def doubts(self) -> list[str]:
        """What is wrong with the choice, if anything is."""
        if not self._costs[self.best] < min(self._initial, _STOPPED):
            return ["nothing trained: no run ended better than it began"]
        if not self._has_rate:
            return []
        place = self._points[self.best][0]
        offsets = np.array([self._points[trial][0] - place for trial in self._costs])
        is_closed = (offsets < 0).any(), (offsets > 0).any()
        if not self._is_free:
            is_closed = place > 0.03, place < 0.97
        ends = [end for end, ok in zip(("lowest", "highest"), is_closed, strict=True) if not ok]
        remedy = "Raise runs" if self._is_free else "Widen its range, or leave the range out"
        return (
            [f"the best {RATE} is not bracketed: it is the {ends[0]} tried. {remedy}"]
            if ends
            else []
        )

    def _left(self, share: float) -> float:
        return share * self._runs - sum(self._spent.values())

    def _add(self, points: Iterable[np.ndarray]) -> list[int]:
        first = len(self._points)
        self._points.extend(points)
        return list(range(first, len(self._points)))

    def _run(self, trials: list[int], share: float = 1.0, seeds: int = 1) -> Asking:
        """Ask, keep the accounts, and return the costs."""
        costs, initial, shares = yield Ask(trials, share, seeds)
        for (trial, spent), seed in itertools.product(
            zip(trials, shares, strict=True), range(seeds)
        ):
            self._spent[trial, seed] = spent
        self._initial = float(np.median(initial[:, 0]))
        if share != _GLIMPSE:
            (self._costs if share == 1 else self._midway).update(
                zip(trials, costs[:, 0], strict=True)
            )
        return costs

    def _finish(self, trials: list[int]) -> Asking:
        yield from self._run(trials, _RUNG)
        yield from self._run(trials)

    def _bracket(self) -> Asking:
        """Glimpse a ladder of rates, and climb from the best until worse ones flank it.

        The glimpse only says where to begin. Finished runs decide, so a rate that starts badly
        under a decaying schedule is still reached.
        """
        centres = np.full((len(self._combinations), len(self._names)), 0.5)
        centres[:, self._static] = self._combinations
        if not self._has_rate:
            yield from self._run(trials := self._add(centres), _GLIMPSE)
            yield from self._finish(trials[: int(self._left(_BRACKETING))])
            return
        rungs, limits = (_LADDER, _LIMITS) if self._is_free else (_RANGE_RUNGS, _RANGE_RUNGS)

        def at(rung: int, centre: np.ndarray = centres[0]) -> np.ndarray:
            place = rung / _DECADES if self._is_free else (rung + 0.5) / len(rungs)
            return np.append(place, centre[1:])

        ladder = dict(zip(rungs, self._add(map(at, rungs)), strict=True))
        # The other static values are glimpsed too, so that all is compiled in the first round.
        others = self._add(at(rungs[len(rungs) // 2 - 1], centre) for centre in centres[1:])
        costs = yield from self._run([*ladder.values(), *others], _GLIMPSE)
        best = _best_rung(dict(zip(rungs, costs[:, 0], strict=False)))
        wanted, ended = [best - 2, best - 1, best, best + 1], dict[int, float]()
        while wanted := [rung for rung in wanted if rung in limits and rung not in ended]:
            new = [rung for rung in wanted if rung not in ladder]
            ladder |= dict(zip(new, self._add(map(at, new)), strict=True))
            yield from self._finish([ladder[rung] for rung in wanted])
            ended |= {rung: self._costs[ladder[rung]] for rung in wanted}
            best = _best_rung(ended)
            wanted = [
                best + side * k for side in (-1, 1) if best + side not in ended for k in (1, 2)
            ]
            if self._left(_BRACKETING) < len(wanted):
                break

    def _refine(self, count: int) -> Asking:
        """Try the points that the surrogate finds promising, and stop the hopeless ones early."""
        trials, model = self._model()
        leaders = sorted(trials, key=self._costs.__getitem__)[:_FINALISTS]
        near = np.array([self._points[x] for x in self._rng.choice(leaders, _CANDIDATES)])
        spreads = np.exp(self._rng.uniform(np.log(0.03), np.log(0.5), (_CANDIDATES, 1)))
        points = near + spreads * self._rng.normal(size=near.shape)
        bounded = points[:, int(self._is_free) :]
        bounded[...] = np.abs((bounded + 1) % 2 - 1).clip(max=1 - 1e-9)  # Reflected at the ends.
        far = int(_FAR * _CANDIDATES)
        bounded[:far] = self._rng.random(bounded[:far].shape)
        if self._is_free:
            points[:, 0] = near[:, 0] + (points[:, 0] - near[:, 0]) / 2
        distances = np.abs(points[:, None, self._static] - self._combinations).sum(axis=2)
        points[:, self._static] = self._combinations[distances.argmin(axis=1)]
        points = np.unique(points, axis=0)
        points = points[~(points[:, None] == model.x).all(axis=2).any(axis=1)]
        if not len(points):
            return
        new = self._add(points[model.promising(points, min(count, len(points)), _DARING)])
        costs = (yield from self._run(new, _RUNG))[:, 0]
        # A run is judged against how the leaders stood here, and not against fast starters.
        slowest = max(self._midway[trial] for trial in leaders)
        bar = (self._initial + slowest) / 2 if slowest < self._initial else np.inf
        self._costs |= {x: max(cost, _STOPPED) for x, cost in zip(new, costs, strict=True)}
        if hopeful := [trial for trial, cost in zip(new, costs, strict=True) if cost < bar]:
            yield from self._run(hopeful)

    def _race(self) -> Asking:
        """Give further seeds to the best few while they could change the choice, and return it."""
        trials, model = self._model()
        ranked = [trials[k] for k in np.argsort(model.mean(model.x), kind="stable")]
        ranked = [min(trials, key=self._costs.__getitem__), *ranked]
        field: list[int] = []
        for trial in (trial for trial in ranked if self._costs[trial] < _STOPPED):
            if all(
                np.abs(self._points[trial] - self._points[x]).max(initial=0) > _APART for x in field
            ):
                field.append(trial)
        racing, waiting, seeds = field[:_FINALISTS], field[_FINALISTS:], 1
        while len(racing) > 1 or (racing and seeds == 1 and self._names):
            more = min(max(seeds, 2), MOST_SEEDS - seeds, int(self._left(1) / len(racing)))
            if more < 1:
                break
            costs = yield from self._run(racing, seeds=(seeds := seeds + more))
            is_sound = np.isfinite(costs).all(axis=1)
            if is_sound.any():
                racing = [
                    racing[k] for k in np.flatnonzero(is_sound)[_in_the_race(costs[is_sound])]
                ]
            else:  # They were all at the edge of stability.
                racing, waiting, seeds = waiting[:_FINALISTS], waiting[_FINALISTS:], 1
        return [*racing, *ranked][0]

    def _model(self) -> tuple[list[int], Surrogate]:
        trials = sorted(self._costs, key=self._costs.__getitem__)[:_MODELLED]
        points = np.array([self._points[trial] for trial in trials])
        return trials, Surrogate.fit(points, np.array([self._costs[trial] for trial in trials]))

    def _static_combinations(self) -> tuple[list[int], np.ndarray]:
        """The axes whose values are compiled in, and the few points on them that may be tried."""
        levels = {}
        for axis, name in enumerate(self._names):
            if (spread := self._search.ranges[name]) and (places := _levels(spread)):
                levels[axis] = places
        count = max(_COMBINATIONS, *map(len, levels.values()), 0)
        if np.prod(list(map(len, levels.values()))) <= count:
            found = np.array(list(itertools.product(*levels.values())))
        else:  # A Latin hypercube, so that every level is tried.
            columns = [self._rng.permutation(np.resize(x, count)) for x in levels.values()]
            found = np.unique(np.transpose(columns), axis=0)
        return list(levels), found[np.argsort(np.abs(found - 0.5).sum(axis=1), kind="stable")]


def _value(spread: Range, place: float) -> Any:
    value = spread.quantile(np.array([place]))[0]
    return value.item() if isinstance(value, np.generic) else value


def _levels(spread: Range) -> list[float]:
    """A place for each value of a choice, for a few of an integer, and none for floats."""
    if spread.count:
        return ((np.arange(spread.count) + 0.5) / spread.count).tolist()
    if isinstance(_value(spread, 0.5), float):
        return []
    places = np.linspace(0, 1 - 1e-9, _LEVELS).tolist()
    return list({_value(spread, place): place for place in places}.values())


def _best_rung(costs: dict[int, float]) -> int:
    """Of rates that do equally well the highest, since the others may do nothing at all."""
    if np.isinf(min(costs.values())):
        return min(costs)
    return min(costs, key=lambda rung: (costs[rung], -rung))


def _in_the_race(costs: np.ndarray) -> np.ndarray:
    """The rows, best first, that could still lead by more than a third of the seeds' noise."""
    order = np.argsort(costs.mean(axis=1), kind="stable")
    gaps = costs[order] - costs[order[0]]
    gain = intervals.margin(intervals.deviation(gaps), costs.shape[1], 0.1) - gaps.mean(axis=1)
    return order[(gain > intervals.deviation(costs[order[0]]) / 3) | (order == order[0])]
