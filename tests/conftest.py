import collections
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsgd as sg
from jaxsgd.runtime import driver

Fit = collections.namedtuple("Fit", "params history diverged best stopped_at")


@pytest.fixture(autouse=True)
def _ctrl_c_works():
    """A process that was started in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def ran(monkeypatch):
    """The tasks that have been run."""
    tasks, run_task = [], driver.run_task
    monkeypatch.setattr(driver, "run_task", lambda t, *rest: tasks.append(t) or run_task(t, *rest))
    return tasks


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=["xla", "lanes"])
def engine(request):
    return request.param


@pytest.fixture(params=["train", "xla", "lanes"])
def fit(request):
    """Trains one run by `train` or by a sweep on either engine, and reads both alike."""

    def run(problem, factory=sg.sgd, hyperparams=None, **options):
        values = {"learning_rate": 0.5} if hyperparams is None else hyperparams
        if request.param == "train":
            bound = {name: x for name, x in values.items() if name in problem.accepts}
            optimizer = factory(**{name: x for name, x in values.items() if name not in bound})
            done = sg.train(problem.bind(**bound), optimizer, **options)
            best, stopped_at = done.best and done.best.params, done.stopped_at
            return Fit(done.params, done.history, bool(done.diverged), best, stopped_at)
        space = sg.points(factory, [values])
        done = sg.sweep(problem, space, seeds=1, engine=request.param, **options)
        return Fit(
            done.params(0, 0),
            {name: x.values[0, 0] for name, x in done.history.items()},
            done.status.item() == "diverged",
            done.params(0, 0, best=True) if "keep_best" in options else None,
            done.stopped_at.fillna(-1).item(),
        )

    run.entry = request.param
    return run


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
