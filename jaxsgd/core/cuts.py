"""The ways in which each primitive can be computed a chunk at a time.

A primitive that is not in the table has none, and is always computed whole. That is never wrong.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsgd.core.jaxprs import Operation

# How an array takes part in a chunk: sliced along an axis, whole (`None`), or as the chunk's share
# of a reduction, given by the name of the function that combines two shares.
Part = int | str | None
COMBINE: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "add": jnp.add,
    "prod": jnp.multiply,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
    "same": lambda first, second: second,
}
ELEMENTWISE = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    clz complex conj convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc exp
    exp2 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le
    le_to lgamma log log1p log2 logistic lt lt_to max min mul name ne neg nextafter not
    one_minus_square or polygamma polynomial population_count pow random_clone random_fold_in real
    reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    threefry2x32 xor zeta
    """.split()  # noqa: SIM905
)


class Cut(NamedTuple):
    """From these parts of its inputs, a node gives these parts of its outputs."""

    inputs: tuple[Part, ...]
    outputs: tuple[Part, ...]


CutRule = Callable[[Operation], Iterable[Cut]]
_RULES: dict[str, CutRule] = {}


def cuts(node: Operation, rows: int) -> list[Cut]:
    """The cuts of a node along axes that have an equal share for each of `rows` rows."""

    def fits(cut: Cut) -> bool:
        parts = zip((*node.inputs, *node.outputs), (*cut.inputs, *cut.outputs), strict=True)
        return all(value.shape[x] % rows == 0 for value, x in parts if isinstance(x, int))

    def plain(
        parts: Iterable[Part | np.integer],
    ) -> tuple[Part, ...]:  # Parameters may hold NumPy integers.
        return tuple(int(x) if isinstance(x, np.integer) else x for x in parts)

    # Only threefry gives each of many keys the bits that it would get alone.
    keys = {str(x.aval.dtype) for x in node.inputs if x.shape and node.name.startswith("random_")}
    has_other_keys = any(name.startswith("key<") and name != "key<fry>" for name in keys)
    found = _RULES[node.name](node) if node.name in _RULES and not has_other_keys else ()
    return list(filter(fits, (Cut(*map(plain, cut)) for cut in found)))


def _rule(*names: str) -> Callable[[CutRule], CutRule]:
    def register(rule: CutRule) -> CutRule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _keeping(node: Operation, axes: Iterable[int]) -> Iterator[Cut]:
    """Cuts along axes that keep their place. A scalar or an axis of one is broadcast."""
    shape = node.outputs[0].shape
    for axis in axes:
        has_it = (x.shape[axis : axis + 1] == (shape[axis],) for x in node.inputs)
        yield Cut(tuple(axis if has else None for has in has_it), (axis,) * len(node.outputs))


def _others(shape: Collection[int], axes: Collection[int]) -> list[int]:
    return [axis for axis in range(len(shape)) if axis not in axes]


@_rule(*ELEMENTWISE, "bitcast_convert_type", "random_wrap", "random_unwrap", "random_split")
def _elementwise(node: Operation) -> Iterator[Cut]:
    # The last four may add axes at the end, or take them away.
    rank = min(len(node.outputs[0].shape), max(len(value.shape) for value in node.inputs))
    return _keeping(node, range(rank))


@_rule("device_put", "optimization_barrier")
def _identity(node: Operation) -> Iterable[Cut]:
    return _elementwise(node) if len(node.inputs) == 1 else ()


@_rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "split", "top_k", "sort")
@_rule("concatenate", "rev")
def _along_some(node: Operation) -> Iterator[Cut]:
    params, shape = node.params, node.outputs[0].shape
    axes = params.get("dimensions", [params.get("axis", params.get("dimension", -1)) % len(shape)])
    return _keeping(node, _others(shape, axes))


@_rule("slice", "dynamic_slice", "tile")
def _unchanged_axes(node: Operation) -> Iterator[Cut]:
    sizes = zip(node.inputs[0].shape, node.outputs[0].shape, strict=True)
    return _keeping(node, (axis for axis, (before, after) in enumerate(sizes) if before == after))


@_rule("dynamic_update_slice")
def _dynamic_update_slice(node: Operation) -> Iterator[Cut]:
    sizes = zip(node.inputs[0].shape, node.inputs[1].shape, strict=True)
    return _keeping(node, (axis for axis, (whole, part) in enumerate(sizes) if whole == part))


@_rule("pad")
def _pad(node: Operation) -> Iterator[Cut]:
    return _keeping(node, (i for i, x in enumerate(node.params["padding_config"]) if not any(x)))


@_rule("reduce_window_sum", "reduce_window_max", "reduce_window_min")
@_rule("select_and_scatter_add", "select_and_gather_add")
def _window(node: Operation) -> Iterator[Cut]:
    params = node.params
    names = "window_dimensions", "window_strides", "base_dilation"
    spans = zip(*(params[name] for name in names if name in params), strict=True)
    plain = (i for i, span in enumerate(spans) if max(span) == 1 and not any(params["padding"][i]))
    return _keeping(node, plain)


@_rule("cholesky", "triangular_solve", "lu", "eigh", "qr", "svd")
def _matrices(node: Operation) -> Iterator[Cut]:
    return _keeping(node, range(len(node.inputs[0].shape) - 2))


