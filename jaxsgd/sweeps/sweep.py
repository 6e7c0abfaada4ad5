"""Train many models: the public entry to sweeps."""

import contextlib
import functools
import importlib.metadata
import os
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxsgd.core.fingerprint import digest, label
from jaxsgd.sweeps.halving import Halving
from jaxsgd.sweeps.layout import to_plain
from jaxsgd.sweeps.ledger import Book, Ledger
from jaxsgd.sweeps.planner import Group, Plan, make_plan
from jaxsgd.sweeps.result import Result
from jaxsgd.sweeps.runner import run
from jaxsgd.sweeps.spaces import Space
from jaxsgd.sweeps.store.files import StoreError
from jaxsgd.sweeps.store.reader import read_store
from jaxsgd.sweeps.store.requests import as_digest
from jaxsgd.sweeps.store.writer import open_store
from jaxsgd.training.problem import Problem


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a sweep. `result` holds what it had finished; the other runs are pending."""

    def __init__(self, result: Result) -> None:
        super().__init__(
            "the sweep was interrupted; this exception's `result` has what it finished"
        )
        self.result = result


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
    ledger = _new_ledger(the_plan)
    try:
        with (
            contextlib.nullcontext()
            if store is None
            else open_store(_folder(store), ledger) as writer
        ):
            try:
                run(the_plan, ledger, writer, progress)
            except StoreError as error:
                error.result = Result(ledger)
                raise
    except KeyboardInterrupt:
        raise Interrupted(Result(ledger)) from None
    for book in ledger.books:
        book.drop_carries()
    return Result(ledger)


def plan(
    problem: Problem,
    spaces: Space | Mapping[str, Space],
    *,
    seeds: int | Sequence[int],
    engine: str = "auto",
    halving: Halving | None = None,
    keep_params: bool = True,
    **options: Any,
) -> Plan:
    """Say what `sweep` would do with these arguments, and compile and run nothing."""
    return make_plan(
        problem, spaces, seeds, options, engine=engine, halving=halving, keep_params=keep_params
    )


def load(store: str | os.PathLike[str]) -> Result:
    """Read a store, finished or not. It needs none of the code that made it, and runs none."""
    return Result(read_store(_folder(store)))


def _folder(store: str | os.PathLike[str]) -> pathlib.Path:
    return pathlib.Path(store).expanduser()


def _new_ledger(plan: Plan) -> Ledger:
    problem, halving = plan.problem, repr(plan.halving)
    table, _, bound, _ = problem.tree_flatten()[0]
    trees = {"the data": table, "the evaluation data": problem.eval_data, "bound values": bound}

    @functools.cache
    def common() -> dict[str, str]:
        libraries = ("jaxsgd", "jax", "optax")
        return {
            "versions": ", ".join(f"{x} {importlib.metadata.version(x)}" for x in libraries),
            "halving": halving,
            **{name: as_digest(digest(to_plain(tree))) for name, tree in trees.items()},
        }

    # Closed-over arrays are hashed now, so that the result does not keep them alive.
    arrays = {id(x): x for group in plan.groups for x in group.scope.arrays.values()}
    contents = {key: digest(array) for key, array in arrays.items()}
    books = [
        Book(
            space=group.space,
            points=group.points,
            seed_count=len(plan.seeds),
            batch_size=group.program.recipe.settings.batch_size,
            records=group.program.records,
            record=group.program.record,
            outcome=group.program.outcome,
            carry=group.program.carry,
            fingerprint=functools.partial(_joined, common, _fingerprint(group, contents)),
        )
        for group in plan.groups
    ]
    return Ledger(plan.seeds, books)


def _joined(common: Callable[[], dict[str, str]], own: dict[str, str]) -> dict[str, str]:
    return common() | own


def _fingerprint(group: Group, contents: Mapping[int, str]) -> dict[str, str]:
    """All that the results of a group depend on, apart from its floats and seeds."""
    recipe = group.program.recipe
    settings: dict[str, Any] = vars(group.settings) | {
        "steps": recipe.steps,
        "keep_params": recipe.keep_params,
    }
    sampler = settings.pop("sampler")
    settings |= {
        "sampling": sampler and sampler.mode,
        "probes": list(map(label, settings["probes"])),
        "jax_enable_x64": jax.enable_x64.value,
    }
    parts = {
        name: as_digest(digest(text, [contents[id(group.scope.arrays[x])] for x in arrays]))
        for name, (text, arrays) in group.program.digests.items()
    }
    return {name: repr(value) for name, value in settings.items()} | parts
