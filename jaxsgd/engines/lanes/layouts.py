"""Chooses the axis along which each array lies in memory, and along which each nest's vectors run.

Where the two differ, a reduction may run its vectors along an axis that it reduces, or the nest may
read a packed copy of the operand. Otherwise it puts each vector together from pieces.
"""

import collections
import math
from collections.abc import Callable, Iterable, Sequence

from jaxsgd.engines.cost import vector_axis
from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes.expr import Expr
from jaxsgd.engines.lanes.fusion import Fold, Nest
from jaxsgd.engines.lanes.graph import Map, Node, Reduce, Scatter
from jaxsgd.engines.lanes.mode import Mode

_TILE_REUSE = 16  # A register tile uses each operand that it loads about this many times.
_HOISTED_REUSE = 4  # A loop is taken to make this many passes.


def is_dense(index: Sequence[Expr], axis: int, dense: int) -> bool:
    """Whether the elements along `axis` lie side by side, in the same place for every lane.

    `index` is into an array whose `dense` axis has its elements side by side.
    """
    terms = [(k, *term) for k, i in enumerate(index) for term in ex.linear(i)[0]]
    moving = [(k, term.op, step) for k, term, step in terms if term.axes >> axis & 1]
    gathers = any(load.param.varying for i in index for load in i.loads)
    return moving == [(dense, "axis", 1)] and not gathers


