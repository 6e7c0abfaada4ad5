"""Run one model, segment by segment or as one traced program."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsgd.core.tracing import Tracing
from jaxsgd.core.trees import has_tracer
from jaxsgd.training.data import is_loader
from jaxsgd.training.driver import drive
from jaxsgd.training.loader import Loader
from jaxsgd.training.loop import advance
from jaxsgd.training.optimizer import Optimizer
from jaxsgd.training.problem import Problem, require_evaluation, with_batch_size, with_handles
from jaxsgd.training.records import Record, outcome, settle, with_probe_handles
from jaxsgd.training.rollout import rollout
from jaxsgd.training.run import OutOfData, Run
from jaxsgd.training.sampling import Stream, stream_key
from jaxsgd.training.settings import Settings
from jaxsgd.training.step import Carry, RunSpec, begin
from jaxsgd.training.timeline import EqualIntervals, record_steps


def _start(spec: RunSpec) -> Carry:
    carry = begin(spec, *spec.problem.initialize(stream_key(spec.seed, Stream.INIT)))
    sampler = spec.settings.sampler
    if not spec.settings.has_loader:  # Trace the user's other functions, to fail before compiling.
        rows = sampler and jnp.zeros((1, sampler.batch_size), jnp.int32)
        jax.eval_shape(lambda: advance(spec, carry, rows, EqualIntervals(1, 1, True)))
    return carry


def _segment(
    spec: RunSpec, carry: Carry, feed: Any, intervals: Any, max_steps: int
) -> tuple[Carry, Record]:
    if sampler := spec.settings.sampler:
        feed = sampler.batches(spec.seed, feed, max_steps + 1)
    return advance(spec, carry, feed, intervals)


def _whole(spec: RunSpec, carry: Carry, start: int, stop: int) -> tuple[Carry, Record]:
    return rollout(spec, carry, start, record_steps(start, stop, spec.settings.record_every))


def train_one(
    problem: Problem, optimizer: Any, settings: Settings, seed: Any, stop: int, past: Run | None
) -> Run:
    """Train up to step `stop`, from the start or from where `past` ended."""
    require_evaluation(problem)
    problem = with_batch_size(problem, settings.batch_size)
    start = past.steps if past else 0
    loader = Loader(problem.data, start) if is_loader(problem.data) else None
    if loader:
        problem = dataclasses.replace(problem, data=None)
    records = record_steps(start, stop, settings.record_every)

    with Tracing() as tracing:
        spec = RunSpec(
            with_handles(problem, tracing),
            Optimizer.of(optimizer, tracing),
            with_probe_handles(settings, tracing),
            seed,
        )
        first, arrays = tracing.compile(_start, spec)
        carry = past.carry if past else first(arrays)
        traced = has_tracer((first.constants, arrays, carry))

        def segment(*args: Any) -> Any:
            compiled, arrays = tracing.compile(_segment, spec, *args)
            if has_tracer((compiled.constants, arrays)):
                raise TypeError("a data loader runs on the host, so not under jit, vmap or grad.")
            return compiled(arrays)

        if traced and not loader:
            carry, history = tracing.call(_whole, spec, carry, start, stop, differentiated=True)
        else:
            carry, history, records = drive(segment, settings, carry, start, records, loader)
        end = tracing.call(outcome, spec, carry, loader and loader.last, differentiated=traced)

    xp: Any = jnp if traced else np
    history = {"step": records, **history}
    if past:
        history = {name: xp.concatenate([past.history[name], x]) for name, x in history.items()}
    history |= settle(history, history["step"], carry.guard.first_loss, end.stopped_at, xp)
    run = Run(
        **end._asdict(),
        history={name: jax.device_put(values) for name, values in history.items()},
        seed=jax.device_put(seed),
        carry=carry,
        settings=settings,
        steps=int(records[-1]),
    )
    if run.steps < stop:
        raise OutOfData(run)
    return run
