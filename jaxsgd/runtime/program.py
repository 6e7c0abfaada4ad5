"""The traced program of one group of runs."""

import dataclasses
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsgd.core.cache import CACHE
from jaxsgd.core.fingerprint import digest, fingerprint, outline
from jaxsgd.core.flops import count_flops, is_dynamic
from jaxsgd.core.jaxprs import Graph, nbytes
from jaxsgd.core.tracing import Call, Scope
from jaxsgd.core.trees import PyTree
from jaxsgd.engines.cost import Cost, count_looped, count_work
from jaxsgd.engines.interface import BY_CONFIG, BY_RUN, BY_SEED, SHARED, Axes, Stage, Tile
from jaxsgd.optimizers.solutions import find_states
from jaxsgd.runtime.stages import Marks, Traced, trace
from jaxsgd.storage.layout import Layout
from jaxsgd.training import step
from jaxsgd.training.loader import feed_length
from jaxsgd.training.loop import advance
from jaxsgd.training.optimizer import Optimizer
from jaxsgd.training.problem import ROLES, Problem
from jaxsgd.training.records import Record, eval_model, outcome, record
from jaxsgd.training.sampling import Sampler, Stream, stream_key
from jaxsgd.training.settings import Settings
from jaxsgd.training.step import Carry, RunSpec
from jaxsgd.training.timeline import EqualIntervals, Intervals, capacity

_SEED = Layout.of(np.uint32(0))
_FEED_ROWS, _MOST_ROWS = 2**15, 2**20
_SEGMENTS = 64
_RECORD_BYTES = 2**13  # For each run in a segment.
_SINGLE = 8  # A run that is alone has room for segments this many times as large.
_MAX_STEPS = 2**20
_CACHED_BYTES = 2**15  # A step with no larger array is never worth taking in parts.
_UNROLL = 10
# Steps. Unrolling doubles the compile time, which a shorter run never repays.
_UNROLL_FROM = 20_000


class Recipe(NamedTuple):
    """All that decides a program, apart from what the user's functions compute.

    The problem, the optimizer and the settings hold handles in place of the user's objects.

    Attributes:
        steps: Those that the call takes, which size the segments.
        is_single: Whether it is for `train`, and so never runs beside others.
        batch: A loader's batch.
    """

    problem: Layout
    optimizer: Hashable
    settings: Settings
    steps: int
    keep_params: bool
    is_single: bool
    batch: Layout


