"""Pack the runs that a round asks for into tiles."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxsgd.core.fingerprint import digest
from jaxsgd.engines.choice import Choice
from jaxsgd.engines.interface import Tile, grid_pace
from jaxsgd.runtime import distributed
from jaxsgd.runtime.groups import Group
from jaxsgd.runtime.planner import Plan
from jaxsgd.runtime.strategies import Goal
from jaxsgd.runtime.tiles import Task
from jaxsgd.storage.table import GroupRuns

_COMPILE_SECONDS = 1.0


def make_tasks(
    plan: Plan, groups: list[GroupRuns], goals: list[Goal], round: int, *, is_shared: bool
) -> Iterator[Task]:
    for index, (group, group_runs, goal) in enumerate(zip(plan.groups, groups, goals, strict=True)):
        wanted = goal.wanted & (group_runs.reached < goal.stop)
        if not wanted.any():
            continue
        request = digest(plan.seeds, list(group.points.floats.values()), group_runs.steps)[:12]
        grid = int(wanted.any(axis=0).sum()), int(wanted.any(axis=1).sum())
        choice, made_for = _choose(group, group_runs, grid, request, round)
        tile = distributed.agree(choice.tile) if is_shared else choice.tile
        choice = choice._replace(tile=tile)
        group_runs.tiles[f"{request} {round}"] = [choice.engine.name, list(made_for), list(tile)]
        # A tile holds its optimizer's counters once, and those of the trunks may differ.
        blocks = (group_runs.blocks(wanted & (group.kinds == k)) for k in np.unique(group.kinds))
        for configs, seeds, start in itertools.chain.from_iterable(blocks):
            for s, c in itertools.product(
                range(0, len(seeds), tile.seeds), range(0, len(configs), tile.configs)
            ):
                runs = configs[c : c + tile.configs], seeds[s : s + tile.seeds]
                yield Task(index, choice, *runs, start, goal.stop)


def _choose(
    group: Group, group_runs: GroupRuns, grid: tuple[int, int], request: str, round: int
) -> tuple[Choice, tuple[int, int]]:
    """The engine and the tile for a grid of runs, and the grid that the engine was set up for.

    Rounding can depend on both, so a request that is made again gets what it had before. A new
    request on a store gets what an earlier one had, if that saves a compilation worth saving.
    """
    cost, whole = group.program.cost, group_runs.reached.shape[::-1]
    earlier = {}
    for name, (engine, made_for, tile) in group_runs.tiles.items():
        if name == f"{request} {round}" or not name.startswith(request):
            choice = group.choose(*made_for)
            if choice.engine.name == engine:
                earlier[name] = choice._replace(tile=Tile(*tile)), tuple(made_for)
    if again := earlier.get(f"{request} {round}"):
        return again
    tile = group.tile if grid == whole else group.engine.tile(cost, *grid)
    fresh = Choice(group.engine, group.reason, tile), whole

    def seconds(option: tuple[Choice, tuple[int, int]]) -> float:
        running = cost.steps * grid_pace(option[0].engine, cost, option[0].tile, *grid)
        return running + _COMPILE_SECONDS * (option is fresh)

    return min([fresh, *earlier.values()], key=seconds)
