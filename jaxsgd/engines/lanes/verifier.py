"""Checks that a program is well formed, and proves that it stays inside its arrays."""

from collections.abc import Iterator

from jaxsgd.engines.lanes.bounds import node_bounds
from jaxsgd.engines.lanes.expr import BOOL, COMPARISONS, INDEX, Expr, subexpressions
from jaxsgd.engines.lanes.graph import (
    Block,
    Final,
    Input,
    LaneProgram,
    LoopCarry,
    Map,
    Node,
    Reduce,
    Scatter,
    Shape,
    expressions,
)
from jaxsgd.engines.lanes.intervals import Evaluator, Interval
from jaxsgd.engines.lanes.printer import Printer

Faults = Iterator[str]


class InvalidProgram(Exception):
    """A program breaks a rule of the normal form. This is a bug in the code that built it."""


def verify(program: LaneProgram) -> None:
    """Checks the order, scope, type and varying flag of each node, and the range of each index.

    Raises:
        InvalidProgram: with the first fault and the text of the node that has it.
    """
    verifier = _Verifier(program)
    # Each check relies on those before it having passed for every node.
    for check in (verifier.scope, verifier.types, verifier.flags, verifier.indices):
        for node in program.nodes:
            for fault in check(node):
                raise InvalidProgram("\n".join([f"{fault}, in", *verifier.printer.node(node)]))
    for fault in verifier.ports():
        raise InvalidProgram(fault)


