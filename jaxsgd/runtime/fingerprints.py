"""The empty table of a plan's runs, with the fingerprints by which a store knows them."""

import functools
import importlib.metadata
import json
from collections.abc import Callable
from typing import Any

import jax

from jaxsgd.core.cache import MODES
from jaxsgd.core.fingerprint import digest, label
from jaxsgd.core.traces import Handle
from jaxsgd.runtime.groups import Group
from jaxsgd.runtime.planner import Plan
from jaxsgd.storage.layout import to_plain
from jaxsgd.storage.requests import as_digest
from jaxsgd.storage.table import GroupRuns, RunTable


def new_run_table(plan: Plan, *, may_be_stored: bool = True) -> RunTable:
    known: dict[tuple[int, ...], tuple[str, list[Any]]] = {}

    def of_arrays(tree: Any) -> str:
        """Groups share their arrays, so each set of them is hashed once."""
        leaves = jax.tree.leaves(tree)
        if (key := tuple(map(id, leaves))) not in known:
            known[key] = as_digest(digest(to_plain(leaves))), leaves
        return known[key][0]

    # Closed-over arrays are hashed now, so that the result does not keep them alive. The data is
    # hashed only if a store asks.
    groups = []
    for group in plan.groups:
        own = _fingerprint(plan, group, of_arrays) if may_be_stored else {}
        table, _, bound, _, weights = group.problem.tree_flatten()[0]
        trees = {"the data": (table, weights), "the evaluation data": group.problem.eval_data}
        trees["bound values"] = bound
        groups.append(
            GroupRuns(
                space=group.space,
                points=group.points,
                seed_count=len(plan.seeds),
                settings=group.settings,
                records=group.records,
                record=group.program.record,
                outcome=group.program.outcome,
                carry=group.program.carry,
                fingerprint=functools.partial(_with_data, own, trees, of_arrays),
                start=group.first,
                conditions=group.conditions,
            )
        )
    known.clear()
    return RunTable(plan.seeds, groups)


def _with_data(
    own: dict[str, str], trees: dict[str, Any], of_arrays: Callable[[Any], str]
) -> dict[str, str]:
    return {"versions": _versions(), **{n: of_arrays(tree) for n, tree in trees.items()}, **own}


@functools.cache
def _versions() -> str:
    return ", ".join(f"{x} {importlib.metadata.version(x)}" for x in ("jaxsgd", "jax", "optax"))


def _fingerprint(plan: Plan, group: Group, of_arrays: Callable[[Any], str]) -> dict[str, str]:
    """All that a group's results depend on, apart from its data, floats, seeds and length."""
    settings: dict[str, Any] = dict(vars(group.settings))
    sampler, scope = settings.pop("sampler"), group.bound.scope
    settings |= {
        "sampling": sampler and sampler.mode,
        "probes": list(map(label, settings["probes"])),
        "keep_params": group.program.recipe.keep_params,
        **{mode.name: mode.value for mode in MODES},
    }
    parts = {}
    for name, (text, constants) in group.program.digests.items():
        arrays = [of_arrays(scope.arrays[x]) for x in constants if x in scope.arrays]
        numbers = [scope.numbers[x] for x in constants if x in scope.numbers]
        parts[name] = as_digest(digest(text, arrays, [x for x in numbers if not x.ndim]))
    trunks = {}
    if start := group.start:  # A digest for each seed, so that a branch can be given more of them.
        trunks = {str(seed): of_arrays(start.leaves(k)) for k, seed in enumerate(plan.seeds)}
    within = f" within {', '.join(group.conditions)}" * bool(plan.halving and group.conditions)
    parts |= {"halving": repr(plan.halving) + within, "start": json.dumps(trunks)}
    parts |= {"records": "taken in training", "calls": json.dumps(_calls(group, of_arrays))}
    return {name: repr(value) for name, value in settings.items()} | parts


def _calls(group: Group, of_arrays: Callable[[Any], str]) -> dict[str, str]:
    """A digest for each way in which a function of the problem was called.

    No optimizer has a part in them, so `merge` can tell whether two sweeps share their problem.
    """
    scope, found = group.bound.scope, dict[str, str]()
    for call, (role, parameters, arguments, body) in group.program.calls.items():
        values = [x for x in call.signature.handles if type(x) is Handle and x.name != f"<{role}>"]
        given = [label(scope.tracing.objects[x.name]) for x in values]
        arrays = [of_arrays(scope.arrays[x]) for x in scope.calls[call][1:] if x in scope.arrays]
        key = digest(arguments, given)[:12] + " in training" * call.differentiated
        found |= {role: parameters[:12], f"{role} {key}": digest(body, arrays)[:12]}
    return found
