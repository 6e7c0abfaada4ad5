"""A rough count of the work in a jaxpr, for sizing tiles and segments."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxsgd.core.flops import product_depth
from jaxsgd.core.jaxprs import nbytes

CHUNKS = 1, 2, 4, 8, 16
_OPERATIONS = {"random_bits": 100}  # For each element, where it is far more than one.
_POOR_FILL = 0.7
_VIEWS = {"broadcast_in_dim", "reshape", "rev", "slice", "squeeze", "transpose"}


class Work(NamedTuple):
    """Multiply-adds in products, elements made otherwise, and the largest array's bytes.

    Attributes:
        equations: The operations on whole arrays, each of which takes some time to begin.
        is_open: Whether a loop of unknown length or a call to the host may take any time at all.
        vectors: The products and the other elements again, counted in vectors that have room for
            each of `CHUNKS` elements of an axis.
    """

    products: float = 0.0
    elements: float = 0.0
    equations: float = 0.0
    largest: int = 0
    convolves: bool = False
    is_open: bool = False
    vectors: np.ndarray = np.zeros((2, len(CHUNKS)))

    @property
    def size(self) -> float:
        return self.products + self.elements

    def then(self, other: "Work", times: float = 1) -> "Work":
        """This work, and `other` so many `times`."""
        return Work(
            self.products + times * other.products,
            self.elements + times * other.elements,
            self.equations + times * other.equations,
            max(self.largest, other.largest),
            self.convolves or other.convolves,
            self.is_open or other.is_open,
            self.vectors + times * other.vectors,
        )


class Cost(NamedTuple):
    """What one run needs.

    Attributes:
        work: One step, with its share of the records.
        steps: The length of the run.
        segment_steps: The most steps that one call of a stage can take.
        itemsize: The bytes of the widest number among the parameters.
        live_bytes: The state and the intermediates that the step keeps in use.
        peak_bytes: The most that a run holds at any time in a segment.
        batch_bytes: One batch, which the configurations of a seed share.
        feed_bytes: The row numbers of one segment, which they share too.
        rows: Those of a batch, if its gradient can be taken a few rows at a time in one pass.
        looped: The elements that a step's inner loops make whatever its rows, as a recurrent
            net does in the gradients of its weights.
        state_bytes: The part of `live_bytes` that does not shrink with fewer rows.
    """

    work: Work
    steps: int
    segment_steps: int
    itemsize: int
    live_bytes: int
    peak_bytes: int
    batch_bytes: int
    feed_bytes: int
    rows: int
    looped: float
    state_bytes: int


def count_work(jaxpr: Jaxpr) -> Work:
    """Add up the equations, taking a loop of unknown length to run once."""
    total = Work()
    for equation in jaxpr.eqns:
        name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
        for body in inner:
            total = total.then(count_work(body), equation.params["length"] if name == "scan" else 1)
        outputs = [var.aval for var in equation.outvars if hasattr(var.aval, "shape")]
        size = 0 if inner else sum(math.prod(aval.shape) for aval in outputs)
        depth = product_depth(equation)
        counts = size * depth, 0 if depth else size * _OPERATIONS.get(name, 1)
        is_work = size > 0 and name not in _VIEWS
        own = Work(
            *counts,
            equations=is_work and size > 1,
            largest=max(map(nbytes, outputs), default=0),
            convolves=name == "conv_general_dilated",
            is_open=name == "while" or "callback" in equation.params,
        )
        if is_work:
            own = own._replace(vectors=np.outer(counts, _vectors_per_element(_grid(equation))))
        total = total.then(own)
    return total


def count_looped(jaxpr: Jaxpr, rows: int, passes: int = 0) -> float:
    """The elements of arrays that scans make in each of their `passes`, with no axis of `rows`."""
    total = 0.0
    for equation in jaxpr.eqns:
        name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
        inside = max(passes, 1) * equation.params["length"] if name == "scan" else passes
        total += sum(count_looped(body, rows, inside) for body in inner)
        if not inner and name not in _VIEWS:
            shapes = (getattr(var.aval, "shape", ()) for var in equation.outvars)
            total += passes * sum(math.prod(shape) for shape in shapes if rows not in shape)
    return total


def fill(size: int, room: int) -> float:
    """The share of vectors with `room` for so many elements that an axis of `size` fills."""
    return size / (math.ceil(size / room) * room)


def vector_axis(shape: Sequence[int], room: int, allowed: Iterable[int]) -> int:
    """The last axis, unless one of those `allowed` fills vectors much better."""
    last = len(shape) - 1
    best = max(allowed, key=lambda k: fill(shape[k], room), default=last)
    return best if fill(shape[last], room) < _POOR_FILL * fill(shape[best], room) else last


def _grid(equation: Any) -> tuple[int, ...]:
    """The shape of the result, with the axis last that vectors would run along if it fills them."""
    shape = equation.outvars[0].aval.shape
    if equation.primitive.name == "conv_general_dilated":
        row, feature, *window = (shape[k] for k in equation.params["dimension_numbers"].out_spec)
        shape = (row, *window, feature)
    return tuple(size for size in shape if size > 1) or (1,)


@functools.lru_cache(1024)
def _vectors_per_element(shape: tuple[int, ...]) -> list[float]:
    """For each of `CHUNKS`, the vector operations for one element of an array."""
    sizes = (shape[vector_axis(shape, room, range(len(shape)))] for room in CHUNKS)
    return [1 / (room * fill(size, room)) for size, room in zip(sizes, CHUNKS, strict=True)]
