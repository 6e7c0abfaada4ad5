"""What a store says it holds: its manifest, and the points and seeds that go with it."""

import collections
import json
import pathlib
from typing import Any, NamedTuple

import numpy as np

from jaxsgd.core.fingerprint import digest
from jaxsgd.spaces import Points
from jaxsgd.storage import migrations
from jaxsgd.storage.files import MANIFEST, StoreError, new_name, reading, write_arrays, writing
from jaxsgd.storage.settings import settings_from_json, settings_to_json
from jaxsgd.storage.skeletons import from_json, layout_from_json, layout_to_json, to_json
from jaxsgd.storage.table import GroupRuns, RunTable

FORMAT = 2
_TREES = "record", "outcome", "carry"
_RESTORE = "Restore it from a copy; the files of runs beside it are untouched."


class Configs(NamedTuple):
    """A row for each configuration of a group. `order` is its place among those of all groups."""

    order: np.ndarray
    ids: np.ndarray
    floats: np.ndarray
    pruned: np.ndarray


class StoredGroup(NamedTuple):
    """One group: its description in the manifest, its records' steps and its configurations."""

    about: dict[str, Any]
    records: np.ndarray
    configs: Configs


class StoreIndex(NamedTuple):
    seeds: np.ndarray
    groups: dict[str, StoredGroup]


def index_of(run_table: RunTable) -> StoreIndex:
    """Describe a table. A group's key says which space and static values it is for."""
    groups = {}
    seen: collections.Counter[str] = collections.Counter()
    for group_runs in run_table.groups:
        about: dict[str, Any] = {
            "space": group_runs.space,
            "static": {name: to_json(x) for name, x in group_runs.points.static.items()},
            "floats": sorted(group_runs.points.floats),
        }
        identity = json.dumps(about, sort_keys=True)
        seen[identity] += 1  # Two lambdas have one label.
        about |= {
            "conditions": list(group_runs.conditions),
            "added": list(group_runs.added),
            "rounds": list(group_runs.rounds),
            "looks": group_runs.looks,
            "settings": settings_to_json(group_runs.settings),
            "start": group_runs.start,
            "lengths": [group_runs.steps],
            "fingerprint": group_runs.fingerprint(),
            "tiles": dict(group_runs.tiles),
            **{part: layout_to_json(getattr(group_runs, part)) for part in _TREES},
        }
        places, floats = group_runs.points.indices, float_rows(group_runs)
        configs = Configs(places, group_runs.ids, floats, group_runs.pruned)
        key = digest(identity, seen[identity])[:12]
        groups[key] = StoredGroup(about, group_runs.records, configs)
    return StoreIndex(run_table.seeds, groups)


def float_rows(group_runs: GroupRuns) -> np.ndarray:
    """The floats of each configuration, in the order of their names."""
    columns = [values for _, values in sorted(group_runs.points.floats.items())]
    return np.array(columns, float).reshape(len(columns), len(group_runs.pruned)).T


def run_table_of(index: StoreIndex) -> RunTable:
    """An empty table for all that an index lists."""
    groups = []
    for about, records, configs in index.groups.values():
        static = {name: from_json(value) for name, value in about["static"].items()}
        columns = dict(zip(about["floats"], configs.floats.T, strict=True))
        group_runs = GroupRuns(
            space=about["space"],
            points=Points(configs.order, static, columns),
            seed_count=len(index.seeds),
            settings=settings_from_json(about["settings"]),
            records=records,
            fingerprint=about["fingerprint"].copy,
            start=about["start"],
            conditions=tuple(about["conditions"]),
            added=tuple(about.get("added", ())),
            rounds=tuple(about.get("rounds", ())),
            looks=about.get("looks", 1),
            tiles=about["tiles"],
            **{part: layout_from_json(about[part]) for part in _TREES},
        )
        group_runs.ids, group_runs.pruned = configs.ids, configs.pruned
        groups.append(group_runs)
    return RunTable(index.seeds, groups)


def write_index(folder: pathlib.Path, index: StoreIndex) -> None:
    name = new_name("index")
    tables = {
        f"{key}/{field}": array
        for key, group in index.groups.items()
        for field, array in {"records": group.records, **group.configs._asdict()}.items()
    }
    write_arrays(folder / name, {"seeds": index.seeds, **tables})
    manifest = {
        "jaxsgd_store": FORMAT,
        "index": name,
        "groups": {key: group.about for key, group in index.groups.items()},
    }
    with writing(folder / MANIFEST) as file:
        file.write(json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=1).encode())
    for path in folder.glob("index-*.npz"):
        if path.name != name:
            path.unlink()


def read_manifest(folder: pathlib.Path) -> dict[str, Any]:
    with reading(folder / MANIFEST, _RESTORE) as file:
        manifest = json.load(file)
        if "jaxsgd_store" not in manifest:
            raise StoreError(f"{folder} is not a jaxsgd store. Give a new or an empty folder.")
        if manifest["jaxsgd_store"] > FORMAT:
            raise StoreError(
                f"{folder} has store format {manifest['jaxsgd_store']}, and this jaxsgd reads up "
                f"to format {FORMAT}. Upgrade jaxsgd."
            )
        if manifest.pop("checksum") != _checksum(manifest):
            raise ValueError("its checksum does not match")
    return manifest


def read_index(folder: pathlib.Path) -> StoreIndex:
    manifest = read_manifest(folder)
    with (
        reading(folder / pathlib.Path(manifest["index"]).name, _RESTORE) as file,
        np.load(file) as arrays,
    ):
        manifest, tables = migrations.upgrade(manifest, dict(arrays))
        groups = {
            key: StoredGroup(
                about,
                tables[f"{key}/records"],
                Configs(*(tables[f"{key}/{field}"] for field in Configs._fields)),
            )
            for key, about in manifest["groups"].items()
        }
        return StoreIndex(tables["seeds"], groups)


def matches(wanted: np.ndarray, given: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every pair of a row of `wanted` and an equal row of `given`, as two arrays of row numbers."""
    keys, probes = _as_keys(wanted), _as_keys(given)
    order = np.argsort(keys, kind="stable")
    first, last = (np.searchsorted(keys[order], probes, side) for side in ("left", "right"))
    counts = last - first
    if (counts == 1).all():
        return order[first], np.arange(len(given))
    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return order[np.repeat(first, counts) + within], np.repeat(np.arange(len(given)), counts)


def _as_keys(rows: np.ndarray) -> np.ndarray:
    """One sortable value for each row."""
    if rows.ndim == 1:
        return rows
    if rows.shape[1] <= 1:
        return rows.sum(axis=1)  # A group may have no floats at all.
    return np.ascontiguousarray(rows).view(f"V{8 * rows.shape[1]}")[:, 0]


def _checksum(manifest: dict[str, Any]) -> str:
    return digest(json.dumps(manifest, sort_keys=True))
