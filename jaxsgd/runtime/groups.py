"""Trace the user's functions for each group of runs, and find or make its program."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsgd.core.checks import as_count
from jaxsgd.core.traces import NeedsValues, Signature, telling
from jaxsgd.core.tracing import Scope, Tracing
from jaxsgd.engines.choice import Choice, choose, local_devices
from jaxsgd.engines.interface import Engine, Tile
from jaxsgd.runtime.program import Program, Recipe
from jaxsgd.runtime.starts import Start
from jaxsgd.spaces import Points, Space
from jaxsgd.storage.layout import Layout, to_plain
from jaxsgd.training.loader import Loader
from jaxsgd.training.optimizer import Optimizer, as_optimizer
from jaxsgd.training.problem import (
    Problem,
    open_loader,
    parameters,
    with_batch_size,
    with_handles,
)
from jaxsgd.training.records import with_probe_handles
from jaxsgd.training.run import swept_values
from jaxsgd.training.settings import Settings, resolve, resolve_like
from jaxsgd.training.timeline import record_steps


class Request(NamedTuple):
    """What a public call asks of all its groups.

    Attributes:
        options: Those that `train` and `sweep` share.
        stored: The settings of the groups that its store holds.
    """

    problem: Problem
    seed_count: int
    options: dict[str, Any]
    engine: str
    keep_params: bool
    start: Start | None
    stored: list[Settings]

    def settings(self, **own: Any) -> tuple[Settings, int]:
        """The settings of a group that has some options of its `own`, and its further steps."""
        problem, options = self.problem, self.options | own
        if self.start:
            options = self.start.options(problem, options)
            return resolve_like(self.start.runs[0].settings, problem, **options)
        settings, steps = resolve(problem, **options)
        for old in self.stored:  # The default interval depends on the length, which may be new.
            if old.batch_size == settings.batch_size and old.shortest_interval == old.record_every:
                return resolve_like(old, problem, **options)
        return settings, steps

    def inherited(self) -> dict[str, Any]:
        """The values that a sweep gave the problem of the runs that these go on from."""
        return swept_values(self.start.runs[0], self.problem) if self.start else {}


class BoundProgram(NamedTuple):
    """A program, with the inputs that this call gives it.

    Attributes:
        scope: This call's traces and constants.
        arrays: The inputs that all runs share: the closed-over arrays, then the problem's.
    """

    program: Program
    scope: Scope
    arrays: list[Any]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Group:
    """Configurations that share one compiled program.

    Attributes:
        problem, settings: With the user's own functions, where the program has handles.
        records: The steps at which its runs take records.
        bound_for: Gives the program for a loader's batches of some shape.
        choose: Gives the engine for some number of seeds and configurations.
    """

    space: str
    points: Points
    problem: Problem
    settings: Settings
    records: np.ndarray
    start: Start | None
    loader: Loader | None
    bound: BoundProgram
    bound_for: Callable[[Layout], BoundProgram]
    choose: Callable[[int, int], Choice]
    engine: Engine
    reason: str
    tile: Tile

    @property
    def program(self) -> Program:
        return self.bound.program


class GroupMaker:
    """Makes the groups of one request.

    Attributes:
        notes: What it had to do that costs time.
    """

    def __init__(self, request: Request, tracing: Tracing) -> None:
        self._request, self._tracing = request, tracing
        self.notes: dict[str, None] = {}

    def of_optimizer(self, optimizer: Any) -> Group:
        """The group of the single run of `train`."""
        settings, steps = self._request.settings()
        points = Points(np.zeros(1, int), self._request.inherited(), {})
        tracing = Tracing(self._tracing)
        held = Optimizer.of(optimizer, tracing)
        values = points.static
        return self._group("optimizer", points, settings, steps, values, held, [optimizer], tracing)

    def of_space(self, name: str, space: Space, points: Points) -> Iterator[Group]:
        """One group for the points, or one for each value of a float that cannot be traced."""
        try:
            yield self._of_points(name, space, points)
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
            yield from self.of_space(name, space, part)

    def _of_points(self, name: str, space: Space, points: Points) -> Group:
        request, tracing = self._request, Tracing(self._tracing)
        inherited = {n: x for n, x in request.inherited().items() if n not in space.axes}
        points = points._replace(static=inherited | points.static)
        own = {n: x for n, x in points.static.items() if n == "batch_size"}
        settings, steps = request.settings(**own)
        values = {n: tracing.refer_to_floats(n, x) for n, x in points.floats.items()}
        for n, x in points.static.items():
            values[n] = x if type(x) in (type(None), bool, int) else tracing.refer_to_object(n, x)

        first = request.start.step if request.start else 0
        offered = {"total_steps": first + steps, "start_step": first}
        offered |= {"batch_size": settings.batch_size} if settings.batch_size else {}
        declared, takes_any = factory_parameters(space.factory)
        accepted = request.problem.accepts
        if takes_any:  # With `**kwargs` it gets what is left over too.
            declared = {*declared, *(values.keys() - {*accepted, "batch_size"})}

        def arguments(values: dict[str, Any]) -> dict[str, Any]:
            return {n: x for n, x in (offered | values).items() if n in declared}

        # Traced values escape the factory's own checks, so it is called with real ones too.
        samples = [
            as_optimizer(space.factory(**arguments(points.at(index))))
            for index in telling(points.floats.values())
        ]
        optimizer = Optimizer.from_factory(space.factory, arguments(values), tracing)
        values = {n: x for n, x in values.items() if n in accepted}
        return self._group(name, points, settings, steps, values, optimizer, samples, tracing, True)

    def _group(
        self,
        space: str,
        points: Points,
        settings: Settings,
        steps: int,
        values: Mapping[str, Any],
        optimizer: Optimizer,
        samples: list[Any],
        tracing: Tracing,
        is_swept: bool = False,
    ) -> Group:
        request, start = self._request, self._request.start
        first = start.step if start else 0
        records = record_steps(first, as_count("steps", first + steps), settings.record_every)
        loader = open_loader(request.problem, first) if settings.has_loader else None
        problem = with_batch_size(request.problem, settings.batch_size)
        problem = dataclasses.replace(problem, data=None) if loader else problem
        problem = with_handles(problem.bind(**values) if values else problem, tracing)
        recipe = Recipe(
            problem=Layout.of(problem),
            optimizer=Signature.of(Optimizer, [optimizer])[0],
            settings=with_probe_handles(settings, tracing),
            steps=steps,
            keep_params=request.keep_params,
            is_single=not is_swept,
            batch=Layout.of(None),
        )
        arrays = to_plain(problem)

        @functools.cache
        def bound_for(batch: Layout) -> BoundProgram:
            own = recipe._replace(batch=batch)
            program, scope = tracing.build(own, functools.partial(Program, own, optimizer))
            return BoundProgram(program, scope, to_plain(list(scope.arrays.values())) + arrays)

        bound = bound_for(Layout.of(loader and loader.first))
        program = bound.program
        if start:
            start = start.onto(program.carry, settings, program.held_hyperparameters)
            records = np.union1d(start.steps(), records)
            for sample in samples:
                start.require_schedule(sample, program.carry, steps)
        needs_jax = "" if is_swept else _needs_jax(settings, bound.arrays)
        chooser = functools.partial(
            choose, request.engine, program.advance, program.cost, needs_jax=needs_jax
        )
        return Group(
            space,
            points,
            request.problem,
            settings,
            records,
            start,
            loader,
            bound,
            bound_for,
            chooser,
            *chooser(request.seed_count, len(points.indices)),
        )


def factory_parameters(factory: Callable[..., Any]) -> tuple[Collection[str], bool]:
    """The names that a factory declares, and whether it takes others too."""
    kinds = {parameter.kind for parameter in inspect.signature(factory).parameters.values()}
    bound = factory.keywords if isinstance(factory, functools.partial) else {}
    offered = {"total_steps", "start_step", "batch_size"}
    declared = parameters(factory).keys() - (bound.keys() & offered)
    return declared, inspect.Parameter.VAR_KEYWORD in kinds


def _needs_jax(settings: Settings, arrays: list[Any]) -> str:
    """What, if anything, needs a single run to be left to `jax.jit` as it stands."""
    home = {local_devices()[0]}
    reasons = {
        "sharding": settings.sharding is not None or not jax.sharding.get_abstract_mesh().empty,
        "arrays on other devices": any(
            x.devices() != home for x in arrays if isinstance(x, jax.Array)
        ),
        "jax_debug_nans": jax.debug_nans.value or jax.debug_infs.value,
        # Its batches may change shape, and it is read while a segment runs.
        "a data loader": settings.has_loader,
    }
    return next((reason for reason, applies in reasons.items() if applies), "")
