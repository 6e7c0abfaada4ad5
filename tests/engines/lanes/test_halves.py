"""bfloat16 and float16 against NumPy's conversions and against XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxsgd.engines.lanes.kernel import Kernel
from jaxsgd.engines.lanes.mode import Mode
from jaxsgd.engines.lanes.normalize import normalize
from jaxsgd.engines.lanes.target import host

from .harness import check, draw_varying, on_lanes

pytestmark = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])

RUNS = 8
WORDS = np.arange(2**16, dtype=np.uint16).reshape(RUNS, -1)


def assert_same_numbers(got, wanted):
    assert got.dtype == wanted.dtype
    unsigned = f"u{got.itemsize}"
    with np.errstate(invalid="ignore"):
        nan = np.isnan(wanted)
        np.testing.assert_array_equal(np.isnan(got), nan)
    np.testing.assert_array_equal(got.view(unsigned)[~nan], wanted.view(unsigned)[~nan])


def test_every_word_goes_in_and_out(dtype):
    def forms(x, words):
        as_words = lax.bitcast_convert_type(x, jnp.uint16)
        return x, lax.bitcast_convert_type(words, dtype), as_words, x.astype(jnp.float32)

    *same, wide = on_lanes(forms, [WORDS.view(dtype), WORDS], [True, True], RUNS)
    for got in same:
        np.testing.assert_array_equal(got.view(np.uint16), WORDS)
    assert_same_numbers(wide, WORDS.view(dtype).astype(np.float32))


def test_rounding_at_and_around_every_tie(dtype):
    with np.errstate(all="ignore"):
        low, high = (words.view(dtype).astype(np.float32) for words in (WORDS, WORDS + 1))
        ties = (low + (high - low) / 2).view(np.uint32)
        random = np.random.default_rng(0).integers(2**32, size=ties.shape, dtype=np.uint32)
        edges = np.array([65519.99, 65520, 3.39e38, 3.4e38, np.inf], np.float32).view(np.uint32)
        random[0, :7] = [*edges, 0x7F800001, 0xFFFFFFFF]
        x = np.concatenate([ties - 1, ties, ties + 1, random], axis=1).view(np.float32)
        wanted = x.astype(dtype)
    assert_same_numbers(on_lanes(lambda x: x.astype(dtype), [x], [True], RUNS)[0], wanted)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("seed", range(2))
def test_single_primitives_equal_xla(dtype, seed):
    rng, info = np.random.default_rng(seed), jnp.finfo(dtype)
    shape = (RUNS, *rng.integers(3, 9, 2))
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, float(info.max), -float(info.tiny), 1.0]
    values = np.array([*special, *rng.normal(size=30) * 10.0 ** rng.integers(-6, 4, 30)])
    x, y = rng.choice(values, (2, *shape)).astype(dtype)
    n = rng.integers(-70_000, 70_000, shape, dtype=np.int32)

    def primitives(x, y, n):
        key = jax.random.key(n[0, 0])
        return {
            "binary": [
                f(x, y) for f in (lax.add, lax.sub, lax.mul, lax.div, lax.lt, lax.nextafter)
            ],
            "unary": [f(x) for f in (lax.neg, lax.abs, lax.floor, lax.sqrt, lax.is_finite)],
            "constant": [x * 0.1, x + np.linspace(0, 1, x.shape[1]).astype(dtype)[None]],
            "from": [x.astype(t) for t in (bool, "i1", "i4", "f8", jnp.bfloat16, jnp.float16)],
            "to": [n.astype(dtype), (n / 7.0).astype(dtype), lax.iota(dtype, 300)],
            "layout": [
                x.T.reshape(-1)[::2],
                jnp.concatenate([x, y]),
                x[:0],
                jnp.where(n > 0, x, y),
            ],
            "gather": x.at[n[0] % 12].get(mode="fill", fill_value=0.1),
            "order": [jnp.sort(x), lax.top_k(y, 2), x.argmax(0)],
            "control": lax.scan(lambda s, row: (row, s), y[0], x),
            "uniform": jax.random.uniform(key, (9,), dtype),
        }

    check(primitives, *draw_varying(rng, [x, y, n]), widths=[RUNS])


def test_products_accumulate_in_float32(dtype):
    def products(a, b):
        return a @ b, jnp.dot(a, b, preferred_element_type=jnp.float32), a.sum()

    # The sums are exact in float32, and far too long for 16 bits.
    rng = np.random.default_rng(0)
    a, b = (rng.integers(9, size=(RUNS, *s)).astype(dtype) for s in [(3, 1500), (1500, 2)])
    check(products, [a, b[0]], [True, False], widths=[RUNS])


@pytest.mark.parametrize("seed", range(2))
def test_gradients(dtype, seed):
    rng = np.random.default_rng(seed)
    rows, inputs, hidden = rng.integers(2, 9, 3)

    def loss(first, second, x):
        layer = jax.checkpoint(lambda w: jax.nn.gelu(x.astype(dtype) @ w.astype(dtype)))
        return -jax.nn.log_softmax(layer(first) @ second)[:, 0].mean()

    shapes = [(inputs, hidden), (hidden, 3), (rows, inputs)]
    first, second, x = (rng.normal(size=(RUNS, *s)).astype("f4") / 2 for s in shapes)
    args, varying = draw_varying(rng, [first, second.astype(dtype), x])
    eps = float(jnp.finfo(dtype).eps)
    check(jax.value_and_grad(loss, (0, 1)), args, varying, widths=[RUNS], rtol=4 * eps, atol=eps)


def test_a_data_set_is_neither_converted_whole_nor_taken_as_words(dtype):
    data, rows = np.ones((10_000, 4), dtype), np.zeros((1, 4, 2), np.int32)
    program = normalize(jax.make_jaxpr(lambda x, i: x[i])(data, rows[0, 0]), [False, True])
    kernel = Kernel(program, Mode(host(), 4))
    assert kernel.scratch_bytes < data.nbytes / 16
    with pytest.raises(ValueError, match=f"needs to be {np.dtype(dtype)}"):
        kernel(data[None].view(np.int16), rows)
