"""Branches and loops that take another course in each run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from .harness import check, draw_varying

RUNS = 16


@pytest.mark.parametrize("seed", range(4))
def test_gradients_of_branches(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 5, rng.integers(3)))
    branches = [lambda x, y: jnp.sin(x) * y, lambda x, y: jnp.log(x * x) + y, lambda x, y: x]

    def loss(x, y, k):
        inner = lax.switch(k, branches, x, y)
        return lax.cond(k > 0, lambda: jnp.tanh(inner).sum(), lambda: (inner * y).sum())

    x, y = rng.normal(size=(2, RUNS, *shape)).astype("f4")
    args, varying = draw_varying(rng, [x, y])
    k = rng.integers(-1, 4, RUNS, dtype="i4")
    args, varying = [*args, k if seed % 2 else k[0]], [*varying, bool(seed % 2)]
    check(jax.value_and_grad(loss, (0, 1)), args, varying, widths=[8], rtol=1e-5, atol=1e-5)
