"""The normal form of a program: maps, reductions, scatters and loops over scalar expressions.

A `Node` is something computed. An `Array` is a way of reading nodes, so broadcasts, transposes,
slices and reshapes cost nothing. Nodes have no axis that their value does not depend on, are shared
when equal, and sit in the outermost loop that their operands allow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes.expr import Expr

Shape = tuple[int, ...]
Index = Sequence[Expr]

# Every stage recurses over expressions. A view of views is stored once its index is this deep,
_VIEW_DEPTH = 32
# and a single primitive that goes deeper than this is refused.
_MAX_DEPTH = 250
# A reduction of at least this many terms to a single number is split into independent chains.
_LONG_REDUCTION, _CHAINS = 32, 4


class Unsupported(Exception):
    """The program uses a primitive, parameter or dtype that the lane compiler does not have."""


@dataclass(eq=False)
class Block:
    """The whole program, or the body of a loop that runs while its first carry is true."""

    depth: int
    carries: list[LoopCarry] = field(default_factory=list, repr=False)


@dataclass(eq=False, repr=False)
class Node:
    """An array with one value for each lane if `varying`. Without axes it lives in a register."""

    shape: Shape
    dtype: np.dtype
    varying: bool
    block: Block

    @property
    def loads(self) -> tuple[Expr, ...]:
        return ()

    @property
    def operands(self) -> list[Node]:
        return [load.param for load in self.loads]


@dataclass(eq=False, repr=False)
class Input(Node):
    """An argument of the program, or a constant if it has a `value`."""

    value: np.ndarray | None = None


@dataclass(eq=False, repr=False)
class Map(Node):
    """`body` at each index. A `private` map has a single user, who may overwrite it."""

    body: Expr
    private: bool = False

    @property
    def loads(self) -> tuple[Expr, ...]:
        return self.body.loads


@dataclass(eq=False, repr=False)
class Reduce(Node):
    """`body` combined by `op` over `extent`, whose axes are numbered after the node's own."""

    body: Expr
    op: str
    extent: Shape

    @property
    def loads(self) -> tuple[Expr, ...]:
        return self.body.loads


@dataclass(eq=False, repr=False)
class Scatter(Node):
    """`target` after `target[index] = body` at each point of `extent`, in order."""

    target: Map
    extent: Shape
    index: tuple[Expr, ...]
    body: Expr

    @property
    def loads(self) -> tuple[Expr, ...]:
        return ex.load(self.target, self.index).loads + self.body.loads


@dataclass(eq=False, repr=False)
class LoopCarry(Node):
    """A loop's variable: `first` in the first pass, then the `next` of the pass before."""

    first: Map
    next: Map = field(init=False)

    @property
    def operands(self) -> list[Node]:
        return [self.first, self.next, self.block.carries[0]]


@dataclass(eq=False, repr=False)
class Final(Node):
    """The value of `carry` once its loop has ended."""

    carry: LoopCarry

    @property
    def operands(self) -> list[Node]:
        return [self.carry]


@dataclass(frozen=True)
class Array:
    """An array whose element is `element`, a load or a constant, at the axes of `shape`."""

    shape: Shape
    element: Expr

    @property
    def dtype(self) -> np.dtype:
        return self.element.dtype

    @property
    def varying(self) -> bool:
        return _varies(self.element)

    def __getitem__(self, index: Index) -> Expr:
        return ex.substitute(self.element, index)


@dataclass(frozen=True)
class Port:
    """An input or output: its shape as the caller sees it, and the node that holds it."""

    shape: Shape
    node: Node


@dataclass(frozen=True)
class LaneProgram:
    """The nodes that the outputs need, each after its operands (a carry's `next` aside)."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    block: Block


def expressions(node: Node) -> tuple[Expr, ...]:
    """What `node` evaluates at each of its points. A scatter's place comes first, as a load."""
    if isinstance(node, Scatter):
        return ex.load(node.target, node.index), node.body
    return (node.body,) if isinstance(node, Map | Reduce) else ()


def full(shape: Sequence[int], value: object, dtype: np.dtype) -> Array:
    return Array(tuple(shape), ex.const(value, dtype))


def _varies(*exprs: Expr) -> bool:
    return any(load.param.varying for e in exprs for load in e.loads)


