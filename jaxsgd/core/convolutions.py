"""Write convolutions and pooling in the forms that XLA runs fast on a CPU.

Inside a loop, XLA gives a convolution to its tuned kernel only if the channels come last. Those
of a gradient never do, and run at a few percent of the processor's peak. The gradient of max
pooling is slow everywhere.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Primitive

from jaxsgd.core.jaxprs import rewritten
from jaxsgd.core.windows import Phase, Slide, phases

Dims = Sequence[int]
Padding = Sequence[tuple[int, int]]
_MOST_SLICES = 64  # Each is an operation to compile.
_PATCH_BYTES = 2**19  # Windows that take more room than this are not copied.


def for_cpu(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """A jaxpr that computes the same up to rounding, with at most a small copy of any windows."""
    return rewritten(jaxpr, _RULES)


def _pad(x: jax.Array, fill: float, config: Sequence[tuple[int, int, int]]) -> jax.Array:
    return lax.pad(x, np.array(fill, x.dtype), config) if any(map(any, config)) else x


def _taps(x: jax.Array, dims: Dims, slides: Sequence[Slide], fill: float) -> list[jax.Array]:
    """For each tap, the elements that it reads in all the windows."""
    config = [(0, 0, 0)] * x.ndim
    for k, slide in zip(dims, slides, strict=True):
        config[k] = -slide.start, slide.start + slide.reach - slide.size, 0
    x = _pad(x, fill, config)
    found = []
    for tap in itertools.product(*(range(slide.taps) for slide in slides)):
        starts, stops, strides = [0] * x.ndim, list(x.shape), [1] * x.ndim
        for k, slide, place in zip(dims, slides, tap, strict=True):
            starts[k], strides[k] = place * slide.dilation, slide.stride
            stops[k] = starts[k] + (slide.windows - 1) * slide.stride + 1
        found.append(lax.slice(x, starts, stops, strides))
    return found


def _assemble(
    shape: Dims, dims: Dims, parts: Sequence[tuple[Sequence[Phase], jax.Array]]
) -> jax.Array:
    """Interleave the results of the phases along `dims`, with zeros where there is none."""
    (first, part), by_start = parts[0], {tuple(x.windows.start for x in p): y for p, y in parts}
    periods = [own.windows.step for own in first]
    if part.shape == tuple(shape):
        return part
    small = list(shape)
    for k, period in zip(dims, periods, strict=True):
        small[k] = -(-shape[k] // period)
    pieces = []
    for starts in itertools.product(*map(range, periods)):
        if (piece := by_start.get(starts)) is None:
            pieces.append(jnp.zeros(small, part.dtype))
        else:
            pieces.append(
                jnp.pad(piece, [(0, a - b) for a, b in zip(small, piece.shape, strict=True)])
            )
    stack = jnp.stack(pieces).reshape(*periods, *small)
    order = []
    for k in range(len(shape)):
        order += [len(dims) + k, *([list(dims).index(k)] if k in dims else [])]
    whole = list(small)
    for k, period in zip(dims, periods, strict=True):
        whole[k] *= period
    return lax.slice(stack.transpose(order).reshape(whole), [0] * len(shape), shape)


def _convolution(
    out: jax.core.ShapedArray,
    x: jax.Array,
    kernel: jax.Array,
    *,
    window_strides: Dims,
    padding: Padding,
    lhs_dilation: Dims,
    rhs_dilation: Dims,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    precision: lax.PrecisionLike,
    **_: object,
) -> jax.Array | None:
    (x_row, x_feature, *x_dims), (k_out, k_in, *k_dims), (row, feature, *dims) = dimension_numbers
    order = row, *dims, feature
    shape = [out.shape[k] for k in order]
    sizes, taps = [x.shape[k] for k in x_dims], [kernel.shape[k] for k in k_dims]
    geometry = window_strides, padding, lhs_dilation, rhs_dilation
    found = list(phases(sizes, shape[1:-1], taps, *geometry))
    is_plain = x.dtype == out.dtype and jnp.issubdtype(out.dtype, jnp.floating)
    if not (is_plain and x.size and kernel.size and 0 < math.prod(lhs_dilation) <= _MOST_SLICES):
        return None
    if not found:
        return jnp.zeros(out.shape, out.dtype)

    # From here on x is (row, *places, group, channel) and the kernel (*taps, channel, group, out).
    groups = feature_group_count * batch_group_count
    if out.dtype.itemsize < 4:  # Sums of 16-bit numbers are rounded only once.
        x, kernel = x.astype(np.float32), kernel.astype(np.float32)
    x, kernel = x.transpose(x_row, *x_dims, x_feature), kernel.transpose(*k_dims, k_in, k_out)
    if batch_group_count > 1:
        x = jnp.moveaxis(x.reshape(groups, -1, *x.shape[1:]), 0, -2)
    x = x.reshape(shape[0], *sizes, groups, kernel.shape[-2])
    kernel = kernel.reshape(*kernel.shape[:-1], groups, -1)

    def convolve(phase: Sequence[Phase]) -> jax.Array:
        own = kernel[tuple(slice(part.taps.start, None, part.taps.step) for part in phase)]
        slides = [part.slide for part in phase]
        counts = math.prod(s.taps for s in slides), math.prod(s.windows for s in slides)
        is_small = len(x) * math.prod(counts) * x.shape[-1] * x.dtype.itemsize <= _PATCH_BYTES
        if min(counts) > _MOST_SLICES or not (is_small or groups > 1):
            return _channels_last(x, own, slides, precision)
        form = _by_taps if counts[0] <= counts[1] else _by_windows
        result = form(x, own, slides, precision)
        return result.reshape(*result.shape[:-2], -1)

    result = _assemble(shape, range(1, len(shape) - 1), [(each, convolve(each)) for each in found])
    return result.transpose(np.argsort(order)).astype(out.dtype)


def _channels_last(
    x: jax.Array, kernel: jax.Array, slides: Sequence[Slide], precision: lax.PrecisionLike
) -> jax.Array:
    """One convolution, in the layout that XLA has a tuned kernel for."""
    rank = len(slides)
    images = 0, rank + 1, *range(1, rank + 1)
    pads = [(-s.start, s.start + s.reach - s.size) for s in slides]
    # The kernel adds padding by itself, but what is cut off has to go before.
    cuts = [(min(low, 0), min(high, 0), 0) for low, high in pads]
    if any(size + low + high <= 0 for size, (low, high, _) in zip(x.shape[1:], cuts, strict=False)):
        return jnp.zeros(
            (len(x), *(s.windows for s in slides), math.prod(kernel.shape[-2:])), x.dtype
        )
    return lax.conv_general_dilated(
        _pad(x.reshape(*x.shape[:-2], -1), 0, [(0, 0, 0), *cuts, (0, 0, 0)]),
        kernel.reshape(*kernel.shape[:-2], -1),
        [s.stride for s in slides],
        [(max(low, 0), max(high, 0)) for low, high in pads],
        rhs_dilation=[s.dilation for s in slides],
        dimension_numbers=lax.ConvDimensionNumbers(images, (rank + 1, rank, *range(rank)), images),
        feature_group_count=x.shape[-2],
        precision=precision,
    )


def _by_taps(
    x: jax.Array, kernel: jax.Array, slides: Sequence[Slide], precision: lax.PrecisionLike
) -> jax.Array:
    """A convolution with few taps, as products with a slice for each."""
    taps = _taps(x, range(1, len(slides) + 1), slides, 0)
    kernel = kernel.reshape(len(taps), *kernel.shape[-3:])
    product = functools.partial(jnp.einsum, "...gc,cgf->...gf", precision=precision)
    if x.shape[-2] == 1:
        return product(jnp.concatenate(taps, -1), kernel.reshape(-1, *kernel.shape[-2:]))
    if x.shape[-1] == 1:  # Depthwise: there is nothing to sum over but the taps.
        return functools.reduce(jnp.add, map(jnp.multiply, taps, kernel[:, *[None] * len(slides)]))
    return functools.reduce(jnp.add, map(product, taps, kernel))


def _by_windows(
    x: jax.Array, kernel: jax.Array, slides: Sequence[Slide], precision: lax.PrecisionLike
) -> jax.Array:
    """A convolution with few windows, such as a kernel's gradient, with a slice for each.

    Its channels are the rows of the batch, so they are put first again.
    """
    swapped = [Slide(s.size, s.taps, s.windows, s.start, s.dilation, s.stride) for s in slides]
    windows = _taps(x.swapaxes(0, -1), range(1, len(slides) + 1), swapped, 0)
    kernel = jnp.moveaxis(kernel, -3, 0).reshape(-1, *kernel.shape[-2:])

    def product(part: jax.Array) -> jax.Array:
        part = part.reshape(-1, *part.shape[-2:])
        if part.shape[-1] == 1:  # Depthwise.
            return (part * kernel).sum(axis=0)[None]
        return jnp.einsum("kgn,kgf->ngf", part, kernel, precision=precision)

    parts = [jnp.concatenate(windows, -1)] if x.shape[-2] == 1 else windows
    result = jnp.concatenate(list(map(product, parts)))
    result = result.reshape(*(s.windows for s in slides), len(x), *kernel.shape[-2:])
    return jnp.moveaxis(result, -3, 0)


def _pool_gradient(
    out: jax.core.ShapedArray,
    source: jax.Array,
    x: jax.Array,
    *,
    select_prim: Primitive,
    window_dimensions: Dims,
    window_strides: Dims,
    padding: Padding,
) -> jax.Array | None:
    """Add each element of `source` to the first place of its window's extreme."""
    is_extreme = select_prim in (lax.ge_p, lax.le_p)
    if not (is_extreme and source.size and x.size) or math.prod(window_dimensions) > _MOST_SLICES:
        return None
    ones = [1] * x.ndim
    (phase,) = phases(x.shape, source.shape, window_dimensions, window_strides, padding, ones, ones)
    slides = [part.slide for part in phase]
    taps = _taps(x, range(x.ndim), slides, -np.inf if select_prim is lax.ge_p else np.inf)
    best, chosen = taps[0], jnp.zeros(source.shape, np.int32)
    for number, tap in enumerate(taps[1:], 1):
        stays = select_prim.bind(best, tap)
        best, chosen = lax.select(stays, best, tap), jnp.where(stays, chosen, number)
    shares = []
    for number, place in enumerate(itertools.product(*map(range, window_dimensions))):
        config = [
            (s.start + k, s.size - s.start - k - (s.windows - 1) * s.stride - 1, s.stride - 1)
            for s, k in zip(slides, place, strict=True)
        ]
        shares.append(_pad(jnp.where(chosen == number, source, 0), 0, config))
    return functools.reduce(jnp.add, shares)


_RULES: dict[str, Callable[..., jax.Array | None]] = {
    "conv_general_dilated": _convolution,
    "select_and_scatter_add": _pool_gradient,
}
