"""The public verbs: train one model or many, tune, plan a sweep, and load or merge results."""

import contextlib
import os
import pathlib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
import optax

from jaxsgd.core.checks import as_count
from jaxsgd.core.tracing import Tracing
from jaxsgd.results import merging
from jaxsgd.results.result import Result
from jaxsgd.results.runs import run_of
from jaxsgd.results.scores import At, Criterion, as_at
from jaxsgd.results.tuned import Tuned
from jaxsgd.runtime.conditions import Study
from jaxsgd.runtime.driver import drive
from jaxsgd.runtime.fingerprints import new_run_table
from jaxsgd.runtime.groups import Request
from jaxsgd.runtime.observers import Callback, LastCheckpoint, Observer, Saver, progress_bar
from jaxsgd.runtime.planner import Plan, check_single, plan_run, plan_sweep, seed_list
from jaxsgd.runtime.pure import is_transformed, train_pure
from jaxsgd.runtime.starts import Start
from jaxsgd.runtime.strategies import AllAtOnce, ByRungs, Halving, Strategy
from jaxsgd.runtime.tuner import GLIMPSE
from jaxsgd.runtime.tuning import Tuning, UntilSeparated, as_searches, doubling
from jaxsgd.spaces import Factory, Search, Space
from jaxsgd.storage.files import SEARCH
from jaxsgd.storage.reader import read_store, stored_settings
from jaxsgd.storage.table import RunTable
from jaxsgd.storage.writer import open_store
from jaxsgd.training.family import Family, Problems, for_problem
from jaxsgd.training.metrics import direction
from jaxsgd.training.problem import Problem
from jaxsgd.training.run import OutOfData, Run, has_stopped
from jaxsgd.training.sampling import as_seed
from jaxsgd.training.settings import Settings

