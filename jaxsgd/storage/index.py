"""What a store says it holds: its manifest, and the points and seeds that go with it."""

import collections
import json
import pathlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsgd.core.fingerprint import digest, label
from jaxsgd.spaces import Points
from jaxsgd.storage.files import MANIFEST, StoreError, new_name, reading, write_arrays, writing
from jaxsgd.storage.layout import Layout, Leaf
from jaxsgd.storage.table import GroupRuns, RunTable
from jaxsgd.training.timeline import record_steps

FORMAT = 1
_RESTORE = "Restore it from a copy; the files of runs beside it are untouched."


class Entry(NamedTuple):
    """One group: its description in the manifest, and a row for each of its configurations."""

    about: dict[str, Any]
    order: np.ndarray
    floats: np.ndarray
    pruned: np.ndarray


class Index(NamedTuple):
    seeds: np.ndarray
    entries: dict[str, Entry]
    tiles: dict[str, list[int]]


def index_of(run_table: RunTable) -> Index:
    """Describe a table. A group's key says which space and static values it is for."""
    entries = {}
    seen: collections.Counter[str] = collections.Counter()
    for group_runs in run_table.groups:
        static = {name: _to_json(value) for name, value in group_runs.points.static.items()}
        names = sorted(group_runs.points.floats)
        identity = json.dumps([group_runs.space, static, names], sort_keys=True)
        seen[identity] += 1  # Two lambdas have one label.
        about = {
            "space": group_runs.space,
            "static": static,
            "floats": names,
            "batch_size": group_runs.batch_size,
            "steps": group_runs.steps,
            "record_every": int(group_runs.records[1]),
            "fingerprint": group_runs.fingerprint(),
            "record": _skeleton(group_runs.record.structure, group_runs.record.leaves),
            "outcome": _skeleton(group_runs.outcome.structure, group_runs.outcome.leaves),
        }
        entry = Entry(about, group_runs.points.indices, float_rows(group_runs), group_runs.pruned)
        entries[digest(identity, seen[identity])[:12]] = entry
    return Index(run_table.seeds, entries, {})


def float_rows(group_runs: GroupRuns) -> np.ndarray:
    """The floats of each configuration, in the order of their names."""
    columns = [values for _, values in sorted(group_runs.points.floats.items())]
    return np.array(columns, float).reshape(len(columns), len(group_runs.pruned)).T


def run_table_of(index: Index) -> RunTable:
    """An empty table for all that an index lists."""
    groups = []
    for about, order, floats, pruned in index.entries.values():
        static = {name: _from_json(value) for name, value in about["static"].items()}
        columns = dict(zip(about["floats"], floats.T, strict=True))
        group_runs = GroupRuns(
            space=about["space"],
            points=Points(order, static, columns),
            seed_count=len(index.seeds),
            batch_size=about["batch_size"],
            records=record_steps(0, about["steps"], about["record_every"]),
            record=_layout(about["record"]),
            outcome=_layout(about["outcome"]),
            carry=Layout.of(None),
            fingerprint=about["fingerprint"].copy,
        )
        group_runs.pruned = pruned
        groups.append(group_runs)
    return RunTable(index.seeds, groups)


def write_index(folder: pathlib.Path, index: Index) -> None:
    name = new_name("index")
    tables = {
        f"{key}/{field}": getattr(entry, field)
        for key, entry in index.entries.items()
        for field in Entry._fields[1:]
    }
    write_arrays(folder / name, {"seeds": index.seeds, **tables})
    manifest = {
        "jaxsgd_store": FORMAT,
        "index": name,
        "groups": {key: entry.about for key, entry in index.entries.items()},
        "tiles": index.tiles,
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


def read_index(folder: pathlib.Path) -> Index:
    manifest = read_manifest(folder)
    with (
        reading(folder / pathlib.Path(manifest["index"]).name, _RESTORE) as file,
        np.load(file) as tables,
    ):
        entries = {
            key: Entry(about, *(tables[f"{key}/{field}"] for field in Entry._fields[1:]))
            for key, about in manifest["groups"].items()
        }
        return Index(tables["seeds"], entries, manifest["tiles"])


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


def _to_json(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(_to_json, value))
    return value if isinstance(value, int | float | str | None) else label(value)


def _from_json(value: Any) -> Any:
    return tuple(map(_from_json, value)) if isinstance(value, list) else value


def _skeleton(structure: Any, leaves: Sequence[Leaf], depth: int = 0) -> Any:
    """A tree in JSON. A class of the user's becomes a dict, so that reading needs no code."""
    if not leaves:
        kind = (structure.node_data() or [None])[0]
        return {kind.__name__: []} if kind in (dict, list, tuple) else None
    if structure.node_data() is None:
        (leaf,) = leaves
        return {"array": [leaf.name, leaf.shape, leaf.dtype.name, leaf.key_type]}
    (kind, keys), children, start = structure.node_data(), [], 0
    for place, child in enumerate(structure.children()):
        own = leaves[start : (start := start + child.num_leaves)]
        name = keys[place] if kind is dict else own and own[0].path[depth]
        children.append([_to_json(name), _skeleton(child, own, depth + 1)])
    if kind in (list, tuple):
        return {kind.__name__: [child for _, child in children]}
    return {"dict": [pair for pair in children if pair[0] != []]}


def _layout(skeleton: Any) -> Layout:
    def build(node: Any, *path: Any) -> Any:
        match node:
            case {"array": [name, shape, dtype, key_type]}:
                return Leaf(name, path, tuple(shape), jnp.dtype(dtype), key_type)
            case {"dict": pairs}:
                return {_from_json(key): build(child, *path, key) for key, child in pairs}
            case {"list": children}:
                return [build(child, *path, place) for place, child in enumerate(children)]
            case {"tuple": children}:
                return tuple(build({"list": children}, *path))
        return None

    leaves, structure = jax.tree.flatten(build(skeleton), lambda node: isinstance(node, Leaf))
    return Layout(structure, tuple(leaves))
