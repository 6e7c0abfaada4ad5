"""Pack the runs that a round asks for into tiles."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxsgd.core.fingerprint import digest
from jaxsgd.engines.choice import Choice, ranked, worth_timing
from jaxsgd.engines.interface import Tile
from jaxsgd.runtime import distributed
from jaxsgd.runtime.groups import Group
from jaxsgd.runtime.planner import Plan
from jaxsgd.runtime.strategies import Goal
from jaxsgd.runtime.tiles import Task
from jaxsgd.storage.table import GroupRuns

_COMPILE_SECONDS = 1.0

# Runs some tasks for a moment, keeps nothing, and returns the seconds of one step of a tile.
Timer = Callable[[list[Task]], float]


def make_tasks(
    plan: Plan, groups: list[GroupRuns], goals: list[Goal], round: int, timer: Timer | None
) -> Iterator[Task]:
    """Processes that share a sweep have no `timer`, since they could not agree on its verdict."""
    for index, (group, group_runs, goal) in enumerate(zip(plan.groups, groups, goals, strict=True)):
        wanted = goal.wanted & (group_runs.reached < goal.stop)
        if not wanted.any():
            continue
        pack = functools.partial(_pack, index, group, group_runs, Goal(wanted, goal.stop))
        request = digest(plan.seeds, list(group.points.floats.values()), group_runs.steps)[:12]
        grid = int(wanted.any(axis=0).sum()), int(wanted.any(axis=1).sum())
        choices, made_for = _choose(group, group_runs, grid, request, round)
        choice = choices[0]
        if timer is None:
            choice = choice._replace(tile=distributed.agree(choice.tile))
        elif group.is_auto:
            steps = goal.stop - max(int(group_runs.reached[wanted].min()), group.first)
            rivals = worth_timing(choices, group.program.cost, *grid, steps)
            choice = _fastest(group, rivals, grid, pack, timer)
        engine, _, tile = choice
        group_runs.tiles[f"{request} {round}"] = [engine.name, list(made_for), list(tile)]
        yield from pack(choice)


def _pack(
    index: int, group: Group, group_runs: GroupRuns, goal: Goal, choice: Choice
) -> Iterator[Task]:
    tile = choice.tile
    # A tile holds its optimizer's counters once, and those of the trunks may differ.
    blocks = (group_runs.blocks(goal.wanted & (group.kinds == k)) for k in np.unique(group.kinds))
    for configs, seeds, start in itertools.chain.from_iterable(blocks):
        for s, c in itertools.product(
            range(0, len(seeds), tile.seeds), range(0, len(configs), tile.configs)
        ):
            runs = configs[c : c + tile.configs], seeds[s : s + tile.seeds]
            yield Task(index, choice, *runs, start, goal.stop)


def _choose(
    group: Group, group_runs: GroupRuns, grid: tuple[int, int], request: str, round: int
) -> tuple[list[Choice], tuple[int, int]]:
    """The engines and tiles for a grid of runs, and the grid that the engines were set up for.

    Rounding can depend on both, so a request that is made again gets what it had before. A new
    request on a store gets what an earlier one had, if that saves a compilation worth saving.
    """
    if group.grid:
        return group.choose(*group.grid), group.grid
    cost, whole = group.program.cost, group_runs.reached.shape[::-1]
    earlier = {}
    for name, (engine, made_for, tile) in group_runs.tiles.items():
        if name == f"{request} {round}" or not name.startswith(request):
            same = [x for x in group.choose(*made_for) if x.engine.name == engine]
            if same:
                earlier[name] = [same[0]._replace(tile=Tile(*tile))], tuple(made_for)
    if again := earlier.get(f"{request} {round}"):
        return again
    choices = group.choose(*whole)
    if grid != whole:
        choices = ranked({x.engine: x.reason for x in choices}, cost, *grid)

    def seconds(option: tuple[list[Choice], tuple[int, int]]) -> float:
        compiling = _COMPILE_SECONDS if option is fresh else 0
        return compiling + cost.steps * option[0][0].pace(cost, *grid)

    fresh = choices, whole
    return min([fresh, *earlier.values()], key=seconds)


def _fastest(
    group: Group,
    rivals: Sequence[Choice],
    grid: tuple[int, int],
    pack: Callable[[Choice], Iterator[Task]],
    timer: Timer,
) -> Choice:
    """Time each rival with every core busy. Later calls in this process keep to the verdict."""

    def seconds(choice: Choice) -> float:
        workers = len(choice.engine.workers)
        first = list(itertools.islice(pack(choice), workers))
        return math.ceil(choice.tile.needed(*grid) / workers) * timer(first)

    key, verdicts = tuple((x.engine.name, x.tile) for x in rivals), group.program.fastest
    if len(rivals) > 1 and key not in verdicts:
        verdicts[key] = int(np.argmin(list(map(seconds, rivals))))
    return rivals[verdicts.get(key, 0)]
