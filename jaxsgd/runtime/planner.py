"""From a request to groups, engines and tiles, with nothing compiled yet."""

import dataclasses
import functools
import inspect
import numbers
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxsgd.core.checks import as_count
from jaxsgd.core.jaxprs import nbytes
from jaxsgd.core.memory import show_bytes
from jaxsgd.core.traces import NeedsValues, Signature, telling
from jaxsgd.core.tracing import Scope, Tracing
from jaxsgd.engines.choice import ENGINES, choose
from jaxsgd.engines.interface import Engine, Tile
from jaxsgd.runtime.halving import Halving
from jaxsgd.runtime.memory import kept_bytes, require_memory
from jaxsgd.runtime.program import Program, Recipe
from jaxsgd.spaces import Points, Space
from jaxsgd.storage.layout import Layout, to_plain
from jaxsgd.training.data import is_loader
from jaxsgd.training.metrics import require_metric
from jaxsgd.training.optimizer import Optimizer, as_optimizer
from jaxsgd.training.problem import (
    Problem,
    parameters,
    require_evaluation,
    with_batch_size,
    with_handles,
)
from jaxsgd.training.records import with_probe_handles
from jaxsgd.training.sampling import as_seed
from jaxsgd.training.settings import Settings, resolve

_RESERVED = {"config", "seed", "step", "steps", "optimizer", "status"}
_LARGE = 10_000  # Runs. A sweep with more is sized up from its first points before it is expanded.


class Group(NamedTuple):
    """Configurations that share one compiled program.

    Attributes:
        settings: With the user's own probes, where the program has handles.
        scope: This call's traces and constants.
        arrays: The inputs that all its runs share: the closed-over arrays, then the problem's.
    """

    space: str
    points: Points
    settings: Settings
    program: Program
    scope: Scope
    arrays: list[Any]
    engine: Engine
    reason: str
    tile: Tile


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """What a sweep will do.

    Attributes:
        groups: Each has its `space`, its `engine` and the `reason` for it, and its `tile`.
        memory: The estimated bytes, for the results, the tiles in flight and the arrays that the
            functions close over.
        notes: What the planner had to do that costs time.
    """

    problem: Problem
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


def make_plan(
    problem: Problem,
    spaces: Space | Mapping[str, Space],
    seeds: Any,
    options: dict[str, Any],
    *,
    engine: str,
    halving: Halving | None,
    keep_params: bool,
) -> Plan:
    """Check a request and plan it."""
    named = _named(spaces)
    _check_request(problem, named, options, engine, halving)
    seed_list = None if isinstance(seeds, numbers.Number) else _seed_list(seeds)
    seed_count = as_count("seeds", seeds) if seed_list is None else len(seed_list)
    runs = seed_count * sum(space.size for space in named.values())

    def kept(program: Program, configs: int) -> int:
        return kept_bytes(program, configs, seed_count, parked=halving is not None)

    groups, offset = [], 0
    with Tracing() as tracing:
        tracer = _Tracer(problem, options, keep_params, tracing)
        if runs > _LARGE:
            firsts = [(s, next(tracer.programs(s, next(s.groups(1))))) for s in named.values()]
            require_memory(sum(kept(first.program, space.size) for space, first in firsts), runs)
        for name, space in named.items():
            for found in (x for whole in space.groups() for x in tracer.programs(space, whole)):
                points, program = found.points, found.program
                _check_records(program, points, halving)
                chosen = choose(
                    engine, program.advance, program.cost, seed_count, len(points.indices)
                )
                points = points._replace(indices=points.indices + offset)
                groups.append(Group(name, points, *found[1:], *chosen))
            offset += space.size
    closed_over = {id(x): nbytes(x) for group in groups for x in group.scope.arrays.values()}
    memory = sum(kept(group.program, len(group.points.indices)) for group in groups)
    memory += max(map(_in_flight, groups)) + sum(closed_over.values())
    require_memory(memory, runs)
    for note in tracer.notes:
        warnings.warn(note, stacklevel=3)
    seed_list = np.arange(seed_count) if seed_list is None else seed_list
    return Plan(problem, seed_list, groups, halving, memory, list(tracer.notes))


class _Found(NamedTuple):
    """The fields of a `Group` that come from tracing."""

    points: Points
    settings: Settings
    program: Program
    scope: Scope
    arrays: list[Any]


