"""From a request to groups, engines and tiles, with nothing compiled yet."""

import dataclasses
import functools
import warnings
from collections.abc import Collection, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from jaxsgd.core.checks import as_count
from jaxsgd.core.jaxprs import nbytes
from jaxsgd.core.memory import show_bytes
from jaxsgd.core.tracing import Tracing
from jaxsgd.engines.choice import ENGINES
from jaxsgd.results.result import Result
from jaxsgd.runtime.groups import Group, Request, factory_parameters, make_groups
from jaxsgd.runtime.memory import bytes_in_flight, kept_bytes, require_memory
from jaxsgd.runtime.starts import Start
from jaxsgd.runtime.strategies import Halving
from jaxsgd.spaces import Points, Space
from jaxsgd.training.data import is_loader
from jaxsgd.training.metrics import require_metric
from jaxsgd.training.problem import Problem, require_evaluation
from jaxsgd.training.run import Run
from jaxsgd.training.sampling import as_seed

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
                + f", on up to {group.tile.threads} threads"
                * (group.tile.threads > 1)
            )
        return "\n".join(lines + self.notes)


def plan_sweep(
    request: Request,
    spaces: Space | Mapping[str, Space],
    seeds: int | Sequence[int],
    start: Run | Result | None,
    halving: Halving | None,
) -> Plan:
    """Check a request for a sweep, and plan it."""
    named = _named(spaces)
    check_request(request, [name for space in named.values() for name in space.axes])
    _check_sweep(request, named, halving)
    # A count stays a range until the sweep is known to fit in memory.
    listed = range(as_count("seeds", seeds)) if isinstance(seeds, Number) else _seed_list(seeds)
    runs = len(listed) * sum(space.size for space in named.values())
    trunks = None if start is None else Start.of(start, listed, request.options, is_branch=True)
    request = request._replace(start=trunks, seed_count=len(listed))

    def kept(group: Group, configs: int) -> int:
        return kept_bytes(group, configs, len(listed), parked=halving is not None)

    groups: list[Group] = []
    notes: list[str] = []
    offset = 0
    with Tracing() as tracing:
        groups_of = functools.partial(make_groups, request, tracing, notes)
        if runs > _LARGE:
            firsts = [(s, next(groups_of(n, s, next(s.groups(1))))) for n, s in named.items()]
            require_memory(sum(kept(first, space.size) for space, first in firsts), runs)
        for name, space in named.items():
            for points in space.groups():
                groups += groups_of(name, space, points._replace(indices=points.indices + offset))
            offset += space.size
    for group in groups:
        _check_records(group, halving)
    closed_over = {id(x): nbytes(x) for group in groups for x in group.bound.scope.arrays.values()}
    memory = sum(kept(group, len(group.points.indices)) for group in groups)
    memory += max(map(bytes_in_flight, groups)) + sum(closed_over.values())
    require_memory(memory, runs)
    notes = list(dict.fromkeys(notes))
    for note in notes:
        warnings.warn(note, stacklevel=3)
    seed_list = np.arange(len(listed)) if isinstance(listed, range) else listed
    return Plan(seed_list, groups, halving, memory, notes)


def plan_run(request: Request, optimizer: Any, seed: Any, tracing: Tracing) -> Plan:
    """Plan a sweep of one run. A loader's later batches are traced while `tracing` is open."""
    points = Points(np.zeros(1, int), request.inherited(), {})
    group = Group(request, "optimizer", optimizer, points, tracing)
    memory = kept_bytes(group, 1, 1, parked=False)
    return Plan(np.array([seed], np.int64), [group], None, memory, [])


def check_request(request: Request, swept: Collection[str] = ()) -> None:
    """The checks that `train` and `sweep` share."""
    problem, engine = request.problem, request.engine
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


def _seed_list(seeds: object) -> np.ndarray:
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


def _check_sweep(request: Request, spaces: Mapping[str, Space], halving: object) -> None:
    problem, options = request.problem, request.options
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


def _check_records(group: Group, halving: Halving | None) -> None:
    record = group.program.record.structure.unflatten(group.program.record.leaves)
    if clash := record.keys() & group.points.at(0).keys():
        raise ValueError(f"{clash.pop()!r} names a hyperparameter and a record. Rename one.")
    if halving:
        require_metric(halving.metric, [name for name, leaf in record.items() if not leaf.shape])
