"""From a request to groups, engines and tiles, with nothing compiled yet."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from jaxsgd.core.checks import as_count
from jaxsgd.core.display import show_count, show_hyperparams
from jaxsgd.core.jaxprs import nbytes
from jaxsgd.core.memory import show_bytes
from jaxsgd.core.tracing import Tracing
from jaxsgd.results.result import Result
from jaxsgd.runtime.conditions import Study
from jaxsgd.runtime.groups import Group, Request, make_groups
from jaxsgd.runtime.memory import bytes_in_flight, kept_bytes, require_memory
from jaxsgd.runtime.starts import Start
from jaxsgd.runtime.strategies import Halving
from jaxsgd.spaces import Points, Space
from jaxsgd.training.metrics import require_metric
from jaxsgd.training.problem import Problem, require_evaluation
from jaxsgd.training.run import Run
from jaxsgd.training.sampling import as_seed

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
        """The number of training loops to compile. Groups whose data alone differs share one."""
        return len({(id(group.program), group.engine.name, group.tile) for group in self.groups})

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
            f"Plan: {show_count(self.runs, 'run')}, "
            f"{show_count(self.compilations, 'compilation')}, "
            f"{show_count(self.tiles, 'tile')}, about {show_bytes(self.memory)} of memory"
        ]
        for group in self.groups:
            tile, static = group.tile, show_hyperparams(group.points.static)
            lines.append(
                f"  {', '.join(filter(None, [group.space, static]))}: "
                f"{show_count(len(group.points.indices), 'configuration')}, "
                f"{show_count(group.program.recipe.steps, 'step')}, tiles of "
                f"{show_count(tile.seeds, 'seed')} x {tile.configs}, "
                f"engine {group.engine.name} ({group.reason})"
                + f", on up to {tile.threads} threads"
                * (tile.threads > 1)
            )
        return "\n".join(lines + self.notes)


def plan_sweep(
    study: Study,
    named: Mapping[str, Space],
    seeds: int | Sequence[int],
    start: Run | Result | None,
    halving: Halving | None,
    request: Request,
) -> Plan:
    """Plan a sweep of some spaces, which have the study's conditions among their axes."""
    if not isinstance(halving, Halving | None):
        raise TypeError(f'halving must be like jaxsgd.Halving("val_loss"), got {halving!r}.')
    listed = seed_list(seeds)
    runs = len(listed) * sum(space.size for space in named.values())
    trunks = None if start is None else Start.of(start, listed, request.options, is_branch=True)
    request = request._replace(
        start=trunks, seed_count=len(listed), conditions=tuple(study.conditions)
    )

    def kept(group: Group, configs: int) -> int:
        return kept_bytes(group, configs, len(listed), parked=halving is not None)

    def groups_of(name: str, own: Request, points: Points) -> Iterator[Group]:
        return make_groups(own, tracing, notes, name, named[name], points)

    notes: list[str] = []
    with Tracing() as tracing:
        if runs > _LARGE:
            firsts = {
                x: next(groups_of(x, *next(study.parts(request, named[x], 1)))) for x in named
            }
            require_memory(sum(kept(firsts[x], space.size) for x, space in named.items()), runs)
        offsets = np.cumsum([0, *(space.size for space in named.values())])
        parts = [  # Every problem is made and checked before any is traced.
            (name, own, points._replace(indices=points.indices + offset))
            for name, offset in zip(named, offsets, strict=False)
            for own, points in study.parts(request, named[name])
        ]
        groups = [group for part in parts for group in groups_of(*part)]
    for group in groups:
        check_records(group, halving.metric if halving else None)
    closed_over = {id(x): nbytes(x) for group in groups for x in group.bound.scope.arrays.values()}
    memory = sum(kept(group, len(group.points.indices)) for group in groups)
    memory += max(map(bytes_in_flight, groups)) + sum(closed_over.values())
    require_memory(memory, runs)
    notes = list(dict.fromkeys(notes))
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return Plan(
        np.arange(len(listed)) if isinstance(listed, range) else listed,
        groups,
        halving,
        memory,
        notes,
    )


def plan_run(request: Request, optimizer: Any, seed: Any, tracing: Tracing) -> Plan:
    """Plan a sweep of one run. A loader's later batches are traced while `tracing` is open."""
    points = Points(np.zeros(1, int), request.inherited(), {})
    group = Group(request, "optimizer", optimizer, points, tracing)
    memory = kept_bytes(group, 1, 1, parked=False)
    return Plan(np.array([seed], np.int64), [group], None, memory, [])


def check_single(request: Request) -> None:
    """Check a request of `train` or `resume`."""
    if not isinstance(request.problem, Problem):
        raise TypeError(f"problem must be a jaxsgd.Problem, got {type(request.problem).__name__}.")
    require_evaluation(request.problem)


def seed_list(seeds: object) -> Any:
    """A count stays a range, until the sweep is known to fit in memory."""
    if isinstance(seeds, Number):
        return range(as_count("seeds", seeds))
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


def check_records(group: Group, metric: str | None) -> None:
    """Refuse a group whose records lack a metric, or have the name of a hyperparameter."""
    record = group.program.record.structure.unflatten(group.program.record.leaves)
    if clash := record.keys() & group.points.at(0).keys():
        raise ValueError(f"{clash.pop()!r} names a hyperparameter and a record. Rename one.")
    if metric:
        require_metric(metric, [name for name, leaf in record.items() if not leaf.shape])
