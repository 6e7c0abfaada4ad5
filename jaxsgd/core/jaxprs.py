"""A jaxpr as a graph that is easy to read, to edit and to run again."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

Item = TypeVar("Item")

# For each call primitive, the parameter that holds its body. The others steer only
# differentiation and compilation.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array in a graph. `literal` is its number, if it is a scalar that the trace knew."""

    aval: Any
    literal: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())  # A token has none.


@dataclasses.dataclass(eq=False, slots=True)
class Operation:
    """One application of the primitive of `equation`.

    Attributes:
        derivative: The fingerprint of its custom derivative, once that has been traced.
    """

    equation: JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    derivative: Any = None

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def is_partitionable(self) -> bool:
        """Whether it was traced under `jax.threefry_partitionable`, which decides random bits."""
        with self.equation.ctx.manager:
            return jax.threefry_partitionable.value

    def bind(self, *arrays: Any, **changed: Any) -> Sequence[Any]:
        """Apply the primitive to `arrays`, with some of its parameters `changed`."""
        primitive = self.equation.primitive
        with self.equation.ctx.manager:
            results = primitive.bind(*arrays, **primitive.get_bind_params(self.params | changed))
        return results if primitive.multiple_results else [results]


class Graph(NamedTuple):
    """The nodes that the outputs need, in order, and the arrays that were closed over."""

    inputs: list[Value]
    constants: dict[Value, Any]
    nodes: list[Operation]
    outputs: list[Value]

    @classmethod
    def of(cls, closed: ClosedJaxpr | Jaxpr) -> Self:
        jaxpr = open_jaxpr(closed)
        values = {var: Value(var.aval) for var in (*jaxpr.constvars, *jaxpr.invars)}
        arrays = zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True)
        constants = {values[var]: array for var, array in arrays}

        def read(var: Any) -> Value:
            if not isinstance(var, Literal):
                return values[var]
            # A NumPy scalar array may be a view of the user's own, which can change later.
            return Value(var.aval, var.val.copy() if isinstance(var.val, np.ndarray) else var.val)

        nodes = []
        for equation in jaxpr.eqns:
            node = Operation(equation, list(map(read, equation.invars)), [])
            node.outputs = [Value(var.aval) for var in equation.outvars]
            values.update(zip(equation.outvars, node.outputs, strict=True))
            nodes.append(node)
        inputs = [values[var] for var in jaxpr.invars]
        return cls(inputs, constants, nodes, list(map(read, jaxpr.outvars))).pruned()

    def pruned(self) -> Self:
        """Drop what neither an output nor a side effect needs."""
        live, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.equation.effects or not live.isdisjoint(node.outputs):
                live.update(node.inputs)
                nodes.append(node)
        constants = {value: array for value, array in self.constants.items() if value in live}
        return self._replace(constants=constants, nodes=nodes[::-1])

    def inlined(self, chosen: Callable[[Operation], bool] = lambda node: True) -> Self:
        """Replace the chosen calls by their bodies. A call's own derivative is then lost."""
        constants, nodes = dict(self.constants), []

        def splice(graph: Graph, renamed: dict[Value, Value]) -> list[Value]:
            for node in graph.nodes:
                inputs = [renamed.get(value, value) for value in node.inputs]
                if node.name in CALLS and chosen(node):
                    body = Graph.of(node.params[CALLS[node.name]])
                    constants.update(body.constants)
                    results = splice(body, dict(zip(body.inputs, inputs, strict=True)))
                    renamed.update(zip(node.outputs, results, strict=True))
                else:
                    nodes.append(Operation(node.equation, inputs, node.outputs))
            return [renamed.get(value, value) for value in graph.outputs]

        outputs = splice(self, {})
        return self._replace(constants=constants, nodes=nodes, outputs=outputs).pruned()

    def run(
        self,
        arrays: Sequence[Any],
        constants: Mapping[Value, Any] | None = None,
        apply: Callable[..., Sequence[Any]] = Operation.bind,
    ) -> list[Any]:
        """Apply the graph to `arrays`, with its own constants unless others are given."""
        known = dict(self.constants if constants is None else constants)
        known.update(zip(self.inputs, arrays, strict=True))
        for node in self.nodes:
            operands = (known.get(value, value.literal) for value in node.inputs)
            known.update(zip(node.outputs, apply(node, *operands), strict=True))
        return [known.get(value, value.literal) for value in self.outputs]


def contains(jaxpr: ClosedJaxpr | Jaxpr, names: Collection[str]) -> bool:
    """Whether a jaxpr applies one of these primitives, at any depth."""
    return any(
        x.primitive.name in names or any(contains(y, names) for y in jaxprs_in_params(x.params))
        for x in open_jaxpr(jaxpr).eqns
    )


def rewritten(jaxpr: ClosedJaxpr, rules: Mapping[str, Callable[..., Any]]) -> ClosedJaxpr:
    """Replace primitives of one result, also inside loops and calls.

    A rule is given the result's type, the operands and the parameters. It closes over no array,
    and returns `None` to keep the primitive. It is not asked about explicitly sharded arrays.
    """

    def inner(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(inner, value))
        if isinstance(value, ClosedJaxpr):
            return rewritten(value, rules)
        return rewritten(ClosedJaxpr(value, ()), rules).jaxpr if isinstance(value, Jaxpr) else value

    def apply(operation: Operation, *operands: Any) -> Sequence[Any]:
        values = *operation.inputs, *operation.outputs
        if (rule := rules.get(operation.name)) and not any(
            any(x.aval.sharding.spec) for x in values
        ):
            with operation.equation.ctx.manager:
                arrays = map(jax.numpy.asarray, operands)
                result = rule(operation.outputs[0].aval, *arrays, **operation.params)
            if result is not None:
                return [result]
        if operation.name not in (*CALLS, "scan", "while", "cond"):
            return operation.bind(*operands)  # The body of a `shard_map` needs its mesh.
        return operation.bind(*operands, **{n: inner(x) for n, x in operation.params.items()})

    if not contains(jaxpr, rules):
        return jaxpr
    graph = Graph.of(jaxpr)
    return jax.make_jaxpr(lambda *arrays: graph.run(arrays, apply=apply))(*jaxpr.in_avals)


def open_jaxpr(jaxpr: ClosedJaxpr | Jaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)  # type: ignore[arg-type]


def while_operands(params: Mapping[str, Any], items: Sequence[Item]) -> list[list[Item]]:
    """Split the operands of a `while` into those of its condition, of its body, and its carry."""
    return split(items, params["cond_nconsts"], params["body_nconsts"])


def scan_operands(params: Mapping[str, Any], items: Sequence[Item]) -> list[list[Item]]:
    """Split the operands of a `scan` into its constants, its carry and those it steps through."""
    if "ft_in" in params:  # JAX 0.12 describes the three groups as a tree.
        return split(items, *map(len, params["ft_in"].unpack()[:2]))
    return split(items, params["num_consts"], params["num_carry"])


def split(items: Sequence[Item], *sizes: int) -> list[list[Item]]:
    """Pieces of the given sizes, and then the rest."""
    ends = [0, *np.cumsum(sizes).tolist(), len(items)]
    return [list(items[ends[k] : ends[k + 1]]) for k in range(len(sizes) + 1)]


def nbytes(array: Any) -> int:
    """The size of anything that has a shape and a dtype."""
    return math.prod(array.shape) * array.dtype.itemsize
