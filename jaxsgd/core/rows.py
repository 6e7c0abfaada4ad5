"""Follow the rows of a batch through a graph, to see where they stay apart and where they meet."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxsgd.core.cuts import ELEMENTWISE, Cut, Part, cuts
from jaxsgd.core.jaxprs import Graph, Node, Value, scan_operands

# These are linear in all their operands together, and these in any one.
_ADDITIVE = {"add", "add_any", "sub", "concatenate", "stack", "pad", "dynamic_update_slice"}
_LINEAR = set(
    """
    broadcast_in_dim conj convert_element_type copy div dot_general mul name neg real reduce_sum
    reshape rev slice split squeeze stop_gradient transpose
    """.split()  # noqa: SIM905
)


class Flow:
    """Where the rows of some inputs go in a graph that has no calls.

    Attributes:
        rows: Their number.
        axes: The values of which each chunk can be computed alone, with the axis of their rows.
        cuts: The nodes that are computed a chunk at a time.
        bodies: For each scan among those, the flow through its body.
        shares: The values that are sums of one share from each chunk, if `coupling` is `None`.
        coupling: The first node at which the rows meet in any other way than in a sum.
        has_offset: Whether something that is no such sum is added to one.
    """

    def __init__(self, graph: Graph, parts: Mapping[Value, Part], rows: int) -> None:
        self.graph, self.rows = graph, rows
        self.axes = {value: part for value, part in parts.items() if isinstance(part, int)}
        self.shares = {value for value, part in parts.items() if part == "add"}
        self.cuts: dict[Node, Cut] = {}
        self.bodies: dict[Node, Flow] = {}
        self.coupling: Node | None = None
        self.has_offset = False
        for node in graph.nodes:
            axes = [self.axes.get(value) for value in node.inputs]
            if any(axis is not None for axis in axes) and (cut := self._choose(node, axes)):
                self.cuts[node] = cut
                results = zip(node.outputs, cut.outputs, strict=True)
                self.axes.update((value, x) for value, x in results if isinstance(x, int))
            if self.coupling is None and not self._keeps_rows_apart(node):
                self.coupling = node

    def part(self, value: Value) -> Part:
        return "add" if value in self.shares else self.axes.get(value)

    def operands(self, node: Node) -> Iterator[tuple[Value, bool]]:
        """Each input of a node, and whether a chunk of the node needs only its own rows of it."""
        parts = self.cuts[node].inputs if node in self.cuts else [None] * len(node.inputs)
        for value, part in zip(node.inputs, parts, strict=True):
            yield value, value in self.axes and self.axes[value] == part

    def _choose(self, node: Node, axes: Sequence[int | None]) -> Cut | None:
        """The cut that follows the rows of the most operands."""

        def followed(cut: Cut) -> int:
            return sum(a is not None and a == b for a, b in zip(axes, cut.inputs, strict=True))

        if node.name == "scan" and not node.equation.effects:
            return self._cut_scan(node, axes)
        return max(filter(followed, cuts(node, self.rows)), key=followed, default=None)

    def _cut_scan(self, node: Node, axes: Sequence[int | None]) -> Cut | None:
        """A scan can be cut if every pass of its body keeps the rows apart."""
        body = Graph.of(node.params["jaxpr"]).inlined()
        fixed, first, stepped = scan_operands(node.params, axes)
        if 0 in stepped:  # It steps through the rows themselves.
            return None
        carry: list[Part] = list(first)
        while True:  # A carry that starts as zeros may get rows, or shares, from the body.
            given = [*fixed, *carry, *(None if axis is None else axis - 1 for axis in stepped)]
            flow = Flow(body, dict(zip(body.inputs, given, strict=True)), self.rows)
            results = list(map(flow.part, body.outputs))
            grown = [new if old is None else old for old, new in zip(carry, results, strict=False)]
            if grown == carry:
                break
            carry = grown
        pairs = zip(carry, results, strict=False)
        settled = all(old == new or (new is None and old != "add") for old, new in pairs)
        if flow.coupling or flow.has_offset or not settled:
            return None
        self.bodies[node] = flow
        stacked = [x + 1 if isinstance(x, int) else x for x in results[len(carry) :]]
        outputs = tuple("same" if part is None else part for part in (*carry, *stacked))
        return Cut((*fixed, *carry, *stepped), outputs)

    def _keeps_rows_apart(self, node: Node) -> bool:
        if any(value in self.axes and not alone for value, alone in self.operands(node)):
            return False
        summed = [value in self.shares for value in node.inputs]
        if cut := self.cuts.get(node):
            self.shares.update(
                x for x, y in zip(node.outputs, cut.outputs, strict=True) if y == "add"
            )
            fed_back = any(x and part != "add" for x, part in zip(summed, cut.inputs, strict=True))
            return not fed_back and all(x in ("add", "same") or type(x) is int for x in cut.outputs)
        if not any(summed):
            return True
        self.shares.update(node.outputs)
        if node.name in _ADDITIVE:
            self.has_offset |= not all(summed)
            return True
        is_rounded = node.outputs[0].aval.dtype.kind in "biu" if node.outputs else True
        is_divisor = node.name == "div" and summed[1]
        return node.name in _LINEAR and sum(summed) == 1 and not (is_rounded or is_divisor)


def coupling(graph: Graph, batch: Sequence[Value], rows: int) -> Node | None:
    """Where the outputs stop being a sum of one term for each row; `None` if they are one."""
    return _Indexed(graph.inlined(), dict.fromkeys(batch, 0), rows).coupling


class _Indexed(Flow):
    """Also follows rows through `logits[arange(n), labels]`, which cannot be run on a chunk."""

    def _choose(self, node: Node, axes: Sequence[int | None]) -> Cut | None:
        if node.name == "gather" and list(axes) == [0, 0]:
            numbers = node.params["dimension_numbers"]
            if len(numbers.start_index_map) > 1 and numbers.start_index_map[0] == 0:
                joined = next(x for x in self.graph.nodes if node.inputs[1] in x.outputs)
                is_joined = joined.name in ("concatenate", "stack")
                if is_joined and joined.inputs[0] not in self.axes and 0 not in numbers.offset_dims:
                    return Cut((0, 0), (0,))
        return super()._choose(node, axes)


def accidental_pairs(graph: Graph, batch: Sequence[Value], rows: int) -> tuple[Any, Any] | None:
    """The shapes of two arrays that broadcasting has paired row by row without being asked to.

    That is a column such as labels of shape (n, 1) beside predictions of shape (n,). It counts as
    asked for if either has been given its new axis by the user, as in `x[:, None]`.
    """
    flow = Flow(graph.inlined(), dict.fromkeys(batch, 0), rows)
    made_by = {value: node for node in flow.graph.nodes for value in node.outputs}

    def unbroadcast(value: Value) -> Value:
        node = made_by.get(value)
        is_stretched = node and node.name == "broadcast_in_dim" and 1 in node.inputs[0].shape
        return node.inputs[0] if node and is_stretched else value

    def is_asked_for(column: Value, other: Value) -> bool:
        while node := made_by.get(column):
            if node.name not in ELEMENTWISE:
                is_turned = node.name in ("reshape", "transpose") and other in node.inputs
                return node.name == "broadcast_in_dim" or is_turned
            column = next((value for value in node.inputs if value in flow.axes), column)
            if made_by.get(column) is node:
                break
        return False

    for node in flow.graph.nodes:
        operands = [x for x in node.inputs if x in flow.axes] if node.name in ELEMENTWISE else []
        for value in operands:
            raised = made_by.get(value)
            if not raised or raised.name != "broadcast_in_dim" or raised.inputs[0] not in flow.axes:
                continue
            (vector,) = raised.inputs
            # An operator raises the rank of its operand within the same call from the user's code.
            same_call = raised.equation.source_info.traceback is node.equation.source_info.traceback
            is_raised = (
                len(vector.shape) < len(value.shape) and flow.axes[value] > flow.axes[vector]
            )
            if is_raised and (same_call or value.shape == node.outputs[0].shape):
                columns = (unbroadcast(x) for x in operands if flow.axes[x] < flow.axes[value])
                for column in columns:
                    if 1 in column.shape and not is_asked_for(column, vector):
                        return column.shape, vector.shape
    return None
