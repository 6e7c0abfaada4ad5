import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsgd as sg


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=["xla", "lanes"])
def engine(request):
    return request.param


@pytest.fixture
def compilations():
    """A list that grows by one with each compilation by XLA."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def _init(key):
    return {"w": jax.random.normal(key, (3,)), "b": jnp.zeros(())}


def _loss(params, batch, l2=0.0, training=True):
    x, y = batch
    data_term = optax.sigmoid_binary_cross_entropy(x @ params["w"] + params["b"], y).mean()
    return data_term + l2 * jnp.sum(params["w"] ** 2)


@pytest.fixture
def logistic():
    """Logistic regression on 37 rows, with 11 more to validate."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(48, 3))
    y = (x[:, 0] + rng.normal(size=48) > 0).astype(float)
    return sg.Problem(_init, _loss, (x[:37], y[:37]), {"val": (x[37:], y[37:])})


@pytest.fixture
def bowl():
    """Half the square of one parameter, from 1."""
    return sg.Problem(lambda key: 1.0, lambda x, batch: x**2 / 2)
