"""`tune` against Optuna on the suite: `python -m benchmarks.tuning [problems]`.

Both tune AdamW under the benchmark's schedule. A configuration is judged by its mean on 8 seeds
that no search uses. It is good if that is within one standard deviation over seeds of the best of a
dense sweep. Times include no compilation, and none of the judging.
"""

import argparse
import functools
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optuna

import jaxsgd as sg
from benchmarks import timing
from jaxsgd.benchmarking import scheduled
from jaxsgd.runtime.tuning import UntilSeparated

BUDGETS, EQUAL_RUNS, EPOCHS = (16, 32, 64, 128), 32, 16
# Optuna needs a range for the rate. `tune` is given none.
RANGES = {"learning_rate": (1e-5, 10.0), "weight_decay": (1e-3, 10.0), "1 - b1": (0.02, 0.5)}
SEARCH = scheduled(
    sg.search(
        sg.adamw,
        weight_decay=sg.log_uniform(*RANGES["weight_decay"]),
        b1=1 - sg.log_uniform(*RANGES["1 - b1"]),
    )
)
PRUNERS = {
    "median": lambda: optuna.pruners.MedianPruner(n_startup_trials=3),
    "halving": lambda: optuna.pruners.SuccessiveHalvingPruner(1, 4),
    "hyperband": lambda: optuna.pruners.HyperbandPruner(1, EPOCHS, 4),
}


class Found(NamedTuple):
    """What a search would answer after so many seconds and full-length runs."""

    seconds: float
    runs: float
    values: dict[str, float]


