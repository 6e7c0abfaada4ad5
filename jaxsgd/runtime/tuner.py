"""The search for one optimizer's best hyperparameters in one condition. It trains nothing itself.

It brackets the learning rate on a ladder, refines all hyperparameters in rounds, and then races
the best few on further seeds. Every decision follows from the costs that it asked for, so a search
that is made again on a store asks for the same runs.
"""

import itertools
import math
from collections.abc import Generator, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxsgd.core.display import show_count
from jaxsgd.results import intervals
from jaxsgd.results.surrogate import Surrogate
from jaxsgd.spaces import Range, Search

RATE = "learning_rate"
MOST_SEEDS = 16
GLIMPSE, _RUNG = 1 / 16, 1 / 4  # Shares of a run.
_DECADES = 3  # Of a rate with no range, in one unit of its coordinate.
_LADDER, _LIMITS, _RANGE_RUNGS, _FEWEST_RUNGS = range(-9, 7), range(-25, 23), 8, 4
_GLIMPSING, _BRACKETING, _EXPLORING = 0.3, 0.6, 0.75  # Shares of the budget.
_LEVELS, _COMBINATIONS = 5, 12  # Of one integer, and of all static values. Each is compiled.
_CANDIDATES, _MODELLED, _DARING = 1024, 256, 2.0
_FAR = 0.3  # The share of the candidates that may lie anywhere in the ranges.
_FINALISTS, _APART, _EDGE = 4, 0.08, 0.03
_NEAR_FAILURE = 0.25  # A rate this close to one that diverged must prove itself on many seeds.
_STOPPED = np.finfo(float).max  # Behind every run that finished, and ahead of those that diverged.


class Ask(NamedTuple):
    """Take some trials through a `share` of the run, on the first `seeds` seeds."""

    trials: list[int]
    share: float = 1.0
    seeds: int = 1


class Answer(NamedTuple):
    """Costs over (trial, seed) there and at step 0, and the share of the run that each has had.

    Attributes:
        losses: The training loss at step 0 and there, over (trial, when, seed). It is smooth where
            a metric may be flat.
    """

    costs: np.ndarray
    initial: np.ndarray
    shares: np.ndarray
    losses: np.ndarray


Asking = Generator[Ask, Answer, Any]


