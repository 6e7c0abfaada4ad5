"""`train` and `sweep` away from their main path."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxsgd as sg
from benchmarks import peers, workloads
from benchmarks.workloads import Workload

Pair = tuple[Callable[[], Any], Callable[[], Any] | None]


def _train(work: Workload, problem: sg.Problem, seed: Any, rate: Any) -> Any:
    run = sg.train(
        problem, sg.adam(rate), epochs=work.epochs, batch_size=work.batch_size, seed=seed
    )
    return run.params, run.history["train_loss"]


def _alone(work: Workload) -> Pair:
    problem, run = work.problem(), jax.jit(peers.make_run(work))
    return lambda: _train(work, problem, 0, 1e-3), lambda: run(0, 1e-3, problem.data)


def _sweep(work: Workload) -> Pair:
    return lambda: work.sweep().history, peers.vmapped(work)


def train_mlp(scale: int) -> Pair:
    """`train`, MLP, 1,120 steps."""
    return _alone(dataclasses.replace(workloads.mlp(), epochs=20 * scale))


def train_logreg(scale: int) -> Pair:
    """`train`, logistic regression, 2,800 steps."""
    return _alone(dataclasses.replace(workloads.logreg(), epochs=40 * scale))


def train_vmapped(scale: int) -> Pair:
    """`train` under `vmap`, softmax, 2 × 8 runs."""
    work = dataclasses.replace(
        workloads.softmax(), seeds=2, rates=workloads.rates(8), epochs=10 * scale
    )
    run = jax.jit(peers.over_grid(lambda seed, rate, problem: _train(work, problem, seed, rate)))
    return lambda: run(np.arange(2), work.rates, work.problem()), peers.vmapped(work)


def many_seeds(scale: int) -> Pair:
    """100 seeds of one configuration."""
    return _sweep(
        dataclasses.replace(
            workloads.logreg(), seeds=100 * scale, rates=np.array([1e-2]), epochs=10
        )
    )


def many_configs(scale: int) -> Pair:
    """25,000 configurations of one seed."""
    rates = workloads.rates(25_000 * scale)
    return _sweep(dataclasses.replace(workloads.scalar(), seeds=1, rates=rates, epochs=5))


def frequent_evaluation(scale: int) -> Pair:
    """Evaluation on 256 rows every 8 steps."""
    data = workloads.table("digits", 256)
    work = dataclasses.replace(workloads.softmax(), data=data, seeds=4, epochs=30 * scale)
    problem, space = (
        sg.Problem(work.init, work.loss, data, {"val": data}),
        sg.grid(sg.adam, learning_rate=work.rates),
    )
    options = {"seeds": work.seeds, "epochs": work.epochs, "batch_size": work.batch_size}
    return lambda: sg.sweep(problem, space, **options).history, peers.vmapped(work, work.loss)


def many_rows(scale: int) -> Pair:
    """An epoch of 100,000 rows, 2 × 16 runs."""
    x, y = workloads.synthetic(100_000 * scale, 20, 2)
    return _sweep(
        Workload(
            *workloads.logistic((20,)), (x, y.astype(np.float32)), 100, 1, 2, workloads.rates(16)
        )
    )


def convolution(scale: int) -> Pair:
    """A small convolutional net, 2 × 4 runs."""

    def init(key: jax.Array) -> Any:
        first, second = jax.random.split(key)
        return jax.random.normal(first, (8, 1, 3, 3)) / 3, jax.random.normal(second, (288, 10)) / 17

    def loss(params: Any, batch: Any) -> jax.Array:
        maps = jax.nn.relu(jax.lax.conv(batch[0].reshape(-1, 1, 8, 8), params[0], (1, 1), "VALID"))
        logits = maps.reshape(len(maps), -1) @ params[1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    work = Workload(init, loss, workloads.table("digits", 1792), 32, scale, 2, workloads.rates(4))
    return _sweep(work)


def static_axes(scale: int) -> Pair:
    """Three batch sizes × 8 rates × 2 seeds."""
    work, sizes = (
        dataclasses.replace(
            workloads.softmax(), seeds=2, rates=workloads.rates(8), epochs=4 * scale
        ),
        [16, 32, 64],
    )
    space = sg.grid(sg.adam, batch_size=sizes, learning_rate=work.rates)
    by_hand = [peers.vmapped(dataclasses.replace(work, batch_size=size)) for size in sizes]
    return (
        lambda: sg.sweep(work.problem(), space, seeds=work.seeds, epochs=work.epochs).history,
        lambda: [run() for run in by_hand],
    )


def hypergradient(scale: int) -> Pair:
    """A hypergradient through 1,008 steps.

    By hand, each step is under `jax.checkpoint`.
    """
    work = dataclasses.replace(workloads.softmax(), epochs=18 * scale)
    problem, run = (
        work.problem(),
        peers.make_run(work, step=jax.checkpoint(peers.make_step(work), prevent_cse=False)),
    )
    ours = jax.jit(jax.grad(lambda rate, problem: _train(work, problem, 0, rate)[1][-1]))
    theirs = jax.jit(jax.grad(lambda rate, data: run(0, rate, data)[1][-1]))
    return lambda: ours(jnp.float32(1e-3), problem), lambda: theirs(jnp.float32(1e-3), problem.data)


CASES = [
    train_mlp,
    train_logreg,
    train_vmapped,
    many_seeds,
    many_configs,
    frequent_evaluation,
    many_rows,
    convolution,
    static_axes,
    hypergradient,
]
