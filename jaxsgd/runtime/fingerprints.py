"""The empty table of a plan's runs, with the fingerprints by which a store knows them."""

import functools
import importlib.metadata
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxsgd.core.fingerprint import digest, label
from jaxsgd.runtime.planner import Group, Plan
from jaxsgd.storage.layout import to_plain
from jaxsgd.storage.requests import as_digest
from jaxsgd.storage.table import GroupRuns, RunTable


def new_run_table(plan: Plan) -> RunTable:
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
    groups = [
        GroupRuns(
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
    return RunTable(plan.seeds, groups)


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
