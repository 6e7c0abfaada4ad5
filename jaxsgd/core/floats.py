"""Make a traced hyperparameter behave as the Python float that it stands for.

A tracer differs from a float in two ways. Python works out `1 - b2` in float64, where the trace
would round `b2` first; so that arithmetic is taken out of the graph and done on the host. And
code can test a value's type; so the graph is compared with the one that real floats give.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr
from numpy.typing import ArrayLike

from jaxsgd.core.fingerprint import CUSTOM_RULES, derivative, parameters
from jaxsgd.core.jaxprs import CALLS, Graph, Operation, Value, scan_operands, while_operands

# What Python's operators on a float turn into when it is a tracer.
_ARITHMETIC: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "neg": np.negative,
    "abs": np.abs,
}
_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
# The others complete `//` and `%`.
_FOLDED: dict[str, Callable[..., ArrayLike]] = {
    **_ARITHMETIC,
    **_COMPARISONS,
    "and": np.bitwise_and,
    "rem": np.fmod,
    "sign": np.sign,
    "round": np.round,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "convert_element_type": np.asarray,
    "copy": np.asarray,
}
_FOLDED_SIZE = 2**12
_TOLERANCE = 1e-4  # Relative. Arithmetic inside a loop or a branch stays in float32.

_Operand = np.ndarray | Hashable  # In an outline: the numbers if they are known, or else a name.


class Formulas(NamedTuple):
    """The arithmetic on hyperparameters alone that was taken out of a graph.

    Attributes:
        floats: The name of each hyperparameter.
        results: The values that the rest of the graph reads, each named by its formula.
    """

    floats: dict[Value, str]
    nodes: list[Operation]
    results: dict[Value, str]

    @classmethod
    def take(cls, graph: Graph, floats: dict[Value, str]) -> tuple[Self, Graph]:
        """Split a graph of which `floats` are inputs. The rest takes the results as constants."""
        names, taken, rest = dict(floats), [], []
        for node in graph.nodes:
            if not _is_python_arithmetic(node, names):
                rest.append(node)
                continue
            operands = [names.get(x) or repr(float(x.literal)) for x in node.inputs]
            operands += [str(node.params["y"])] if node.name == "integer_pow" else []
            if node.name in _COMPARISONS:  # The host gives the order as -1, 0 or 1.
                aval = node.inputs[0].aval
                rest.append(
                    Operation(node.equation, [order := Value(aval), Value(aval, 0.0)], node.outputs)
                )
                node = Operation(node.equation, node.inputs, [order])
            names[node.outputs[0]] = f"{node.name}({', '.join(operands)})"
            taken.append(node)
        read = [*(value for node in rest for value in node.inputs), *graph.outputs]
        results = {value: names[value] for value in read if value in names}
        inputs = [value for value in graph.inputs if value not in floats]
        return cls(floats, taken, results), graph._replace(inputs=inputs, nodes=rest)

    @np.errstate(all="ignore")
    def compute(self, floats: Mapping[str, ArrayLike]) -> dict[Value, np.ndarray]:
        """The results in float64, from one value of each hyperparameter or an array of them."""
        known = {value: np.asarray(floats[name]) for value, name in self.floats.items()}
        for node in self.nodes:
            operands = [known[x] if x in known else np.float64(x.literal) for x in node.inputs]
            if node.name in _COMPARISONS:
                result = 1.0 * (operands[0] > operands[1]) - (operands[0] < operands[1])
            else:
                result = _fold(node, operands)
            known[node.outputs[0]] = np.asarray(result)
        return {value: known[value] for value in self.results}


def compute_the_same(
    traced: Graph, numbers: Mapping[Value, np.ndarray], concrete: Graph, *, differentiated: bool
) -> bool:
    """Whether `traced`, given `numbers`, does what `concrete` does with its literals."""
    first, second = (
        _Outline(traced, numbers, differentiated),
        _Outline(concrete, {}, differentiated),
    )
    if first.operations != second.operations:
        return False
    return all(
        a is b or np.array_equal(a, b) or np.allclose(a, b, _TOLERANCE, atol=0, equal_nan=True)
        for a, b in zip(first.numbers, second.numbers, strict=True)
    )


def _is_python_arithmetic(node: Operation, names: Mapping[Value, str]) -> bool:
    """Python's numbers are the weakly typed ones. Anything that JAX made has a dtype of its own."""
    return (
        node.name in {*_ARITHMETIC, *_COMPARISONS, "integer_pow"}
        and any(value in names for value in node.inputs)
        and all(value in names or value.literal is not None for value in node.inputs)
        and all(value.aval.weak_type for value in node.inputs)
        and jnp.issubdtype(node.inputs[0].aval.dtype, jnp.floating)
    )


