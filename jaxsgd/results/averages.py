"""Average the runs of a sweep over some of its conditions, as over the folds of a table."""

import dataclasses
from collections.abc import Collection

import numpy as np

from jaxsgd.core.fingerprint import digest
from jaxsgd.results.labels import ConfigTable
from jaxsgd.spaces import Points, combined
from jaxsgd.storage.layout import Layout
from jaxsgd.storage.skeletons import to_json
from jaxsgd.storage.table import GroupRuns


def averaged(table: ConfigTable, names: Collection[str]) -> list[GroupRuns]:
    """A configuration for each set of those that differ in `names` alone. It has the first's id."""

    def codes(name: str) -> np.ndarray:
        """A batch size that only follows from the rows of a fold sets nothing apart."""
        is_given = table.join(lambda x: np.full(len(x.ids), name in ("optimizer", *x.points.at(0))))
        return np.where(is_given, table.axes[name][1] + 1, 0)

    sets, values = (
        combined([codes(x) for x in table.axes if (x in names) == side], len(table.configs))
        for side in (False, True)
    )
    count = values.max() + 1
    if (np.bincount(sets * count + values, minlength=(sets.max() + 1) * count) != 1).any():
        raise ValueError(
            f"to average over {', '.join(names)}, every configuration must have each of its values "
            "once. Use sel to choose a part that does."
        )
    members = np.lexsort((values, sets)).reshape(-1, count)
    owners = table.join(lambda x: np.full(len(x.ids), table.groups.index(x)))[members]
    rows = table.join(lambda x: np.arange(len(x.ids)))[members]
    kinds = np.unique(owners, axis=0, return_inverse=True)[1].ravel()
    return [
        _mean([table.groups[k] for k in owners[kinds == kind][0]], rows[kinds == kind].T, names)
        for kind in np.unique(kinds)
    ]


def _mean(sources: list[GroupRuns], rows: np.ndarray, names: Collection[str]) -> GroupRuns:
    """The mean of the given rows of each source."""
    model, pairs = sources[0], list(zip(sources, rows, strict=True))
    shapes = [{x.path[0]: x.shape for x in source.record.leaves} for source in sources]
    shared = [x for x, shape in shapes[0].items() if all(y.get(x) == shape for y in shapes)]
    parts = [
        repr([to_json(source.conditions_at(own[0])[name]) for name in sorted(names)])
        + source.fingerprint().get("the data", "")
        for source, own in pairs
    ]
    places, static, floats = model.points.subset(rows[0])
    mean = dataclasses.replace(
        model,
        points=Points(
            places, *({n: x for n, x in d.items() if n not in names} for d in (static, floats))
        ),
        added=tuple(name for name in shared if any(name in x.added for x in sources)),
        conditions=tuple(name for name in model.conditions if name not in names),
        record=Layout.of({x: np.zeros(shapes[0][x], model.metrics()[x].dtype) for x in shared}),
        outcome=Layout.of(
            {"diverged": np.False_, "flops": np.float32(0), "stopped_at": None, "best": None}
        ),
        carry=Layout.of(None),
        fingerprint=model.derived(f"averaged over {digest(sorted(parts))[:12]}"),
    )
    mean.ids = model.ids[rows[0]]
    # Folds may differ by a few rows, and so in their steps. Records go by their share of the run.
    shares, total = model.records / model.steps, dict.fromkeys(shared, np.zeros(()))
    reached = np.full(mean.reached.shape, model.steps)
    for source, own in pairs:
        numbers = np.arange(len(source.records))
        nearest = np.interp(shares, source.records / source.steps, numbers).round().astype(int)
        with np.errstate(invalid="ignore", over="ignore"):
            total = {x: total[x] + source.metrics()[x][own][:, :, nearest] for x in shared}
        taken = np.searchsorted(source.records[nearest], source.reached[own], "right")
        reached = np.minimum(reached, np.append(-1, model.records)[taken])
        mean.pruned |= source.pruned[own]
        mean.ends()["diverged"][...] |= source.ends()["diverged"][own]
        mean.ends()["flops"][...] += source.flops()[own] / len(sources)
    mean.reached[...] = reached
    for name, records in mean.metrics().items():
        records[...] = total[name] / len(sources)
    return mean
