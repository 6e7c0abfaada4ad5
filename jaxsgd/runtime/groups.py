"""Trace the user's functions for each group of runs, and find or make its program."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jaxsgd.core.checks import as_count
from jaxsgd.core.traces import NeedsValues, Signature, telling
from jaxsgd.core.tracing import Scope, Tracing
from jaxsgd.core.trees import PyTree
from jaxsgd.engines.choice import choose, local_devices
from jaxsgd.runtime.program import Program, Recipe
from jaxsgd.runtime.starts import Start
from jaxsgd.spaces import Points, Space
from jaxsgd.storage.layout import Layout, to_plain
from jaxsgd.storage.skeletons import to_json
from jaxsgd.training.optimizer import Optimizer, as_optimizer
from jaxsgd.training.problem import (
    open_loader,
    parameters,
    takes_any_keyword,
    with_batch_size,
    with_handles,
)
from jaxsgd.training.records import with_probe_handles
from jaxsgd.training.run import swept_values
from jaxsgd.training.settings import Settings, resolve, resolve_like


class Request(NamedTuple):
    """What a public call asks of all its groups.

    Attributes:
        problem: A `Problem`. A sweep's is filled in for each condition.
        options: Those that `train` and `sweep` share.
        stored: The static values and the settings of the groups that its store holds.
        is_single: Whether it is for the one run of `train` or `resume`.
        conditions: The names of a sweep's.
        where: The values of those that have decided the problem and the options.
        grid: The seeds and configurations to cut every tile for, whatever runs there are.
        fewest_records: Unless the options say when to record, runs take at least so many records.
    """

    problem: Any
    options: dict[str, Any]
    engine: str
    stored: Sequence[tuple[dict[str, Any], Settings]] = ()
    keep_params: bool = True
    start: Start | None = None
    seed_count: int = 1
    is_single: bool = False
    conditions: tuple[str, ...] = ()
    where: dict[str, Any] = {}  # noqa: RUF012
    grid: tuple[int, int] | None = None
    fewest_records: int = 1

    def settings(self, **own: Any) -> tuple[Settings, int]:
        """The settings of a group that has some options of its `own`, and its further steps."""
        problem, options = self.problem, self.options | own
        if self.start:
            options = self.start.options(problem, options)
            return resolve_like(self.start.runs[0].settings, problem, **options)
        settings, steps = resolve(problem, **options)
        is_default = options.get("record_every") is None and settings.record_at is None
        if is_default and steps < self.fewest_records * settings.record_every:
            options["record_every"] = max(1, steps // self.fewest_records)
            return resolve(problem, **options)
        for static, old in self.stored:  # The default interval depends on a length that may be new.
            is_here = all(static.get(name) == to_json(x) for name, x in self.where.items())
            is_alike = (old.batch_size, old.record_at) == (settings.batch_size, settings.record_at)
            if is_here and is_alike and old.shortest_interval == old.record_every:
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


class Group:
    """Configurations that share one compiled program.

    Args:
        source: Their space, or the optimizer of a single run.
        tracing: That of the whole call.

    Attributes:
        space: The name of their space.
        conditions: The names of the values in their `points` that are never tuned.
        problem, settings: With the user's own functions, where the program has handles.
        first: The step at which its runs begin.
        records: The steps at which they take records.
        kinds: For each seed, or for all, a number that the runs of a tile must agree on.
        is_auto: Whether the engine is left open. One that is named gives the same bits every time.
        choose: Gives the engines and tiles for some number of seeds and configurations.
        engine, reason, tile: The most promising for the whole group.
    """

    def __init__(
        self, request: Request, name: str, source: Any, points: Points, tracing: Tracing
    ) -> None:
        self.space, self.points, self.problem = name, points, request.problem
        self.conditions = request.conditions
        start, tracing = request.start, Tracing(tracing)
        own = {n: x for n, x in points.static.items() if n == "batch_size"}
        self.settings, steps = request.settings(**own)
        self.first = start.step if start else 0
        if request.is_single:
            optimizer, samples, values = Optimizer.of(source, tracing), [source], points.static
        else:
            optimizer, samples, values = self._call_factory(source.factory, steps, request, tracing)
        stop = as_count("steps", self.first + steps)
        self.records = self.settings.record_steps(self.first, stop)

        self.loader = open_loader(self.problem, self.first) if self.settings.has_loader else None
        problem = with_batch_size(self.problem, self.settings.batch_size)
        problem = dataclasses.replace(problem, data=None) if self.loader else problem
        problem = with_handles(problem.bind(**values) if values else problem, tracing)
        self._recipe = Recipe(
            problem=Layout.of(problem),
            optimizer=Signature.of(Optimizer, [optimizer])[0],
            settings=with_probe_handles(self.settings, tracing),
            steps=steps,
            keep_params=request.keep_params,
            is_single=request.is_single,
            batch=Layout.of(None),
        )
        self._tracing, self._optimizer, self._arrays = tracing, optimizer, to_plain(problem)
        self._bound: dict[Layout, BoundProgram] = {}
        self.bound = self.bound_for(self.loader and self.loader.first)
        self.program = program = self.bound.program

        if start:
            start = start.onto(program.carry, self.settings, program.held_hyperparameters)
            self.records = np.union1d(start.steps(), self.records)
            for sample in samples:
                start.require_schedule(sample, program, steps)
        self.start, self.kinds = start, start.kinds(program) if start else np.zeros(1, int)

        needs_jax = _needs_jax(self.settings, self.bound.arrays) if request.is_single else ""
        given = request.engine, program.advance, program.cost
        self.is_auto, self.grid = request.engine == "auto" and not request.grid, request.grid
        self.choose = functools.cache(functools.partial(choose, *given, needs_jax=needs_jax))
        grid = self.grid or (request.seed_count, len(points.indices))
        self.engine, self.reason, self.tile = self.choose(*grid)[0]

    def bound_for(self, batch: PyTree) -> BoundProgram:
        """The program for a loader's batches that have the shape of this one."""
        if (layout := Layout.of(batch)) not in self._bound:
            recipe = self._recipe._replace(batch=layout)
            make = functools.partial(Program, recipe, self._optimizer)
            program, scope = self._tracing.build(recipe, make)
            arrays = to_plain(list(scope.arrays.values())) + self._arrays
            self._bound[layout] = BoundProgram(program, scope, arrays)
        return self._bound[layout]

    def _call_factory(
        self, factory: Callable[..., Any], steps: int, request: Request, tracing: Tracing
    ) -> tuple[Optimizer, list[optax.GradientTransformation], dict[str, Any]]:
        """The traced optimizer, some real ones, and the hyperparameters that the problem takes."""
        points, batch_size, accepted = self.points, self.settings.batch_size, self.problem.accepts
        values = {n: tracing.refer_to_floats(n, x) for n, x in points.floats.items()}
        for n, x in points.static.items():
            values[n] = x if type(x) in (type(None), bool, int) else tracing.refer_to_object(n, x)

        offered = {"total_steps": self.first + steps, "start_step": self.first}
        offered |= {"batch_size": batch_size} if batch_size else {}
        declared, takes_any = factory_parameters(factory)
        if takes_any:  # With `**kwargs` it gets what is left over too.
            declared = {*declared, *(values.keys() - {*accepted, *request.where, "batch_size"})}

        def arguments(values: dict[str, Any]) -> dict[str, Any]:
            return {n: x for n, x in (offered | values).items() if n in declared}

        # Traced values escape the factory's own checks, so it is called with real ones too.
        indices = telling(points.floats.values())
        takes_key = "key" in declared and "key" not in values
        key = {"key": jax.random.key(0)} if takes_key else {}
        samples = [as_optimizer(factory(**arguments(points.at(x)), **key)) for x in indices]
        optimizer = Optimizer.from_factory(factory, arguments(values), tracing, takes_key)
        return optimizer, samples, {n: x for n, x in values.items() if n in accepted}


