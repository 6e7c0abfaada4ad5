"""Find where broadcasting has paired every row of a batch with every other, unasked.

That is a column, such as labels of shape (n, 1), beside predictions of shape (n,). It counts as
asked for if the user has given either of them its new axis, as in `x[:, None]`.
"""

from collections.abc import Iterator, Sequence

from jaxsgd.core.cuts import ELEMENTWISE
from jaxsgd.core.jaxprs import Graph, Operation, Value
from jaxsgd.core.rows import Flow

Shape = tuple[int, ...]


def accidental_pairs(graph: Graph, batch: Sequence[Value], rows: int) -> tuple[Shape, Shape] | None:
    """The shapes of the first column and vector of rows that meet by accident."""
    flow = Flow(graph.inlined(), dict.fromkeys(batch, 0), rows)
    for node in flow.graph.nodes:
        for wide, vector, axis in _crossings(flow, node):
            column = _before_stretching(flow, wide)
            if column.shape[axis : axis + 1] == (1,) and not _is_meant(flow, column, axis, vector):
                return column.shape, vector.shape
    return None


def _crossings(flow: Flow, node: Operation) -> Iterator[tuple[Value, Value, int]]:
    """Each operand with rows that meets a vector of rows, and the axis that the vector got."""
    if node.name == "gather" and flow.axes.get(node.inputs[0]) == 0:
        # In `logits[arange(n), labels]`, the vector is that of the rows' numbers.
        joined = flow.made_by.get(node.inputs[1])
        if (
            joined
            and joined.name == "concatenate"
            and joined.outputs[0].shape[:2] == (flow.rows,) * 2
        ):
            numbers, *others = (_before_stretching(flow, x) for x in joined.inputs)
            if numbers.shape == (flow.rows,):
                yield from ((x, numbers, 1) for x in others if flow.axes.get(x) == 0)
    operands = [x for x in node.inputs if x in flow.axes] if node.name in ELEMENTWISE else []
    for value in operands:
        raised = flow.made_by.get(value)
        if not raised or raised.name != "broadcast_in_dim" or raised.inputs[0] not in flow.axes:
            continue
        vector, axis = raised.inputs[0], flow.axes[value]
        # An operator raises its operand's rank in the same call, and `where` to the full shape.
        is_implicit = _same_call(raised, node) or value.shape == node.outputs[0].shape
        if is_implicit and axis > flow.axes[vector]:
            yield from ((x, vector, axis) for x in operands if flow.axes[x] < axis)


def _before_stretching(flow: Flow, value: Value) -> Value:
    """What a value was before `where` or indexing broadcast it to the shape of its partner."""
    while (node := flow.made_by.get(value)) and node.name == "broadcast_in_dim":
        if value.shape.count(flow.rows) < 2:
            break
        (value,) = node.inputs
    return value


def _is_meant(flow: Flow, column: Value, axis: int, vector: Value) -> bool:
    """Whether the user has put in the column's `axis`, as opposed to the data or a layer."""
    while node := flow.made_by.get(column):
        source = next((x for x in node.inputs if x in flow.axes), None)
        if node.name == "broadcast_in_dim":
            if axis not in (placed := node.params["broadcast_dimensions"]):
                return not _is_kept(flow, node, vector)
            axis = placed.index(axis)
        elif node.name not in ELEMENTWISE:
            return node.name in ("reshape", "transpose") and vector in node.inputs
        if source is None:
            break
        column = source
    return False


def _is_kept(flow: Flow, node: Operation, vector: Value) -> bool:
    """Whether `keepdims` made an axis. Between two sums it is meant, as in all distances."""
    source, rival = flow.made_by.get(node.inputs[0]), flow.made_by.get(vector)
    if not source or not source.name.startswith("reduce_") or not _same_call(source, node):
        return False
    return not rival or rival.name != source.name


def _same_call(first: Operation, second: Operation) -> bool:
    """Whether two nodes come from one call of a `jax.numpy` function."""
    return first.equation.source_info.traceback is second.equation.source_info.traceback
