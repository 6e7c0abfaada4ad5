"""Orders one block's work: which nodes share a loop nest, and which overwrite which."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes.dependencies import Dependencies
from jaxsgd.engines.lanes.expr import Expr
from jaxsgd.engines.lanes.graph import Block, Final, LoopCarry, Map, Node, Reduce, Scatter, Shape

Placement = tuple[int, ...]  # For each axis of a node, the axis of the nest that runs over it.

# A nest is one run of straight code, and the time to build it and to compile it grows with the
# square of its length. The values of a longer one would not stay in registers anyway.
_MOST_MEMBERS = 256


class Fold(NamedTuple):
    """A reduction's vectors run along `axis` of its extent, in chunks that may be padded."""

    axis: int
    chunk: int
    is_padded: bool


class Split(NamedTuple):
    """Each thread takes a piece with `size` points of a nest's `axis`."""

    axis: int
    size: int


@dataclass(eq=False)
class Nest:
    """Loops over `shape` that compute all `members` at each point, and then store the `stored`.

    Attributes:
        order: the axes, from the outermost loop to the innermost.
        tiled: the members that are computed a tile at a time: reductions, gathers of rows, and
            copies that transpose.
        tile: along each axis, how many points they compute together in registers.
        group: along each axis, how many points of a tile are finished in lockstep.
        chunk: how many points of the last axis make one vector, if the lanes do not fill it.
        is_padded: whether the last chunk runs on into the padding of every array that it touches.
            Otherwise it is moved back to end at the edge.
        in_place: whether a stored member is written over an operand.
        packed: the bodies of the members that read a packed copy in place of an operand.
        folded: the reductions whose vectors run along an axis that they reduce.
        split: how threads share the nest, if they do.
    """

    shape: Shape
    members: dict[Map | Reduce, Placement]
    stored: list[Map | Reduce] = field(default_factory=list)
    order: tuple[int, ...] = ()
    tiled: list[Map | Reduce] = field(default_factory=list)
    tile: Shape = ()
    group: Shape = ()
    chunk: int = 1
    is_padded: bool = False
    in_place: bool = False
    packed: dict[Map | Reduce, Expr] = field(default_factory=dict)
    folded: dict[Reduce, Fold] = field(default_factory=dict)
    split: Split | None = None

    def body(self, node: Map | Reduce) -> Expr:
        return self.packed.get(node, node.body)

    @property
    def is_blank(self) -> bool:
        """Whether it only claims memory, which later statements fill."""
        return bool(self.shape) and all(x.body is ex.blank(x.dtype) for x in self.members)

    @property
    def overlaps(self) -> bool:
        """Whether the last chunk has some points of the one before."""
        return self.chunk > 1 and not self.is_padded and self.shape[-1] % self.chunk > 0

    @property
    def grid(self) -> Shape:
        """The shape, with the last axis counted in chunks."""
        return (*self.shape[:-1], -(-self.shape[-1] // self.chunk)) if self.shape else ()

    @classmethod
    def of(cls, node: Map | Reduce, stored: Sequence[Map | Reduce] = ()) -> Nest:
        return cls(node.shape, {node: tuple(range(len(node.shape)))}, list(stored))


@dataclass(eq=False)
class Loop:
    """Runs `body` while the first carry is true. `reads` are the nodes it needs from outside."""

    carries: list[LoopCarry]
    finals: list[Final]
    body: list[Statement]
    reads: list[Node]


Statement = Nest | Scatter | Loop


def reads(statement: Statement) -> list[Node]:
    if isinstance(statement, Nest):
        members = statement.members
        operands = (load.param for member in members for load in statement.body(member).loads)
        return [node for node in operands if node not in members]
    return statement.reads if isinstance(statement, Loop) else statement.operands


def writes(statement: Statement) -> Sequence[Node]:
    if isinstance(statement, Nest):
        return list(statement.members)
    return statement.finals if isinstance(statement, Loop) else [statement]


def _point(load: Expr, reader: Map | Reduce, placement: Placement) -> Placement | None:
    """The nest axes that index `load`, if it reads one element for each of the reader's."""
    rank = len(reader.shape)
    if [i.param[1] if i.op == "axis" else 0 for i in load.args] != list(load.param.shape):
        return None
    positions = [i.param[0] for i in load.args]
    return tuple(placement[k] for k in positions) if sorted(positions) == [*range(rank)] else None


class _Order:
    """One block's statements, and which must run before which."""

    def __init__(self, statements: Sequence[Statement], rank: dict[Node, int]) -> None:
        self.writer = {node: s for s in statements for node in writes(s)}
        self.readers: dict[Node, dict[Statement, None]] = {}
        for s in statements:
            for node in reads(s):
                self.readers.setdefault(node, {})[s] = None
        self._rank = rank
        needs = {s: [self.writer[n] for n in reads(s) if n in self.writer] for s in statements}
        self._graph = Dependencies(needs, {s: self._position(s) for s in statements})

    def _position(self, statement: Statement) -> int:
        return max(self._rank[node] for node in writes(statement))

    def fuse(self, node: Map, load: Expr) -> None:
        """Joins the nest of `node` to the nest that makes what it loads, where that is legal."""
        first, second = self.writer.get(load.param), self.writer[node]
        if not (isinstance(first, Nest) and isinstance(second, Nest)) or first is second:
            return
        if len(first.members) + len(second.members) > _MOST_MEMBERS:
            return
        point = _point(load, node, second.members[node])
        if not point or load.param.varying != node.varying:
            return
        rename = dict(zip(point, first.members[load.param], strict=True))
        moved = {member: tuple(rename[k] for k in at) for member, at in second.members.items()}
        for member, at in moved.items():
            for other in member.loads:
                made_at = first.members.get(other.param)
                if made_at and (isinstance(member, Reduce) or _point(other, member, at) != made_at):
                    return
        if not self._graph.merge(first, second):
            return
        for read in dict.fromkeys(reads(second)):
            del self.readers[read][second]
            if read not in first.members:
                self.readers[read][first] = None
        first.members |= moved
        self.writer |= dict.fromkeys(moved, first)

    def overwrite(self, nodes: Iterable[Node], writer: Statement) -> bool:
        """Puts every other reader of `nodes` before `writer`, if none of them depends on it."""
        readers = [s for node in nodes for s in self.readers.get(node, ()) if s is not writer]
        return self._graph.require(readers, writer)

    def sorted(self) -> list[Statement]:
        """The statements, as near to the program's own order as their needs allow."""
        done: dict[Statement, None] = {}
        needs = self._graph.needs
        position = {s: self._position(s) for s in needs}
        pending = sorted(needs, key=position.__getitem__, reverse=True)
        while pending:
            waiting = [s for s in needs[pending[-1]] if s not in done]
            if waiting:
                pending += sorted(waiting, key=position.__getitem__, reverse=True)
            else:
                done[pending.pop()] = None
        return list(done)


class Fusion:
    """Arranges a program's nodes into statements.

    Attributes:
        shares: for each node that has no memory of its own, the node whose memory it uses.
    """

    def __init__(self, nodes: Sequence[Node], outputs: Iterable[Node]) -> None:
        self.shares: dict[Node, Node] = {}
        self._outputs = set(outputs)
        self._rank = {node: k for k, node in enumerate(nodes)}
        self._nodes: dict[Block, list[Node]] = {}
        for node in nodes:
            self._nodes.setdefault(node.block, []).append(node)

    def arrange(self, block: Block) -> list[Statement]:
        nodes = self._nodes.get(block, [])
        order = _Order(self._statements(nodes), self._rank)
        for node in nodes:
            if isinstance(node, Map):
                for load in node.loads:
                    order.fuse(node, load)

        skipped = self._skip_copies(order, nodes)
        carries = [node for node in nodes if isinstance(node, LoopCarry) and node.shape]
        old: dict[Node, dict[Node, None]] = {carry: {carry: None} for carry in carries}
        for node in nodes:
            if (origin := self._origin(node)) in old:
                old[origin][node] = None
        late = [self._copy_back(c) for c in carries if not self._update_in_place(order, c, old[c])]

        statements = [s for s in order.sorted() if s not in skipped]
        for nest in statements:
            if isinstance(nest, Nest) and nest.shape:
                nest.stored = [m for m in nest.members if order.readers.get(m) or _is_private(m)]
        return statements + late

    def _statements(self, nodes: list[Node]) -> list[Statement]:
        statements: list[Statement] = []
        finals: dict[Block, list[Final]] = {}
        for node in nodes:
            if isinstance(node, Map | Reduce):
                statements.append(Nest.of(node))
            elif isinstance(node, Scatter):
                self.shares[node] = node.target
                statements.append(node)
            elif isinstance(node, Final):
                self.shares[node] = node.carry.first
                finals.setdefault(node.carry.block, []).append(node)
        for block, results in finals.items():
            body = self.arrange(block)
            carries = [carry for carry in block.carries if carry in self._rank]
            self.shares |= {carry: carry.first for carry in carries}
            inner = [node for member in self._nodes[block] for node in member.operands]
            inner += [node for s in body if isinstance(s, Loop) for node in s.reads]
            outer = [node for node in inner if node.block.depth < block.depth]
            statements.append(Loop(carries, results, body, list(dict.fromkeys(outer))))
        return statements

    def _origin(self, node: Node) -> Node:
        """The first node to hold the memory that `node` is in, during one pass of its block."""
        path = []
        while node in self.shares:
            path.append(node)
            node = self.shares[node]
        # A concatenation's chain is as long as its list of parts, so it is walked only once.
        self.shares.update(dict.fromkeys(path, node))
        return node

    def _skip_copies(self, order: _Order, nodes: list[Node]) -> set[Statement]:
        """Hands an array over in place of a private copy, once its other readers have finished."""
        skipped: set[Statement] = set()
        free = {
            node for node in nodes if isinstance(node, LoopCarry | Final | Scatter) and node.shape
        }
        successors = {node.next: node for node in nodes if isinstance(node, LoopCarry)}
        for copy in nodes:
            if not (isinstance(copy, Map) and copy.private) or copy in self._outputs:
                continue
            source = copy.body.param
            if not isinstance(source, Node) or source not in free:
                continue
            same = (source.shape, source.varying) == (copy.shape, copy.varying)
            if not same or copy.body.args != ex.axes(copy.shape):
                continue
            origin = self._origin(source)
            if isinstance(origin, LoopCarry) and successors.get(copy, origin) is not origin:
                continue  # One carry's next value cannot wait in another's memory.
            if order.overwrite([source], order.writer[copy]):
                free.remove(source)
                self.shares[copy] = source
                skipped.add(order.writer[copy])
        return skipped

    def _update_in_place(self, order: _Order, carry: LoopCarry, old: Collection[Node]) -> bool:
        """Has the next value of `carry` written straight over the present one, if that is safe.

        `old` are the nodes that use the memory of the present value.
        """
        origin = self._origin(carry.next)
        if origin is carry:
            return True
        nest = order.writer[origin]
        assert isinstance(nest, Nest) and isinstance(origin, Map)  # noqa: PT018
        in_step = all(
            _point(load, member, at) == nest.members[origin]
            for member, at in nest.members.items()
            for load in member.loads
            if load.param in old
        )
        if in_step and order.overwrite(old, nest):
            self.shares[origin] = carry
            return True
        return False

    def _copy_back(self, carry: LoopCarry) -> Nest:
        body = ex.load(carry.next, ex.axes(carry.shape))
        copy = Map(carry.shape, carry.dtype, carry.varying, carry.block, body)
        self.shares[copy] = carry
        return Nest.of(copy, stored=[copy])


def _is_private(node: Node) -> bool:
    return isinstance(node, Map) and node.private