def round_size(runs: int) -> int:
    """The trials of a round. It is the same on every machine, and so is the search."""
    return max(8, runs // 64 * 8)


class Tuner:
    """Each trial is a point with one coordinate for each range, in which that spans 0 to 1.

    Args:
        glimpse: The share of a run up to the record at which a glimpse of it ends.

    Attributes:
        best: The trial that it has chosen, once `asks` has ended.
    """

    def __init__(self, search: Search, runs: int, glimpse: float, rng: np.random.Generator) -> None:
        self._search, self._runs, self._rng = search, runs, rng
        self._names = sorted(search.ranges, key=lambda name: name != RATE)
        spreads = [search.ranges[name] for name in self._names]
        self._levels = {k: x for k, own in enumerate(spreads) if own and (x := _levels(own))}
        self._static = [k for k, own in enumerate(spreads) if own and _is_static(own)]
        self._has_rate = self._names[:1] == [RATE] and 0 not in self._static
        self._is_free = self._has_rate and spreads[0] is None
        self._combinations = self._static_combinations()
        each = (_FEWEST_RUNGS if self._has_rate else 1) * glimpse * len(self._combinations)
        if each > _GLIMPSING * runs:
            raise ValueError(
                f"{search.name} needs runs={math.ceil(each / _GLIMPSING)} or more, to glimpse "
                f"{show_count(len(self._combinations), 'combination')} of static values for "
                f"{glimpse:.0%} of a run. Raise runs, search fewer values, or record more often."
            )
        self._glimpses = int(_GLIMPSING * runs / glimpse / len(self._combinations))
        self._points: list[np.ndarray] = []
        self._costs: dict[int, float] = {}
        self._losses: dict[int, float] = {}
        self._midway: dict[int, float] = {}
        self._spent: dict[tuple[int, int], float] = {}
        self._initial, self._is_refined, self.best = np.inf, False, 0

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
            count = min(round_size(self._runs), int(self._left(1)) - _FINALISTS)
            if count < 2 or (self._is_refined and self._left(_EXPLORING) < count / 2):
                break
            yield from self._refine(count)
            self._is_refined = True
        self.best = yield from self._race()

    def doubts(self) -> list[str]:
        """What is wrong with the choice, if anything is."""
        ranked, found = self._ranked(), []
        if not self._costs[ranked[0]] < min(self._initial, _STOPPED):
            return ["nothing trained: no finished run was better than it began. Check the gradient"]
        if len(ranked) > 1 and self._key(ranked[0]) == self._key(ranked[-1]):
            return [f"every run ended the same, so {' and '.join(self._names)} had no effect"]
        if len(self._names) > self._has_rate and not self._is_refined:
            found.append("the budget ended before the ranges were searched. Raise runs")
        points, chosen = np.array([self._points[x] for x in ranked]), self._points[self.best]
        for axis, name in enumerate(self._names):
            if (spread := self._search.ranges[name]) is None:
                gaps = chosen[axis] - points[:, axis].min(), points[:, axis].max() - chosen[axis]
                ends, remedy = [gap == 0 for gap in gaps], "Raise runs, or give it a range"
            elif axis in self._levels and name != RATE:
                continue
            else:  # One that does not matter may end up at an edge, but not with all the leaders.
                leaders = points[: 1 if name == RATE else _FINALISTS, axis]
                reach = 1 / spread.count if spread.count else _EDGE
                ends = [
                    abs(chosen[axis] - end) < reach
                    and np.abs(leaders - end).max() < 5 * reach
                    and _value(spread, min(end, 1 - 1e-9)) != 0
                    for end in (0, 1)
                ]
                remedy = "Widen its range"
            for end in itertools.compress(("lowest", "highest"), ends):
                found.append(f"the best {name} is not bracketed: it is the {end} tried. {remedy}")
        return found

    def _key(self, trial: int) -> tuple[float, float]:
        cost = self._costs[trial]
        return cost, self._losses[trial] if cost < _STOPPED else 0

    def _ranked(self) -> list[int]:
        """The trials that have ended, best first. The training loss breaks ties."""
        return sorted(self._costs, key=self._key)

    def _left(self, share: float) -> float:
        return share * self._runs - sum(self._spent.values())

    def _add(self, points: Iterable[np.ndarray]) -> list[int]:
        first = len(self._points)
        self._points.extend(points)
        return list(range(first, len(self._points)))

    def _run(self, trials: list[int], share: float = 1.0, seeds: int = 1) -> Asking:
        """Ask, keep the accounts, and return the costs."""
        costs, initial, shares, losses = yield Ask(trials, share, seeds)
        for (trial, spent), seed in itertools.product(
            zip(trials, shares, strict=True), range(seeds)
        ):
            self._spent[trial, seed] = spent
        self._initial = float(np.median(initial[:, 0]))
        self._losses.update(zip(trials, losses[:, 1, 0], strict=True))
        if share == 1 and min(self._losses.values()) < (start := losses[:, 0].max()):
            # A model whose loss has blown up may still have a fine accuracy, by luck.
            costs = np.where(losses[:, 1] > start + abs(start), costs.clip(_STOPPED), costs)
        if share != GLIMPSE:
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
        under a decaying schedule is still reached. Each combination of static values has its own
        ladder, so all are compiled in the first round.
        """
        centres = np.full((len(self._combinations), len(self._names)), 0.5)
        centres[:, self._static] = self._combinations
        centres = self._snapped(centres)
        if not self._has_rate:
            yield from self._run(trials := self._add(centres), GLIMPSE)
            trials.sort(key=self._losses.__getitem__)
            yield from self._finish(trials[: int(self._left(_BRACKETING))])
            return
        spread = self._search.ranges[RATE]
        limits = range(spread.count or _RANGE_RUNGS) if spread else _LIMITS
        rungs = limits if spread else _LADDER
        stride = math.ceil(len(rungs) / self._glimpses)
        ladders: list[dict[int, int]] = [{} for _ in centres]

        def trial(kind: int, rung: int) -> int:
            if rung not in ladders[kind]:
                place = (rung + 0.5) / len(limits) if spread else rung / _DECADES
                (ladders[kind][rung],) = self._add([np.append(place, centres[kind, 1:])])
            return ladders[kind][rung]

        kinds = range(len(centres))
        first = [trial(kind, rung) for kind in kinds for rung in rungs[stride // 2 :: stride]]
        yield from self._run(first, GLIMPSE)
        starts = [_best_rung({k: (self._losses[x],) for k, x in own.items()}) for own in ladders]
        order = sorted(kinds, key=lambda kind: self._losses[ladders[kind][starts[kind]]])
        wanted = [(order[0], starts[order[0]] + k) for k in (0, 1, -1, -2)]
        wanted += [(kind, starts[kind]) for kind in order[1:]]
        while wanted := [x for x in wanted if x[1] in limits][: int(self._left(_BRACKETING))]:
            yield from self._finish([trial(*x) for x in wanted])
            leader = self._ranked()[0]
            kind = next(kind for kind in kinds if leader in ladders[kind].values())
            ended = {k: self._key(x) for k, x in ladders[kind].items() if x in self._costs}
            best = _best_rung(ended)
            sides = [side for side in (-1, 1) if best + side not in ended]
            wanted = [
                (kind, best + x * k) for k in (1, 2) for x in sides if best + x * k not in ended
            ]

    def _snapped(self, points: np.ndarray) -> np.ndarray:
        """Move points to the nearest values that may be tried."""
        for axis, places in self._levels.items():
            points[:, axis] = np.take(places, np.abs(points[:, axis, None] - places).argmin(axis=1))
        distances = np.abs(points[:, None, self._static] - self._combinations).sum(axis=2)
        points[:, self._static] = self._combinations[distances.argmin(axis=1)]
        return points

    def _refine(self, count: int) -> Asking:
        """Try the points that the surrogate finds promising, and stop the hopeless ones early."""
        trials, model = self._model()
        leaders = trials[:_FINALISTS]
        # Each combination of static values may need another rate, so its own best has a part too.
        own_best = {self._points[x][self._static].tobytes(): x for x in reversed(trials)}
        parents = [*leaders * len(own_best), *own_best.values()]
        near = np.array([self._points[x] for x in self._rng.choice(parents, _CANDIDATES)])
        spreads = np.exp(self._rng.uniform(np.log(0.03), np.log(0.5), (_CANDIDATES, 1)))
        points = near + spreads * self._rng.normal(size=near.shape)
        bounded = points[:, int(self._is_free) :]
        bounded[...] = np.abs((bounded + 1) % 2 - 1).clip(max=1 - 1e-9)  # Reflected at the ends.
        far = int(_FAR * _CANDIDATES)
        bounded[:far] = self._rng.random(bounded[:far].shape)
        if self._is_free:
            points[:, 0] = near[:, 0] + (points[:, 0] - near[:, 0]) / 2
        points = np.unique(self._snapped(points), axis=0)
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
        ranked = [trials[0], *ranked]
        field: list[int] = []
        for trial in (trial for trial in ranked if self._costs[trial] < _STOPPED):
            if all(
                np.abs(self._points[trial] - self._points[x]).max(initial=0) > _APART for x in field
            ):
                field.append(trial)
        racing, waiting, seeds = field[:_FINALISTS], field[_FINALISTS:], 1
        failed = [trial for trial, cost in self._costs.items() if cost == np.inf]

        def is_fragile(trial: int) -> bool:
            gaps = (np.abs(self._points[trial] - self._points[x]).max(initial=0) for x in failed)
            return min(gaps, default=np.inf) < _NEAR_FAILURE

        while len(racing) > 1 or (racing and self._names and (seeds == 1 or is_fragile(racing[0]))):
            more = min(max(seeds, 2), MOST_SEEDS - seeds, int(self._left(1) / len(racing)))
            if more < 1:
                break
            costs = yield from self._run(racing, seeds=(seeds := seeds + more))
            is_sound = (costs < _STOPPED).all(axis=1)
            failed += itertools.compress(racing, ~is_sound)
            if is_sound.any():
                racing = [
                    racing[k] for k in np.flatnonzero(is_sound)[_in_the_race(costs[is_sound])]
                ]
            else:  # They were all at the edge of stability.
                racing, waiting, seeds = waiting[:_FINALISTS], waiting[_FINALISTS:], 1
        return next((trial for trial in (*racing, *ranked) if trial not in failed), ranked[0])

    def _model(self) -> tuple[list[int], Surrogate]:
        """The trials, best first, and a model of their ranks."""
        trials = self._ranked()[:_MODELLED]
        ranks = np.unique(list(map(self._key, trials)), axis=0, return_inverse=True)[1].ravel()
        return trials, Surrogate.fit(np.array([self._points[trial] for trial in trials]), ranks)

    def _static_combinations(self) -> np.ndarray:
        """The few points that may be tried on the axes whose values are compiled in."""
        levels = {axis: self._levels[axis] for axis in self._static}
        count = max(_COMBINATIONS, *map(len, levels.values()), 0)
        if np.prod(list(map(len, levels.values()))) <= count:
            found = np.array(list(itertools.product(*levels.values())))
        else:  # A Latin hypercube, so that every level is tried.
            columns = [self._rng.permutation(np.resize(x, count)) for x in levels.values()]
            found = np.unique(np.transpose(columns), axis=0)
        return found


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


def _is_static(spread: Range) -> bool:
    return not all(isinstance(_value(spread, place), float) for place in _levels(spread))


def _best_rung(keys: Mapping[int, tuple[float, ...]]) -> int:
    """Of rates that do exactly as well the highest, since the others may do nothing at all."""
    if np.isinf(min(keys.values())[0]):
        return min(keys)
    return min(keys, key=lambda rung: (keys[rung], -rung))


def _in_the_race(costs: np.ndarray) -> np.ndarray:
    """The rows, best first, that could still lead by more than a third of the seeds' noise."""
    order = np.argsort(costs.mean(axis=1), kind="stable")
    gaps = costs[order] - costs[order[0]]
    gain = intervals.margin(intervals.deviation(gaps), costs.shape[1], 0.1) - gaps.mean(axis=1)
    return order[(gain > intervals.deviation(costs[order[0]]) / 3) | (order == order[0])]
