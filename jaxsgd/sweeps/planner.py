"""From a request to groups, engines and tiles, with nothing compiled yet."""

import dataclasses
import functools
import numbers
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsgd.engines.choice import ENGINES, choose
from jaxsgd.engines.interface import Engine, Stage, Tile
from jaxsgd.sweeps.digests import digest
from jaxsgd.sweeps.halving import Halving
from jaxsgd.sweeps.layout import Layout
from jaxsgd.sweeps.memory import kept_bytes, require_memory, show_bytes
from jaxsgd.sweeps.program import Program, Recipe, build_optimizer, factory_parameters
from jaxsgd.sweeps.spaces import Points, Space
from jaxsgd.training.cache import cached, remember
from jaxsgd.training.data import is_loader
from jaxsgd.training.metrics import require_metric
from jaxsgd.training.problem import Problem
from jaxsgd.training.sampling import as_seed
from jaxsgd.training.settings import as_count, resolve

_RESERVED = {"config", "seed", "step", "steps", "optimizer", "status"}
_NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_LARGE = 10_000  # Runs. A sweep with more is sized up from its first points before it is expanded.


class Group(NamedTuple):
    """Configurations that share one compiled program."""

    space: str
    points: Points
    program: Program
    engine: Engine
    reason: str
    tile: Tile


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """What a sweep will do.

    Attributes:
        groups: Each has its `space`, its `engine` and the `reason` for it, and its `tile`.
        memory: The estimated bytes, for the results and for the tiles in flight.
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
    retrace: bool = False,
) -> Plan:
    """Check a request and plan it. With `retrace`, no earlier trace of a function is trusted."""
    named = _named(spaces)
    _check_request(problem, named, options, engine, halving)
    seed_list = None if isinstance(seeds, numbers.Number) else _seed_list(seeds)
    seed_count = as_count("seeds", seeds) if seed_list is None else len(seed_list)
    tracer = _Tracer(problem, options, keep_params, retrace)

    def kept(program: Program, configs: int) -> int:
        return kept_bytes(program, configs, seed_count, parked=halving is not None)

    runs = seed_count * sum(space.size for space in named.values())
    if runs > _LARGE:
        firsts = [(s, next(tracer.programs(s, next(s.groups(1))))[1]) for s in named.values()]
        require_memory(sum(kept(program, space.size) for space, program in firsts), runs)

    groups, offset = [], 0
    for name, space in named.items():
        for whole in space.groups():
            for points, program in tracer.programs(space, whole):
                _check_program(program, points, halving)
                grid = program.cost, seed_count, len(points.indices)
                chosen = choose(engine, program.advance(), *grid)
                points = points._replace(indices=points.indices + offset)
                groups.append(Group(name, points, program, *chosen))
        offset += space.size
    memory = sum(kept(group.program, len(group.points.indices)) for group in groups)
    memory += max(map(_in_flight, groups))
    require_memory(memory, runs)
    for note in tracer.notes:
        warnings.warn(note, stacklevel=3)
    seed_list = np.arange(seed_count) if seed_list is None else seed_list
    return Plan(problem, seed_list, groups, halving, memory, list(tracer.notes))


class _Tracer:
    """Makes the programs of a sweep, or finds them in the cache."""

    def __init__(self, problem: Problem, options: dict[str, Any], keep: bool, retrace: bool):
        self._problem, self._options, self._keep, self._retrace = problem, options, keep, retrace
        self._layout, self._accepted = Layout.of(problem), tuple(sorted(problem.accepts))
        self.notes: dict[str, None] = {}

    def programs(self, space: Space, points: Points) -> Iterator[tuple[Points, Program]]:
        """One program for the points, or one for each value of a float that cannot be traced."""
        options = self._options | {n: v for n, v in points.static.items() if n == "batch_size"}
        settings, steps = resolve(self._problem, **options)
        floats = tuple(sorted(points.floats))
        recipe = Recipe(
            self._layout,
            self._accepted,
            space.factory,
            points.static,
            floats,
            settings,
            steps,
            self._keep,
        )
        build = functools.partial(_build, recipe, points.at(0))
        if self._retrace:
            program = build()
        else:
            with cached(recipe, build) as (program, _):
                pass
        if isinstance(program, Program):
            yield points, program
            return
        self.notes[
            f"{' and '.join(program)} cannot be traced: {space.name} or the problem needs the "
            "value in Python. Each value gets a compilation of its own. The schedules in "
            "jaxsgd.schedules, and jnp.where in place of if, avoid that."
        ] = None
        for part in points.make_static(program):
            yield from self.programs(space, part)


def _build(recipe: Recipe, example: dict[str, Any]) -> Program | list[str]:
    """The program, or the names of the floats whose values Python code needs."""

    def traces(floats: tuple[str, ...]) -> Program | None:
        static = {name: value for name, value in example.items() if name not in floats}
        try:
            return Program(recipe._replace(static=static, floats=floats), _share)
        except _NEEDS_A_VALUE:
            if not floats:
                raise
            return None

    program = traces(recipe.floats)
    if program is not None:
        program.advance()  # Now, while the cache is watching what tracing touches.
        return program
    traces(())  # If this fails too, the floats are not to blame.
    return [name for name in recipe.floats if traces((name,)) is None] or list(recipe.floats)


def _share(stage: Stage) -> Stage:
    """The first stage that was seen to compute the same, with what has been compiled for it."""
    return remember(
        (digest(stage.jaxpr), stage.inputs, stage.outputs, *stage.jaxpr.in_avals), stage
    )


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


def _check_program(program: Program, points: Points, halving: Any) -> None:
    # Traced values escape the factory's own checks, so show it the extremes of each.
    extremes = {int(at) for x in points.floats.values() for at in (x.argmin(), x.argmax())}
    for index in extremes:
        build_optimizer(program.recipe, points.at(index))
    record = program.record.structure.unflatten(program.record.leaves)
    if clash := record.keys() & points.at(0).keys():
        raise ValueError(f"{clash.pop()!r} names a hyperparameter and a record. Rename one.")
    if halving:
        require_metric(halving.metric, [name for name, leaf in record.items() if not leaf.shape])
