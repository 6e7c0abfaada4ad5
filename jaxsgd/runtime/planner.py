"""From a request to groups, engines and tiles, with nothing compiled yet."""

import dataclasses
import numbers
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxsgd.core.checks import as_count
from jaxsgd.core.jaxprs import nbytes
from jaxsgd.core.memory import show_bytes
from jaxsgd.core.tracing import Tracing
from jaxsgd.engines.choice import ENGINES
from jaxsgd.runtime.groups import Group, GroupMaker, Request, factory_parameters
from jaxsgd.runtime.memory import bytes_in_flight, kept_bytes, require_memory
from jaxsgd.runtime.program import Program
from jaxsgd.runtime.starts import Start
from jaxsgd.runtime.strategies import Halving
from jaxsgd.spaces import Points, Space
from jaxsgd.training.data import is_loader
from jaxsgd.training.metrics import require_metric
from jaxsgd.training.problem import (
    Problem,
    require_evaluation,
)
from jaxsgd.training.sampling import as_seed
from jaxsgd.training.settings import Settings

_RESERVED = {"config", "seed", "step", "steps", "optimizer", "status"}
_LARGE = 10_000  # Runs. A sweep with more is sized up from its first points before it is expanded.


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """What a sweep will do.

    Attributes:
        groups: Each has its `space`, its `engine` and the `reason` for it, and its `tile`.
        memory: The estimated bytes, for the results, the tiles in flight and the arrays that the
            functions close over.
        notes: What the planner had to do that costs time.
    """

    seeds: np.ndarray
    groups: list[Group]
    halving: Halving | None
    memory: int
    notes: list[str]

    @property
    def runs(self) -> int:
        """Configurations times seeds."""
        return len(self.seeds) * sum(len(group.points.indices) for group in self.groups)

    @property
    def compilations(self) -> int:
        """The number of training loops to compile: one for each group."""
        return len(self.groups)

    @property
    def tiles(self) -> int:
        """The number of tiles, before any is pruned."""
        return sum(g.tile.needed(len(self.seeds), len(g.points.indices)) for g in self.groups)

    @property
    def engine(self) -> str:
        """The engine, or both if the groups differ."""
        return " and ".join(sorted({group.engine.name for group in self.groups}))

    def __repr__(self) -> str:
        lines = [
            f"Plan: {self.runs:,} runs, {self.compilations} compilations, {self.tiles:,} tiles, "
            f"about {show_bytes(self.memory)} of memory"
        ]
        for group in self.groups:
            static = "".join(f", {name}={value!r}" for name, value in group.points.static.items())
            lines.append(
                f"  {group.space}{static}: {len(group.points.indices):,} configurations, "
                f"{group.program.recipe.steps:,} steps, tiles of {group.tile.seeds} seeds x "
                f"{group.tile.configs}, engine {group.engine.name} ({group.reason})"
            )
        return "\n".join(lines + self.notes)


def plan_sweep(
    problem: Problem,
    spaces: Space | Mapping[str, Space],
    seeds: Any,
    options: dict[str, Any],
    *,
    start: Any,
    stored: list[Settings],
    engine: str,
    halving: Halving | None,
    keep_params: bool,
) -> Plan:
    """Check a request for a sweep, and plan it."""
    named = _named(spaces)
    check_request(problem, engine, [name for space in named.values() for name in space.axes])
    _check_sweep(problem, named, options, halving)
    seed_list = None if isinstance(seeds, numbers.Number) else _seed_list(seeds)
    seed_count = as_count("seeds", seeds) if seed_list is None else len(seed_list)
    runs = seed_count * sum(space.size for space in named.values())
    if start is not None:
        listed = range(seed_count) if seed_list is None else seed_list
        start = Start.of(start, listed, options, is_branch=True)

    def kept(group: Group, configs: int) -> int:
        return kept_bytes(group, configs, seed_count, parked=halving is not None)

    groups: list[Group] = []
    offset = 0
    with Tracing() as tracing:
        request = Request(problem, seed_count, options, engine, keep_params, start, stored)
        maker = GroupMaker(request, tracing)
        if runs > _LARGE:
            firsts = [(s, next(maker.of_space(n, s, next(s.groups(1))))) for n, s in named.items()]
            require_memory(sum(kept(first, space.size) for space, first in firsts), runs)
        for name, space in named.items():
            for points in space.groups():
                groups += maker.of_space(
                    name, space, points._replace(indices=points.indices + offset)
                )
            offset += space.size
    for group in groups:
        _check_records(group.program, group.points, halving)
    closed_over = {id(x): nbytes(x) for group in groups for x in group.bound.scope.arrays.values()}
    memory = sum(kept(group, len(group.points.indices)) for group in groups)
    memory += max(map(bytes_in_flight, groups)) + sum(closed_over.values())
    require_memory(memory, runs)
    for note in maker.notes:
        warnings.warn(note, stacklevel=3)
    seed_list = np.arange(seed_count) if seed_list is None else seed_list
    return Plan(seed_list, groups, halving, memory, list(maker.notes))


