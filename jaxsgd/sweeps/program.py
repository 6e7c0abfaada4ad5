"""The traced program of one group of runs."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsgd.engines.cost import Cost, count_work
from jaxsgd.engines.interface import BY_CONFIG, BY_RUN, BY_SEED, SHARED, Axes, Stage
from jaxsgd.sweeps.digests import digest
from jaxsgd.sweeps.layout import Layout
from jaxsgd.sweeps.tracing import Traced, depends, trace
from jaxsgd.training import step
from jaxsgd.training.loop import advance
from jaxsgd.training.problem import Problem, parameters
from jaxsgd.training.records import as_optimizer, eval_params, outcome, record
from jaxsgd.training.sampling import Stream, stream_key
from jaxsgd.training.settings import Settings
from jaxsgd.training.step import Carry, Trial
from jaxsgd.training.timeline import EqualLegs, Legs, capacity, record_steps

_FEED_ROWS = 2**15
_RECORD_BYTES = 2**13  # For each run in a segment.
_MAX_ROOM = 2**20
_UNROLL = 10
_UNROLL_FROM = (
    20_000  # Steps. Unrolling doubles the compile time, which a shorter run never repays.
)


class Recipe(NamedTuple):
    """All that decides a program. The values of floats, seeds and data are its inputs."""

    problem: Layout
    accepted: tuple[str, ...]
    factory: Callable[..., Any]
    static: dict[str, Any]
    floats: tuple[str, ...]
    settings: Settings
    steps: int
    keep_params: bool


class Program:
    """The stages of a run. Each takes the seed, the floats and the problem's arrays first.

    Attributes:
        initialize: Gives the model, from the `model_floats` alone. Groups can share it.
        begin: From the model to the carry.
        finish: From the carry to the outcome.
        order: From the seed and a cursor to the rows of a segment; `None` for a full batch.
        digests: Of the user's functions one by one, so that a store can tell which has changed.
        room: The most steps in a segment.
        pace: The seconds that one step of a tile was last seen to take, by engine and tile.
    """

    def __init__(self, recipe: Recipe, share: Callable[[Stage], Stage]) -> None:
        self.recipe, settings = recipe, recipe.settings
        self.records = record_steps(0, recipe.steps, settings.record_every)
        floats = dict.fromkeys(sorted(recipe.floats), 0.0)
        self._given = Layout.of(np.uint32(0)), Layout.of(floats), recipe.problem
        self.pace: dict[Any, float] = {}

        self.model_floats = tuple(name for name in floats if name in recipe.accepted)
        model = trace(
            self._model,
            self._given[0],
            Layout.of({name: floats[name] for name in self.model_floats}),
            recipe.problem,
        )
        begin = self._trace(lambda trial, model: (step.begin(trial, *model),), *model.results)
        (self.carry,) = begin.results
        parts = {"init": model} | self._trace_parts()
        self.digests = {name: digest(traced) for name, traced in parts.items()}
        finish = self._trace(self._outcome, self.carry)
        self.record, self.outcome = parts["evaluate or probes"].results[0], finish.results[0]
        self.carry_axes = self._carry_axes(begin, parts["optimizer"])

        most = _FEED_ROWS // settings.sampler.batch_size if settings.sampler else _MAX_ROOM
        most_legs = max(1, _RECORD_BYTES // self.record.nbytes)
        most = min(max(most, 16), most_legs * settings.record_every)
        self.room, self.max_legs = capacity(recipe.steps, settings.record_every, most)
        self.cost = self._cost(parts)

        by_config = [False] + [True] * len(self.model_floats) + [False] * len(recipe.problem.leaves)
        model_axes = Axes(seed=True, config=any(depends(model.jaxpr, by_config)))
        self.initialize = share(self._stage(model, [], [model_axes]))
        self.begin = self._stage(begin, [model_axes], [self.carry_axes])
        self.finish = self._stage(finish, [self.carry_axes], [BY_RUN])
        self.order = share(self._order()) if settings.sampler else None
        self._advance: dict[EqualLegs | None, Stage] = {}

    def advance(self, legs: EqualLegs | None = None) -> Stage:
        """From the carry, the rows and the legs to the carry and the records.

        The legs are inputs, unless they are given here.
        """
        if legs not in self._advance:
            unroll = _UNROLL if self.recipe.steps >= _UNROLL_FROM else 1

            segment = functools.partial(advance, unroll=unroll, turned=legs is None)
            sampler = self.recipe.settings.sampler
            rows = sampler and jax.ShapeDtypeStruct((self.room + 1, sampler.batch_size), np.int32)
            blank = legs or Legs(np.int32(0), np.zeros(self.max_legs, np.int32), np.True_)
            self._advance[legs] = self._stage(
                self._trace(segment, self.carry, Layout.of(rows), Layout.of(blank)),
                [self.carry_axes, BY_SEED, SHARED],
                [self.carry_axes, BY_RUN],
                once=False,
            )
        return self._advance[legs]

    def _trace(self, function: Callable[..., Any], *arguments: Layout) -> Traced:
        def with_trial(seed: Any, floats: dict[str, Any], problem: Problem, *rest: Any) -> Any:
            optimizer = build_optimizer(self.recipe, self.recipe.static | floats)
            trial = Trial(self._bind(problem, floats), optimizer, self.recipe.settings, seed)
            return function(trial, *rest)

        return trace(with_trial, *self._given, *arguments)

    def _bind(self, problem: Problem, floats: dict[str, Any]) -> Problem:
        values = _offered(self.recipe) | self.recipe.static | floats
        return problem.bind(**{n: values[n] for n in self.recipe.accepted if n in values})

    def _model(self, seed: Any, floats: dict[str, Any], problem: Problem) -> tuple[Any]:
        return (self._bind(problem, floats).initialize(stream_key(seed, Stream.INIT)),)

    def _stage(
        self, traced: Traced, inputs: list[Any], outputs: list[Any], *, once: bool = True
    ) -> Stage:
        return traced.stage([BY_SEED, BY_CONFIG, SHARED, *inputs], outputs, once=once)

    def _order(self) -> Stage:
        sampler = self.recipe.settings.sampler
        assert sampler is not None
        traced = trace(
            lambda seed, cursor: (sampler.batches(seed, cursor, self.room + 1),),
            self._given[0],
            Layout.of(sampler.cursor(0)),
        )
        return traced.stage([BY_SEED, SHARED], [BY_SEED], once=False)

    def _outcome(self, trial: Trial, carry: Carry) -> tuple[dict[str, Any]]:
        end = outcome(trial, carry)
        kept = {"diverged": end.diverged, "stopped_at": end.stopped_at}
        if self.recipe.keep_params:
            kept |= {"params": end.params, "state": end.state}
        best = end.best and end.best._asdict()
        if best and not self.recipe.keep_params:
            best = {"step": best["step"], "value": best["value"]}
        return (kept | {"best": best, "first_loss": carry.guard.first_loss},)

    def _trace_parts(self) -> dict[str, Traced]:
        sampler = self.recipe.settings.sampler
        rows = Layout.of(sampler and np.zeros(sampler.batch_size, np.int32))
        data = self._trace(lambda t, c, rows: (step.fetch(t, c.step, rows),), self.carry, rows)

        def loss(trial: Trial, carry: Carry, batch: Any) -> tuple[Any, ...]:
            key = stream_key(trial.seed, Stream.LOSS, carry.step)
            return step.gradient(trial, carry, batch, key)

        def optimizer(trial: Trial, carry: Carry, value: Any, grads: Any) -> tuple[Any, ...]:
            def stand_in(params: Any) -> jax.Array:  # For a line search: it depends on everything.
                return value + sum(abs(leaf).sum() for leaf in jax.tree.leaves(params))

            updates, opt_state = step.update(trial, carry, value, grads, stand_in)
            return carry._replace(opt_state=opt_state), updates, trial.optimizer.init(carry.params)

        def measures(trial: Trial, carry: Carry, batch: Any) -> tuple[Any, ...]:
            return record(trial, carry, batch)[1], eval_params(trial, carry)

        gradient = self._trace(loss, self.carry, *data.results)
        return {
            "data": data,
            "loss": gradient,
            "optimizer": self._trace(optimizer, self.carry, *gradient.results[:2]),
            "evaluate or probes": self._trace(measures, self.carry, *data.results),
        }

    def _carry_axes(self, begin: Traced, optimizer: Traced) -> list[Axes]:
        """Counters that every run agrees on have no axes, so what they feed is computed once."""
        names = [leaf.name for leaf in self.carry.leaves]
        first = depends(begin.jaxpr, [True] * len(begin.jaxpr.in_avals))
        # Skipped and stopped steps leave the optimizer's counters behind, in some runs only.
        in_lockstep = not any(name.startswith((".loss_scale", ".plateau")) for name in names)
        varies = [
            name != ".step"
            and not (in_lockstep and name.startswith(".opt_state") and leaf.shape == () and not own)
            for name, leaf, own in zip(names, self.carry.leaves, first, strict=True)
        ]
        update = optimizer.jaxpr
        before = sum(len(layout.leaves) for layout in self._given)
        while True:
            marked = [True] * len(update.in_avals)
            marked[before : before + len(varies)] = varies
            wider = [a or b for a, b in zip(varies, depends(update, marked), strict=False)]
            if wider == varies:
                return [BY_RUN if flag else SHARED for flag in varies]
            varies = wider

    def _cost(self, parts: dict[str, Traced]) -> Cost:
        loss, update, measures = (
            count_work(parts[name].jaxpr.jaxpr)
            for name in ("loss", "optimizer", "evaluate or probes")
        )
        share = len(self.records) / self.recipe.steps
        products = loss.products + update.products + share * measures.products
        elements = loss.elements + update.elements + share * measures.elements
        batch_bytes = parts["data"].results[0].nbytes
        sampler = self.recipe.settings.sampler
        scratch = 4 * loss.elements / max(1, self._microbatches())
        kept = 2 * self.carry.nbytes + self.outcome.nbytes + self.max_legs * self.record.nbytes
        return Cost(
            work=loss._replace(products=products, elements=elements),
            steps=self.recipe.steps,
            itemsize=max(x.dtype.itemsize for x in parts["loss"].results[1].leaves),
            live_bytes=self.carry.nbytes + 4 * loss.largest,
            peak_bytes=int(kept + max(scratch, 4 * measures.largest)),
            batch_bytes=batch_bytes if sampler else 0,
            feed_bytes=4 * (self.room + 1) * sampler.batch_size if sampler else 0,
        )

    def _microbatches(self) -> float:
        settings = self.recipe.settings
        return (settings.batch_size or 0) / (settings.microbatch_size or np.inf)


def build_optimizer(recipe: Recipe, values: dict[str, Any]) -> Any:
    """Call the factory with what it declares. With `**kwargs` it gets what is left over too."""
    declared, takes_any = factory_parameters(recipe.factory)
    offered = {"total_steps": recipe.steps} | _offered(recipe)
    spare = {
        n: v for n, v in values.items() if takes_any and n not in {*recipe.accepted, "batch_size"}
    }
    chosen = {name: value for name, value in (offered | values).items() if name in declared}
    return as_optimizer(recipe.factory(**spare | chosen))


def _offered(recipe: Recipe) -> dict[str, Any]:
    return {"batch_size": size} if (size := recipe.settings.batch_size) else {}


def factory_parameters(factory: Callable[..., Any]) -> tuple[Collection[str], bool]:
    """The names that a factory declares, and whether it takes others too."""
    kinds = {parameter.kind for parameter in inspect.signature(factory).parameters.values()}
    bound = factory.keywords if isinstance(factory, functools.partial) else {}
    declared = parameters(factory).keys() - (bound.keys() & {"total_steps", "batch_size"})
    return declared, inspect.Parameter.VAR_KEYWORD in kinds
