"""Join the runs of several sweeps, unless they are of different experiments."""

import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxsgd.spaces import Points
from jaxsgd.storage.arrays import pack, unpack
from jaxsgd.storage.index import StoredGroup, float_rows, index_of, matches
from jaxsgd.storage.requests import changes, numbered
from jaxsgd.storage.skeletons import Label, to_json
from jaxsgd.storage.table import GroupRuns, RunTable

_DATA = "the data", "the evaluation data", "bound values"
_REMEDY = 'To set them side by side as two problems, name them: merge({"a": first, "b": second}).'


class _Described(NamedTuple):
    """A group, with what a store would say of it and the key that it would have there."""

    runs: GroupRuns
    stored: StoredGroup
    key: str

    @property
    def where(self) -> str:
        static = self.stored.about["static"]
        return json.dumps([static.get(name) for name in sorted(self.runs.conditions)])

    @property
    def calls(self) -> dict[str, str]:
        return json.loads(self.stored.about["fingerprint"].get("calls", "{}"))


def merge(tables: Sequence[RunTable]) -> RunTable:
    """The first table's configurations keep their ids, and new ones get the next."""
    names = [set().union(*(x.conditions for x in table.groups)) for table in tables]
    if different := [x for x in names if x != names[0]]:
        raise ValueError(
            f"the results cannot be merged: one has the conditions {sorted(names[0])} and another "
            f"{sorted(different[0])}. Give each sweep the same ones, if need be with one value."
        )
    merged, *others = _with_same_values(tables)
    for table in others:
        merged = _join(merged, table)
    return merged


def as_problems(tables: Mapping[str, RunTable]) -> list[RunTable]:
    """The tables, with their names as the values of the condition `problem`."""

    def named(group_runs: GroupRuns, name: str) -> GroupRuns:
        if "problem" in group_runs.points.at(0):
            raise ValueError(f"{name!r} has named problems already. Merge it without a name.")
        points = group_runs.points._replace(static={"problem": name} | group_runs.points.static)
        return group_runs.copy(points=points, conditions=("problem", *group_runs.conditions))

    return [RunTable(x.seeds, [named(y, name) for y in x.groups]) for name, x in tables.items()]


def _with_same_values(tables: Sequence[RunTable]) -> list[RunTable]:
    """A store keeps only the name of a function. Let one object stand for it in all the tables."""

    def key(name: str, value: object) -> str:
        return json.dumps([name, to_json(value)])

    found = [
        (name, value)
        for table in tables
        for group_runs in table.groups
        for name, value in group_runs.points.static.items()
        if name in group_runs.conditions
    ]
    chosen = {key(*x): x[1] for x in sorted(found, key=lambda x: not isinstance(x[1], Label))}

    def renamed(group_runs: GroupRuns) -> GroupRuns:
        static = {n: chosen.get(key(n, x), x) for n, x in group_runs.points.static.items()}
        return group_runs.copy(points=group_runs.points._replace(static=static))

    return [RunTable(table.seeds, list(map(renamed, table.groups))) for table in tables]


def _described(table: RunTable) -> dict[str, _Described]:
    stored = index_of(table).groups
    return {
        key: _Described(x, stored[key], key) for key, x in zip(stored, table.groups, strict=True)
    }


def _join(first: RunTable, second: RunTable) -> RunTable:
    old, new = _described(first), _described(second)
    cells: dict[str, list[tuple[_Described, _Described]]] = {}
    for a, b in itertools.product(old.values(), new.values()):
        if a.where == b.where:  # Other conditions are never ranked together.
            cells.setdefault(a.where, []).append((a, b))
    for pairs in cells.values():
        for cause in filter(None, [*itertools.starmap(_conflict, pairs), _doubt(pairs)]):
            raise ValueError(f"the results cannot be merged: {cause}")
    seeds = np.append(first.seeds, second.seeds[~np.isin(second.seeds, first.seeds)])
    free = 1 + max(max(x.ids.max(), x.points.indices.max()) for x in first.groups)

    rows = {key: np.full(len(group_runs.ids), -1) for key, (group_runs, *_) in new.items()}
    for key in new.keys() & old.keys():
        there, here = matches(numbered(old[key].stored.configs), numbered(new[key].stored.configs))
        rows[key][here] = there
    added = np.sort(
        np.concatenate([new[key].runs.points.indices[x < 0] for key, x in rows.items()])
    )
    next_id = 1 + max(x.ids.max() for x in first.groups)

    groups = []
    for key in old | new:
        sources = []
        if key in old:
            sources.append((old[key].runs, np.arange(len(old[key].runs.ids)), first.seeds))
        places, ids = ([x.points.indices for x, *_ in sources], [x.ids for x, *_ in sources])
        if key in new:
            group_runs, is_added = new[key].runs, rows[key] < 0
            ranks = np.searchsorted(added, group_runs.points.indices[is_added])
            rows[key][is_added] = sum(map(len, ids)) + np.arange(len(ranks))
            sources.append((group_runs, rows[key], second.seeds))
            places, ids = [*places, free + ranks], [*ids, next_id + ranks]
        groups.append(_filled(sources, np.concatenate(places), np.concatenate(ids), seeds))
    return RunTable(seeds, groups)


