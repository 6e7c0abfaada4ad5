"""One run of a table, as a `Run`."""

from typing import Any

import jax
import numpy as np

from jaxsgd.core.fingerprint import label
from jaxsgd.core.trees import PyTree
from jaxsgd.storage.layout import Layout, in_classes
from jaxsgd.storage.skeletons import Label
from jaxsgd.storage.table import Checkpoint, GroupRuns
from jaxsgd.training.family import Family
from jaxsgd.training.monitors import Best
from jaxsgd.training.problem import Problem, declared, with_batch_size
from jaxsgd.training.run import Run
from jaxsgd.training.step import Carry


def run_of(group_runs: GroupRuns, checkpoint: Checkpoint, seed: int) -> Run:
    """The run of a checkpoint that holds just one."""
    records = group_runs.records[: group_runs.taken(checkpoint.step)]
    steps = np.array([*records.tolist(), checkpoint.step], np.int32)[
        : checkpoint.history[0].shape[1]
    ]
    history = [
        # A table holds whole numbers as floats, since NaN marks a record that was not taken.
        values[0] if np.isnan(values).any() else values[0].astype(leaf.dtype, copy=False)
        for values, leaf in zip(checkpoint.history, group_runs.record.leaves, strict=True)
    ]
    carry = _one(group_runs.carry, checkpoint.carry) if checkpoint.carry else None
    if isinstance(carry, dict):  # A store has no classes.
        carry = Carry._make(map(carry.get, Carry._fields))
    end = _one(group_runs.outcome, checkpoint.outcome)
    steps, seeds, *history = to_jax([steps, np.uint32(seed), *history])
    best = end.get("best")
    return Run(
        params=end.get("params"),
        state=end.get("state"),
        diverged=end["diverged"],
        history={"step": steps, **group_runs.record.build(history)},
        best=best and Best(*map(best.get, Best._fields)),
        stopped_at=end["stopped_at"],
        seed=seeds,
        flops=end["flops"] if "flops" in end else jax.device_put(np.float32(0)),
        carry=carry,
        settings=group_runs.settings,
        steps=checkpoint.step,
        swept=tuple(group_runs.points.at(checkpoint.configs[0]).items()),
    )


def problem_in(family: Family, group_runs: GroupRuns, row: int) -> Problem:
    """The problem of a configuration's condition."""
    where = group_runs.conditions_at(row)
    for name in (name for name in family.takes(where) if isinstance(where[name], Label)):
        raise ValueError(
            f"these runs had {name}={where[name]}, of which a store keeps only the name, so their "
            f"problem cannot be made from it. Take them with sel({name}={str(where[name])!r}), and "
            "pass the problem itself."
        )
    return family.at(where)


def problem_of(like: Problem, group_runs: GroupRuns, row: int, roles: list[str]) -> Problem:
    """The problem with the values that some of its functions were given in a configuration."""
    values = group_runs.points.at(row)
    values = {x: values[x] for role in roles for x in declared(like, role) if x in values}
    for name, stored in values.items():
        if isinstance(stored, Label):
            if name not in like.hyperparams or label(like.hyperparams[name]) != stored:
                raise ValueError(
                    f"this run had {name}={stored}, of which a store keeps only the name. Select "
                    f"its runs, and pass problem.bind({name}={stored})."
                )
            values[name] = like.hyperparams[name]
    return with_batch_size(like, group_runs.batch_size).bind(**values)


def model_in_classes(
    problem: Problem, model: dict[str, Any], stacked: int = 0
) -> dict[str, PyTree]:
    """Stored `params` and `state` in the structure that the problem's `init` gives them."""
    templates = jax.eval_shape(lambda: problem.initialize(jax.random.key(0)))
    parts = zip(("params", "state"), templates, strict=True)
    return {name: in_classes(model[name], template, name, stacked) for name, template in parts}


def to_jax(arrays: list[Any]) -> list[Any]:
    """Copies on the device, unless JAX would round them: float64 that is loaded with x64 off."""
    copies = [np.array(x) if np.asarray(x).flags.writeable else x for x in arrays]
    fits = [jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype for x in copies]
    placed = iter(jax.device_put([x for x, ok in zip(copies, fits, strict=True) if ok]))
    return [next(placed) if ok else x for x, ok in zip(copies, fits, strict=True)]


def _one(layout: Layout, arrays: list[np.ndarray]) -> Any:
    leaves = zip(arrays, layout.leaves, strict=True)
    return layout.build(to_jax([array.reshape(leaf.shape) for array, leaf in leaves]))
