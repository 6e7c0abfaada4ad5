"""Tell when two tree structures differ only by functions that were made twice from the same code.

A model that writes `lambda x: x` in its constructor has a new structure each time it is built, and
JAX compares functions by identity. Without this, every call would compile such a model again.
"""

import contextlib
import operator
import types
from typing import Any

from jax.tree_util import PyTreeDef


def are_twins(a: object, b: object) -> bool:
    """Whether `a` can stand for `b`. Where that is not certain, it cannot."""
    with contextlib.suppress(Exception):  # Users' objects may refuse any of these questions.
        return a is b or (type(a) is type(b) and _match(a, b))
    return False


def _match(a: Any, b: Any) -> bool:
    if isinstance(a, types.FunctionType):
        cells = ([cell.cell_contents for cell in x.__closure__ or ()] for x in (a, b))
        same = a.__code__ is b.__code__ and a.__globals__ is b.__globals__
        own = ((x.__defaults__, x.__kwdefaults__, vars(x)) for x in (a, b))
        return same and all(map(operator.is_, *cells)) and are_twins(*own)
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(are_twins, a, b))
    if isinstance(a, dict):
        return are_twins(list(a.items()), list(b.items()))
    if a == b:
        return True
    if isinstance(a, PyTreeDef):
        return are_twins((a.node_data(), a.children()), (b.node_data(), b.children()))
    # Libraries wrap functions in objects of their own. Pickling would save all that these hold,
    # so compare that. An object with no state has only its identity.
    first, second = a.__reduce_ex__(2), b.__reduce_ex__(2)
    return isinstance(first, tuple) and bool(first[2]) and are_twins(first, second)
