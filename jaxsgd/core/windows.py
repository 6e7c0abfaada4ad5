"""The geometry of a window that slides over an array, as in a convolution or in pooling."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Slide(NamedTuple):
    """A window along one axis of `size` elements.

    Tap `k` of window `o` reads element `start + o * stride + k * dilation`, which is padding if
    that lies outside the axis.
    """

    size: int
    windows: int
    taps: int
    start: int
    stride: int
    dilation: int

    @property
    def reach(self) -> int:
        """The number of elements from the first that is read to the last."""
        return (self.windows - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def is_padded(self) -> bool:
        return self.start < 0 or self.start + self.reach > self.size


class Phase(NamedTuple):
    """Some `windows` along one axis, the `taps` with which they meet elements, and how they do."""

    windows: range
    taps: range
    slide: Slide


def phases(
    sizes: Sequence[int],
    windows: Sequence[int],
    taps: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[Sequence[int]],
    spacings: Sequence[int],
    dilations: Sequence[int],
) -> Iterator[tuple[Phase, ...]]:
    """Split a sliding window into plain ones that skip the holes of a spaced-out array.

    A transposed convolution puts `spacing - 1` holes between the elements of its input. Windows
    that lie a whole period apart meet elements with the same taps, and so form a convolution
    with no holes. Windows that meet only holes are in no phase.

    >>> [(x.windows, x.taps) for (x,) in phases([3], [5], [3], [1], [(1, 1)], [2], [1])]
    [(range(0, 5, 2), range(1, 3, 2)), (range(1, 5, 2), range(0, 3, 2))]
    """
    axes = zip(sizes, windows, taps, strides, padding, spacings, dilations, strict=True)
    return itertools.product(*(list(_phases(*axis)) for axis in axes))


def _phases(
    size: int,
    windows: int,
    taps: int,
    stride: int,
    pads: Sequence[int],
    spacing: int,
    dilation: int,
) -> Iterator[Phase]:
    period, tap_period = (spacing // math.gcd(step, spacing) for step in (stride, dilation))
    for first in range(min(period, windows)):
        for tap in range(min(tap_period, taps)):
            start, hole = divmod(first * stride + tap * dilation - pads[0], spacing)
            if not hole:
                own, own_taps = range(first, windows, period), range(tap, taps, tap_period)
                steps = period * stride // spacing, tap_period * dilation // spacing
                yield Phase(own, own_taps, Slide(size, len(own), len(own_taps), start, *steps))
