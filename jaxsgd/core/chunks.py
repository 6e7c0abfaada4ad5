"""Compute any function of a table of rows in bounded memory, with the result of one whole call.

The function is traced once, on all the rows. The operations that treat each row alone are then run
on one chunk after another. Where the rows meet in a sum, the chunks' shares are added up; where
they meet in any other way, as in a sort, the operand is put together first. So a masked mean or an
R² needs only a few numbers, and an AUC one score for each row.

What is made of a sum may meet the rows again, as the mean does in a variance. That takes another
pass over the rows.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.random import threefry2x32_p
from jax.typing import ArrayLike

from jaxsgd.core.cuts import COMBINE, Cut, Part, cuts
from jaxsgd.core.jaxprs import Graph, Operation, Value, nbytes, scan_operands
from jaxsgd.core.memory import free_bytes, show_bytes
from jaxsgd.core.rows import Flow
from jaxsgd.core.trees import PyTree

# Each pass computes the rows again, and batch normalization needs one for each layer. A function
# that needs more than this is computed whole.
_MAX_PASSES = 4

Known = dict[tuple[Value, Part], Any]
Step = tuple[Operation, Cut | None]


def in_chunks(
    function: Callable[[PyTree], PyTree], table: PyTree, size: int, *, name: str
) -> PyTree:
    """`function(table)`, computed on `size` rows at a time as far as that changes nothing.

    Args:
        table: A pytree of arrays that share a first axis of rows.
        name: What the function is, for the error if it cannot be done in the free memory.

    >>> print(in_chunks(lambda x: jnp.median(x) + x.var(), jnp.arange(5.0), 2, name="it"))
    4.0
    """
    closed, shapes = jax.make_jaxpr(lambda table: function(table), return_shape=True)(table)
    graph = _dividing_exactly(Graph.of(closed).inlined(lambda node: node.name == "jit"))
    leaves = jax.tree.leaves(table)
    if not leaves or len(leaves[0]) <= size:
        results = graph.run(leaves)
    else:
        whole = graph._replace(inputs=[*graph.inputs, *graph.constants], constants={})
        results = _differentiable(whole, len(leaves), size, name)(
            *leaves, *graph.constants.values()
        )
    return jax.tree.unflatten(jax.tree.structure(shapes), map(jnp.asarray, results))


def even_size(total: int, most: int) -> int:
    """A part size of at most `most`. It divides `total` if one that is nearly as large does."""
    most = max(1, min(total, most))
    return next((size for size in range(most, most // 3, -1) if total % size == 0), most)


def _dividing_exactly(graph: Graph) -> Graph:
    """Hide the count of each mean. XLA would multiply by 1/41, and 41/41 would not be 1."""
    constants, nodes = dict(graph.constants), []
    for node in graph.nodes:
        if node.name == "div" and not node.outputs[0].shape and node.inputs[1].literal is not None:
            total, count = node.inputs
            constants[hidden := Value(count.aval)] = lax.optimization_barrier(count.literal)
            node = Operation(node.equation, [total, hidden], node.outputs)
        nodes.append(node)
    return graph._replace(constants=constants, nodes=nodes)


def _differentiable(
    graph: Graph, tables: int, size: int, name: str
) -> Callable[..., list[jax.Array]]:
    """Chunks cannot keep a custom derivative, so the whole graph is differentiated and then cut."""

    @jax.custom_jvp
    def run(*arrays: jax.Array) -> list[jax.Array]:
        return _run(graph, arrays, tables, size, name)

    @functools.partial(run.defjvp, symbolic_zeros=True)
    def derivative(
        primals: Sequence[jax.Array], tangents: Sequence[jax.Array | SymbolicZero]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        moved = {i: x for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)}

        def jvp(
            arrays: Sequence[jax.Array], directions: list[jax.Array]
        ) -> tuple[list[jax.Array], list[jax.Array]]:
            def of_moved(*chosen: jax.Array) -> list[jax.Array]:
                given = dict(enumerate(arrays)) | dict(zip(moved, chosen, strict=True))
                return graph.run(list(given.values()))

            return jax.jvp(of_moved, [arrays[i] for i in moved], directions)

        both = Graph.of(jax.make_jaxpr(jvp)(primals, list(moved.values())))
        results = _run(both, [*primals, *moved.values()], tables, size, name)
        return results[: len(graph.outputs)], results[len(graph.outputs) :]

    return run


def _run(
    graph: Graph, arrays: Sequence[jax.Array], tables: int, size: int, name: str
) -> list[jax.Array]:
    """Run a graph whose first `tables` inputs have the rows."""
    graph, rows = graph.inlined(), len(arrays[0])
    flow = Flow(graph, dict.fromkeys(graph.inputs[:tables], 0), rows)
    passes, meeting = _passes(flow), flow.coupling
    if len(passes) > _MAX_PASSES:
        flow, passes = Flow(graph, {}, rows), []
    given = {**graph.constants, **dict(zip(graph.inputs, arrays, strict=True))}
    known: Known = {(value, None): array for value, array in given.items()}
    whole = _Chunk(flow, 0, rows)

    def run_whole(steps: list[Step], collected: Iterable[Value] = ()) -> None:
        needed = _peak_bytes([node for node, _ in steps]) + sum(nbytes(x.aval) for x in collected)
        if needed > (free := free_bytes(jax.local_devices()[0])):
            raise MemoryError(
                f"{name} needs about {show_bytes(needed)} of memory for {rows:,} rows, and "
                f"{show_bytes(free)} is free. It cannot be computed in chunks, because its rows "
                f"depend on each other{f' from {meeting.name} on' if meeting else ''}. Use fewer "
                "rows, or treat each row alone, with running statistics in place of the batch's, "
                "and combine one number from each."
            )
        whole.run(steps, known)

    for targets in passes:
        steps = _plan(flow, targets, known)
        run_whole([step for step in steps if not step[1]], (value for value, _ in targets))
        totals = _one_pass(flow, [x for x in steps if x[1]], targets, known, even_size(rows, size))
        known.update(((value, None), x) for (value, _), x in zip(targets, totals, strict=True))
    outputs: list[tuple[Value, Part]] = [(value, None) for value in graph.outputs]
    run_whole(_plan(flow, outputs, known, effects=True))
    return [whole.fetch(known, *output) for output in outputs]


def _passes(flow: Flow) -> list[list[tuple[Value, Part]]]:
    """What each pass over the rows must add up or put together.

    Everything is put off for as long as it can be, so that a pass for the count of a mask does not
    run the model too. Passes are numbered back from the end, which is 0.
    """
    whole = dict.fromkeys(flow.graph.outputs, 0)  # The earliest pass that needs all of a value,
    chunked: dict[Value, int] = {}  # and the earliest that needs chunks of it.
    passes = collections.defaultdict(list)
    for node in reversed(flow.graph.nodes):
        if cut := flow.cuts.get(node):
            numbers = [chunked[value] for value in node.outputs if value in chunked]
            for value, part in zip(node.outputs, cut.outputs, strict=True):
                if value in whole:
                    numbers.append(whole[value] + 1)
                    passes[numbers[-1]].append((value, part))
        else:
            numbers = [whole[value] for value in node.outputs if value in whole]
        for value, alone in flow.operands(node):
            needs = chunked if alone else whole
            needs[value] = max(needs.get(value, 0), *numbers, 0)
    return [passes[number] for number in sorted(passes, reverse=True)]


def _plan(
    flow: Flow, wanted: Iterable[tuple[Value, Part]], known: Known, *, effects: bool = False
) -> list[Step]:
    """The nodes to run for the wanted parts of some values, each with its cut or else whole."""
    demands = collections.defaultdict(dict)  # type: ignore[var-annotated]
    for value, part in wanted:
        demands[value][part] = None
    steps: list[Step] = []
    for node in reversed(flow.graph.nodes):
        ways: dict[Cut | None, None] = {None: None} if effects and node.equation.effects else {}
        for place, value in enumerate(node.outputs):
            if (value, None) in known:
                ways = {} if node.equation.effects else ways  # It has run in an earlier pass.
            else:
                ways |= {_way(flow, node, place, part): None for part in demands[value]}
        for cut in ways:
            steps.append((node, cut))
            for place, value in enumerate(node.inputs):
                demands[value][cut.inputs[place] if cut else None] = None
    return steps[::-1]


def _way(flow: Flow, node: Operation, place: int, part: Part) -> Cut | None:
    """How to compute a part of one output of a node."""
    if node in flow.cuts:
        return flow.cuts[node]
    if part is None or any(value in flow.axes for value in node.inputs):
        return None
    # It does not depend on the rows, but may be as large, like a dropout mask.
    return next((cut for cut in cuts(node, flow.rows) if cut.outputs[place] == part), None)


def _one_pass(
    flow: Flow, steps: list[Step], targets: list[tuple[Value, Part]], known: Known, size: int
) -> list[jax.Array]:
    """Run `steps` on every chunk, and return the whole of each target."""
    reduced = [(value, part) for value, part in targets if isinstance(part, str)]
    collected = [(value, part) for value, part in targets if isinstance(part, int)]

    def add_chunk(
        totals: list[jax.Array], start: jax.Array | np.int32 | int, size: int = size
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        chunk, parts = _Chunk(flow, start, size), dict(known)
        chunk.run(steps, parts)

        def combine(total: jax.Array, value: Value, how: str) -> jax.Array:
            share = chunk.fetch(parts, value, how)
            share = share if share.dtype == total.dtype else share.astype(total.dtype)
            combined = COMBINE[how](total, share)
            return combined if how in ("add", "same") else jnp.where(start == 0, share, combined)

        totals = [combine(total, *target) for total, target in zip(totals, reduced, strict=True)]
        return totals, [chunk.fetch(parts, *target) for target in collected]

    count, rest = divmod(flow.rows, size)
    zeros = [jnp.zeros(value.shape, _accumulator(value.aval.dtype)) for value, _ in reduced]
    totals, stacks = lax.scan(add_chunk, zeros, size * lax.iota(np.int32, count))
    pieces = [
        [lax.collapse(jnp.moveaxis(stack, 0, axis), axis, axis + 2)]
        for stack, (_, axis) in zip(stacks, collected, strict=True)
    ]
    if rest:
        totals, lasts = add_chunk(totals, np.int32(count * size), rest)
        pieces = [[*first, last] for first, last in zip(pieces, lasts, strict=True)]
    results = {x: jnp.concatenate(y, axis) for (x, axis), y in zip(collected, pieces, strict=True)}
    for (value, _), total in zip(reduced, totals, strict=True):
        results[value] = (
            total if total.dtype == value.aval.dtype else total.astype(value.aval.dtype)
        )
    return [results[value] for value, _ in targets]


class _Chunk(NamedTuple):
    """The `size` rows from `start` on."""

    flow: Flow
    start: jax.Array | np.int32 | int
    size: int

    def run(self, steps: Iterable[Step], known: Known) -> None:
        for node, cut in steps:
            cut = cut or Cut((None,) * len(node.inputs), (None,) * len(node.outputs))
            operands = [self.fetch(known, *x) for x in zip(node.inputs, cut.inputs, strict=True)]
            results = self._bind(node, cut, operands)
            for value, part, result in zip(node.outputs, cut.outputs, results, strict=True):
                known[value, None if part == "same" else part] = result

    def fetch(self, known: Known, value: Value, part: Part) -> jax.Array:
        if (value, part) in known:
            return known[value, part]
        whole = known.get((value, None), value.literal)
        if part == "add":  # What a sum starts from belongs to the first chunk.
            return jnp.where(self.start == 0, whole, jnp.zeros_like(whole))
        if not isinstance(part, int):
            return whole
        each = value.shape[part] // self.flow.rows
        return lax.dynamic_slice_in_dim(
            whole, self.start * each, self.size * each, part, allow_negative_indices=False
        )

    def _bind(self, node: Operation, cut: Cut, operands: list[jax.Array]) -> Sequence[jax.Array]:
        """Apply a node to a chunk, with the shapes among its parameters changed to fit."""
        if node in self.flow.bodies:
            return self._scan(node, cut, operands)
        if not cut.outputs or not isinstance(axis := cut.outputs[0], int):
            return node.bind(*operands)
        if node in self.flow.by_number:  # Within a chunk, the rows are numbered from its start.
            table, indices, *updates = operands
            is_first = lax.broadcasted_iota(np.int32, indices.shape, indices.ndim - 1) == 0
            return node.bind(table, jnp.where(is_first, indices - self.start, indices), *updates)
        params, whole = node.params, node.outputs[0].shape
        length = whole[axis] // self.flow.rows * self.size
        shape = _with(whole, axis, length)
        match node.name:
            case "broadcast_in_dim" | "iota":
                return node.bind(*operands, shape=shape)
            case "reshape":
                return node.bind(*operands, new_sizes=shape)
            case "slice":
                return node.bind(
                    *operands, limit_indices=_with(params["limit_indices"], axis, length)
                )
            case "dynamic_slice":
                return node.bind(*operands, slice_sizes=shape)
            case "gather" if cut.inputs[1] is None:
                sizes = _with(params["slice_sizes"], cut.inputs[0], length)  # type: ignore[arg-type]
                return node.bind(*operands, slice_sizes=sizes)
            case "random_bits" if cut.inputs[0] is None:
                first = whole[axis] // self.flow.rows * self.start
                return [_random_bits(operands[0], whole, shape, axis, first)]
        return node.bind(*operands)

    def _scan(self, node: Operation, cut: Cut, operands: list[jax.Array]) -> list[jax.Array]:
        flow, params = self.flow.bodies[node], node.params
        body, chunk = flow.graph, self._replace(flow=flow)
        fixed, first, stepped = scan_operands(params, operands)
        parts = [*map(flow.part, body.inputs)]
        wanted = [*scan_operands(params, parts)[1], *map(flow.part, body.outputs[len(first) :])]
        outputs = list(zip(body.outputs, wanted, strict=True))

        def step(
            carry: list[jax.Array], slices: list[jax.Array]
        ) -> tuple[list[jax.Array], list[jax.Array]]:
            known: Known = {(value, None): array for value, array in body.constants.items()}
            given = zip(body.inputs, parts, (*fixed, *carry, *slices), strict=True)
            known.update(((value, part), array) for value, part, array in given)
            steps = [(x, way or _on_shares(flow, x)) for x, way in _plan(flow, outputs, known)]
            chunk.run(steps, known)
            results = [chunk.fetch(known, *output) for output in outputs]
            return results[: len(carry)], results[len(carry) :]

        last, stacked = lax.scan(step, first, stepped, params["length"], params["reverse"])
        return [*last, *stacked]


def _on_shares(flow: Flow, node: Operation) -> Cut | None:
    """Within a scan, what is linear in a sum is applied to each chunk's share of it."""
    if flow.shares.isdisjoint(node.inputs):
        return None
    return Cut(tuple(map(flow.part, node.inputs)), ("add",) * len(node.outputs))


