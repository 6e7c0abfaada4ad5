"""The same sweeps, written by hand.

Each function prepares a contestant, which returns the final parameters and the mean loss of each
epoch over (seed, rate, epoch).
"""

import concurrent.futures
import functools
import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from benchmarks.workloads import Workload
from jaxsgd.engines import hardware

Contestant = Callable[[], tuple[Any, Any]]


def make_step(work: Workload) -> Callable[..., Any]:
    def step(rate: Any, params: Any, opt_state: Any, batch: Any) -> tuple[Any, Any, Any]:
        loss, grads = jax.value_and_grad(work.loss)(params, batch)
        updates, opt_state = work.theirs(rate).update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    return step


def make_run(work: Workload, measure: Any = None, step: Any = None) -> Callable[..., Any]:
    """One run, as a scan over epochs of a scan over batches. `measure` adds to each record."""
    step = step or make_step(work)

    def run(seed: Any, rate: Any, data: Any) -> tuple[Any, Any]:
        init_key, order_key = jax.random.split(jax.random.key(seed))

        def one_batch(carry: Any, rows: jax.Array) -> Any:
            *carry, loss = step(rate, *carry, (data[0][rows], data[1][rows]))
            return carry, loss

        def one_epoch(carry: Any, key: jax.Array) -> Any:
            order = jax.random.permutation(key, len(data[0])).reshape(-1, work.batch_size)
            carry, losses = jax.lax.scan(one_batch, carry, order)
            return carry, losses.mean() if measure is None else (
                losses.mean(),
                measure(carry[0], data),
            )

        params = work.init(init_key)
        start = [params, work.theirs(rate).init(params)]
        (params, _), losses = jax.lax.scan(
            one_epoch, start, jax.random.split(order_key, work.epochs)
        )
        return params, losses

    return run


def over_grid(run: Callable[..., Any]) -> Callable[..., Any]:
    return jax.vmap(jax.vmap(run, (None, 0, None)), (0, None, None))


def _arguments(work: Workload) -> tuple[Any, ...]:
    return np.arange(work.seeds, dtype=np.uint32), work.rates.astype(np.float32), work.data


def vmapped(work: Workload, measure: Callable[..., Any] | None = None) -> Contestant:
    """`jit(vmap(vmap(scan)))`."""
    function = jax.jit(over_grid(make_run(work, measure)))
    return lambda: function(*_arguments(work))


def looped(work: Workload) -> Contestant:
    """A Python loop over one `jit(scan)`."""
    run = jax.jit(make_run(work))

    def contestant() -> tuple[Any, Any]:
        seeds, rates, data = _arguments(work)
        data = jax.device_put(data)
        runs = jax.device_get([[run(seed, rate, data) for rate in rates] for seed in seeds])
        return runs, np.array([[losses for _, losses in row] for row in runs])

    return contestant


def on_threads(work: Workload, run: Callable[[int, Any], Any]) -> tuple[None, np.ndarray]:
    """Call `run(seed, rate)`, which gives the loss of each epoch, on a thread for each core."""
    pairs = itertools.product(range(work.seeds), work.rates.astype(np.float32))
    with concurrent.futures.ThreadPoolExecutor(hardware.cores()) as pool:
        losses = list(pool.map(lambda pair: np.asarray(run(*pair)), pairs))
    return None, np.reshape(losses, (work.seeds, len(work.rates), -1))


def threaded(work: Workload) -> Contestant:
    """One `jit(scan)` for each run, on a thread for each core."""
    run, data = jax.jit(make_run(work)), jax.device_put(work.data)
    return lambda: on_threads(work, lambda seed, rate: run(seed, rate, data)[1])


def threaded_steps(work: Workload) -> Contestant:
    """A Python loop over a jitted step that donates its state, on a thread for each core."""
    update, data = make_step(work), jax.device_put(work.data)

    @jax.jit
    def begin(seed: Any, rate: Any) -> tuple[Any, Any]:
        params = work.init(jax.random.key(seed))
        return params, work.theirs(rate).init(params)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, rate: Any, rows: Any, data: Any) -> tuple[Any, Any]:
        *state, loss = update(rate, *state, (data[0][rows], data[1][rows]))
        return tuple(state), loss

    def run(seed: int, rate: Any) -> np.ndarray:
        state, rng, losses = begin(seed, rate), np.random.default_rng(seed), []
        for _ in range(work.epochs):
            for rows in rng.permutation(len(data[0])).reshape(-1, work.batch_size):
                state, loss = step(state, rate, rows, data)
                losses.append(loss)
        return np.reshape(jax.device_get(losses), (work.epochs, -1)).mean(axis=1)

    return lambda: on_threads(work, run)


def sharded(work: Workload) -> Contestant:
    """`vmapped`, with the seeds under `shard_map`. It needs one CPU device for each core."""
    mesh = jax.sharding.Mesh(jax.devices()[: math.gcd(jax.device_count(), work.seeds)], "seed")
    specs = {"in_specs": (jax.P("seed"), jax.P(), jax.P()), "out_specs": jax.P("seed")}
    function = jax.jit(
        jax.shard_map(over_grid(make_run(work)), mesh=mesh, check_vma=False, **specs)
    )
    return lambda: function(*_arguments(work))


def stepped(work: Workload) -> Contestant:
    """A Python loop over a jitted step."""
    step = jax.jit(make_step(work))

    def run(seed: int, rate: np.float32) -> list[Any]:
        params, rng = work.init(jax.random.key(seed)), np.random.default_rng(seed)
        opt_state, (x, y), epochs = work.theirs(rate).init(params), work.data, []
        for _ in range(work.epochs):
            losses = []
            for rows in rng.permutation(len(x)).reshape(-1, work.batch_size):
                params, opt_state, loss = step(rate, params, opt_state, (x[rows], y[rows]))
                losses.append(loss)
            epochs.append(np.mean(jax.device_get(losses)))
        return epochs

    seeds, rates, _ = _arguments(work)
    return lambda: (None, np.array([[run(int(seed), rate) for rate in rates] for seed in seeds]))


def scikit_learn(work: Workload) -> Contestant:
    """`MLPClassifier` with the same layers; with no hidden one it is logistic regression."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier

    shapes = jax.tree.leaves(jax.eval_shape(work.init, jax.random.key(0)))
    hidden = [leaf.shape[1] for leaf in shapes if leaf.ndim == 2][:-1]
    x, y = np.reshape(work.data[0], (len(work.data[0]), -1)), work.data[1]
    fixed = {
        "alpha": 0,
        "batch_size": work.batch_size,
        "max_iter": work.epochs,
        "n_iter_no_change": work.epochs,
    }

    def run(seed: int, rate: float) -> list[float]:
        model = MLPClassifier(hidden, learning_rate_init=rate, random_state=seed, **fixed)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return model.fit(x, y).loss_curve_

    return lambda: (None, np.array([[run(s, r) for r in work.rates] for s in range(work.seeds)]))