def _squeeze(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def _locate(node: Node, shape: Shape, index: Index) -> tuple[Expr, ...]:
    """The index into `node`, which holds an array of `shape` without its unit axes."""
    kept = tuple(i for i, size in zip(index, shape, strict=True) if size != 1)
    return kept or ex.axes(node.shape)


def _whole(node: Node, shape: Shape) -> Array:
    if 0 in shape:
        return full(shape, 0, node.dtype)
    return Array(shape, ex.load(node, _locate(node, shape, ex.axes(shape))))


def _renumber(shape: Shape, kept: Sequence[int]) -> list[Expr]:
    """The index that renames the axes `kept` to 0, 1, ... and sets the others to zero."""
    index = [ex.const(0)] * len(shape)
    for position, k in enumerate(kept):
        index[k] = ex.axis(position, shape[k])
    return index


def _long_axes(shape: Shape) -> list[int]:
    return [k for k, size in enumerate(shape) if size != 1]


def _is_free(e: Expr) -> bool:
    """Whether computing `e` at each use costs no more than storing it."""
    if ex.is_negation(e):
        e = e.args[-1]
    if e.op == "load":
        gathers = any(inner.args or inner.param.varying for inner in e.loads[1:])
        return not gathers and e.depth < _VIEW_DEPTH
    return e.op in ("const", "axis") or (e.op == "convert" and e.args[0].op == "axis")


class Builder:
    """Builds a program, one array at a time."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._blocks = [Block(0)]
        self._known: list[dict[tuple, Node]] = [{}]
        self._floor = 0  # Nothing is hoisted out of the block at this depth.

    def input(self, shape: Shape, dtype: np.dtype, varying: bool) -> tuple[Port, Array]:
        node = Input(_squeeze(shape), dtype, varying, self._blocks[0])
        self._nodes.append(node)
        return Port(shape, node), _whole(node, shape)

    def constant(self, value: np.ndarray) -> Array:
        bits = value.view(f"u{value.itemsize}")
        if not value.size or bits.min() == bits.max():
            return full(value.shape, value.flat[0] if value.size else 0, value.dtype)
        dense = np.require(value, requirements=["C", "A"])
        self._nodes.append(Input(_squeeze(value.shape), value.dtype, False, self._blocks[0], dense))
        return _whole(self._nodes[-1], value.shape)

    def map(self, shape: Sequence[int], element: Callable[[Index], Expr]) -> Array:
        """The array whose element at index `i` is `element(i)`."""
        shape = tuple(map(int, shape))
        body = element(ex.axes(shape))
        if 0 in shape:
            return full(shape, 0, body.dtype)
        return Array(shape, body) if _is_free(body) else self.store(Array(shape, body))

    def elementwise(self, function: Callable[..., Expr], *arrays: Array) -> Array:
        shape = np.broadcast_shapes(*{x.shape for x in arrays})
        return self.map(shape, lambda _: function(*(x.element for x in arrays)))

    def store(self, x: Array) -> Array:
        """`x` as a node of its own."""
        return self._define(x.shape, (), x.element, None)

    def reduce(
        self, op: str, shape: Shape, extent: Shape, term: Callable[[Index, Index], Expr]
    ) -> Array:
        """The array whose element at `i` combines `term(i, r)` over every `r` in `extent`."""
        body = term(ex.axes(shape), ex.axes(extent, len(shape)))
        if 0 in shape + extent:
            return Array(shape, ex.identity(op, body.dtype))
        if math.prod(extent) == 1:
            return self.map(shape, lambda _: body)
        if math.prod(shape) == 1 and math.prod(extent) >= _LONG_REDUCTION:
            return Array(shape, self._chains(op, extent, lambda r: term(ex.axes(shape), r)))
        return self._define(shape, extent, body, op)

    def _chains(self, op: str, extent: Shape, term: Callable[[Index], Expr]) -> Expr:
        """Reduces to one number through partial results that do not wait for each other."""
        k, n = extent.index(max(extent)), _CHAINS
        steps, left = divmod(extent[k], n)

        def part(size: int, place: Callable[[Expr], Expr]) -> tuple[Shape, Expr]:
            over = (*extent[:k], size, *extent[k + 1 :])
            r = ex.axes(over, 1)
            return over, term((*r[:k], place(r[k]), *r[k + 1 :]))

        total = ex.identity(op, term(ex.axes(extent)).dtype)
        if steps:
            chains = self._define((n,), *part(steps, lambda r: ex.axis(0, n) * steps + r), op)
            total = self._define((), (n,), chains.element, op).element
        if left:
            rest = self._define((1,), *part(left, lambda r: r + steps * n), op)
            total = self.map((), lambda _: ex.apply(op, total, rest.element)).element
        return total

    def _define(self, shape: Shape, extent: Shape, body: Expr, op: str | None) -> Array:
        if body.depth > _MAX_DEPTH:
            raise Unsupported(f"a chain of more than {_MAX_DEPTH} operations on one element")
        used = [k for k in range(len(shape)) if body.axes >> k & 1]
        kept = used + [len(shape) + k for k in _long_axes(extent)]
        if kept != list(range(len(kept))):
            body = ex.substitute(body, _renumber(shape + extent, kept))
        sizes = tuple(shape[k] for k in used)
        key = (sizes, _squeeze(extent), body, op)
        node = next((known[key] for known in self._known if key in known), None)
        if node is None:
            depth = max([self._floor, *(load.param.block.depth for load in body.loads)])
            common = (sizes, body.dtype, _varies(body), self._blocks[depth], body)
            node = Reduce(*common, op, _squeeze(extent)) if op else Map(*common)
            self._known[depth][key] = node
            self._nodes.append(node)
        return Array(shape, ex.load(node, [ex.axis(k, shape[k]) for k in used]))

    def _copy(self, x: Array, varying: bool, *, in_memory: bool = False) -> Map:
        """A private copy of `x`. The schedule removes those that turn out not to be needed."""
        shape = () if 0 in x.shape else _squeeze(x.shape)
        body = x[_renumber(x.shape, _long_axes(x.shape))]
        if in_memory:
            shape = shape or (1,)
        node = Map(shape, x.dtype, varying, self._blocks[-1], body, private=True)
        self._nodes.append(node)
        return node

    def scatter(
        self,
        x: Array,
        extent: Shape,
        write: Callable[[Index, Callable[[Index], Expr]], tuple[Index, Expr]],
    ) -> Array:
        """`x` after one write for each `i` in `extent`.

        `write(i, read)` gives an index into `x`, which must be in range, and the value to put
        there. `read` gives the elements as the earlier writes left them.
        """
        if 0 in x.shape + extent:
            return x
        target = self._copy(x, x.varying, in_memory=True)
        index, body = write(
            _renumber(extent, _long_axes(extent)),
            lambda i: ex.load(target, _locate(target, x.shape, i)),
        )
        target.varying = target.varying or _varies(body, *index)
        common = (target.shape, x.dtype, target.varying, target.block)
        place = _locate(target, x.shape, index)
        self._nodes.append(Scatter(*common, target, _squeeze(extent), place, body))
        return _whole(self._nodes[-1], x.shape)

    def loop(
        self,
        first: Sequence[Array],
        varying: Sequence[bool],
        step: Callable[[list[Array]], Sequence[Array]],
        *,
        hoist: bool = True,
    ) -> list[Array]:
        """Applies `step` to the carried arrays while the first of them, a uniform bool, is true."""
        outer, body, floor = self._blocks[-1], Block(len(self._blocks)), self._floor
        for x, flag in zip(first, varying, strict=True):
            start = self._copy(x, flag)
            body.carries.append(LoopCarry(start.shape, x.dtype, flag, body, start))
        self._nodes += body.carries

        self._blocks.append(body)
        self._known.append({})
        self._floor = floor if hoist else body.depth
        results = step([_whole(c, x.shape) for c, x in zip(body.carries, first, strict=True)])
        for carry, result in zip(body.carries, results, strict=True):
            carry.next = self._copy(result, carry.varying)
        self._blocks.pop()
        self._known.pop()
        self._floor = floor

        finals = [Final(c.shape, c.dtype, c.varying, outer, c) for c in body.carries]
        self._nodes += finals
        return [_whole(node, x.shape) for node, x in zip(finals, first, strict=True)]

    def finish(self, inputs: Sequence[Port], results: Sequence[Array]) -> LaneProgram:
        outputs = tuple(Port(x.shape, self._copy(x, x.varying, in_memory=True)) for x in results)
        live: set[Node] = set()
        pending = [port.node for port in outputs]
        while pending:
            if (node := pending.pop()) not in live:
                live.add(node)
                pending += node.operands
        nodes = tuple(node for node in self._nodes if node in live)
        return LaneProgram(tuple(inputs), outputs, nodes, self._blocks[0])