@_rule("fft")
def _fft(node: Operation) -> Iterator[Cut]:
    return _keeping(node, range(len(node.inputs[0].shape) - len(node.params["fft_lengths"])))


@_rule("iota")
def _iota(node: Operation) -> Iterator[Cut]:
    return _keeping(node, _others(node.outputs[0].shape, [node.params["dimension"]]))


@_rule("random_bits")
def _random_bits(node: Operation) -> Iterator[Cut]:
    (keys,), shape = node.inputs, node.outputs[0].shape
    # One partitionable threefry key gives each element by its position, so any slice can be made.
    by_position = (
        not keys.shape
        and str(keys.aval.dtype) == "key<fry>"
        and node.is_partitionable
        and (node.params["bit_width"], node.params.get("num_streams", 1)) == (32, 1)
        and math.prod(shape) <= 2**32
    )
    return _keeping(node, range(len(shape if by_position else keys.shape)))


@_rule("broadcast_in_dim")
def _broadcast(node: Operation) -> Iterator[Cut]:
    before, placed = node.inputs[0].shape, node.params["broadcast_dimensions"]
    for axis, size in enumerate(node.outputs[0].shape):
        is_own = axis in placed and before[placed.index(axis)] == size
        yield Cut((placed.index(axis) if is_own else None,), (axis,))


@_rule("transpose")
def _transpose(node: Operation) -> Iterator[Cut]:
    return (Cut((old,), (new,)) for new, old in enumerate(node.params["permutation"]))


@_rule("reshape", "squeeze")
def _reshape(node: Operation) -> Iterator[Cut]:
    """Two axes are cut alike if as many elements lead each, as when rows are merged with time."""
    before, after = node.inputs[0].shape, node.outputs[0].shape
    if node.name == "reshape" and node.params["dimensions"] is not None:
        return
    for old in range(len(before)):
        for new in range(len(after)):
            if math.prod(before[:old]) == math.prod(after[:new]):
                yield Cut((old,), (new,))


@_rule("stack")
def _stack(node: Operation) -> Iterator[Cut]:
    for old, new in enumerate(_others(node.outputs[0].shape, [node.params["axis"]])):
        yield Cut((old,) * len(node.inputs), (new,))


@_rule("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or")
@_rule("argmax", "argmin", "unstack")
def _reduce(node: Operation) -> Iterator[Cut]:
    axes = node.params["axes"] if "axes" in node.params else [node.params["axis"]]
    for new, old in enumerate(_others(node.inputs[0].shape, axes)):
        yield Cut((old,), (new,) * len(node.outputs))
    if node.name.startswith("reduce_"):
        combine = node.name.removeprefix("reduce_").replace("sum", "add")
        yield from (Cut((axis,), (combine,)) for axis in axes)


@_rule("dot_general")
def _dot_general(node: Operation) -> Iterator[Cut]:
    summed, batch = node.params["dimension_numbers"]
    left, right = (_others(x.shape, [*summed[i], *batch[i]]) for i, x in enumerate(node.inputs))
    kept = [*zip(*batch, strict=True), *((x, None) for x in left), *((None, x) for x in right)]
    yield from (Cut(pair, (axis,)) for axis, pair in enumerate(kept))
    yield from (Cut(pair, ("add",)) for pair in zip(*summed, strict=True))


@_rule("conv_general_dilated")
def _convolution(node: Operation) -> Iterator[Cut]:
    image, kernel, result = node.params["dimension_numbers"]
    if node.params["batch_group_count"] == 1:
        yield Cut((image[0], None), (result[0],))
    if node.params["feature_group_count"] == 1:  # In a kernel's gradient, the rows are features.
        yield Cut((image[1], kernel[1]), ("add",))


@_rule("gather")
def _gather(node: Operation) -> Iterator[Cut]:
    (table, _), (result,), numbers = node.inputs, node.outputs, node.params["dimension_numbers"]
    paired = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    for index_axis, axis in enumerate(_others(result.shape, numbers.offset_dims)):
        yield Cut((paired.get(index_axis), index_axis), (axis,))
    sliced = _others(table.shape, [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims])
    for table_axis, axis in zip(sliced, numbers.offset_dims, strict=True):
        if (
            table_axis not in numbers.start_index_map
            and table.shape[table_axis] == result.shape[axis]
        ):
            yield Cut((table_axis, None), (axis,))


@_rule("scatter", "scatter-add", "scatter-mul", "scatter-min", "scatter-max")
def _scatter(node: Operation) -> Iterator[Cut]:
    (table, _, updates), numbers = node.inputs, node.params["dimension_numbers"]
    paired = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    for index_axis, axis in enumerate(_others(updates.shape, numbers.update_window_dims)):
        if index_axis in paired:
            yield Cut((paired[index_axis], index_axis, axis), (paired[index_axis],))
        elif node.name == "scatter-add":
            yield Cut(("add", index_axis, axis), ("add",))
    sliced = _others(table.shape, [*numbers.inserted_window_dims, *numbers.operand_batching_dims])
    for table_axis, axis in zip(sliced, numbers.update_window_dims, strict=True):
        is_indexed = table_axis in numbers.scatter_dims_to_operand_dims
        if not is_indexed and table.shape[table_axis] == updates.shape[axis]:
            yield Cut((table_axis, None, axis), (table_axis,))