def _random_bits(
    key: jax.Array, whole: Sequence[int], shape: Sequence[int], axis: int, first: ArrayLike
) -> jax.Array:
    """A slice of `jax.random.bits(key, whole)`, from the position of each element."""
    strides = [np.uint32(math.prod(whole[k + 1 :])) for k in range(len(whole))]
    position = jnp.asarray(first).astype(np.uint32) * strides[axis] + sum(
        lax.broadcasted_iota(np.uint32, shape, k) * stride for k, stride in enumerate(strides)
    )
    high, low = threefry2x32_p.bind(*jax.random.key_data(key), jnp.zeros_like(position), position)
    return high ^ low


def _peak_bytes(nodes: Sequence[Operation]) -> int:
    """The most bytes that are in use at once, of those that `nodes` make."""
    made = {x: nbytes(x.aval) if x.shape else 0 for node in nodes for x in node.outputs}
    live: set[Value] = set()
    used = peak = 0
    for node in reversed(nodes):
        needed = {x for x in (*node.inputs, *node.outputs) if x in made and x not in live}
        live |= needed
        used += sum(made[value] for value in needed)
        peak = max(peak, used)
        used -= sum(made[value] for value in node.outputs)
    return peak


def _accumulator(dtype: np.dtype) -> np.dtype | type[np.float32]:
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.float32 if is_narrow else dtype


def _with(shape: Sequence[int], axis: int, length: int) -> tuple[int, ...]:
    return *shape[:axis], length, *shape[axis + 1 :]