def make_groups(
    request: Request, tracing: Tracing, notes: list[str], name: str, space: Space, points: Points
) -> Iterator[Group]:
    """One group for the points, or one for each value of a float that cannot be traced.

    That costs time, so it adds to the `notes`.
    """
    inherited = {n: x for n, x in request.inherited().items() if n not in space.axes}
    complete = points._replace(static=inherited | points.static)
    try:
        yield Group(request, name, space, complete, tracing)
        return
    except NeedsValues as needed:
        names, only = needed.names, needed.only
    parts = list(points.make_static(names, only))
    if len(parts) > 1 and only is None:
        notes.append(
            f"{' and '.join(names)} cannot be traced: {space.name} or the problem needs the "
            "value in Python. Each value gets a compilation of its own. The schedules in "
            "jaxsgd.schedules, and jnp.where in place of if, avoid that."
        )
    for part in parts:
        yield from make_groups(request, tracing, notes, name, space, part)


def factory_parameters(factory: Callable[..., Any]) -> tuple[Collection[str], bool]:
    """The names that a factory declares, and whether it takes others too."""
    bound = factory.keywords if isinstance(factory, functools.partial) else {}
    offered = {"total_steps", "start_step", "batch_size", "key"}
    declared = parameters(factory).keys() - (bound.keys() & offered)
    return declared, takes_any_keyword(factory)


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
