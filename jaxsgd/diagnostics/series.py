"""The level and the noise of a recorded curve, in ways that one spike cannot upset."""

import numpy as np

_MEDIAN_JUMP = 0.9539  # The median of |x − y| for independent standard normals.


def running_median(values: np.ndarray, window: int) -> np.ndarray:
    """The median of an odd `window` around each value. The ends are mirrored.

    >>> running_median(np.array([3.0, 3.0, 90.0, 2.0, 1.0]), 3).tolist()
    [3.0, 3.0, 3.0, 2.0, 2.0]
    """
    from scipy.ndimage import median_filter

    return median_filter(values, window, mode="mirror")  # In time n log(window).


def jitter(values: np.ndarray) -> float:
    """The standard deviation of a curve's noise, from its second differences: a trend has none.

    >>> jitter(np.arange(9.0))
    0.0
    """
    if len(values) < 3:
        return 0.0
    return float(np.median(np.abs(np.diff(values, 2))) / (_MEDIAN_JUMP * np.sqrt(3)))
