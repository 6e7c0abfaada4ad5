"""Count floating-point operations: from a jaxpr alone, or while its branches and loops run."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from jaxsgd.core.jaxprs import CALLS, Graph, Operation, contains, scan_operands, while_operands
from jaxsgd.core.trees import Tree

_DYNAMIC = "cond", "while"
_MOVES = {
    *("broadcast_in_dim", "concatenate", "convert_element_type", "copy", "dynamic_slice"),
    *("dynamic_update_slice", "gather", "iota", "pad", "reshape", "rev", "select_n", "slice"),
    *("split", "squeeze", "stop_gradient", "transpose"),
}
# The operations of a factorization of an n x n matrix, in units of n³.
_CUBIC = {"cholesky": 1 / 3, "lu": 2 / 3, "qr": 8 / 3, "eigh": 9, "svd": 21, "eig": 25}


def count_flops(jaxpr: ClosedJaxpr | Jaxpr) -> float:
    """What the outputs need. A loop of unknown length counts once, and so does the worst branch."""
    return sum(_flops(node.equation) for node in Graph.of(jaxpr).nodes)


def is_dynamic(jaxpr: ClosedJaxpr | Jaxpr) -> bool:
    """Whether the work of a jaxpr depends on the values of its inputs."""
    return contains(jaxpr, _DYNAMIC)


def metered(function: Callable[[], Tree]) -> tuple[Tree, jax.Array]:
    """The result of a function, and the operations of the branches and passes that it took."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()
    results, flops = _run(jaxpr, [])
    return jax.tree.unflatten(jax.tree.structure(shapes), results), flops


def product_depth(equation: JaxprEqn) -> int:
    """The multiply-adds behind each element of a product; 0 for other equations."""
    numbers: Any = equation.params.get("dimension_numbers")
    if equation.primitive.name == "dot_general":
        return math.prod(_shape(equation.invars[0])[axis] for axis in numbers[0][0])
    if equation.primitive.name == "conv_general_dilated":
        taps = math.prod(_shape(equation.invars[1])[axis] for axis in numbers.rhs_spec[1:])
        return math.ceil(taps / math.prod(equation.params["lhs_dilation"]))
    return 0


def _shape(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def _flops(equation: JaxprEqn) -> float:
    name = equation.primitive.name
    if inner := [] if "scatter" in name else list(jaxprs_in_params(equation.params)):
        counts = [sum(map(_flops, body.eqns)) for body in inner]
        return max(counts) if name == "cond" else sum(counts) * equation.params.get("length", 1)
    variables = *equation.invars, *equation.outvars
    dtypes = (getattr(var.aval, "dtype", np.int32) for var in variables)
    if name in _MOVES or not any(jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes):
        return 0
    if name in _CUBIC:
        return _CUBIC[name] * math.prod(shape := _shape(variables[0])) * min(shape[-2:])
    if depth := product_depth(equation):
        return 2 * depth * math.prod(_shape(variables[-1]))
    return max(math.prod(_shape(var)) for var in variables)


def _run(jaxpr: ClosedJaxpr | Jaxpr, arrays: Sequence[Any]) -> tuple[list[jax.Array], Any]:
    counts: list[Any] = [jnp.float32(0)]

    def apply(node: Operation, *operands: Any) -> Sequence[Any]:
        varies = node.name in _DYNAMIC or any(map(is_dynamic, jaxprs_in_params(node.params)))
        if varies and node.name in _RULES:
            results, flops = _RULES[node.name](node.params, operands)
        else:
            results, flops = node.bind(*operands), float(_flops(node.equation))
        counts.append(flops)
        return results

    results = Graph.of(jaxpr).run(arrays, apply=apply)
    known = sum(x for x in counts if isinstance(x, float))
    flops = sum((x for x in counts if not isinstance(x, float)), np.float32(known))
    return list(map(jnp.asarray, results)), flops


def _cond(params: dict[str, Any], operands: Sequence[Any]) -> Any:
    branches = [functools.partial(_run, branch) for branch in params["branches"]]
    return lax.switch(operands[0], branches, operands[1:])


def _while(params: dict[str, Any], operands: Sequence[Any]) -> Any:
    for_test, for_body, first = while_operands(params, operands)

    def body(state: Any) -> Any:
        carry, flops = _run(params["body_jaxpr"], for_body + state[0])
        return carry, state[1] + flops

    def goes_on(state: Any) -> Any:
        return Graph.of(params["cond_jaxpr"]).run(for_test + state[0])[0]

    return lax.while_loop(goes_on, body, (first, jnp.float32(0)))


def _scan(params: dict[str, Any], operands: Sequence[Any]) -> Any:
    constants, first, stacks = scan_operands(params, operands)

    def body(carry: list[Any], items: list[Any]) -> Any:
        results, flops = _run(params["jaxpr"], constants + carry + items)
        return results[: len(carry)], (results[len(carry) :], flops)

    last, (stacks, flops) = lax.scan(body, first, stacks, params["length"], params["reverse"])
    return last + stacks, flops.sum()


def _call(params: dict[str, Any], operands: Sequence[Any]) -> Any:
    return _run(next(params[name] for name in CALLS.values() if name in params), operands)


_RULES = {"cond": _cond, "while": _while, "scan": _scan} | dict.fromkeys(CALLS, _call)