def _fold(node: Operation, operands: Sequence[Any]) -> ArrayLike | None:
    """The result of a node in NumPy, or `None` if it is not one that Python might have done."""
    params, shape = node.params, node.outputs[0].shape if node.outputs else ()
    if math.prod(shape) > _FOLDED_SIZE:
        return None
    match node.name:
        case "integer_pow":
            return operands[0] ** params["y"]
        case "broadcast_in_dim":
            new = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
            return np.broadcast_to(np.expand_dims(operands[0], new), shape)
        case "concatenate":
            return np.concatenate(operands, params["dimension"])
        case "stack":
            return np.stack(operands, params["axis"])
    return _FOLDED[node.name](*operands) if node.name in _FOLDED else None


class _Outline:
    """A graph with all that is known worked out: its other operations, and the numbers they read.

    Loops and branches are entered, since a tracer reaches their bodies as an operand and a float
    as a literal.
    """

    def __init__(
        self, graph: Graph, numbers: Mapping[Value, np.ndarray], differentiated: bool
    ) -> None:
        self._differentiated = differentiated
        self.operations: list[Hashable] = []
        self.numbers: list[np.ndarray] = []
        with np.errstate(all="ignore"):
            known: dict[Value, _Operand] = {
                value: x.astype(value.aval.dtype) for value, x in numbers.items()
            }
            self._note("results", self._walk(graph, self._note("inputs", [], graph.inputs), known))

    def _walk(
        self, graph: Graph, arguments: Sequence[_Operand], known: dict[Value, _Operand]
    ) -> list[_Operand]:
        """Each value is a NumPy array if it is known, and otherwise a name."""
        known = known | dict(zip(graph.inputs, arguments, strict=True))
        for value, array in graph.constants.items():
            known[value] = array if isinstance(array, np.ndarray) else str(value.aval)

        def read(value: Value) -> _Operand:
            return known[value] if value in known else np.array(value.literal, value.aval.dtype)

        for node in graph.nodes:
            results = self._apply(node, list(map(read, node.inputs)))
            known.update(zip(node.outputs, results, strict=True))
        return list(map(read, graph.outputs))

    def _apply(self, node: Operation, operands: list[_Operand]) -> list[_Operand]:
        params = node.params

        def enter(jaxpr: ClosedJaxpr | Jaxpr, *arguments: _Operand) -> list[_Operand]:
            return self._walk(Graph.of(jaxpr), arguments, {})

        if node.name in CUSTOM_RULES and self._differentiated:
            self._note(derivative(node), [])
        if node.name in CALLS:
            return enter(params[CALLS[node.name]], *operands)
        if node.name == "cond":
            results = [x for branch in params["branches"] for x in enter(branch, *operands[1:])]
            return self._note("cond", [operands[0], *results], node.outputs)
        if node.name == "while":
            test, body, carry = while_operands(params, operands)
            carry = self._note("carry", carry, carry)
            results = enter(params["cond_jaxpr"], *test, *carry)
            results += enter(params["body_jaxpr"], *body, *carry)
            return self._note("while", results, node.outputs)
        if node.name == "scan":
            fixed, carry, rows = scan_operands(params, operands)
            results = enter(
                params["jaxpr"], *fixed, *self._note("carry", carry + rows, carry + rows)
            )
            return self._note(("scan", params["length"], params["reverse"]), results, node.outputs)
        is_known = operands and all(isinstance(x, np.ndarray) for x in operands)
        if is_known and (result := _fold(node, operands)) is not None:
            return [np.asarray(result).astype(node.outputs[0].aval.dtype)]
        if node.name == "convert_element_type" and params["new_dtype"] == node.inputs[0].aval.dtype:
            return operands  # It changes only whether the type is weak.
        # Every trace wraps a host callback anew, so those can only be told by their place.
        options = None if "callback" in params else parameters(node)
        return self._note((node.name, options), operands, node.outputs)

    def _note(
        self, what: Hashable, operands: list[_Operand], results: Sequence[object] = ()
    ) -> list[_Operand]:
        """Write down an operation, and return names for its results."""
        names = [("number", x.shape) if isinstance(x, np.ndarray) else x for x in operands]
        self.numbers += [x for x in operands if isinstance(x, np.ndarray)]
        self.operations.append((what, *names))
        return [(len(self.operations), place) for place in range(len(results))]
