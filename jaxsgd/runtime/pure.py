"""One run as one traced program, for `train` under `jit`, `vmap` and `grad`."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import get_opaque_trace_state

from jaxsgd.core.checks import as_count
from jaxsgd.core.tracing import Tracing
from jaxsgd.engines.choice import require_engine
from jaxsgd.runtime.groups import Request
from jaxsgd.storage.layout import Layout, to_plain
from jaxsgd.training.optimizer import Optimizer
from jaxsgd.training.problem import with_batch_size, with_handles
from jaxsgd.training.records import Record, outcome, settle, with_probe_handles
from jaxsgd.training.rollout import rollout
from jaxsgd.training.run import Run
from jaxsgd.training.sampling import Stream, stream_key
from jaxsgd.training.step import Carry, RunSpec, begin


def is_transformed() -> bool:
    """Whether the caller runs under `jit`, `vmap`, `grad` or another transformation."""
    with jax.core.eval_context():
        eager = get_opaque_trace_state()
    return get_opaque_trace_state() != eager


def train_pure(request: Request, optimizer: optax.GradientTransformation, seed: Any) -> Run:
    (settings, steps), start, swept = request.settings(), request.start, request.inherited()
    require_engine(request.engine)
    if settings.has_loader:
        raise TypeError("a data loader runs on the host, so not under jit, vmap or grad.")
    problem = with_batch_size(request.problem, settings.batch_size).bind(**swept)
    first = start.step if start else 0
    stop = as_count("steps", first + steps)
    with Tracing() as tracing:
        spec = RunSpec(
            with_handles(problem, tracing),
            Optimizer.of(optimizer, tracing),
            with_probe_handles(settings, tracing),
            seed,
        )
        carry = tracing.call(_begin, spec, differentiated=True)
        if start:
            layout, leaves = Layout.of(carry), to_plain(carry)
            for place, leaf in start.onto(layout, settings).leaves(0).items():
                leaves[place] = jnp.asarray(leaf, layout.leaves[place].dtype)
            carry = layout.build(leaves)
        carry, history = tracing.call(_whole, spec, carry, first, stop, differentiated=True)
        end = tracing.call(outcome, spec, carry, differentiated=True)

    history = {"step": settings.record_steps(first, stop), **history}
    if start:
        past = start.runs[0].history
        taken = len(past["step"]) if first == start.runs[0].steps else len(start.steps())
        if history.keys() != past.keys():
            raise ValueError(
                f"the run has the records {sorted(past)}, and would go on with {sorted(history)}. "
                "Under jit, vmap or grad they must be the same."
            )
        kept = taken if first else 0  # The record at step 0 has just been taken again.
        history = {name: jnp.concatenate([past[name][:kept], x]) for name, x in history.items()}
    history |= settle(history, history["step"], carry.guard.first_loss, end.stopped_at, jnp)
    return Run(
        **end._asdict(),
        history={name: jnp.asarray(values) for name, values in history.items()},
        seed=jax.device_put(seed),
        flops=jnp.float32(0),
        carry=carry,
        settings=settings,
        steps=stop,
        swept=tuple(swept.items()),
    )


def _begin(spec: RunSpec) -> Carry:
    return begin(spec, *spec.problem.initialize(stream_key(spec.seed, Stream.INIT)))


def _whole(spec: RunSpec, carry: Carry, start: int, stop: int) -> tuple[Carry, Record]:
    return rollout(spec, carry, start, spec.settings.record_steps(start, stop))