class Layouts:
    """The dense axis of every array.

    Args:
        owner: Gives the node whose memory a node uses.
        fixed: The nodes whose layout is the caller's.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        owner: Callable[[Node], Node],
        fixed: Iterable[Node],
        mode: Mode,
    ) -> None:
        self._owner, self._mode, self._fixed = owner, mode, set(fixed)
        self._packs: dict[tuple[Expr, tuple[int, ...]], Map] = {}
        self._dense: dict[Node, int] = {}
        kept = {*self._fixed, *(owner(node) for node in nodes if isinstance(node, Scatter))}
        readers: dict[Node, list[tuple[Node, Expr]]] = {
            node: []
            for node in nodes
            if node.varying and len(node.shape) > 1 and mode.room_of(node) > 1
            if owner(node) is node and node not in kept
        }
        for reader in nodes if readers else ():
            for load in reader.loads:
                readers.get(owner(load.param), []).append((reader, load))
        for node, reads in readers.items():
            # An axis that some reader picks single places from would make poor vectors for it.
            axes = (k for k in range(len(node.shape)) if all(_slides(x.args[k]) for _, x in reads))
            self._dense[node] = vector_axis(node.shape, mode.room_of(node), axes)
        for node, reads in readers.items():
            if isinstance(node, Reduce) and (axis := self._wanted_axis(reads)) is not None:
                self._dense[node] = axis

    def _wanted_axis(self, reads: list[tuple[Node, Expr]]) -> int | None:
        """The axis that maps alone read an array along, if they agree. A reduction can make any."""
        wanted: set[int | None] = set()
        for reader, load in reads:
            axes = range(len(load.args)) if isinstance(reader, Map) and reader.shape else ()
            wanted.add(next((k for k in axes if is_dense(load.args, self.dense(reader), k)), None))
        return wanted.pop() if len(wanted) == 1 else None

    def dense(self, node: Node) -> int:
        return self._dense.get(self._owner(node), len(node.shape) - 1)

    def is_scattered(self, load: Expr, axis: int) -> bool:
        """Whether a vector along `axis` has to be put together from pieces."""
        return bool(load.axes >> axis & 1) and not is_dense(load.args, axis, self.dense(load.param))

    def orient(self, nest: Nest) -> None:
        """Chunks run along a nest's last axis, so make that the one along which most is stored."""
        if nest.stored and self._mode.room_of(nest.stored[0]) > 1:
            votes = collections.Counter(nest.members[x][self.dense(x)] for x in nest.stored)
            ((last, _),) = votes.most_common(1)
            order = sorted(range(len(nest.shape)), key=lambda k: k == last)
            nest.shape = tuple(nest.shape[k] for k in order)
            nest.members = {x: tuple(map(order.index, at)) for x, at in nest.members.items()}

    def source_axis(self, load: Expr, sizes: Sequence[int], chunk: int) -> int | None:
        """The axis along which `load` can be read in chunks, to be transposed in registers."""
        dense = self.dense(load.param)
        return next(
            (k for k, size in enumerate(sizes) if size >= chunk and is_dense(load.args, k, dense)),
            None,
        )

    def adapt(self, nest: Nest) -> list[Map]:
        """Folds reductions and packs operands, where either pays. Returns the new packed copies."""
        known = len(self._packs)
        for node, at in nest.members.items():
            if not node.varying or self._mode.room_of(node) == 1:
                continue
            sizes = node.shape + (node.extent if isinstance(node, Reduce) else ())
            loads = [e for e in ex.operations(node.body) if e.op == "load"]
            loads = [load for load in loads if load.param not in nest.members]
            axis = at.index(len(at) - 1) if nest.chunk > 1 else len(sizes)
            vectors = math.prod(nest.grid) * math.prod(sizes[len(at) :])
            cycles, packed = vectors / self._mode.target.tuning.operations_per_cycle, []
            # An axis that is shorter than its chunk needs padding, which the caller's arrays lack.
            is_short = nest.chunk > 1 and nest.chunk > nest.shape[-1]
            for load in loads:
                if self.may_overrun(load, axis) if is_short else not self.is_scattered(load, axis):
                    continue
                pieces, copy = self._cycles(node, load, sizes, nest.chunk, vectors)
                cycles += min(pieces, copy)
                packed += [load] * (copy < pieces)
            if isinstance(node, Reduce) and (fold := self._fold(node, loads, cycles)):
                nest.folded[node] = fold
            elif packed and not is_copy(nest):
                copies = {load: self._pack(node, load, sizes, axis) for load in packed}
                nest.packed[node] = ex.replace(node.body, copies)
        return list(self._packs.values())[known:]

    def pad(self, nest: Nest) -> None:
        """Lets the last chunk run on past the edge if it can, and else narrows it to fit."""
        if nest.chunk == 1:
            return
        accesses = [(ex.load(x, ex.axes(x.shape)), nest.members[x]) for x in nest.stored]
        for node, at in nest.members.items():
            accesses += [(x, at) for x in nest.body(node).loads if x.param not in nest.members]
        last = len(nest.shape) - 1
        nest.is_padded = nest.stored[0].varying and all(
            self.may_overrun(load, at.index(last)) for load, at in accesses
        )
        if not nest.is_padded:
            nest.chunk = self._mode.chunk_of(nest.stored[0], nest.shape[-1])

    def may_overrun(self, load: Expr, axis: int) -> bool:
        """Whether a vector along `axis` may go past its end. In the scratch that does no harm."""
        is_ours = self._owner(load.param) not in self._fixed
        return not load.axes >> axis & 1 or (is_ours and not self.is_scattered(load, axis))

    def _cycles(
        self, node: Node, load: Expr, sizes: Sequence[int], chunk: int, vectors: int
    ) -> tuple[float, float]:
        """What a scattered operand costs if it is read in pieces, and if it is packed first."""
        tuning = self._mode.target.tuning
        elements = math.prod(size for k, size in enumerate(sizes) if load.axes >> k & 1)
        reuse = min(math.prod(sizes) / elements, _TILE_REUSE) if isinstance(node, Reduce) else 1
        pieces = each = chunk * tuning.piece_cycles
        if self.source_axis(load, sizes, chunk) is not None:
            each = math.log2(chunk) * tuning.shuffle_cycles
        copy = elements / chunk * (each + tuning.copy_cycles)
        if max(x.param.block.depth for x in load.loads) < node.block.depth:
            copy /= _HOISTED_REUSE
        # Code outside every loop runs once, and overlapping windows would be copied many times.
        if node.block.depth < tuning.hot_depth or elements > 2 * math.prod(load.param.shape):
            copy = math.inf
        return pieces * vectors / reuse, copy

    def _fold(self, node: Reduce, loads: list[Expr], rival: float) -> Fold | None:
        """How to run vectors along a reduced axis, if that takes fewer than `rival` cycles."""
        mode, tuning, options = self._mode, self._mode.target.tuning, []
        for k, size in enumerate(node.extent):
            axis = len(node.shape) + k
            if not any(self.is_scattered(load, axis) for load in loads):
                is_padded = all(self.may_overrun(load, axis) for load in loads)
                chunk = (mode.padded_chunk_of if is_padded else mode.chunk_of)(node, size)
                vectors = math.prod(node.extent) // size * math.ceil(size / chunk)
                each = vectors * max(len(loads), 1) / tuning.loads_per_cycle
                each += 3 * tuning.shuffle_cycles * (1 - 1 / chunk)
                options.append((math.prod(node.shape) * each, Fold(k, chunk, is_padded)))
        cycles, fold = min(options, default=(math.inf, None))
        return fold if cycles < rival else None

    def _pack(self, node: Node, load: Expr, sizes: Sequence[int], axis: int) -> Expr:
        """A load from a copy of what `load` reads, which lies in the order that it is read in."""
        used = sorted((k for k in range(len(sizes)) if load.axes >> k & 1), key=lambda k: k == axis)
        shape, index = tuple(sizes[k] for k in used), [ex.const(0)] * len(sizes)
        for position, k in enumerate(used):
            index[k] = ex.axis(position, sizes[k])
        body = ex.substitute(load, index)
        block = max((x.param.block for x in load.loads), key=lambda block: block.depth)
        copy = self._packs.setdefault((body, shape), Map(shape, load.dtype, True, block, body))
        return ex.load(copy, [ex.axis(k, sizes[k]) for k in used])


def is_copy(nest: Nest) -> bool:
    (first, *others) = nest.members
    return not others and isinstance(first, Map) and first.body.op == "load"


def _slides(index: Expr) -> bool:
    """Whether an index steps through neighbouring places as some axis does."""
    return any(term.op == "axis" and step == 1 for term, step in ex.linear(index)[0])
