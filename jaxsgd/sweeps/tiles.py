"""Advance one tile, segment by segment. This is what a worker thread does."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsgd.engines.interface import BY_RUN, Kernel, Stage, Tile
from jaxsgd.sweeps.ledger import Piece
from jaxsgd.sweeps.planner import Group
from jaxsgd.sweeps.program import Program
from jaxsgd.training.records import settle
from jaxsgd.training.timeline import EqualLegs, next_segment

_SEGMENT_SECONDS = 0.25
_CHECKPOINT_SECONDS = 1.0
_CHECKPOINT_BYTES_PER_SECOND = 4e6  # A larger carry is saved less often.
# Rough speeds, by whether the device is a CPU: multiply-adds and other elements per second.
_SPEEDS = {True: (2e10, 2e9), False: (3e12, 1e11)}


class Task(NamedTuple):
    """Take some runs of a group from step `start` (-1 if they have not begun) to step `stop`."""

    group: int
    tile: Tile
    configs: np.ndarray
    seeds: np.ndarray
    start: int
    stop: int

    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The configuration and the seed of each run, in the order of a tile."""
        return np.tile(self.configs, len(self.seeds)), np.repeat(self.seeds, len(self.configs))


class Worker(NamedTuple):
    """What the thread that runs a task needs from the runner."""

    device: jax.Device
    kernel: Callable[[Stage], Kernel]
    data: list[Any]
    halt: threading.Event
    report: Callable[[int], Any]
    checkpoints: bool


def has_equal_legs(device: jax.Device) -> bool:
    """An accelerator asks the host before each iteration of a loop of unknown length."""
    return device.platform != "cpu"


def run_task(
    task: Task, group: Group, all_seeds: np.ndarray, past: Piece | None, worker: Worker
) -> Iterator[Piece]:
    """Yield checkpoints on the way, if asked to, and then the runs at the end or the halt."""
    program, tile, kernel = group.program, task.tile, worker.kernel
    sampler, records = program.recipe.settings.sampler, program.records
    # A tile at the edge of the grid is filled up with copies of its last runs.
    rows = np.minimum(np.arange(tile.configs), len(task.configs) - 1)
    columns = np.minimum(np.arange(tile.seeds), len(task.seeds) - 1)
    seeds = all_seeds[task.seeds[columns]].astype(np.uint32)
    dtype = jax.dtypes.canonicalize_dtype(float)
    floats = {
        n: x[task.configs[rows]].astype(dtype) for n, x in sorted(group.points.floats.items())
    }
    given = seeds, *floats.values(), *worker.data
    shape = len(task.seeds), len(task.configs)

    def to_host(array: Any) -> np.ndarray:
        own = np.asarray(array)[: shape[0], : shape[1]]
        return own.reshape(shape[0] * shape[1], *own.shape[2:])

    if past is None:
        model_floats = (floats[name] for name in program.model_floats)
        model = kernel(program.initialize)(seeds, *model_floats, *worker.data)
        carry, step, history = kernel(program.begin)(*given, *model), 0, []
    else:
        places = columns[:, None] * shape[1] + rows
        carry = [
            x[places] if axes == BY_RUN else x[0]
            for x, axes in zip(past.carry, program.carry_axes, strict=True)
        ]
        step, history = past.step, [past.history]
    taken = sum(part[0].shape[1] for part in history)
    last = int(np.searchsorted(records, task.stop, "right"))

    def piece() -> Piece:
        outcome = list(map(to_host, ends))
        end = program.outcome.structure.unflatten(outcome)
        joined = [np.concatenate(parts, axis=1) for parts in zip(*history, strict=True)]
        if joined[0].shape[1] < taken:  # Every run has stopped, and `settle` fills in the rest.
            joined = [np.take(x, np.arange(taken), axis=1, mode="clip") for x in joined]
        values = program.record.structure.unflatten(joined)
        values = settle(values, records[:taken], end["first_loss"], end["stopped_at"])
        parked = (
            []
            if step == records[-1]
            else [
                to_host(x)
                if axes == BY_RUN
                else np.broadcast_to(x, (shape[0] * shape[1], *x.shape))
                for x, axes in zip(carry, program.carry_axes, strict=True)
            ]
        )
        return Piece(step, *task.runs(), jax.tree.leaves(values), outcome, parked)

    equal, pace_key = has_equal_legs(worker.device), (group.engine.name, tile)
    guess = _guess_pace(program, tile, worker.device)
    saved_bytes = tile.seeds * tile.configs * (program.carry.nbytes + taken * program.record.nbytes)
    save_every = max(_CHECKPOINT_SECONDS, saved_bytes / _CHECKPOINT_BYTES_PER_SECOND)
    saved_at = time.monotonic()
    while True:
        # Each length of equal legs is a compilation, so those keep to the guess.
        pace = guess if equal else program.pace.get(pace_key, guess)
        most = min(max(int(_SEGMENT_SECONDS / pace), 1), program.room)
        segment = next_segment(records[:last], step, taken, most, program.max_legs, equal=equal)
        legs = segment.legs
        advance = kernel(program.advance(legs if isinstance(legs, EqualLegs) else None))
        order = program.order and kernel(program.order)
        began = time.monotonic()
        feed = order(seeds, sampler.cursor(step)) if order and sampler else ()
        results = advance(*given, *carry, *feed, *jax.tree.leaves(legs))
        split = len(carry) + len(program.record.leaves)
        carry, values, ends = results[: len(carry)], results[len(carry) : split], results[split:]
        history.append([to_host(x)[:, : len(segment.records)] for x in values])
        now = time.monotonic()
        if segment.stop > step:
            program.pace[pace_key] = max((now - began) / (segment.stop - step), pace / 16)
        step, taken = segment.stop, segment.records.stop
        stopped_at = program.outcome.structure.unflatten(ends)["stopped_at"]
        if stopped_at is not None and np.asarray(stopped_at).min() >= 0:
            step, taken = int(records[-1]), len(records)
        worker.report((min(step, task.stop) - segment.start) * len(task.configs) * len(task.seeds))
        if step >= task.stop or (step and worker.halt.is_set()):
            yield piece()
            return
        if worker.checkpoints and step and now - saved_at > save_every:
            yield piece()
            saved_at = time.monotonic()


def _guess_pace(program: Program, tile: Tile, device: jax.Device) -> float:
    """The seconds for one step of a tile, before any has been timed."""
    work, (products, elements) = program.cost.work, _SPEEDS[device.platform == "cpu"]
    launches = 1e-7 if device.platform == "cpu" else 2e-5
    return (
        tile.seeds * tile.configs * (work.products / products + work.elements / elements) + launches
    )