def _filled(
    sources: list[tuple[GroupRuns, np.ndarray, np.ndarray]],
    places: np.ndarray,
    ids: np.ndarray,
    seeds: np.ndarray,
) -> GroupRuns:
    """A group with the runs of each source at the given rows. Of two, the longer run counts."""
    model = sources[0][0]
    floats = np.empty((len(ids), len(model.points.floats)))
    for source, rows, _ in sources:
        floats[rows] = float_rows(source)
    columns = dict(zip(sorted(model.points.floats), floats.T, strict=True))
    points = Points(places, model.points.static, {x: columns[x] for x in model.points.floats})
    joined = dataclasses.replace(model, points=points, seed_count=len(seeds), tiles={})
    joined.ids = ids
    for source, rows, own_seeds in sources:
        there = matches(seeds, own_seeds)[0]
        joined.pruned[rows] |= source.pruned
        for checkpoint in source.checkpoints(source.reached > joined.reached[np.ix_(rows, there)]):
            # By their names, since a store's leaves may be in another order than a model's.
            arrays = pack(source, checkpoint)
            joined.absorb(unpack(joined, arrays, rows[checkpoint.configs], there[checkpoint.seeds]))
    joined.pruned &= (joined.reached < joined.steps).any(axis=1)
    return joined


def _conflict(first: _Described, second: _Described) -> str | None:
    """Why two groups of one condition cannot be ranked together."""
    a, b = first.runs, second.runs
    then, now = (x.stored.about["fingerprint"] for x in (first, second))
    if then.keys() != now.keys():
        return f"they are from versions of jaxsgd that record in different ways. {_REMEDY}"
    lengths = [(x.steps, x.steps * (x.batch_size or 1)) for x in (a, b)]
    is_even = np.isclose(lengths[0][1], lengths[1][1], atol=max(x.batch_size or 0 for x in (a, b)))
    if a.steps != b.steps and (a.batch_size == b.batch_size or not is_even):
        return (
            f"the runs of one have {a.steps:,} steps and those of the other {b.steps:,}. Sweep "
            'both with the length as a condition, as in conditions={"steps": [1000]}.'
        )
    calls = first.calls, second.calls
    differing = [name for name in _DATA if then.get(name) != now.get(name)]
    differing += [x.split()[0] for x, known in calls[0].items() if calls[1].get(x, known) != known]
    if differing:
        return f"their problems differ in {' and '.join(dict.fromkeys(differing))}. {_REMEDY}"
    if lacking := a.metrics().keys() ^ b.metrics().keys():
        return (
            f"only one of them has the metric {min(lacking)}. Record the same in both, and call "
            "evaluate after merging."
        )
    if then.get("records") != now.get("records"):
        return "they were evaluated or averaged differently. Call evaluate and mean after merging."
    if first.key == second.key and (changed := changes(then, now)):
        return (
            f"both have a space named {a.space!r}, which differs in {'; '.join(changed)}. Give the "
            "spaces different names."
        )
    return None


def _doubt(pairs: list[tuple[_Described, _Described]]) -> str | None:
    """What cannot be checked in one condition, because no two groups have it in common."""
    shared = {name for a, b in pairs for name in a.calls.keys() & b.calls.keys()}
    if shared and not any(name.endswith("in training") for name in shared):
        return (
            "they call the loss in different ways, as with other batch sizes, so nothing shows "
            "that it is the same. Sweep one configuration in both, or vary that as a condition."
        )
    namesakes = {a.runs.space for a, b in pairs if a.runs.space == b.runs.space}
    for space in namesakes - {a.runs.space for a, b in pairs if a.key == b.key}:
        return (
            f"both have a space named {space!r}, with other hyperparameters, so nothing shows that "
            "it is one optimizer. Name the spaces differently, or sweep one configuration in both."
        )
    return None
