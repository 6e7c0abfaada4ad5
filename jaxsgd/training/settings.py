"""Check the options that `train` and `sweep` share, and fill in their defaults."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Sized
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsgd.core.checks import MAX_COUNT, as_count
from jaxsgd.training.data import is_loader
from jaxsgd.training.metrics import direction
from jaxsgd.training.monitors import Stop
from jaxsgd.training.problem import Problem, parameters
from jaxsgd.training.sampling import MODES, Sampler
from jaxsgd.training.timeline import record_steps

MAX_BATCH_SIZE = 2**26
MAX_RECORDS = 10**7
_DEFAULT_RECORDS = 1000
_MOST_LISTED = 10_000


@dataclasses.dataclass(frozen=True)
class Settings:
    """Everything but its length that shapes a run. See `train` for the other fields.

    Attributes:
        record_every: With `record_at`, it is only the interval over which losses are averaged.
        shortest_interval: If a record is taken fewer steps than this into an interval, its
            `train_loss` covers the interval before too.
        has_loader: Whether batches come from the host, and so may differ in their number of rows.
        probes: Functions. A store cannot hold the user's own, and gives back their names.
    """

    record_every: int
    shortest_interval: int = 1
    has_loader: bool = False
    sampler: Sampler | None = None
    batch_size: int | None = None
    probes: tuple[Any, ...] = ()
    microbatch_size: int | None = None
    eval_batch_size: int = 1024
    compute_dtype: np.dtype | None = None
    keep_best: tuple[str, int] | None = None
    stop: Stop | None = None
    sharding: jax.sharding.NamedSharding | None = None
    record_at: tuple[int, ...] | None = None

    def record_steps(self, start: int, stop: int) -> np.ndarray:
        """The steps at which a run from `start` to `stop` takes records."""
        if self.record_at is None:
            return record_steps(start, stop, self.record_every)
        between = [step for step in self.record_at if start < step < stop]
        return np.array([0] * (start == 0) + between + [stop], np.int32)

    def is_regular(self, step: jax.Array) -> jax.Array:
        """Whether a longer run would take a record at this step too."""
        if self.record_at is None:
            return step % self.record_every == 0
        return (step == np.array([0, *self.record_at], np.int32)).any()


def options_of(settings: Settings, problem: Problem) -> dict[str, Any]:
    """The options that give these settings again, apart from the record interval."""
    sampler, watched = settings.sampler, settings.keep_best
    same = "probes", "microbatch_size", "eval_batch_size", "compute_dtype", "stop", "sharding"
    takes_size = sampler if problem.rows else "batch_size" in problem.accepts
    return {name: getattr(settings, name) for name in same} | {
        "batch_size": settings.batch_size if takes_size else None,
        "sampling": sampler.mode if sampler else MODES[0],
        "keep_best": watched and (watched[0], "min" if watched[1] > 0 else "max"),
    }


def resolve_like(
    earlier: Settings | None, problem: Problem, **options: Any
) -> tuple[Settings, int]:
    """`resolve` for a run that goes on, and by default keeps the records that it had."""
    settings, steps = resolve(problem, **options)
    if earlier is None or options.get("record_every") is not None:
        return settings, steps
    kept: dict[str, Any] = {"record_every": earlier.record_every}
    if settings.record_at is None:
        kept |= {"shortest_interval": earlier.shortest_interval, "record_at": earlier.record_at}
    else:
        kept |= {"shortest_interval": earlier.record_every}
    return _with_few_records(dataclasses.replace(settings, **kept), steps), steps


def resolve(
    problem: Problem,
    *,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    sampling: str = "reshuffle",
    record_every: int | None = None,
    record_at: Any = None,
    probes: Any = (),
    microbatch_size: int | None = None,
    eval_batch_size: int = 1024,
    compute_dtype: Any = None,
    keep_best: str | tuple[str, str] | None = None,
    stop: Stop | None = None,
    sharding: jax.sharding.NamedSharding | None = None,
    **unknown: Any,
) -> tuple[Settings, int]:
    """Return the settings and the number of steps."""
    if unknown:
        known = ", ".join(list(parameters(resolve))[1:])
        raise TypeError(f"there is no option {next(iter(unknown))!r}. The options are {known}.")
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a jaxsgd.Problem, got {type(problem).__name__}.")
    if sampling not in MODES:
        raise ValueError(f"sampling must be one of {MODES}, got {sampling!r}.")
    rows, sampler = problem.rows, None
    if batch_size is not None:
        batch_size = as_count("batch_size", batch_size, MAX_BATCH_SIZE)
        if rows:
            sampler = Sampler(rows, batch_size, sampling, problem.weights is not None)
        elif "batch_size" not in problem.accepts:
            raise ValueError(
                f"batch_size={batch_size} needs rows to cut batches from. Leave it out, or declare "
                "a parameter batch_size in the data function."
            )
    elif problem.weights is not None:
        raise ValueError("the problem's weights say how batches are drawn, so give a batch_size.")
    batch_size = batch_size or rows
    steps = count_steps(problem, batch_size, steps, epochs)
    is_default = record_every is None
    if not (is_default or record_at is None):
        raise ValueError("give record_every or record_at, not both.")
    if is_default:
        epoch = round(_steps_per_epoch(problem, batch_size) or 1)
        record_every = max(1, min(epoch, steps), math.ceil(steps / (_DEFAULT_RECORDS - 1)))
    record_every = as_count("record_every", record_every)
    probes = (probes,) if callable(probes) else tuple(probes)
    if not all(map(callable, probes)):
        raise TypeError(f"probes must be functions, such as jaxsgd.probes.grad_norm; got {probes}.")
    if microbatch_size is not None:
        microbatch_size = as_count("microbatch_size", microbatch_size)
        if problem.data is None:
            raise ValueError("microbatch_size needs data to split, and the problem has none.")
    if compute_dtype is not None:
        compute_dtype = jnp.dtype(compute_dtype)
        if not jnp.issubdtype(compute_dtype, jnp.floating):
            raise ValueError(f"compute_dtype must be a floating-point type, got {compute_dtype}.")
    if not isinstance(stop, Stop | None):
        raise TypeError(f'stop must be like jaxsgd.Stop("val_loss", patience=5), got {stop!r}.')
    if sharding is not None:
        if not isinstance(sharding, jax.NamedSharding):
            raise TypeError(f"sharding must be a jax.NamedSharding, got {sharding!r}.")
        # Under automatic axes the compiler splits the loss, which then needs no annotations.
        automatic = (jax.sharding.AxisType.Auto,) * len(sharding.mesh.axis_names)
        sharding = sharding.update(mesh=sharding.mesh.update(axis_types=automatic))
    watched = (keep_best,) if isinstance(keep_best, str) else keep_best
    settings = Settings(
        record_every=record_every,
        shortest_interval=record_every
        if is_default
        else math.ceil(record_every / 2) % record_every,
        has_loader=is_loader(problem.data),
        sampler=sampler,
        batch_size=batch_size,
        probes=probes,
        microbatch_size=microbatch_size,
        eval_batch_size=as_count("eval_batch_size", eval_batch_size),
        compute_dtype=compute_dtype,
        keep_best=(watched[0], direction(*watched)) if watched else None,
        stop=stop,
        sharding=sharding,
        record_at=None if record_at is None else _listed_steps(record_at),
    )
    return _with_few_records(settings, steps), steps


def count_steps(problem: Problem, batch_size: int | None, steps: Any, epochs: Any) -> int:
    """The length of a run that is given in either steps or epochs."""
    if (steps is None) == (epochs is None):
        given = "neither" if steps is None else "both"
        raise ValueError(f"give exactly one of steps and epochs, got {given}.")
    if steps is None:
        per_epoch = _steps_per_epoch(problem, batch_size)
        if per_epoch is None:
            raise ValueError("epochs needs data of a known length. Give steps instead.")
        if not isinstance(epochs, numbers.Real) or not 0 < float(epochs) < math.inf:
            raise ValueError(f"epochs must be a positive number, got {epochs!r}.")
        steps = math.ceil(Fraction(str(epochs)) * per_epoch)  # Exact: 0.1 * 30 is 3, not above it.
    return as_count("steps", steps)


def _with_few_records(settings: Settings, steps: int) -> Settings:
    every = settings.record_every
    if settings.record_at is None and steps // every > MAX_RECORDS:
        raise ValueError(
            f"record_every={every} gives {steps // every} records; the limit is {MAX_RECORDS}. "
            "Record less often."
        )
    return settings


def _listed_steps(record_at: Any) -> tuple[int, ...]:
    """The steps in order, each once. They are rounded, so that `np.geomspace` will do."""
    if isinstance(record_at, Sized) and len(record_at) > _MOST_LISTED:
        raise ValueError(
            f"record_at has {len(record_at)} steps; the limit is {_MOST_LISTED}. Use record_every."
        )
    steps = np.asarray(list(record_at) if isinstance(record_at, Iterable) else record_at)
    is_list = steps.ndim == 1 and steps.dtype.kind in "iuf"
    if not (is_list and ((steps == 0) | (steps >= 1) & (steps <= MAX_COUNT)).all()):
        raise ValueError(
            f"record_at must be a list of steps, such as [1, 10, 100]; got {record_at!r}."
        )
    return tuple(np.setdiff1d(steps.round().astype(int), [0]).tolist())


def _steps_per_epoch(problem: Problem, batch_size: int | None) -> Fraction | None:
    if rows := problem.rows:
        return Fraction(rows, batch_size)
    sized = is_loader(problem.data) and isinstance(problem.data, Sized)
    return Fraction(len(problem.data)) if sized else None