def options_of(task: sg.problems.Task) -> dict[str, Any]:
    sizes = {"steps": task.steps, "batch_size": task.batch_size}
    return sizes | {"record_every": task.steps // EPOCHS, "progress": False}


def judged(task: sg.problems.Task, rows: list[dict[str, float]], seeds: int = 8) -> np.ndarray:
    options = options_of(task) | {"record_every": task.steps, "keep_params": False}
    result = sg.sweep(task.problem, sg.points(SEARCH.factory, rows), seeds=seeds, **options)
    return result.scores(task.metric).values


def dense_best(task: sg.problems.Task) -> tuple[float, float]:
    """The best mean of 256 points, of which the best 16 get all the seeds, and its deviation."""
    space = sg.sample(sg.adamw, 256, learning_rate=sg.log_uniform(1e-4, 1), **SEARCH.ranges)
    rows = [points.at(row) for points in space.groups() for row in range(len(points.indices))]
    scores = judged(task, [rows[k] for k in judged(task, rows, 1)[:, 0].argsort()[:16]])
    best = scores[scores.mean(axis=1).argmin()]
    return best.mean(), best.std(ddof=1)


def ours(task: sg.problems.Task, runs: int, seed: int) -> Found:
    """The time until the search has ended. Its comparison is left out, as Optuna has none."""
    began, ended, rounds = time.perf_counter(), [], UntilSeparated.rounds
    UntilSeparated.rounds = lambda *args: ended.append(time.perf_counter()) or rounds(*args)
    try:
        options = options_of(task) | {"runs": runs, "seed": seed, "seeds": 1}
        tuned = sg.tune(task.problem, SEARCH, task.metric, **options)
    finally:
        UntilSeparated.rounds = rounds
    return Found(ended[0] - began, runs, tuned.chosen())


def hand_written(task: sg.problems.Task) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Jitted functions that start a trial, and take it through a sixteenth of its run."""
    problem, length = task.problem, task.steps // EPOCHS
    (held_out,) = problem.eval_data.values()
    evaluate = problem.evaluate or (lambda params, rows: {"loss": problem.loss(params, rows)})

    def optimizer(learning_rate: Any, **values: Any) -> optax.GradientTransformation:
        schedule = optax.warmup_cosine_decay_schedule(0, 1, task.steps // 20, length * EPOCHS)
        return optax.adamw(lambda step: learning_rate * schedule(step), **values)

    def start(key: jax.Array) -> Any:
        params = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), problem.init(key))
        return params, optimizer(1.0).init(params), key

    def epoch(carry: Any, values: dict[str, float]) -> Any:
        def step(state: Any, item: jax.Array) -> Any:
            if problem.rows:
                batch = jax.tree.map(lambda x: x[item], problem.data)
            else:
                batch = problem.data(item, 0, batch_size=task.batch_size)
            grads = jax.grad(problem.loss)(state[0], batch)
            updates, opt_state = optimizer(**values).update(grads, state[1], state[0])
            return (optax.apply_updates(state[0], updates), opt_state), None

        key, order = jax.random.split(carry[2])
        items = jax.random.split(order, length)
        if problem.rows:
            items = jnp.resize(
                jax.random.permutation(order, problem.rows), (length, task.batch_size)
            )
        # XLA's convolutions are slow inside a loop.
        state, _ = jax.lax.scan(step, carry[:2], items, unroll=convolves)
        return (*state, key), evaluate(state[0], held_out)["loss"]

    batch = problem.data if problem.rows else None
    convolves = "conv_general" in str(
        jax.make_jaxpr(problem.loss)(start(jax.random.key(0))[0], batch)
    )
    return jax.jit(start), jax.jit(epoch)


def theirs(functions: Any, pruner: str, seed: int, runs: int) -> list[Found]:
    """Each new best trial of a TPE study that spends some full-length runs."""
    start, epoch = functions
    found, spent, began = [], 0.0, time.perf_counter()
    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=PRUNERS[pruner](),
        study_name=str(seed),
    )
    lowest = np.inf
    while spent < runs:
        trial = study.ask()
        values = {name: trial.suggest_float(name, *ends, log=True) for name, ends in RANGES.items()}
        values["b1"] = 1 - values.pop("1 - b1")
        carry = start(jax.random.key(1000 + seed))
        for index in range(1, EPOCHS + 1):
            carry, loss = epoch(carry, values)
            spent += 1 / EPOCHS
            trial.report(loss := float(loss), index)
            if not np.isfinite(loss) or (index < EPOCHS and trial.should_prune()):
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, loss)
            if loss < lowest:
                lowest = loss
                found.append(Found(time.perf_counter() - began, spent, values))
    return [*found, Found(time.perf_counter() - began, np.inf, found[-1].values)]


def measure(task: sg.problems.Task, seeds: int, most: int) -> list[Any]:
    best, noise = dense_best(task)

    @functools.cache
    def regret(values: tuple[tuple[str, float], ...]) -> float:
        return (judged(task, [dict(values)]).mean() - best) / noise

    def wait(answers: Any) -> float:
        """The seconds until the first good answer."""
        return next((x.seconds for x in answers if regret(tuple(x.values.items())) <= 1), np.inf)

    def at_equal_runs(answers: list[Found]) -> float:
        last = [x for x in answers if x.runs <= EQUAL_RUNS][-1]
        return regret(tuple(last.values.items()))

    functions = hand_written(task)
    ours(task, BUDGETS[0], 0), theirs(functions, "median", 0, 1)  # These compile.
    tuned = functools.cache(functools.partial(ours, task))
    our_wait = statistics.median(wait(tuned(x, k) for x in BUDGETS) for k in range(seeds))
    our_regret = statistics.median(at_equal_runs([tuned(EQUAL_RUNS, k)]) for k in range(seeds))
    studies = {x: [theirs(functions, x, k, most) for k in range(seeds)] for x in PRUNERS}
    waits = {x: statistics.median(map(wait, own)) for x, own in studies.items()}
    regrets = [statistics.median(map(at_equal_runs, own)) for own in studies.values()]
    pruner = min(waits, key=waits.__getitem__)
    shown = f"{timing.show_time(waits[pruner])} ({pruner})"
    if np.isinf(waits[pruner]):  # Then the speed-up is a lower bound.
        waits[pruner] = min(
            statistics.median(x[-1].seconds for x in own) for own in studies.values()
        )
        shown = f"over {timing.show_time(waits[pruner])}"
    ratio = waits[pruner] / our_wait
    return [
        f"{best:.3g} ± {noise:.1g}",
        timing.show_time(our_wait),
        shown,
        ratio,
        our_regret,
        min(regrets),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="problems of the suite")
    parser.add_argument("--seeds", type=int, default=10, help="of the searches")
    parser.add_argument("--most", type=int, default=128, help="full-length runs of a study")
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", message=".*not bracketed")
    timing.print_machine()
    regrets = f"Regret of tune at {EQUAL_RUNS} runs", "Of TPE"
    timing.print_header("Problem", "Dense best", "tune", "Optuna", "Speed-up", *regrets)
    for name, task in sg.problems.suite(options.names or None).items():
        timing.print_row([name, *measure(task, options.seeds, options.most)])


if __name__ == "__main__":
    main()
