"""Elementary functions against wider arithmetic, over every exponent."""

import numpy as np
import pytest
from jax import lax
from scipy import special

from .harness import on_lanes

pytestmark = pytest.mark.usefixtures("x64")

# For each function: the reference, and the largest error allowed in units in the last place.
BOTH = {
    lax.exp: (np.exp, 1.5),
    lax.exp2: (np.exp2, 1.5),
    lax.expm1: (np.expm1, 2.5),
    lax.log: (np.log, 1.5),
    lax.log1p: (np.log1p, 2),
    lax.tanh: (np.tanh, 3),
    lax.logistic: (lambda x: 1 / (1 + np.exp(-x)), 3),
    lax.rsqrt: (lambda x: 1 / np.sqrt(x), 2),
    lax.sin: (np.sin, 2),
    lax.cos: (np.cos, 2),
    **({lax.log2: (np.log2, 2)} if hasattr(lax, "log2") else {}),
}
SINGLE = {lax.erf: (special.erf, 3), lax.erfc: (special.erfc, 5)}


def samples(dtype, seed, count=2**16):
    """Random bit patterns, with more near 0, 1, the multiples of pi/2 and where exp saturates."""
    rng, size = np.random.default_rng(seed), np.dtype(dtype).itemsize
    patterns = rng.integers(2 ** (8 * size), size=count, dtype=f"u{size}").view(dtype)
    patterns[(patterns.view(f"u{size}") << 1 >> np.finfo(dtype).nmant + 1) == 0] = 0
    parts = [rng.uniform(-limit, limit, count) for limit in (1, 4, 12, 130, 1030)]
    parts += [1 + rng.normal(size=count) * 1e-3, np.arange(count) * (np.pi / 2)]
    return np.concatenate([patterns, *parts], dtype=dtype)


def worst_error(got, exact):
    """In ulp, after requiring NaN, overflow and underflow in the right places."""
    info = np.finfo(got.dtype)
    rounded = exact.astype(got.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    small = abs(rounded) <= info.tiny
    assert (abs(got[small]) <= info.tiny * 1.001).all()
    normal = finite & ~small
    return (abs(got[normal] - exact[normal]) / np.spacing(abs(rounded[normal]))).max()


@pytest.mark.parametrize(("dtype", "wide"), [(np.float32, np.float64), (np.float64, np.longdouble)])
def test_functions_of_one_argument(dtype, wide):
    if np.finfo(wide).nmant <= np.finfo(dtype).nmant:
        pytest.skip("this platform has no wider float to compare with")
    table = BOTH | SINGLE if dtype == np.float32 else BOTH
    x = samples(dtype, 0)
    results = on_lanes(lambda x: [f(x) for f in table], [x], [True])
    with np.errstate(all="ignore"):
        for (f, (reference, limit)), got in zip(table.items(), results, strict=True):
            assert worst_error(got, reference(x.astype(wide))) <= limit, f.__name__


def test_power():
    x = samples(np.float32, 1)
    y = np.random.default_rng(2).permutation(samples(np.float32, 3))
    y[::3] = np.arange(len(y[::3])) % 2001 - 1000
    (got,) = on_lanes(lax.pow, [x, y], [True, True])
    with np.errstate(all="ignore"):
        assert worst_error(got, np.power(x.astype(float), y.astype(float))) <= 1


def test_division_by_a_shared_divisor():
    x, y = samples(np.float32, 4).reshape(-1, 4), samples(np.float32, 5)[: 2**17]
    (got,) = on_lanes(lambda x, y: x / y, [x, y], [True, True])
    with np.errstate(all="ignore"):
        assert worst_error(got, x.astype(float) / y.astype(float)[:, None]) <= 1.5


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erf_inv(dtype):
    near_one = 1 - np.geomspace(np.finfo(dtype).epsneg, 1, 2**14)
    x = np.concatenate([near_one, np.geomspace(1e-30, 1, 2**14), np.linspace(-2, 2, 2**14)])
    x = x.astype(dtype)
    (got,) = on_lanes(lax.erf_inv, [x], [True])
    with np.errstate(all="ignore"):
        assert worst_error(got, special.erfinv(x.astype(float))) <= 6


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_subnormal_numbers_count_as_zero(dtype):
    functions = [*BOTH, *SINGLE, lax.sqrt, lax.sign, lambda x: lax.max(x, x * 0), lambda x: 1 / x]
    x = np.array([1, -1, 0.5, -0.5] * 4, dtype) * (np.finfo(dtype).tiny / 2)
    got, zero = (on_lanes(lambda x: [f(x) * 3 for f in functions], [a], [True]) for a in (x, x * 0))
    np.testing.assert_allclose(got, zero, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_odd_functions_keep_the_sign_of_zero(dtype):
    functions = [lax.expm1, lax.log1p, lax.tanh, lax.sin, lax.erf, lax.erf_inv]
    x = np.array([0.0, -0.0] * 8, dtype)
    for got in on_lanes(lambda x: [f(x) for f in functions], [x], [True]):
        assert got.tobytes() == x.tobytes()