class _Tracer:
    """Traces the user's functions for each group of a sweep, and finds or makes its program."""

    def __init__(self, problem: Problem, options: dict[str, Any], keep: bool, tracing: Tracing):
        self._problem, self._options, self._keep, self._tracing = problem, options, keep, tracing
        self._accepted = problem.accepts
        self.notes: dict[str, None] = {}

    def programs(self, space: Space, points: Points) -> Iterator[_Found]:
        """One program for the points, or one for each value of a float that cannot be traced."""
        try:
            yield self._program(space, points)
            return
        except NeedsValues as needed:
            names, only = needed.names, needed.only
        parts = list(points.make_static(names, only))
        if len(parts) > 1 and only is None:
            self.notes[
                f"{' and '.join(names)} cannot be traced: {space.name} or the problem needs the "
                "value in Python. Each value gets a compilation of its own. The schedules in "
                "jaxsgd.schedules, and jnp.where in place of if, avoid that."
            ] = None
        for part in parts:
            yield from self.programs(space, part)

    def _program(self, space: Space, points: Points) -> _Found:
        options = self._options | {n: v for n, v in points.static.items() if n == "batch_size"}
        settings, steps = resolve(self._problem, **options)
        tracing = Tracing(self._tracing)
        values = {name: tracing.refer_to_floats(name, x) for name, x in points.floats.items()}
        for name, value in points.static.items():
            is_plain = type(value) in (type(None), bool, int)
            values[name] = value if is_plain else tracing.refer_to_object(name, value)
        problem = with_batch_size(self._problem, settings.batch_size)
        problem = problem.bind(**{n: x for n, x in values.items() if n in self._accepted})
        problem = with_handles(problem, tracing)

        def arguments(values: dict[str, Any]) -> dict[str, Any]:
            """What the factory declares. With `**kwargs` it gets what is left over too."""
            declared, takes_any = _factory_parameters(space.factory)
            offered = {"total_steps": steps}
            offered |= {"batch_size": settings.batch_size} if settings.batch_size else {}
            spare = values.keys() - {*self._accepted, "batch_size"} if takes_any else ()
            return {n: x for n, x in (offered | values).items() if n in declared or n in spare}

        for index in telling(
            points.floats.values()
        ):  # Traced values escape the factory's own checks.
            as_optimizer(space.factory(**arguments(points.at(index))))
        optimizer = Optimizer.from_factory(space.factory, arguments(values), tracing)
        recipe = Recipe(
            Layout.of(problem),
            Signature.of(Optimizer, [optimizer])[0],
            with_probe_handles(settings, tracing),
            steps,
            self._keep,
        )
        program, scope = tracing.build(recipe, functools.partial(Program, recipe, optimizer))
        arrays = to_plain([list(scope.arrays.values()), problem])
        return _Found(points, settings, program, scope, arrays)


def _factory_parameters(factory: Callable[..., Any]) -> tuple[Collection[str], bool]:
    """The names that a factory declares, and whether it takes others too."""
    kinds = {parameter.kind for parameter in inspect.signature(factory).parameters.values()}
    bound = factory.keywords if isinstance(factory, functools.partial) else {}
    declared = parameters(factory).keys() - (bound.keys() & {"total_steps", "batch_size"})
    return declared, inspect.Parameter.VAR_KEYWORD in kinds


def _in_flight(group: Group) -> int:
    cost, tile = group.program.cost, group.tile
    each = tile.seeds * (tile.configs * cost.peak_bytes + cost.feed_bytes + cost.batch_bytes)
    return each * sum(device.platform == "cpu" for device in group.engine.workers)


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


def _check_request(
    problem: Problem,
    spaces: Mapping[str, Space],
    options: dict[str, Any],
    engine: str,
    halving: Any,
) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a jaxsgd.Problem, got {type(problem).__name__}.")
    if is_loader(problem.data):
        raise TypeError(
            "a sweep cannot share a data loader. Pass arrays, or a function (key, step)."
        )
    if engine not in ENGINES:
        raise ValueError(f"engine must be one of {ENGINES}, got {engine!r}.")
    if not isinstance(halving, Halving | None):
        raise TypeError(f'halving must be like jaxsgd.Halving("val_loss"), got {halving!r}.')
    if "sharding" in options:
        raise TypeError("sharding is for train. A sweep spreads its runs over the devices itself.")
    require_evaluation(problem, [name for space in spaces.values() for name in space.axes])
    accepted = problem.accepts | {"batch_size"}
    for name, space in spaces.items():
        declared, takes_any = _factory_parameters(space.factory)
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