class _Verifier:
    def __init__(self, program: LaneProgram) -> None:
        self._program, self.printer = program, Printer(program)
        self._name = self.printer.name
        self._position = {node: k for k, node in enumerate(program.nodes)}
        self._inputs = {port.node for port in program.inputs}
        self._defined: set[Node] = set()
        self._ended: set[Block] = set()
        # For each block, itself and those around it, from the inside out.
        self._scopes: dict[Block, tuple[Block, ...]] = {program.block: (program.block,)}
        self._owners: dict[Node, Node | None] = {port.node: None for port in program.outputs}
        self._bounds: dict[Node, Interval] | None = None

    def scope(self, node: Node) -> Faults:
        if node in self._defined:
            yield "the node is defined twice"
        if isinstance(node, LoopCarry):
            yield from self._carry_scope(node)
        scopes = self._scopes.get(node.block, ())
        if len(scopes) != node.block.depth + 1 or self._ended.intersection(scopes):
            yield "the node's block is not open"
        if isinstance(node, Input) and node.block is not self._program.block:
            yield "an input is inside a loop"
        if isinstance(node, Input) and node.value is None and node not in self._inputs:
            yield "the node is neither a constant nor one of the program's inputs"

        if isinstance(node, Final):
            if not self._defined.issuperset((node.carry, node.carry.next)):
                yield "the final value comes before its loop has ended"
            if self._scopes[node.carry.block][1:] != scopes:
                yield "the final value is not in the block around its loop"
            self._ended.add(node.carry.block)
        else:
            for operand in [node.first] if isinstance(node, LoopCarry) else node.operands:
                if operand not in self._defined:
                    yield f"{self._name(operand)} is used before it is defined"
                if operand.block not in scopes:
                    yield f"{self._name(operand)} is not visible outside its loop"
        yield from self._ownership(node)
        self._defined.add(node)

    def _carry_scope(self, carry: LoopCarry) -> Faults:
        body, around = carry.block, self._scopes.get(carry.first.block, ())
        if carry not in body.carries or body.carries[0] not in self._position:
            yield "the carry or its condition is missing from its loop"
        if self._scopes.setdefault(body, (body, *around))[1:] != around:
            yield "the first value is not in the block around the loop"
        if carry.next not in self._position or carry.next.block is not body:
            yield "the next value is not defined in the loop"

    def _ownership(self, node: Node) -> Faults:
        """What is overwritten must be a private copy, which nothing else may read."""
        for copy in _copies(node):
            if not (isinstance(copy, Map) and copy.private):
                yield f"{self._name(copy)} is overwritten, but is not a private copy"
        if isinstance(node, Scatter) and node.target.block is not node.block:
            yield "the target is in another block"
        for operand in node.operands:
            is_private = isinstance(operand, Map) and operand.private
            if is_private and self._owners.setdefault(operand, node) is not node:
                yield f"{self._name(operand)} is private, but has a second user"

    def types(self, node: Node) -> Faults:
        extent = node.extent if isinstance(node, Reduce | Scatter) else ()
        if min(node.shape + extent, default=1) < 1:
            yield "an axis is empty"
        value = node.value if isinstance(node, Input) else None
        if value is not None and (_squeezed(value.shape), value.dtype) != (node.shape, node.dtype):
            yield f"the value is {value.dtype}{list(value.shape)}"
        for other in _alike(node):
            if (other.shape, other.dtype) != (node.shape, node.dtype):
                yield f"{self._name(other)} has another shape or dtype"
        is_condition = isinstance(node, LoopCarry) and node is node.block.carries[0]
        if is_condition and (node.shape, node.dtype, node.varying) != ((), BOOL, False):
            yield "the loop's condition is not one uniform bool"
        if isinstance(node, Map | Reduce | Scatter) and node.body.dtype != node.dtype:
            yield f"the body is {node.body.dtype}"
        axes = extent if isinstance(node, Scatter) else node.shape + extent
        for e in subexpressions(expressions(node)):
            yield from self._expression(e, axes)

    def _expression(self, e: Expr, axes: Shape) -> Faults:
        given = [arg.dtype for arg in e.args]
        if e.op == "axis" and e.param not in enumerate(axes):
            yield f"i{e.param[0]} has size {e.param[1]}, but the axes are {list(axes)}"
        if e.op == "load":
            name, rank = self._name(e.param), len(e.param.shape)
            if len(given) != rank:
                yield f"{name} has rank {rank}, but its index has {len(given)} parts"
            if e.dtype != e.param.dtype or any(dtype != INDEX for dtype in given):
                yield f"{name} is read as {e.dtype}, by an index of {', '.join(map(str, given))}"
        elif not _is_well_typed(e):
            yield f"{e.op} makes {e.dtype} from {', '.join(map(str, given))}"

    def flags(self, node: Node) -> Faults:
        for other in _alike(node):
            if other.varying != node.varying:
                yield f"only one of the node and {self._name(other)} is varying"
        if isinstance(node, Input) and node.value is not None and node.varying:
            yield "a constant is varying"
        if isinstance(node, Map | Reduce | Scatter):
            if not node.varying and _differs_by_lane(expressions(node)):
                yield "the node is uniform, but its value differs between lanes"
            # A private copy may spread a uniform value over the lanes, for its user to vary.
            spreads = isinstance(node, Map) and node.private
            if node.varying and not (spreads or any(x.varying for x in node.operands)):
                yield "the node is varying, but all that it reads is uniform"

    def indices(self, node: Node) -> Faults:
        """A load runs even where a `select` drops its value, so no condition can excuse it."""
        if self._bounds is None:
            self._bounds = node_bounds(self._program.nodes)
        evaluate = Evaluator(self._bounds)
        for load in node.loads:
            for k, (index, size) in enumerate(zip(load.args, load.param.shape, strict=True)):
                if not Interval(0, size - 1).covers(values := evaluate(index)):
                    yield (
                        f"axis {k} of {self._name(load.param)} has size {size}, "
                        f"but its index may be anything from {values.low} to {values.high}"
                    )

    def ports(self) -> Faults:
        program = self._program
        for k, port in enumerate(program.inputs):
            if not isinstance(port.node, Input) or port.node.shape != _squeezed(port.shape):
                yield f"input {k} is not an input node of shape {list(port.shape)}"
        for k, port in enumerate(program.outputs):
            node = port.node
            if node not in self._defined or node.block is not program.block:
                yield f"output {k} is not defined outside the loops"
            if not (isinstance(node, Map) and node.private):
                yield f"output {k} is not a private copy"
            stored = () if 0 in port.shape else _squeezed(port.shape)
            if node.shape != (stored or (1,)):
                yield f"output {k} has shape {list(port.shape)}, but its node {list(node.shape)}"


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _copies(node: Node) -> list[Node]:
    """The operands whose memory `node` takes over."""
    if isinstance(node, LoopCarry):
        return [node.first, node.next]
    return [node.target] if isinstance(node, Scatter) else []


def _alike(node: Node) -> list[Node]:
    """The operands that must have the shape, dtype and varying flag of `node`."""
    return [node.carry] if isinstance(node, Final) else _copies(node)


def _is_well_typed(e: Expr) -> bool:
    given = [arg.dtype for arg in e.args]
    if e.op == "convert":
        return len(given) == 1
    if e.op == "bitcast":
        return [dtype.itemsize for dtype in given] == [e.dtype.itemsize]
    if e.op == "select":
        return given == [BOOL, e.dtype, e.dtype]
    if e.op in COMPARISONS:
        return e.dtype == BOOL and given == [given[0]] * 2
    return all(dtype == e.dtype for dtype in given)


def _differs_by_lane(roots: tuple[Expr, ...]) -> bool:
    varying: set[Expr] = set()
    for e in subexpressions(roots):
        inherits = e.op != "any_lane" and not varying.isdisjoint(e.args)
        if inherits or (e.op == "load" and e.param.varying):
            varying.add(e)
    return not varying.isdisjoint(roots)