def plan_run(request: Request, optimizer: Any, seed: Any, tracing: Tracing) -> Plan:
    """Plan a sweep of one run. A loader's later batches are traced while `tracing` is open."""
    group = GroupMaker(request, tracing).of_optimizer(optimizer)
    return Plan(
        np.array([seed], np.int64), [group], None, kept_bytes(group, 1, 1, parked=False), []
    )


def check_request(problem: Problem, engine: str, swept: Collection[str] = ()) -> None:
    """The checks that `train` and `sweep` share."""
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a jaxsgd.Problem, got {type(problem).__name__}.")
    if engine not in ENGINES:
        raise ValueError(f"engine must be one of {ENGINES}, got {engine!r}.")
    require_evaluation(problem, swept)


def _named(spaces: Space | Mapping[str, Space]) -> Mapping[str, Space]:
    named = {spaces.name: spaces} if isinstance(spaces, Space) else spaces
    if not isinstance(named, Mapping) or not all(
        isinstance(name, str) and isinstance(space, Space) for name, space in named.items()
    ):
        raise TypeError(
            "spaces must be a space, such as jaxsgd.grid(jaxsgd.adam, learning_rate=[0.01, 0.1]), "
            "or a dict from names to spaces."
        )
    if not named:
        raise ValueError("spaces is empty. Give at least one.")
    return named


def _seed_list(seeds: Any) -> np.ndarray:
    values = np.asarray(seeds)
    if values.ndim != 1 or not values.size:
        raise ValueError(f"seeds must be a count or a list with at least one seed, got {seeds!r}.")
    as_seed(values.min()), as_seed(values.max())
    distinct, counts = np.unique(values, return_counts=True)
    if counts.max() > 1:
        raise ValueError(
            f"seed {distinct[counts.argmax()]} is repeated. Its runs would be copies that count as "
            "evidence; give each seed once."
        )
    return values.astype(np.int64)


def _check_sweep(
    problem: Problem, spaces: Mapping[str, Space], options: dict[str, Any], halving: Any
) -> None:
    if is_loader(problem.data):
        raise TypeError(
            "a sweep cannot share a data loader. Pass arrays, or a function (key, step)."
        )
    if not isinstance(halving, Halving | None):
        raise TypeError(f'halving must be like jaxsgd.Halving("val_loss"), got {halving!r}.')
    if "sharding" in options:
        raise TypeError("sharding is for train. A sweep spreads its runs over the devices itself.")
    accepted = problem.accepts | {"batch_size"}
    for name, space in spaces.items():
        declared, takes_any = factory_parameters(space.factory)
        if reserved := space.axes.keys() & _RESERVED:
            raise ValueError(f"{reserved.pop()!r} cannot name a hyperparameter: results use it.")
        if not takes_any and (unknown := space.axes.keys() - {*declared, *accepted}):
            raise TypeError(
                f"nothing takes the hyperparameter {unknown.pop()!r} of {name!r}. The factory "
                f"declares {sorted(declared)} and the problem takes {sorted(accepted)}."
            )
        if "batch_size" in space.axes and options.get("batch_size") is not None:
            raise ValueError(f"batch_size is both an option and an axis of {name!r}. Give it once.")
        if "batch_size" in space.axes and not space.axes["batch_size"].kinds.all():
            raise ValueError(f"batch_size of {name!r} holds floats. Use whole numbers, such as 32.")


def _check_records(program: Program, points: Points, halving: Any) -> None:
    record = program.record.structure.unflatten(program.record.leaves)
    if clash := record.keys() & points.at(0).keys():
        raise ValueError(f"{clash.pop()!r} names a hyperparameter and a record. Rename one.")
    if halving:
        require_metric(halving.metric, [name for name, leaf in record.items() if not leaf.shape])
