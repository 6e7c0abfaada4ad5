"""The gamma functions against SciPy and XLA."""

import jax
import numpy as np
import pytest
from jax import lax
from scipy import special

from jaxsgd.engines.lanes.normalize import Unsupported

from .harness import check, draw_varying, on_lanes
from .test_elementary import samples, worst_error

pytestmark = pytest.mark.usefixtures("x64")

RUNS = 8
ORDERS = [1, 2, 8]


def functions(x):
    return [lax.lgamma(x), lax.digamma(x), *(lax.polygamma(x.dtype.type(n), x) for n in ORDERS)]


def references(x):
    # SciPy's own reflection loses digits near the poles.
    reflected = special.digamma(1 - x) - np.pi / np.tan(np.pi * (x - np.rint(x)))
    digamma = np.where(x < 0, reflected, special.digamma(x))
    return [special.gammaln(x), digamma, *(special.polygamma(n, x) for n in ORDERS)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_errors(dtype):
    with np.errstate(all="ignore"):
        x = samples(dtype, 0, 2**11)
        # SciPy's polygamma takes a step for each unit below zero. The poles have their own test.
        x = np.where(np.isfinite(x) & (x > -200) & ((x > 0) | (x != np.rint(x))), x, dtype(0.3))
        exact = references(x.astype(np.float64))
        for got, wanted in zip(on_lanes(functions, [x], [True]), exact, strict=True):
            if dtype == np.float32:
                assert worst_error(got, wanted) <= 1
            else:
                np.testing.assert_allclose(got, wanted, rtol=1e-14, atol=1e-14)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_poles_and_limits(dtype):
    inf, nan = np.inf, np.nan
    x = np.array([0.0, -0.0, -1, -2, -1e30, -inf, inf, nan], dtype)
    lgamma, digamma, odd, even, _ = on_lanes(functions, [x], [True], RUNS)
    np.testing.assert_array_equal(lgamma, [*[inf] * 7, nan])
    np.testing.assert_array_equal(digamma, [-inf, inf, *[nan] * 4, inf, nan])
    np.testing.assert_array_equal(odd, [*[inf] * 6, 0, nan])
    np.testing.assert_array_equal(even, [*[nan] * 6, 0, nan])


@pytest.mark.parametrize("seed", range(2))
def test_values_and_gradients(seed):
    rng = np.random.default_rng(seed)
    dtype, tolerance = [("f4", 2e-4), ("f8", 1e-9)][seed]

    def loss(a, b):
        return (lax.lgamma(a + b) * lax.digamma(a) + jax.scipy.special.polygamma(0, b)).sum()

    def derivatives(a, b):
        return jax.jvp(jax.value_and_grad(loss, (0, 1)), (a, b), (b, a))

    args = list(rng.uniform(0.1, 20, (2, RUNS, *rng.integers(1, 5, 2))).astype(dtype))
    check(derivatives, *draw_varying(rng, args), widths=[RUNS], rtol=tolerance, atol=tolerance)


def test_an_order_that_is_data_is_refused():
    with pytest.raises(Unsupported, match="polygamma with an order that is not a constant"):
        on_lanes(lax.polygamma, [np.ones(16), np.ones(16)], [True, True])
