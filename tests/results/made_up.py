"""Results whose records are given instead of trained."""

import numpy as np

import jaxsgd as sg
from jaxsgd.spaces import crossed
from jaxsgd.storage.layout import Layout
from jaxsgd.storage.table import GroupRuns, RunTable
from jaxsgd.training.settings import Settings


def rates(count):
    return sg.grid(sg.sgd, learning_rate=np.geomspace(1e-3, 1, count))


def made_up(spaces=None, *, status=None, conditions=None, **metrics):
    """Each metric is an array over (config, seed) or (config, seed, record), ten steps apart.

    `spaces` maps names to spaces or to sizes. `status` maps an index into the runs to a status.
    The configurations go by space, then by condition.
    """
    metrics = {name: np.asarray(x, np.float32) for name, x in metrics.items()}
    metrics = {name: x if x.ndim == 3 else np.stack([x, x], -1) for name, x in metrics.items()}
    configs, seeds, records = next(iter(metrics.values())).shape
    metrics.setdefault("train_loss", np.zeros((configs, seeds, records), np.float32))
    statuses = np.full((configs, seeds), "ok", "U8")
    for runs, value in (status or {}).items():
        statuses[runs] = value
    unfinished = (statuses == "pruned").any(axis=1, keepdims=True) | (statuses == "pending")

    groups, offset = [], 0
    for name, space in (spaces or {"sgd": configs}).items():
        space = rates(space) if isinstance(space, int) else space
        space = crossed(space, conditions or {})
        for points in space.groups():
            rows = points.indices + offset
            group_runs = GroupRuns(
                space=name,
                points=points._replace(indices=rows),
                seed_count=seeds,
                settings=Settings(record_every=10),
                records=10 * np.arange(records),
                record=Layout.of(dict.fromkeys(metrics, np.float32(0))),
                outcome=Layout.of({"diverged": np.False_, "stopped_at": None}),
                carry=Layout.of(()),
                fingerprint=dict,
                conditions=tuple(conditions or ()),
            )
            for metric, values in group_runs.metrics().items():
                values[:] = metrics[metric][rows]
            group_runs.reached[:] = np.where(unfinished[rows], 0, group_runs.steps)
            group_runs.pruned[:] = (statuses[rows] == "pruned").any(axis=1)
            group_runs.ends()["diverged"][:] = statuses[rows] == "diverged"
            groups.append(group_runs)
        offset += len(space)
    return sg.Result(RunTable(np.arange(seeds), groups))
