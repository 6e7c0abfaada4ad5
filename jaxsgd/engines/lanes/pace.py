"""Guesses how long a block takes for one step, before anything is compiled."""

import math

from jaxsgd.engines.cost import CHUNKS, Cost
from jaxsgd.engines.lanes.mode import Mode


def block_seconds(cost: Cost, mode: Mode, rows: int) -> float:
    """The seconds of one step of a block, which takes `rows` at a time unless that is 0."""
    target, lanes, threads = mode
    work, tuning = cost.work, target.tuning
    room = mode.room(lanes)
    registers = lanes * room * cost.itemsize / target.vector_bytes
    products, elements = work.vectors[:, CHUNKS.index(room)].tolist()
    parts = cost.rows / rows if rows else 1
    # About a byte stays in use for each element that a step makes.
    caches = lanes * (cost.state_bytes + work.vectors[1, 0] / parts)
    caches /= target.cache_bytes

    def slowdown(share: float, beyond: float) -> float:
        return 1 + share * math.log2(1 + caches / beyond)

    seconds = products * tuning.product_seconds * slowdown(*tuning.product_slowdown)
    seconds += elements * tuning.element_seconds * slowdown(*tuning.element_slowdown)
    seconds *= registers * (1 + tuning.narrow * (room - 1) * work.convolves)
    again = lanes * (cost.state_bytes + 3 * cost.itemsize * cost.looped) / target.vector_bytes
    seconds += (parts - 1) * tuning.part_seconds * again
    seconds += parts * work.equations * tuning.equation_seconds
    seconds += cost.batch_bytes * tuning.batch_seconds
    seconds *= 1 + tuning.wide * math.log2(max(1, registers))
    waiting = parts * work.equations * tuning.waiting_seconds * math.log2(threads)
    return seconds / (1 + tuning.helper_speed * (threads - 1)) + waiting


def best_rows(cost: Cost, mode: Mode) -> int:
    tuning = mode.target.tuning
    fewest = 1 if cost.work.convolves else tuning.fewest_rows
    sizes = [0, *(x for x in range(fewest, min(cost.rows, tuning.most_rows)) if not cost.rows % x)]
    return min(sizes, key=lambda rows: block_seconds(cost, mode, rows))


def best_threads(cost: Cost, mode: Mode, rows: int) -> int:
    """How many of the mode's threads to use."""
    counts = sorted({min(2**k, mode.threads) for k in range(mode.threads.bit_length() + 1)})
    return min(counts, key=lambda count: block_seconds(cost, mode._replace(threads=count), rows))
