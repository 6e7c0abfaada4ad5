"""`sort` and `top_k` against XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxsgd.engines.lanes.normalize import normalize

from .harness import check, draw_varying

pytestmark = pytest.mark.usefixtures("x64")

RUNS = 8
DTYPES = ["f4", "f8", "i1", "i4", "u4", "i8", "bool"]


def draw_shape(rng, size):
    shape = [*rng.integers(1, 4, rng.integers(3))]
    axis = int(rng.integers(len(shape) + 1))
    return (*shape[:axis], size, *shape[axis:]), axis


def with_ties(rng, shape, dtype):
    values = [0, 1]
    if np.dtype(dtype).kind == "f":
        values = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, *rng.normal(size=4)]
    elif dtype != "bool":
        values = [0, 1, 2, np.iinfo(dtype).min, np.iinfo(dtype).max]
    return rng.choice(np.array(values, dtype), (RUNS, *shape))


@pytest.mark.parametrize("size", [0, 1, 2, 3, 7, 16, 17, 45, 300])
def test_values_and_their_order(size):
    rng = np.random.default_rng(size)
    shape, axis = draw_shape(rng, size)
    dtypes = [DTYPES[size % 2], *rng.choice(DTYPES, 2)]
    args, varying = draw_varying(rng, [with_ties(rng, shape, dtype) for dtype in dtypes])
    keys, counts = int(rng.integers(1, 4)), [min(size, 2), int(rng.integers(size + 1)), size]

    def ordered(*operands):
        return {
            "sort": lax.sort(operands[::-1], axis, num_keys=keys),
            "argsort": jnp.argsort(operands[0], axis, descending=size > 9),
            "top_k": [lax.top_k(x, k, axis=axis) for x in operands[:2] for k in counts],
        }

    check(ordered, args, varying, widths=[(4, 8)[size % 2]])


@pytest.mark.parametrize("seed", range(3))
def test_gradients(seed):
    rng = np.random.default_rng(seed)
    shape, axis = draw_shape(rng, int(rng.integers(2, 30)))
    k = int(rng.integers(1, shape[axis] + 1))

    def loss(x, y):
        keys, values = lax.sort_key_val(x, y, axis)
        largest = lax.top_k(x * y, k, axis=axis)[0]
        return (
            (keys * y + values**2 * x).sum() + (largest**2).sum() + jnp.sort(x, None)[x.size // 2]
        )

    args, varying = draw_varying(rng, list(rng.integers(-9, 9, (2, RUNS, *shape)).astype("f4")))
    check(jax.value_and_grad(loss, (0, 1)), args, varying, widths=[8], atol=1e-30)


def test_the_program_does_not_grow_with_the_axis():
    def nodes(size):
        both = jax.make_jaxpr(lambda x: (jnp.sort(x), lax.top_k(x, size // 2)))(np.ones(size))
        return len(normalize(both, [True]).nodes)

    assert nodes(100) == nodes(100_000)
