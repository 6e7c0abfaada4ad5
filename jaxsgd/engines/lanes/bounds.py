"""Finds bounds on the elements of each node that an index is made from."""

import math
from collections.abc import Sequence

from jaxsgd.engines.lanes.graph import Final, Input, LoopCarry, Map, Node, Reduce, Scatter
from jaxsgd.engines.lanes.intervals import Evaluator, Interval, fitted, is_integer, whole

# A carry whose bounds still grow after this many sweeps is taken to be a counter.
_PATIENCE = 4


def node_bounds(nodes: Sequence[Node]) -> dict[Node, Interval]:
    """Bounds that hold for every input. Those of a carry hold inside its loop.

    Each sweep goes over the nodes in order, and then lets each carry take in its next value. They
    end when no carry grows, which proves the bounds by induction over the passes of the loops.
    """
    nodes = _index_sources(nodes)
    carries = [node for node in nodes if isinstance(node, LoopCarry)]
    # This sweep assumes nothing of the carries, so it finds what clamps and conditions enforce.
    loose = _sweep(nodes, {carry: whole(carry.dtype) for carry in carries})
    limits = {carry: _handed_on(carry, loose) or loose[carry.first] for carry in carries}

    assumed: dict[LoopCarry, Interval] = {}
    sweeps, grown = 0, True
    while grown:
        bounds, sweeps, grown = _sweep(nodes, assumed), sweeps + 1, False
        for carry in carries:
            old, new = bounds[carry], _handed_on(carry, bounds)
            if new and not old.covers(new):
                if sweeps > _PATIENCE:
                    limit = limits[carry] if limits[carry].covers(new) else whole(carry.dtype)
                    low = limit.low if new.low < old.low else old.low
                    new = Interval(low, limit.high if new.high > old.high else old.high)
                assumed[carry], grown = old.join(new), True
    return bounds


def _index_sources(nodes: Sequence[Node]) -> list[Node]:
    """The integer nodes that some index depends on, in their order."""
    pending = [inner.param for node in nodes for load in node.loads for inner in load.loads[1:]]
    found: set[Node] = set()
    while pending:
        if (node := pending.pop()) not in found and is_integer(node.dtype):
            found.add(node)
            pending += node.operands
    return [node for node in nodes if node in found]


def _handed_on(carry: LoopCarry, bounds: dict[Node, Interval]) -> Interval | None:
    """The next value of `carry` if the loop goes on, or `None` if it never does."""
    return Evaluator(bounds).given(carry.block.carries[0].next.body, True, carry.next.body)


def _sweep(nodes: Sequence[Node], assumed: dict[LoopCarry, Interval]) -> dict[Node, Interval]:
    bounds: dict[Node, Interval] = {}
    for node in nodes:
        if isinstance(node, Input) and node.value is not None:
            bounds[node] = Interval(int(node.value.min()), int(node.value.max()))
        elif isinstance(node, Map):
            bounds[node] = Evaluator(bounds)(node.body)
        elif isinstance(node, Reduce):
            bounds[node] = fitted(_reduced(node, Evaluator(bounds)(node.body)), node.dtype)
        elif isinstance(node, Scatter):
            # A write may read an earlier one. If a second write widens the bounds, so may the rest.
            bounds[node.target] = bounds[node.target].join(Evaluator(bounds)(node.body))
            if not bounds[node.target].covers(Evaluator(bounds)(node.body)):
                bounds[node.target] = whole(node.dtype)
            bounds[node] = bounds[node.target]
        elif isinstance(node, LoopCarry):
            bounds[node] = bounds[node.first].join(assumed.get(node, bounds[node.first]))
        elif isinstance(node, Final):
            bounds[node] = bounds[node.carry.first].join(bounds[node.carry.next])
        else:
            bounds[node] = whole(node.dtype)
    return bounds


def _reduced(node: Reduce, term: Interval) -> Interval | None:
    if node.op == "add":
        count = math.prod(node.extent)
        return Interval(count * term.low, count * term.high)
    return term if node.op in ("min", "max") else None