class Program:
    """The stages of a run. Each takes the seed, the constants and the problem's arrays first.

    Attributes:
        constants: The names of the constants: the numbers of the scope, and then its arrays.
        initialize: Gives the model, from the `model_constants` alone. Groups can share it.
        begin: From the model to the carry.
        advance: From the carry, the rows and the intervals to the carry and the records.
        finish: From the carry, and a loader's last batch, to the outcome.
        order: From the seed and a cursor to the rows of a segment; `None` for a full batch.
        digests: For each of the user's functions, a digest of its trace and the constants that it
            reads, so that a store can tell which has changed. Our own code has digests too.
        calls: For each call of a function of the problem: its role, and digests of its parameters,
            its arguments and its trace.
        batch: The layout of a step's batch.
        flops: The operations that every step takes. Those of an update that branches are metered.
        places: A carry that has the place of each leaf in the list of them.
        held_hyperparameters: The places of those that the optimizer keeps in its state.
        max_steps: The most steps in a segment.
        pace: The seconds that one step of a tile was last seen to take, by engine and tile.
        fastest: For each list of choices that has been timed, the place of the one that won.
    """

    def __init__(self, recipe: Recipe, optimizer: Optimizer, scope: Scope) -> None:
        self.recipe, self._optimizer, settings = recipe, optimizer, recipe.settings
        self.pace: dict[tuple[str, Tile], float] = {}
        self.fastest: dict[Hashable, int] = {}
        self.constants, self._is_metered = scope.names, False
        self._swept = {name for name, numbers in scope.numbers.items() if numbers.ndim}

        self.model_constants = sorted(self._trace(scope, _model).read, key=self.constants.index)
        model = self._trace(scope, _model, constants=self.model_constants)
        begin = self._trace(scope, self._begin, *model.results)
        (self.carry,) = begin.results
        parts = {"init": model} | self._trace_parts(scope)
        self.places: Carry = self.carry.places()
        self.batch = parts["data"].results[0]
        update = parts["optimizer"].jaxpr
        self._is_metered = is_dynamic(update)
        self.flops = count_flops(parts["loss"].jaxpr) + (not self._is_metered) * count_flops(update)
        finish = self._trace(scope, self._outcome, self.carry, recipe.batch)
        self.record, self.outcome = parts["evaluate or probes"].results[0], finish.results[0]
        self.carry_axes = self._carry_axes(begin, parts["optimizer"])
        self.held_hyperparameters = self._held_hyperparameters(begin, parts["optimizer"])

        room = _SINGLE if recipe.is_single else 1
        most = _MAX_STEPS
        if settings.sampler:  # Each segment costs Python's time, so a long run gets longer ones.
            size = settings.sampler.batch_size
            most = max(
                room * _FEED_ROWS // size, min(recipe.steps // _SEGMENTS, _MOST_ROWS // size)
            )
        most = feed_length(recipe.batch.nbytes) - 1 if settings.has_loader else max(most, 16)
        most_intervals = max(1, room * _RECORD_BYTES // self.record.nbytes)
        if settings.record_at is None:
            most = min(most, most_intervals * settings.record_every)
            self.max_steps, self.max_intervals = capacity(recipe.steps, settings.record_every, most)
        else:
            self.max_steps = min(most, recipe.steps)
            self.max_intervals = min(most_intervals, len(settings.record_at) + 2)
        self.cost = self._cost(parts, scope)

        model_axes = Axes(seed=True, config=not self._swept.isdisjoint(self.model_constants))
        self.initialize = _share(self._stage(model, [], [model_axes]))
        self.begin = self._stage(begin, [model_axes], [self.carry_axes])
        self.finish = self._stage(finish, [self.carry_axes, SHARED], [BY_RUN])
        self.order = _share(self._order(settings.sampler)) if settings.sampler else None
        self.advance = self._advance(scope, None, 0, False)
        self._tracing_variant = threading.Lock()
        self._variants: dict[Hashable, Stage] = {(None, 0, False): self.advance}

        self.digests = {name: (part.digest(), sorted(part.read)) for name, part in parts.items()}
        loop = (outline(stage.jaxpr) for stage in (self.begin, self.advance, self.finish))
        self.digests["the loop"] = digest(*loop), []
        self.digests["the order of the rows"] = digest(self.order and outline(self.order.jaxpr)), []
        self.calls = dict(_problem_calls(scope))

    def advance_for(self, intervals: EqualIntervals | None, tile: Tile, scope: Scope) -> Stage:
        """Like `advance`, in the form that suits a tile, and with any `intervals` compiled in.

        `scope` is that of the current call.
        """
        transposed = not (intervals or tile.lanes or self.recipe.is_single)
        with self._tracing_variant:
            if (form := (intervals, tile.rows, transposed)) not in self._variants:
                self._variants[form] = self._advance(scope, *form)
        return self._variants[form]

    def _advance(
        self, scope: Scope, equal: EqualIntervals | None, rows: int, transposed: bool
    ) -> Stage:
        settings, lengths = self.recipe.settings, np.zeros(self.max_intervals, np.int32)
        intervals = equal or Intervals(np.int32(0), lengths, np.True_)
        unroll = _UNROLL if self.recipe.steps >= _UNROLL_FROM else 1

        def segment(spec: RunSpec, *arguments: PyTree) -> tuple[Carry, Record]:
            if rows:
                spec = spec._replace(settings=dataclasses.replace(settings, microbatch_size=rows))
            return advance(spec, *arguments, unroll=unroll, transposed=transposed)

        length, feed_axes = self.max_steps + 1, BY_SEED
        if settings.has_loader:
            length, feed_axes = feed_length(self.recipe.batch.nbytes), SHARED
        structure, leaves = self._item()
        feed = Layout(structure, tuple(x._replace(shape=(length, *x.shape)) for x in leaves))
        traced = self._trace(scope, segment, self.carry, feed, Layout.of(intervals))
        inputs: Marks[Axes] = [self.carry_axes, feed_axes, SHARED]
        return self._stage(traced, inputs, [self.carry_axes, BY_RUN], once=False)

    def _item(self) -> Layout:
        """What the feed holds for one step: its rows, or a loader's batch, or nothing."""
        sampler = self.recipe.settings.sampler
        return Layout.of(np.zeros(sampler.batch_size, np.int32)) if sampler else self.recipe.batch

    def _trace(
        self,
        scope: Scope,
        function: Callable[..., Any],
        *arguments: Layout,
        constants: Sequence[str] | None = None,
    ) -> Traced:
        """Trace `function(spec, *arguments)`, and note which constants it reads."""
        names = self.constants if constants is None else constants
        read: set[str] = set()

        def with_spec(seed: Any, given: dict[str, Any], problem: Problem, *rest: Any) -> Any:
            with scope.supplying(given, read):
                optimizer, settings = self._optimizer.of_run(seed), self.recipe.settings
                return function(
                    RunSpec(problem, optimizer, settings, seed, self._is_metered), *rest
                )

        blanks = OrderedDict((name, scope.arrays.get(name, 0.0)) for name in names)
        traced = trace(with_spec, _SEED, Layout.of(blanks), self.recipe.problem, *arguments)
        return traced._replace(read=read)

    def _stage(
        self, traced: Traced, inputs: Marks[Axes], outputs: Marks[Axes], *, once: bool = True
    ) -> Stage:
        names = (leaf.path[0] for leaf in traced.arguments[1].leaves)
        constants = [BY_CONFIG if name in self._swept else SHARED for name in names]
        return traced.stage([BY_SEED, constants, SHARED, *inputs], outputs, once=once)

    def _order(self, sampler: Sampler) -> Stage:
        def rows(seed: jax.Array, cursor: PyTree) -> tuple[jax.Array]:
            return (sampler.batches(seed, cursor, self.max_steps + 1),)

        traced = trace(rows, _SEED, Layout.of(sampler.cursor(0)))
        return traced.stage([BY_SEED, SHARED], [BY_SEED], once=False)

    def _begin(self, spec: RunSpec, model: tuple[PyTree, PyTree]) -> tuple[Carry]:
        return (step.begin(spec, *model, self.recipe.batch.zeros()),)

    def _outcome(self, spec: RunSpec, carry: Carry, batch: PyTree) -> tuple[dict[str, Any]]:
        end = outcome(spec, carry, batch)
        kept: dict[str, Any] = {"diverged": end.diverged, "stopped_at": end.stopped_at}
        steps = carry.step if end.stopped_at is None else end.stopped_at
        steps = jnp.maximum(jnp.where(steps < 0, carry.step, steps), 1)
        kept["flops"] = np.float32(self.flops) + carry.flops[0] / steps.astype(np.float32)
        if self.recipe.keep_params:
            kept |= {"params": end.params, "state": end.state}
        best = end.best and end.best._asdict()
        if best and not self.recipe.keep_params:
            best = {"step": best["step"], "value": best["value"]}
        return (kept | {"best": best, "first_loss": carry.guard.first_loss},)

    def _trace_parts(self, scope: Scope) -> dict[str, Traced]:
        item = self._item()
        data = self._trace(scope, lambda t, c, x: (step.fetch(t, c.step, x),), self.carry, item)
        (batch,) = data.results

        def loss(spec: RunSpec, carry: Carry, batch: Any) -> tuple[Any, ...]:
            key = stream_key(spec.seed, Stream.LOSS, carry.step)
            return step.gradient(spec, carry, batch, key)

        def optimizer(spec: RunSpec, carry: Carry, batch: Any, value: Any, grads: Any) -> Any:
            key = stream_key(spec.seed, Stream.LOSS, carry.step)
            updates, opt_state = step.update(spec, carry, value, grads, batch, key)
            return carry._replace(opt_state=opt_state), updates, spec.optimizer.init(carry.params)

        def measures(spec: RunSpec, carry: Carry, batch: Any) -> tuple[Any, ...]:
            return record(spec, carry, batch)[1], eval_model(spec, carry)

        gradient = self._trace(scope, loss, self.carry, batch)
        return {
            "data": data,
            "loss": gradient,
            "optimizer": self._trace(scope, optimizer, self.carry, batch, *gradient.results[:2]),
            "evaluate or probes": self._trace(scope, measures, self.carry, batch),
        }

    def _carry_axes(self, begin: Traced, optimizer: Traced) -> list[Axes]:
        """Counters that every run agrees on have no axes, so what they feed is computed once."""
        places, first = self.places, begin.depends([True] * len(begin.arguments))
        shared = {places.step}
        # Skipped and stopped steps leave the optimizer's counters behind, in some runs only.
        if places.loss_scale is None and places.plateau is None:
            optimizer_state = jax.tree.leaves(places.opt_state)
            shared |= {x for x in optimizer_state if not (self.carry.leaves[x].shape or first[x])}
        varies = [place not in shared for place in range(len(first))]
        while True:  # The carry comes after three arguments, and before three more.
            after = optimizer.depends([True, True, True, varies, True, True, True])
            wider = [a or b for a, b in zip(varies, after, strict=False)]
            if wider == varies:
                return [BY_RUN if flag else SHARED for flag in varies]
            varies = wider

    def _held_hyperparameters(self, begin: Traced, optimizer: Traced) -> set[int]:
        """They are the leaves that come from no model, and that an update passes on as they are."""
        from_model = begin.depends([False, False, False, True])
        update = optimizer.jaxpr.jaxpr
        given = update.invars[sum(len(layout.leaves) for layout in optimizer.arguments[:3]) :]
        places = jax.tree.leaves(self.places.opt_state)
        held = {x for x in places if update.outvars[x] is given[x] and not from_model[x]}
        # A wrapper such as `MultiSteps` passes them through a selection.
        injected = find_states(self.places.opt_state, optax.InjectStatefulHyperparamsState)
        return held.union(jax.tree.leaves([state.hyperparams for state in injected]))

    def _cost(self, parts: dict[str, Traced], scope: Scope) -> Cost:
        data, loss, update, measures = (
            count_work(parts[name].jaxpr.jaxpr)
            for name in ("data", "loss", "optimizer", "evaluate or probes")
        )
        settings, sampler = self.recipe.settings, self.recipe.settings.sampler
        share = 1 / settings.record_every + 1 / self.recipe.steps
        if settings.record_at is not None:
            share = min(1, (len(settings.record_at) + 2) / self.recipe.steps)
        work = loss.then(update).then(measures, share).then(data, 0)._replace(largest=loss.largest)
        batch = self.batch
        microbatches = (settings.batch_size or 0) / (settings.microbatch_size or np.inf)
        scratch = 4 * loss.elements / max(1, microbatches)
        kept = 2 * self.carry.nbytes + self.outcome.nbytes + self.max_intervals * self.record.nbytes
        is_large = loss.largest > max(_CACHED_BYTES, *map(nbytes, self.carry.leaves))
        rows = 0
        if is_large and sampler and not microbatches:
            separable = self._trace(scope, _if_sum_over_rows, self.carry, batch).results[0]
            rows = sampler.batch_size if separable.leaves else 0
        return Cost(
            work=work,
            steps=self.recipe.steps,
            segment_steps=self.max_steps,
            itemsize=max(x.dtype.itemsize for x in parts["loss"].results[1].leaves),
            live_bytes=self.carry.nbytes + 4 * loss.largest,
            peak_bytes=int(kept + max(scratch, 4 * measures.largest)),
            batch_bytes=batch.nbytes if sampler else 0,
            feed_bytes=4 * (self.max_steps + 1) * sampler.batch_size if sampler else 0,
            rows=rows,
            looped=count_looped(parts["loss"].jaxpr.jaxpr, rows) if rows else 0,
            state_bytes=self.carry.nbytes,
        )


def _problem_calls(scope: Scope) -> Iterator[tuple[Call, tuple[str, ...]]]:
    for call, (known, *_) in scope.calls.items():
        functions = [x for x in call.signature.handles if x.name.startswith("<")]
        if known and len(functions) == 1 and (role := functions[0].name.strip("<>")) in ROLES:
            parts = functions[0].parameters, str(call.signature.leaves), known[0]
            yield call, (role, *map(digest, parts))


def _model(spec: RunSpec) -> tuple[Any]:
    return (spec.problem.initialize(stream_key(spec.seed, Stream.INIT)),)


def _if_sum_over_rows(spec: RunSpec, carry: Carry, batch: PyTree) -> tuple[PyTree]:
    """The batch if a step can take it in parts, and else nothing. A trace returns only arrays."""
    return (batch if step.is_sum_over_rows(spec, carry, batch) else None,)


def _share(stage: Stage) -> Stage:
    """The first stage that was seen to compute the same, with what has been compiled for it."""
    key = fingerprint(Graph.of(stage.jaxpr)), stage.inputs, stage.outputs, *stage.jaxpr.in_avals
    return CACHE.setdefault(key, stage)