Folder = str | os.PathLike[str]
OnRecord = Callable[[dict[str, Any]], Any]
_FEWEST_RUNS, _MOST_RUNS = 16, 100_000


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a call, and this has the work so far.

    Attributes:
        run: From `train` or `resume`, the run up to where it was. `None` if it had not begun.
        result: From `sweep`, the result, in which the unfinished runs are pending.
    """

    def __init__(self, result: Result | None = None, run: Run | None = None) -> None:
        name = "result" if result else "run"
        super().__init__(f"interrupted; this exception's `{name}` has the work so far")
        self.result, self.run = result, run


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
    record_at: Iterable[float] | None = None,
    probes: Sequence[Callable[..., Any]] = (),
    store: Folder | None = None,
    callback: OnRecord | None = None,
    progress: bool | None = None,
    engine: str = "auto",
    **options: Any,
) -> Run:
    """Train one model. The function is pure: it works under `jit`, `vmap` and `grad`.

    Args:
        problem: What to optimize.
        optimizer: Any Optax transformation. Its `update` is offered the loss, the rows and a key.
        steps: The number of updates. Give this or `epochs`.
        epochs: Passes over the rows: `ceil(epochs * rows / batch_size)` steps.
        batch_size: Rows in each batch; `None` for all of them.
        sampling: `"reshuffle"` (a new order each epoch), `"replacement"` or `"fixed"` (in order).
            The rows form one stream, so a batch may span two epochs and none is short.
        seed: Decides the initial parameters, the order of the rows and the keys of the steps.
        record_every: Steps between records. By default about an epoch, with at most 1,000 records.
        record_at: In its place, the steps at which to take records, besides the first and the last.
        probes: Functions from `jaxsgd.probes`, or your own, to add to each record.
        store: A folder for checkpoints. The same call goes on where it was killed, and so does one
            with more steps.
        callback: Is given each record as a dict of Python numbers: `step` and the metrics.
        progress: Whether to show a bar. By default a long run does, on a terminal or in a notebook.
        engine: `"auto"`, `"xla"` or `"lanes"`.

    Keyword Args:
        microbatch_size: Compute each batch's gradient in parts of this many rows, to save memory.
        eval_batch_size: The rows to evaluate at once (1,024). Neither size changes the result.
        compute_dtype: Compute the loss in this type, from float32 parameters. `"float16"` also
            scales the loss.
        keep_best: A metric, or `(metric, "min" | "max")`, by which to keep `run.best`.
        stop: A `Stop` that ends the run at a target or on a plateau.
        sharding: A `NamedSharding` for the rows of each batch, to train data-parallel.

    Raises:
        Interrupted: On Ctrl-C. Its `run` is the run so far.

    >>> import jax.numpy as jnp
    >>> import jaxsgd as sg
    >>> problem = Problem(lambda key: 0.0, lambda p, x: jnp.mean((x - p) ** 2), [1.0, 2.0, 6.0])
    >>> run = train(problem, sg.sgd(0.25), steps=30)
    >>> round(float(run.params), 4), bool(run.diverged)
    (3.0, False)
    """
    options |= {"steps": steps, "epochs": epochs, "batch_size": batch_size, "sampling": sampling}
    options |= {"record_every": record_every, "record_at": record_at, "probes": probes}
    request = Request(problem, options, engine, is_single=True)
    check_single(request)
    return _train(request, optimizer, as_seed(seed), store, callback, progress)


def resume(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    run: Run,
    *,
    steps: int | None = None,
    epochs: float | None = None,
    store: Folder | None = None,
    callback: OnRecord | None = None,
    progress: bool | None = None,
    engine: str = "auto",
    **options: Any,
) -> Run:
    """Continue `run` for more `steps` or `epochs`, with its own seed.

    It sees the rows and keys that one longer run would, and its history includes the earlier one.
    The optimizer's schedule counts from the first step of the whole run, and is refused if it has
    ended. The other arguments are those of `train`.

    Args:
        run: From `train`, `resume`, `Result.run` or an `Interrupted`.
        **options: Options of `train` to change. A run that has stopped needs a `stop` again, or
            `stop=None`, and goes on from where it stopped.
    """
    start = Start.of(run, [0], options, is_branch=False)
    options |= {"steps": steps, "epochs": epochs}
    request = Request(problem, options, engine, start=start, is_single=True)
    check_single(request)
    sampler = run.settings.sampler
    if sampler and sampler.rows != problem.rows:
        raise ValueError(f"the run was on {sampler.rows} rows, and this is {problem}.")
    return _train(request, optimizer, as_seed(run.seed), store, callback, progress)


def sweep(
    problem: Problems,
    spaces: Space | Mapping[str, Space],
    *,
    seeds: int | Sequence[int],
    conditions: Mapping[str, Any] | None = None,
    start: Run | Result | None = None,
    store: Folder | None = None,
    callback: OnRecord | None = None,
    engine: str = "auto",
    progress: bool | None = None,
    halving: Halving | None = None,
    keep_params: bool = True,
    **options: Any,
) -> Result:
    """Train every configuration of the spaces with every seed.

    Each run equals `train` with the same seed and settings, up to rounding. A hyperparameter goes
    to each of the factory and the problem's functions that declares it, and `batch_size` also goes
    to the loop. A factory that declares `total_steps` is given the length of the run, one that
    declares `start_step` the step at which it branches off `start`, and one that declares `key`
    a random key for each seed.

    Args:
        problem: What to optimize: a `Problem`, a function of conditions that returns one, or a dict
            of named ones. Their names are the values of the condition `problem`.
        spaces: A space from `grid`, `sample` or `points`, or a dict of named ones.
        seeds: A count, or a list.
        conditions: Lists of values that are varied but never tuned. Every combination gets all the
            runs. A condition goes where a hyperparameter would, and to the function that makes the
            problem. It may be `steps`, `epochs`, `batch_size`, `sampling` or `compute_dtype`.
        start: A `Run` that every run branches from, or a `Result` of one configuration that has
            a run for each seed. `steps` or `epochs` are then further ones, and the other options
            are its own unless they are given.
        store: A folder for results and checkpoints. The same call goes on where it stopped, and so
            does one with more steps.
        callback: Is given each record of each run as a dict of Python numbers: `config`, `seed`,
            `step` and the metrics.
        engine: `"auto"`, `"xla"` or `"lanes"`.
        progress: Whether to show a bar. By default a long sweep does, on a terminal or in a
            notebook.
        halving: A `Halving` that prunes the configurations that fall behind.
        keep_params: Whether to keep each run's final parameters, and what it needs to go on.
        **options: The options of `train`: `steps` or `epochs`, `batch_size`, and so on. If
            `batch_size` is an axis, `steps` gives each configuration the same number of updates and
            `epochs` gives each the same number of examples. With named problems, an option may be a
            dict with a value for each.

    Raises:
        Interrupted: On Ctrl-C. Its `result` has the runs so far.

    >>> import jax.numpy as jnp
    >>> import jaxsgd as sg
    >>> problem = sg.Problem(init=lambda key: 1.0, loss=lambda x, batch: x**2 / 2)
    >>> result = sweep(problem, sg.grid(sg.sgd, learning_rate=[0.1, 0.5, 3.0]), seeds=1, steps=20)
    >>> result.status.values.ravel().tolist(), result.best("train_loss").hyperparams
    (['ok', 'ok', 'diverged'], {'learning_rate': 0.5})
    """
    request = Request(None, options, engine, _stored(store), keep_params)
    study = Study(problem, spaces, conditions, options)
    the_plan = plan_sweep(study, study.spaces, seeds, start, halving, request)
    run_table, strategy = new_run_table(the_plan), ByRungs(halving) if halving else AllAtOnce()
    _sweep(the_plan, run_table, strategy, store, callback, progress, "sweep")
    return Result(run_table)


def tune(
    problem: Problems,
    optimizers: Factory | Search | Mapping[str, Factory | Search],
    metric: str | Mapping[str, str] = "val_loss",
    *,
    runs: int = 64,
    seeds: int | Sequence[int] = 8,
    max_seeds: int | None = None,
    conditions: Mapping[str, Any] | None = None,
    seed: int = 0,
    mode: str | None = None,
    at: At = "last",
    store: Folder | None = None,
    callback: OnRecord | None = None,
    engine: str = "auto",
    progress: bool | None = None,
    keep_params: bool = True,
    **options: Any,
) -> Tuned:
    """Find each optimizer's best hyperparameters, and run them on new seeds for `compare`.

    `learning_rate` is searched with no range, unless `search` gives one. Other hyperparameters keep
    their defaults, unless `search` gives a range. The other arguments are those of `sweep`.

    Args:
        optimizers: A factory such as `jaxsgd.adam`, or a `search`, or a dict of named ones.
        metric, mode, at: What to tune on, as in `Result.compare`.
        runs: The budget of each optimizer in each condition, in full-length runs. At least 16.
        seeds: Those of the comparison, which are not part of the budget.
        max_seeds: Double the seeds, up to so many, until `compare(metric)` has a winner.
        seed: Decides the search, and the seeds that it uses.
        store: A folder. The same call goes on where it stopped.

    Raises:
        Interrupted: On Ctrl-C. Its `result` has the runs of the search or the comparison so far.

    >>> import jaxsgd as sg
    >>> problem = sg.Problem(init=lambda key: 1.0, loss=lambda x, batch: 1e6 * x**2 / 2)
    >>> 5e-7 < tune(problem, sg.sgd, "train_loss", steps=5).chosen()["learning_rate"] < 1.5e-6
    True
    """
    if as_count("runs", runs, _MOST_RUNS) < _FEWEST_RUNS:
        raise ValueError(f"runs must be at least {_FEWEST_RUNS} to find a rate, got {runs}.")
    all_seeds, counts = doubling(seed_list(seeds), max_seeds)

    def judge(where: dict[str, Any]) -> Criterion:
        name, own = for_problem(metric, where, "metric"), for_problem(mode, where, "mode")
        return Criterion(name, direction(name, own), as_at(at))

    inner = None if store is None else _folder(store) / SEARCH
    request = Request(None, options, engine, _stored(store), keep_params)
    if options.get("stop") is None and at == "last":  # Those count records, so they keep theirs.
        request = request._replace(fewest_records=round(1 / GLIMPSE))
    given = problem, as_searches(optimizers), conditions, judge, int(runs), int(as_seed(seed))
    tuning = Tuning(*given, request)
    _sweep(tuning.plan, tuning.run_table, tuning, inner, callback, progress, "tune")

    request = request._replace(grid=(counts[0], 1))
    the_plan = plan_sweep(tuning.study, tuning.chosen(), all_seeds, None, None, request)
    run_table = new_run_table(the_plan)
    comparing = UntilSeparated(run_table, counts, {"metric": metric, "mode": mode, "at": at})
    _sweep(the_plan, run_table, comparing, store, callback, progress, "compare")
    doubts = tuning.doubts() + comparing.doubts()
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=2)
    return Tuned(comparing.so_far(), Result(tuning.run_table), doubts)


def plan(
    problem: Problems,
    spaces: Space | Mapping[str, Space],
    *,
    seeds: int | Sequence[int],
    conditions: Mapping[str, Any] | None = None,
    start: Run | Result | None = None,
    store: Folder | None = None,
    callback: OnRecord | None = None,
    engine: str = "auto",
    progress: bool | None = None,
    halving: Halving | None = None,
    keep_params: bool = True,
    **options: Any,
) -> Plan:
    """Say what `sweep` would do with these arguments, and compile and run nothing.

    The plan is for the whole request, whatever `store` holds already.
    """
    request = Request(None, options, engine, _stored(store), keep_params)
    study = Study(problem, spaces, conditions, options)
    return plan_sweep(study, study.spaces, seeds, start, halving, request)


def load(store: Folder, *, like: Problems | None = None) -> Result:
    """Read a store, finished or not. It needs none of the code that made it, and runs none of it.

    Args:
        like: A problem whose `init` gives the model's own classes, for the parameters and the
            state to come back in. Without one they are dicts. For a sweep of several problems, give
            what `sweep` was given.
    """
    if not (like is None or isinstance(like, Problem | Mapping) or callable(like)):
        raise TypeError(f"like must be the jaxsgd.Problem of the store, got {type(like).__name__}.")
    return Result(read_store(_folder(store)), None if like is None else Family(like))


def merge(*results: Result | Mapping[str, Result]) -> Result:
    """Join the results of sweeps with other optimizers, values, conditions or seeds.

    Runs of one condition must be of the same problem and length. A run that is in several counts
    once, and one that is in none is pending. The first result's configurations keep their ids.

    Args:
        *results: Results, or one dict of named ones that are of different problems. The names
            become the values of the condition `problem`.
    """
    named = results[0] if len(results) == 1 and isinstance(results[0], Mapping) else None
    given = list(results if named is None else named.values())
    if not given or not all(isinstance(result, Result) for result in given):
        kinds = ", ".join(type(result).__name__ for result in given) or "nothing"
        raise TypeError(f"merge needs results from sweep or load, as in merge(a, b); got {kinds}.")
    tables = [result._run_table for result in given if isinstance(result, Result)]
    if named is not None:
        tables = merging.as_problems(dict(zip(map(str, named), tables, strict=True)))
    return Result(merging.merge(tables))


def _train(
    request: Request,
    optimizer: optax.GradientTransformation,
    seed: Any,
    store: Folder | None,
    callback: OnRecord | None,
    progress: bool | None,
) -> Run:
    """Train one run: as one traced program under a transformation, and else as a sweep of one."""
    if is_transformed():
        on_host = {"store": store, "callback": callback, "progress": progress or None}
        on_host['engine="lanes"'] = request.engine if request.engine == "lanes" else None
        for name in (name for name, given in on_host.items() if given is not None):
            raise TypeError(f"{name} works on the host, so not under jit, vmap or grad.")
        return train_pure(request, optimizer, seed)

    last = LastCheckpoint()
    observers = [last] if callback is None else [last, Callback(callback, None)]
    with Tracing() as tracing:
        the_plan = plan_run(request._replace(stored=_stored(store)), optimizer, seed, tracing)
        run_table = new_run_table(the_plan, may_be_stored=store is not None)
        error = _drive(the_plan, run_table, AllAtOnce(), observers, store, progress, "train")
    (group,), (group_runs,), first = the_plan.groups, run_table.groups, np.zeros(1, int)
    run = request.start.runs[0] if request.start else None
    if group_runs.reached.item() >= 0:
        run = run_of(group_runs, last.checkpoint or group_runs.checkpoint(first, first), seed)
    if sharding := group.settings.sharding:
        run = jax.device_put(run, sharding.update(spec=jax.P()))
    if error := error or (group.loader.error if group.loader else None):
        _raise(error, "run", run)
    assert run is not None
    if group.loader:  # The store may have had these steps, and an iterator must be past them.
        group.loader.skip_to(0 if has_stopped(run) else run.steps)
    if run.steps < group_runs.steps:
        raise OutOfData(run)
    return run


def _sweep(
    the_plan: Plan,
    run_table: RunTable,
    strategy: Strategy,
    store: Folder | None,
    callback: OnRecord | None,
    progress: bool | None,
    name: str,
) -> None:
    """Fill the table, or raise what cut that short with the result so far."""
    observers = [] if callback is None else [Callback(callback, the_plan.seeds)]
    if error := _drive(the_plan, run_table, strategy, observers, store, progress, name):
        has_begun = any((group_runs.reached >= 0).any() for group_runs in run_table.groups)
        has_result = has_begun or isinstance(error, KeyboardInterrupt)
        _raise(error, "result", Result(run_table) if has_result else None)
    for group, group_runs in zip(the_plan.groups, run_table.groups, strict=True):
        if not group.program.recipe.keep_params:
            group_runs.drop_carries()


def _drive(
    the_plan: Plan,
    run_table: RunTable,
    strategy: Strategy,
    observers: Sequence[Observer],
    store: Folder | None,
    progress: bool | None,
    name: str,
) -> BaseException | None:
    """Fill the table, and return the Ctrl-C or the error that cut that short, if any did."""
    processes = jax.process_count() if name != "train" else 1

    def steps_left() -> float:
        return sum(map(strategy.steps_left, run_table.groups)) / processes

    try:
        with contextlib.ExitStack() as stack:
            if store is not None:
                writer = stack.enter_context(open_store(_folder(store), run_table))
                if isinstance(strategy, Tuning):
                    strategy.on_growth = writer.take_in
                observers = [*observers, Saver(writer)]  # So a kill costs a callback no record.
            bar = stack.enter_context(progress_bar(progress, name, steps_left))
            drive(the_plan, run_table, strategy, [*observers, *bar])
    except (KeyboardInterrupt, Exception) as error:
        return error
    return None


def _raise(error: BaseException, name: str, work: Any) -> NoReturn:
    """Raise Ctrl-C, or an error of a store, a callback or a loader, with the work so far."""
    if isinstance(error, KeyboardInterrupt):
        raise Interrupted(**{name: work}) from None
    if work is not None and getattr(error, name, None) is None:
        vars(error)[name] = work
        error.add_note(f"This exception's `{name}` has the work so far.")
    raise error


def _stored(store: Folder | None) -> list[tuple[dict[str, Any], Settings]]:
    return [] if store is None else stored_settings(_folder(store))


def _folder(store: Folder) -> pathlib.Path:
    if not isinstance(store, str | os.PathLike):
        raise TypeError(f'store must be the path of a folder, such as "study"; got {store!r}.')
    return pathlib.Path(store).expanduser()
