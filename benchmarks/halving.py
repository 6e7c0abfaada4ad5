"""Successive halving against a full sweep and Optuna: `python -m benchmarks.halving`.

All search one space for the digits MLP by validation loss. Times include no compilation.
"""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import optuna

import jaxsgd as sg
from benchmarks import timing, workloads

CONFIGS, SEEDS, EPOCHS, BATCH_SIZE, TRAIN_ROWS = 256, 4, 32, 32, 1440
RANGES = {"learning_rate": (1e-4, 1.0), "weight_decay": (1e-4, 1.0), "eps": (1e-9, 1e-2)}
OPTUNA_STUDIES, OPTUNA_TRIALS = 5, 4 * CONFIGS


def hand_written_epoch(problem: sg.Problem) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Jitted functions that start a trial's seeds, and take them through one epoch."""

    def start(key: jax.Array) -> Any:
        params = problem.init(key)
        return params, optax.adamw(1.0).init(params), key

    def epoch(carry: Any, hyper: dict[str, float], data: Any, val: Any) -> Any:
        def step(state: Any, rows: jax.Array) -> Any:
            grads = jax.grad(problem.loss)(state[0], (data[0][rows], data[1][rows]))
            updates, opt_state = optax.adamw(**hyper).update(grads, state[1], state[0])
            return (optax.apply_updates(state[0], updates), opt_state), None

        key, order = jax.random.split(carry[2])
        rows = jax.random.permutation(order, TRAIN_ROWS).reshape(-1, BATCH_SIZE)
        state, _ = jax.lax.scan(step, carry[:2], rows)
        return (*state, key), problem.loss(state[0], val)

    return jax.jit(jax.vmap(start)), jax.jit(jax.vmap(epoch, (0, None, None, None)))


def optuna_seconds(problem: sg.Problem, functions: Any, target: float, seed: int) -> float:
    """How long TPE with a halving pruner takes to finish a trial at `target`; inf for never."""
    start, epoch = functions
    keys = jax.vmap(jax.random.key)(np.arange(SEEDS))

    def objective(trial: optuna.Trial) -> float:
        hyper = {name: trial.suggest_float(name, *ends, log=True) for name, ends in RANGES.items()}
        carry = start(keys)
        for index in range(1, EPOCHS + 1):
            carry, losses = epoch(carry, hyper, problem.data, problem.eval_data["val"])
            trial.report(loss := float(np.mean(losses)), index)
            if index < EPOCHS and trial.should_prune():
                raise optuna.TrialPruned
        if loss <= target:
            trial.study.stop()
        return loss

    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=2, reduction_factor=4),
    )
    began = time.perf_counter()
    study.optimize(objective, n_trials=OPTUNA_TRIALS)
    return time.perf_counter() - began if study.best_value <= target else np.inf


def main() -> None:
    timing.print_machine()
    x, y = workloads.table("digits", 1797)
    train, val = ((x[rows], y[rows]) for rows in (slice(TRAIN_ROWS), slice(TRAIN_ROWS, None)))
    problem = sg.Problem(*workloads.network(64, 64, 10), train, {"val": val})
    space = sg.sample(sg.adamw, CONFIGS, **{n: sg.log_uniform(*ends) for n, ends in RANGES.items()})
    options = {"seeds": SEEDS, "epochs": EPOCHS, "batch_size": BATCH_SIZE, "progress": False}
    rules = {"full sweep": None} | {
        f"halving, {n} rungs": sg.Halving("val_loss", rungs=n) for n in (2, 3)
    }
    sweeps = {
        name: functools.partial(sg.sweep, problem, space, halving=rule, **options)
        for name, rule in rules.items()
    }
    results = {name: run() for name, run in sweeps.items()}
    times = timing.race(sweeps, rounds=3)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    functions = hand_written_epoch(problem)
    optuna_seconds(problem, functions, np.inf, seed=0)  # Compiles.

    @functools.cache
    def optuna_waits(target: float) -> list[float]:
        return [optuna_seconds(problem, functions, target, seed) for seed in range(OPTUNA_STUDIES)]

    names = "Best validation loss", "Deviation over seeds", "Time", "Speed-up"
    timing.print_header("Search", *names, "Optuna until as good", "Speed-up")
    for name, result in results.items():
        best = result.best("val_loss")
        deviation = result.scores("val_loss").sel(config=best.config).values.std(ddof=1)
        waits = optuna_waits(best.score)
        timing.print_row(
            [
                name,
                f"{best.score:.4f}",
                f"{deviation:.4f}",
                timing.show_time(times[name]),
                timing.ratio(times["full sweep"], times[name]),
                f"{timing.show_time(waits)} ({min(waits):.1f} to {max(waits):.1f})",
                statistics.median(waits) / statistics.median(times[name]),
            ]
        )


if __name__ == "__main__":
    main()
