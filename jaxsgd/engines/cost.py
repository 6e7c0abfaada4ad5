"""A rough count of the work in a jaxpr, for sizing tiles and segments."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxsgd.core.jaxprs import nbytes

CHUNKS = 1, 2, 4, 8, 16
_OPERATIONS = {"random_bits": 100}  # For each element, where it is far more than one.
_POOR_FILL = 0.7
_VIEWS = {"broadcast_in_dim", "reshape", "rev", "slice", "squeeze", "transpose"}


class Work(NamedTuple):
    """Multiply-adds in products, elements made otherwise, and the largest array's bytes.

    Attributes:
        is_open: Whether a loop of unknown length or a call to the host may take any time at all.
        vectors: The products and the other elements again, counted in vectors that hold each of
            `CHUNKS` elements of a last axis.
    """

    products: float = 0.0
    elements: float = 0.0
    largest: int = 0
    convolves: bool = False
    is_open: bool = False
    vectors: np.ndarray = np.zeros((2, len(CHUNKS)))

    def seconds(self, products_per_second: float, elements_per_second: float) -> float:
        return self.products / products_per_second + self.elements / elements_per_second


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
    state_bytes: int


def count_work(jaxpr: Jaxpr) -> Work:
    """Add up the equations, taking a loop of unknown length to run once."""
    products, elements, largest, convolves, is_open = 0.0, 0.0, 0, False, False
    vectors = np.zeros((2, len(CHUNKS)))
    for equation in jaxpr.eqns:
        inner = [count_work(sub) for sub in jaxprs_in_params(equation.params)]
        repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
        products += repeats * sum(work.products for work in inner)
        elements += repeats * sum(work.elements for work in inner)
        vectors += repeats * sum(work.vectors for work in inner)
        outputs = [var.aval for var in equation.outvars if hasattr(var.aval, "shape")]
        largest = max(largest, *map(nbytes, outputs), *(work.largest for work in inner), 0)
        convolves |= equation.primitive.name == "conv_general_dilated" or any(
            x.convolves for x in inner
        )
        is_open |= equation.primitive.name == "while" or "callback" in equation.params
        is_open |= any(work.is_open for work in inner)
        size = sum(math.prod(aval.shape) for aval in outputs)
        if depth := _depth(equation):
            products += size * depth
            vectors[0] += size * depth * _vectors_per_element(equation)
        elif not inner:
            elements += size * _OPERATIONS.get(equation.primitive.name, 1)
            if size and equation.primitive.name not in _VIEWS:
                count = size * _OPERATIONS.get(equation.primitive.name, 1)
                vectors[1] += count * _vectors_per_element(equation)
    return Work(products, elements, largest, convolves, is_open, vectors)


def chunk_of(size: int, room: int) -> int:
    """How many neighbours along an axis of `size` go into a vector that has `room` for so many."""
    return max(1, min(1 << size.bit_length() >> 1, room))


def fill(size: int, room: int) -> float:
    """The share of such vectors that does useful work. The last overlaps the one before."""
    return size / (math.ceil(size / chunk_of(size, room)) * room)


def vector_axis(shape: Sequence[int], room: int, allowed: Iterable[int]) -> int:
    """The last axis, unless one of those `allowed` fills vectors much better."""
    last = len(shape) - 1
    best = max(allowed, key=lambda k: fill(shape[k], room), default=last)
    return best if fill(shape[last], room) < _POOR_FILL * fill(shape[best], room) else last


def _depth(equation: Any) -> int:
    """The multiply-adds behind each element of a product; 0 for other equations."""
    numbers = equation.params.get("dimension_numbers")
    if equation.primitive.name == "dot_general":
        return math.prod(equation.invars[0].aval.shape[axis] for axis in numbers[0][0])
    if equation.primitive.name == "conv_general_dilated":
        taps = math.prod(equation.invars[1].aval.shape[axis] for axis in numbers.rhs_spec[1:])
        return math.ceil(taps / math.prod(equation.params["lhs_dilation"]))
    return 0


def _vectors_per_element(equation: Any) -> np.ndarray:
    """For each of `CHUNKS`, the vector operations for one element of the result."""
    name, params, shape = equation.primitive.name, equation.params, equation.outvars[0].aval.shape
    length = next((size for size in reversed(shape) if size > 1), 1)
    is_scattered = False
    if name == "conv_general_dilated":
        groups = params["feature_group_count"] * params["batch_group_count"]
        width = shape[params["dimension_numbers"].out_spec[1]] // groups
        length = groups if width == 1 else width
    elif name == "dot_general":  # It sums along the last axis of the operand that has `length`.
        last = equation.invars[1].aval.ndim - 1
        is_scattered = last > 0 and last in params["dimension_numbers"][0][1]
    chunks = np.minimum(CHUNKS, 1 << max(length, 1).bit_length() - 1)
    return np.ceil(length / chunks) / max(length, 1) * (1 + is_scattered * (chunks - 1) / 16)
