"""The table of primitives: how each is written as maps, reductions and scatters.

A rule is `rule(graph, out, *operands, **parameters)` and returns an array or a list of arrays.
`out` has the shape and dtype of the first result. The keywords that a rule declares are the
parameters that it understands; `normalize` refuses any other.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsgd.engines.lanes.graph import Shape, Unsupported

Dims = Sequence[int]


class Out(NamedTuple):
    shape: Shape
    dtype: np.dtype


class Translation(NamedTuple):
    build: Callable[..., Any]
    parameters: frozenset[str]


RULES: dict[str, Translation] = {}


def rule(*names: str, ignore: Sequence[str] = ()) -> Callable[[Any], Any]:
    """Enters a rule. `ignore` lists parameters that are hints, or that `out` already reflects."""

    def register(build: Callable[..., Any]) -> Callable[..., Any]:
        declared = frozenset(inspect.getfullargspec(build).kwonlyargs)

        def apply(*args: Any, **parameters: Any) -> Any:
            return build(*args, **{k: v for k, v in parameters.items() if k in declared})

        RULES.update(dict.fromkeys(names, Translation(apply, declared.union(ignore))))
        return build

    return register


def require(condition: bool, what: str) -> None:
    if not condition:
        raise Unsupported(what)
