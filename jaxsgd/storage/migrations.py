"""Bring the manifest and the index of an older store up to the current format, in memory.

The store itself is never rewritten, and its files of runs are read as they are.
"""

from typing import Any

import numpy as np

from jaxsgd.training.timeline import record_steps

Manifest = dict[str, Any]
Tables = dict[str, np.ndarray]


def upgrade(manifest: Manifest, tables: Tables) -> tuple[Manifest, Tables]:
    return _from_format_1(manifest, tables) if manifest["jaxsgd_store"] == 1 else (manifest, tables)


def _from_format_1(manifest: Manifest, tables: Tables) -> tuple[Manifest, Tables]:
    """Format 1 knew a configuration by its place, and kept no carry of a finished run."""
    groups = {}
    for key, about in manifest["groups"].items():
        steps, every = about["steps"], about["record_every"]
        kept = "space", "static", "floats", "fingerprint", "record", "outcome"
        groups[key] = {name: about[name] for name in kept} | {
            "conditions": [],
            "settings": {"record_every": every, "batch_size": about["batch_size"]},
            "start": 0,
            "lengths": [steps],
            "tiles": {},
            "carry": None,
        }
        tables[f"{key}/ids"] = tables[f"{key}/order"]
        tables[f"{key}/records"] = record_steps(0, steps, every)
    return {"jaxsgd_store": 2, "index": manifest["index"], "groups": groups}, tables
