"""The public verbs: train one model or many, plan a sweep, and load one."""

import contextlib
import os
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax

from jaxsgd.core.checks import as_count
from jaxsgd.results.result import Result
from jaxsgd.runtime.driver import run
from jaxsgd.runtime.fingerprints import new_run_table
from jaxsgd.runtime.halving import Halving
from jaxsgd.runtime.planner import Plan, make_plan
from jaxsgd.runtime.single import train_one
from jaxsgd.spaces import Space
from jaxsgd.storage.files import StoreError
from jaxsgd.storage.reader import read_store
from jaxsgd.storage.writer import open_store
from jaxsgd.training.optimizer import as_optimizer
from jaxsgd.training.problem import Problem
from jaxsgd.training.run import Run
from jaxsgd.training.sampling import as_seed
from jaxsgd.training.settings import count_steps, resolve


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a sweep. `result` holds what it had finished; the other runs are pending."""

    def __init__(self, result: Result) -> None:
        super().__init__(
            "the sweep was interrupted; this exception's `result` has what it finished"
        )
        self.result = result


def train(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    sampling: str = "reshuffle",
    seed: int | jax.Array = 0,
    record_every: int | None = None,
    probes: Sequence[Callable[..., Any]] = (),
    **options: Any,
) -> Run:
    """Train one model. The function is pure: it works under `jit`, `vmap` and `grad`.

    Args:
        problem: What to optimize.
        optimizer: Any Optax transformation. Its `update` is passed `value`, `grad` and `value_fn`.
        steps: The number of updates. Give this or `epochs`.
        epochs: Passes over the rows: `ceil(epochs * rows / batch_size)` steps.
        batch_size: Rows in each batch; `None` for all of them.
        sampling: `"reshuffle"` (a new order each epoch), `"replacement"` or `"fixed"` (in order).
            The rows form one stream, so a batch may span two epochs and none is short.
        seed: Decides the initial parameters, the order of the rows and the keys of the steps.
        record_every: Steps between records. By default about an epoch, with at most 1,000 records.
        probes: Functions from `jaxsgd.probes`, or your own, to add to each record.

    Keyword Args:
        microbatch_size: Compute each batch's gradient in parts of this many rows, to save memory.
        eval_batch_size: The rows to evaluate at once (1,024). Neither size changes the result.
        compute_dtype: Compute the loss in this type, from float32 parameters. `"float16"` also
            scales the loss.
        keep_best: A metric, or `(metric, "min" | "max")`, by which to keep `run.best`.
        stop: A `Stop` that ends the run at a target or on a plateau.
        sharding: A `NamedSharding` for the rows of each batch, to train data-parallel.

    >>> import jax.numpy as jnp
    >>> import jaxsgd as sg
    >>> problem = Problem(lambda key: 0.0, lambda p, x: jnp.mean((x - p) ** 2), [1.0, 2.0, 6.0])
    >>> run = train(problem, sg.sgd(0.25), steps=30)
    >>> round(float(run.params), 4), bool(run.diverged)
    (3.0, False)
    """
    settings, steps = resolve(
        problem,
        steps=steps,
        epochs=epochs,
        batch_size=batch_size,
        sampling=sampling,
        record_every=record_every,
        probes=probes,
        **options,
    )
    return train_one(problem, optimizer, settings, as_seed(seed), steps, None)


def resume(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    run: Run,
    *,
    steps: int | None = None,
    epochs: float | None = None,
) -> Run:
    """Continue `run` for more `steps` or `epochs`, with its own seed and options.

    It sees the rows and keys that one longer run would, and its history includes the earlier one.
    """
    sampler = run.settings.sampler
    if sampler and sampler.rows != problem.rows:
        raise ValueError(f"the run was on {sampler.rows} rows, and this is {problem}.")
    expected = jax.eval_shape(lambda: as_optimizer(optimizer).init(run.carry.params))
    if len({jax.tree.structure(tree) for tree in (expected, run.opt_state)}) > 1:
        raise ValueError("the run's state is another optimizer's. Resume it with the same kind.")
    more = count_steps(problem, run.settings.batch_size, steps, epochs)
    return train_one(
        problem, optimizer, run.settings, run.seed, as_count("steps", run.steps + more), run
    )


def sweep(
    problem: Problem,
    spaces: Space | Mapping[str, Space],
    *,
    seeds: int | Sequence[int],
    store: str | os.PathLike[str] | None = None,
    engine: str = "auto",
    progress: bool | None = None,
    halving: Halving | None = None,
    keep_params: bool = True,
    **options: Any,
) -> Result:
    """Train every configuration of the spaces with every seed.

    Each run equals `train` with the same seed and settings, up to rounding. A hyperparameter goes
    to each of the factory and the problem's functions that declares it, and `batch_size` also goes
    to the loop. A factory that declares `total_steps` is given the length of the run.

    Args:
        problem: What to optimize.
        spaces: A space from `grid`, `sample` or `points`, or a dict of named ones.
        seeds: A count, or a list.
        store: A folder for results and checkpoints. The same call goes on where it stopped.
        engine: `"auto"`, `"xla"` or `"lanes"`.
        progress: Whether to show a bar. By default a long sweep does, on a terminal or in a
            notebook.
        halving: A `Halving` that prunes the configurations that fall behind.
        keep_params: Whether to keep each run's final parameters and state.
        **options: The options of `train`: `steps` or `epochs`, `batch_size`, and so on. If
            `batch_size` is an axis, `steps` gives each configuration the same number of updates and
            `epochs` gives each the same number of examples.

    >>> import jax.numpy as jnp
    >>> import jaxsgd as sg
    >>> problem = sg.Problem(init=lambda key: 1.0, loss=lambda x, batch: x**2 / 2)
    >>> result = sweep(problem, sg.grid(sg.sgd, learning_rate=[0.1, 0.5, 3.0]), seeds=1, steps=20)
    >>> result.status.values.ravel().tolist(), result.best("train_loss").hyperparams
    (['ok', 'ok', 'diverged'], {'learning_rate': 0.5})
    """
    the_plan = make_plan(
        problem,
        spaces,
        seeds,
        options,
        engine=engine,
        halving=halving,
        keep_params=keep_params,
    )
    run_table = new_run_table(the_plan)
    try:
        with (
            contextlib.nullcontext()
            if store is None
            else open_store(_folder(store), run_table) as writer
        ):
            try:
                run(the_plan, run_table, writer, progress)
            except StoreError as error:
                error.result = Result(run_table)
                raise
    except KeyboardInterrupt:
        raise Interrupted(Result(run_table)) from None
    for group_runs in run_table.groups:
        group_runs.drop_carries()
    return Result(run_table)


def plan(
    problem: Problem,
    spaces: Space | Mapping[str, Space],
    *,
    seeds: int | Sequence[int],
    store: str | os.PathLike[str] | None = None,
    engine: str = "auto",
    progress: bool | None = None,
    halving: Halving | None = None,
    keep_params: bool = True,
    **options: Any,
) -> Plan:
    """Say what `sweep` would do with these arguments, and compile and run nothing.

    The plan is for the whole request, whatever `store` holds already.
    """
    return make_plan(
        problem, spaces, seeds, options, engine=engine, halving=halving, keep_params=keep_params
    )


def load(store: str | os.PathLike[str]) -> Result:
    """Read a store, finished or not. It needs none of the code that made it, and runs none."""
    return Result(read_store(_folder(store)))


def _folder(store: str | os.PathLike[str]) -> pathlib.Path:
    return pathlib.Path(store).expanduser()
