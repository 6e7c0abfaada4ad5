import jax.numpy as jnp
import numpy as np
import pytest

import jaxsgd as sg


def test_small_updates_add_up_under_bfloat16_parameters():
    problem = sg.Problem(lambda key: jnp.ones((), jnp.bfloat16), lambda p, batch: p)
    params = sg.train(problem, sg.sgd(1e-3), steps=100).params
    assert params == jnp.asarray(0.9, jnp.bfloat16)
    assert params.dtype == jnp.bfloat16


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_loss_computes_in_half_precision_from_float32_parameters(dtype):
    def loss(p, x):
        assert p.dtype == x.dtype == dtype
        return jnp.mean((p - x) ** 2)

    problem = sg.Problem(lambda key: 0.0, loss, [1.0, 2.0, 3.0])
    run = sg.train(problem, sg.sgd(0.1), steps=100, compute_dtype=dtype)
    assert run.params.dtype == jnp.float32
    np.testing.assert_allclose(run.params, 2, atol=0.02)


@pytest.mark.parametrize("slope", [1e-9, 1e3])
def test_loss_scaling_finds_gradients_that_float16_would_lose(slope):
    problem = sg.Problem(lambda key: 0.0, lambda p, batch: p.astype(jnp.float32) * slope)
    run = sg.train(problem, sg.sgd(0.01 / slope), steps=100, compute_dtype="float16")
    # A scale of 2**15 overflows a slope of 1,000 until it has halved nine times.
    np.testing.assert_allclose(run.params, -1.0 if slope < 1 else -0.91, rtol=2e-3)
    assert not run.diverged
