"""Rules for convolutions and pooling. They read each window in place, and skip every hole."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax import lax

from jaxsgd.core.windows import Phase, Slide, phases
from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes.expr import BOOL, Expr, select
from jaxsgd.engines.lanes.graph import Array, Builder, Index, Shape
from jaxsgd.engines.lanes.rules.layout import flatten, interleave, paste, without
from jaxsgd.engines.lanes.rules.reductions import factors, sum_in_blocks
from jaxsgd.engines.lanes.rules.table import Dims, Out, require, rule

# A kernel's gradient sums over the batch, in blocks with about so many elements of its operands.
_BLOCK_ELEMENTS = 2**12

Padding = Sequence[Dims]
Reader = Callable[[Index, Index, Index], Expr]


def _reader(g: Builder, x: Array, dims: Dims, slides: Sequence[Slide], fill: Expr) -> Reader:
    """A function from the other axes of `x`, a window and a tap to the element that is read.

    Padding is written out once, so the loops over the taps have no test in them.
    """
    by_dim = dict(zip(dims, slides, strict=True))
    if any(slide.is_padded for slide in slides):
        shape = [by_dim[k].reach if k in by_dim else size for k, size in enumerate(x.shape)]
        used = math.prod(without(x.shape, dims)) * math.prod(s.windows * s.taps for s in slides)
        is_sparse = math.prod(shape) > max(16 * used, 16 * math.prod(x.shape), 2**16)
        require(not is_sparse, "far more padding than it reads")

        def element(i: Index, x: Array = x) -> Expr:
            index, inside = list(i), ex.const(True, BOOL)
            for k, slide in by_dim.items():
                index[k] += slide.start
                if slide.is_padded:
                    clamped = ex.clip(index[k], 0, slide.size - 1)
                    index[k], inside = clamped, inside & clamped.eq(index[k])
            return select(inside, x[index], fill)

        if 0 in x.shape:
            x = Array(tuple(shape), fill)
        else:  # The copy keeps the axis last that is last in the memory that it reads.
            moving = x.element.args[-1].axes if x.element.args else 0
            dim = (moving or 1 << len(shape) - 1).bit_length() - 1
            x = _stored(g, Array(tuple(shape), element(ex.axes(shape))), dim)
        slides = [slide._replace(start=0) for slide in slides]

    def read(others: Index, window: Index, tap: Index) -> Expr:
        along = zip(slides, window, tap, strict=True)
        places = [o * slide.stride + k * slide.dilation + slide.start for slide, o, k in along]
        return x[interleave(others, dims, places)]

    return read


def _with_last(g: Builder, x: Array, dim: int) -> Array:
    """`x`, copied if need be so that its elements along `dim` lie side by side."""
    if x.shape[dim] == 1 or not x.element.args or x.element.args[-1].axes == 1 << dim:
        return x
    return _stored(g, x, dim)


def _stored(g: Builder, x: Array, dim: int) -> Array:
    """A copy of `x` in which `dim` is the last axis."""
    shape = (*without(x.shape, [dim]), x.shape[dim])
    axes = ex.axes(shape)
    stored = g.store(Array(shape, x[interleave(axes[:-1], [dim], axes[-1:])]))
    return g.map(x.shape, lambda i: stored[(*without(i, [dim]), i[dim])])


def _assemble(
    g: Builder, out: Out, dims: Dims, fill: Expr, parts: Iterable[tuple[Sequence[Phase], Array]]
) -> Array:
    """Interleave the results of the phases along `dims`."""
    result = Array(out.shape, fill)
    for phase, part in parts:
        if part.shape == out.shape:
            return part
        starts, strides = [0] * len(out.shape), [1] * len(out.shape)
        for k, own in zip(dims, phase, strict=True):
            starts[k], strides[k] = own.windows.start, own.windows.step
        result = paste(g, result, part, starts, strides)
    return result


@rule("conv_general_dilated", ignore=["preferred_element_type"])
def _convolution(
    g: Builder,
    out: Out,
    x: Array,
    kernel: Array,
    *,
    window_strides: Dims,
    padding: Padding,
    lhs_dilation: Dims,
    rhs_dilation: Dims,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    precision: Any,
) -> Array:
    x, kernel = factors(g, out, x, kernel, precision)
    zero = ex.const(0, out.dtype)
    if 0 in (*out.shape, *kernel.shape):
        return Array(out.shape, zero)
    (x_row, x_feature, *x_dims), kernel_spec, out_spec = dimension_numbers
    rows, features, *windows = (out.shape[k] for k in out_spec)
    _, depth, *taps = (kernel.shape[k] for k in kernel_spec)
    kernel = _with_last(g, kernel, kernel_spec[0])
    groups = feature_group_count * batch_group_count
    width = features // groups
    # The same sum runs over a large kernel and few windows in the gradient of a kernel.
    is_gradient = math.prod(taps) > math.prod(windows)

    def convolve(phase: Sequence[Phase]) -> Array:
        slides = [own.slide for own in phase]
        read = _reader(g, x, x_dims, slides, zero)
        own_taps, own_windows = [s.taps for s in slides], [s.windows for s in slides]

        def term(i: Index, r: Index) -> Expr:
            row, *window, group, feature = i
            channel, tap = (r[0], r[1:]) if is_gradient else (r[-1], r[:-1])
            others = {
                x_row: row + group * (rows if batch_group_count > 1 else 0),
                x_feature: channel + group * (depth if feature_group_count > 1 else 0),
            }
            places = [k * own.taps.step + own.taps.start for k, own in zip(tap, phase, strict=True)]
            weight = kernel[
                interleave((), kernel_spec, [group * width + feature, channel, *places])
            ]
            return read([others[k] for k in sorted(others)], window, tap) * weight

        shape = (rows, *own_windows, groups, width)
        if is_gradient:
            each = groups * (
                rows * math.prod(s.reach for s in slides) + width * math.prod(own_taps)
            )
            total = sum_in_blocks(g, shape, (depth, *own_taps), term, _BLOCK_ELEMENTS // each)
        else:
            total = g.reduce("add", shape, (*own_taps, depth), term)

        def element(i: Index) -> Expr:
            row, feature, *window = (i[k] for k in out_spec)
            split = (feature / width, feature % width) if groups > 1 else (zero_index, feature)
            return total[(row, *window, *((feature, zero_index) if width == 1 else split))]

        sizes = dict(zip(out_spec, (rows, features, *own_windows), strict=True))
        return g.map([sizes[k] for k in sorted(sizes)], element)

    zero_index, sizes = ex.const(0), [x.shape[k] for k in x_dims]
    found = phases(sizes, windows, taps, window_strides, padding, lhs_dilation, rhs_dilation)
    return _assemble(g, out, out_spec[2:], zero, ((phase, convolve(phase)) for phase in found))


def _pool(
    op: str,
    g: Builder,
    out: Out,
    x: Array,
    *,
    window_dimensions: Dims,
    window_strides: Dims,
    padding: Padding,
    base_dilation: Dims,
    window_dilation: Dims,
) -> Array:
    fill, dims = ex.identity(op, out.dtype), range(len(out.shape))
    geometry = window_dimensions, window_strides, padding, base_dilation, window_dilation
    found = list(phases(x.shape, out.shape, *geometry))

    def pool(phase: Sequence[Phase]) -> Array:
        slides = [own.slide for own in phase]
        read = _reader(g, x, dims, slides, fill)
        shape, taps = tuple(s.windows for s in slides), tuple(s.taps for s in slides)
        return g.reduce(op, shape, taps, functools.partial(read, ()))

    return _assemble(g, out, dims, fill, ((phase, pool(phase)) for phase in found))


for _name, _op in {"sum": "add", "max": "max", "min": "min"}.items():
    rule(f"reduce_window_{_name}")(functools.partial(_pool, _op))


def _chosen_taps(
    g: Builder, x: Array, slides: Sequence[Slide], select_prim: Any
) -> tuple[Array, Shape]:
    """The number of the first tap that holds each window's extreme, and the window's shape."""
    require(select_prim in (lax.ge_p, lax.le_p), f"select_prim={select_prim}")
    op = "max" if select_prim is lax.ge_p else "min"
    read = _reader(g, x, range(len(slides)), slides, ex.identity(op, x.dtype))
    shape, taps = tuple(s.windows for s in slides), tuple(s.taps for s in slides)
    best = g.reduce(op, shape, taps, functools.partial(read, ()))

    def number(i: Index, r: Index) -> Expr:
        value = read((), i, r)
        is_best = value.eq(best[i]) | value.ne(value)
        return select(is_best, flatten(r, taps).astype("i4"), math.prod(taps) - 1)

    return g.reduce("min", shape, taps, number), taps


@rule("select_and_scatter_add")
def _pool_gradient(
    g: Builder,
    out: Out,
    source: Array,
    x: Array,
    *,
    select_prim: Any,
    window_dimensions: Dims,
    window_strides: Dims,
    padding: Padding,
) -> Array:
    """Add each element of `source` to the place of its window's extreme."""
    zero, ones = ex.const(0, out.dtype), [1] * len(x.shape)
    if 0 in source.shape + x.shape:
        return Array(out.shape, zero)
    (phase,) = phases(x.shape, source.shape, window_dimensions, window_strides, padding, ones, ones)
    slides = [own.slide for own in phase]
    chosen, taps = _chosen_taps(g, x, slides, select_prim)

    def share(window: Index, tap: Index) -> Expr:
        return select(chosen[window].eq(flatten(tap, taps).astype("i4")), source[window], zero)

    if all(s.taps <= s.stride or s.windows == 1 for s in slides):  # No two windows overlap.

        def element(i: Index) -> Expr:
            window, tap, inside = [], [], ex.const(True, BOOL)
            for j, slide in zip(i, slides, strict=True):
                j -= slide.start
                first = j / slide.stride if slide.stride > 1 else j
                is_whole = slide.start == 0 and slide.size == slide.windows * slide.stride
                window.append(first if is_whole else ex.clip(first, 0, slide.windows - 1))
                tap.append(
                    j - window[-1] * slide.stride
                    if slide.stride > 1 or not is_whole
                    else ex.const(0)
                )
                if not (is_whole and slide.taps == slide.stride):
                    inside &= (tap[-1] >= 0) & (tap[-1] < slide.taps)
            return select(inside, share(window, tap), zero)

        return g.map(out.shape, element)

    def write(i: Index, read: Callable[[Index], Expr]) -> tuple[Index, Expr]:
        window, tap = i[0::2], i[1::2]
        places = [o * s.stride + k for s, o, k in zip(slides, window, tap, strict=True)]
        return places, read(places) + share(window, tap)

    extent = tuple(size for s in slides for size in (s.windows, s.taps))
    padded = g.scatter(Array(tuple(s.reach for s in slides), zero), extent, write)
    back = [Slide(s.reach, s.size, 1, -s.start, 1, 1) for s in slides]
    read = _reader(g, padded, range(len(back)), back, zero)
    return g.map(out.shape, lambda i: read((), i, [ex.const(0)] * len(i)))


@rule("select_and_gather_add")
def _pool_tangent(
    g: Builder,
    out: Out,
    tangents: Array,
    x: Array,
    *,
    select_prim: Any,
    window_dimensions: Dims,
    window_strides: Dims,
    padding: Padding,
    base_dilation: Dims,
    window_dilation: Dims,
) -> Array:
    """The tangent at the place of each window's extreme."""
    zero, dims = ex.const(0, out.dtype), range(len(out.shape))
    geometry = window_dimensions, window_strides, padding, base_dilation, window_dilation

    def gather(phase: Sequence[Phase]) -> Array:
        slides = [own.slide for own in phase]
        (chosen, taps), read = (
            _chosen_taps(g, x, slides, select_prim),
            _reader(g, tangents, dims, slides, zero),
        )

        def term(i: Index, r: Index) -> Expr:
            return select(chosen[i].eq(flatten(r, taps).astype("i4")), read((), i, r), zero)

        return g.reduce("add", chosen.shape, taps, term)

    found = phases(x.shape, out.shape, *geometry)
    return _assemble(g, out, dims, zero, ((phase, gather(phase)) for phase in found))
