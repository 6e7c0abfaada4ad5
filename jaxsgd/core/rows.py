"""Follow the rows of a batch through a graph, to see where they stay apart and where they meet."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import jax

from jaxsgd.core.cuts import Cut, Part, cuts
from jaxsgd.core.jaxprs import Graph, Operation, Value, scan_operands
from jaxsgd.core.trees import PyTree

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
        by_number: Those that pick each row by its own number, as `logits[arange(n), labels]` does.
        shares: The values that are sums of one share from each chunk, if `coupling` is `None`.
        coupling: The first node at which the rows meet in any other way than in a sum.
        has_offset: Whether something that is no such sum is added to one.
    """

    def __init__(self, graph: Graph, parts: Mapping[Value, Part], rows: int) -> None:
        self.graph, self.rows = graph, rows
        self.axes = {value: part for value, part in parts.items() if isinstance(part, int)}
        self.shares = {value for value, part in parts.items() if part == "add"}
        self.cuts: dict[Operation, Cut] = {}
        self.bodies: dict[Operation, Flow] = {}
        self.by_number: set[Operation] = set()
        self.made_by = {value: node for node in graph.nodes for value in node.outputs}
        self.coupling: Operation | None = None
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

    def operands(self, node: Operation) -> Iterator[tuple[Value, bool]]:
        """Each input of a node, and whether a chunk of the node needs only its own rows of it."""
        parts = self.cuts[node].inputs if node in self.cuts else [None] * len(node.inputs)
        for value, part in zip(node.inputs, parts, strict=True):
            yield value, value in self.axes and self.axes[value] == part

    def _choose(self, node: Operation, axes: Sequence[int | None]) -> Cut | None:
        """The cut that follows the rows of the most operands."""

        def followed(cut: Cut) -> int:
            return sum(a is not None and a == b for a, b in zip(axes, cut.inputs, strict=True))

        if node.name == "scan" and not node.equation.effects:
            return self._cut_scan(node, axes)
        if set(axes) <= {0, None} and self._picks_own_rows(node):
            self.by_number.add(node)
            return Cut((0,) * len(node.inputs), (0,))
        return max(filter(followed, cuts(node, self.rows)), key=followed, default=None)

    def _picks_own_rows(self, node: Operation) -> bool:
        if not node.name.startswith(("gather", "scatter")):
            return False
        window, dropped, indexed, paired, _ = node.params["dimension_numbers"]
        table, indices = node.inputs[:2]
        joined = self.made_by.get(indices)
        return bool(
            table.shape[:1] == indices.shape[:-1][:1] == (self.rows,)
            and indexed[:1] == dropped[:1] == (0,)
            and not (paired or 0 in window)
            and joined
            and joined.name in ("concatenate", "stack")
            and joined.params.get("dimension", joined.params.get("axis")) == len(indices.shape) - 1
            and self._is_row_number(joined.inputs[0])
        )

    def _is_row_number(self, value: Value) -> bool:
        """Whether every element is its own place along the first axis."""
        if (node := self.made_by.get(value)) is None or value.shape[:1] != (self.rows,):
            return False
        match node.name:
            case "iota":
                return node.params["dimension"] == 0 and value.aval.dtype.itemsize >= 4
            case "broadcast_in_dim" if node.params["broadcast_dimensions"][:1] == (0,):
                return self._is_row_number(node.inputs[0])
            case "reshape" if node.params["dimensions"] is None:
                return self._is_row_number(node.inputs[0])
            case "select_n":  # Indexing adds the length to a negative index, which this is not.
                test = self.made_by.get(node.inputs[0])
                is_sign = test and test.name == "lt" and test.inputs[0] is node.inputs[1]
                return bool(
                    is_sign and test and test.inputs[1].literal == 0
                ) and self._is_row_number(node.inputs[1])
        return False

    def _cut_scan(self, node: Operation, axes: Sequence[int | None]) -> Cut | None:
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

    def _keeps_rows_apart(self, node: Operation) -> bool:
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


def coupling(function: Callable[[PyTree], PyTree], batch: PyTree) -> Operation | None:
    """Where `function(batch)` stops being a sum of one term for each row; `None` if it is one."""
    graph = Graph.of(jax.make_jaxpr(lambda batch: function(batch))(batch)).inlined()
    return _Indexed(graph, dict.fromkeys(graph.inputs, 0), graph.inputs[0].shape[0]).coupling


class _Indexed(Flow):
    """Takes any index that is not data for the rows' own numbers: `np.arange(n)` is a constant."""

    def _is_row_number(self, value: Value) -> bool:
        return value not in self.axes
