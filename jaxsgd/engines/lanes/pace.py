"""Guesses how long a block takes for one step, before anything is compiled."""

import math

from jaxsgd.engines.cost import CHUNKS, Cost
from jaxsgd.engines.lanes.mode import Mode


def block_seconds(cost: Cost, mode: Mode, rows: int) -> float:
    """The seconds of one step of a block, which takes `rows` at a time unless that is 0."""
    target, lanes, threads = mode
    register, work, tuning = target.vector_bytes, cost.work, target.tuning
    chunk = max(1, register // (4 * lanes))
    size = lanes * chunk * cost.itemsize
    products, elements = (
        x[CHUNKS.index(chunk)] / x[0] if x[0] else 1.0 for x in work.vectors.tolist()
    )
    parts = cost.rows / rows if rows else 1
    sums = (parts - 1) * tuning.part_elements * cost.state_bytes / cost.itemsize
    packed = work._replace(
        products=work.products * products, elements=(work.elements + sums) * elements
    )
    seconds = packed.seconds(*tuning.speed) * size / register
    seconds *= (1 + tuning.narrow * (chunk - 1)) / (1 + tuning.helper_speed * (threads - 1))
    if lanes * cost.itemsize > register and lanes * cost.live_bytes > tuning.l1_bytes:
        return seconds * tuning.spilled
    # Of the state, only the parameters are read in every part.
    working_set = lanes * (cost.state_bytes / 3 + (cost.live_bytes - cost.state_bytes) / parts)
    doublings = math.log2(max(1, working_set / target.cache_bytes))
    return seconds * min(1 + tuning.doubling * doublings, tuning.most_spilled)


def best_rows(cost: Cost, mode: Mode) -> int:
    tuning = mode.target.tuning
    fewest = 1 if cost.work.convolves else tuning.fewest_rows
    sizes = [0, *(x for x in range(fewest, min(cost.rows, tuning.most_rows)) if not cost.rows % x)]
    return min(sizes, key=lambda rows: block_seconds(cost, mode, rows))
