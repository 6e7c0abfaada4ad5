"""Compare a request with what a store holds, and join the two."""

import json
import pathlib
from typing import Any

import numpy as np

from jaxsgd.storage.files import StoreError
from jaxsgd.storage.index import Configs, StoredGroup, StoreIndex, matches
from jaxsgd.storage.skeletons import from_json

_DIGEST = "sha256:"
_OTHER_START = (
    "the run that it starts from (to take the stored runs further, make the call that stored them "
    "again, with more steps)"
)
_REMEDY = "Undo the change, or give another folder; jaxsgd.load still reads this one."


def as_digest(text: str) -> str:
    """Mark a fingerprint's value as one that means nothing to people."""
    return _DIGEST + text


def require_fresh(folder: pathlib.Path, stored: StoreIndex, request: StoreIndex) -> None:
    """Refuse a request whose results could not stand beside the stored ones."""
    kinds = {
        frozenset(x.about["fingerprint"]) for i in (stored, request) for x in i.groups.values()
    }
    if len(kinds) > 1:
        raise StoreError(
            f"the store {folder} is from another version of jaxsgd, which took its records in "
            "another way. Give the new runs another folder; jaxsgd.load still reads this one."
        )
    both = [key for key in request.groups if key in stored.groups]
    for key in both:
        then, now = (index.groups[key].about for index in (stored, request))
        changed = changes(then["fingerprint"], now["fingerprint"])
        (steps,), longest = now["lengths"], max(then["lengths"])
        if steps not in then["lengths"] and (reason := _why_not(now, longest, changed)):
            changed = [f"steps was {longest} and is {steps}, {reason}"]
        if changed:
            whose = "" if now["space"] == "optimizer" else f" for {now['space']!r}"
            raise StoreError(
                f"the store {folder} holds another experiment. What differs{whose}: "
                f"{'; '.join(changed)}. {_REMEDY}"
            )
    # A stored group that is asked for again vouches for the code behind the new ones.
    vouched = {request.groups[key].about["space"] for key in both}
    for group in request.groups.values():
        space = group.about["space"]
        namesakes = [old for old in stored.groups.values() if old.about["space"] == space]
        if space not in vouched and (namesakes or not both):
            old = (namesakes or list(stored.groups.values()))[0]
            raise StoreError(
                f"the store {folder} holds another experiment. It has {_describe(old)}, and the "
                f"call asks for {_describe(group)} in its place. Give another folder, or ask "
                "for both in one sweep."
            )


def stored_ids(stored: StoreIndex, request: StoreIndex) -> dict[str, np.ndarray]:
    """The id of each configuration: the one that it has in the store, or else the next free one."""
    ids = {key: np.full(len(group.configs.ids), -1) for key, group in request.groups.items()}
    for key in ids.keys() & stored.groups.keys():
        old, new = stored.groups[key].configs, request.groups[key].configs
        there, here = matches(numbered(old), numbered(new))
        ids[key][here] = old.ids[there]
    free = 1 + max(group.configs.ids.max() for group in stored.groups.values())
    places = {key: request.groups[key].configs.order[own < 0] for key, own in ids.items()}
    ranks = np.sort(np.concatenate(list(places.values())))
    for key, own in ids.items():
        own[own < 0] = free + np.searchsorted(ranks, places[key])
    return ids


def merge(stored: StoreIndex, request: StoreIndex) -> StoreIndex:
    """The request's configurations and seeds, followed by the other stored ones."""
    groups = dict(request.groups)
    offset = 1 + max(group.configs.order.max() for group in groups.values())
    for key, old in stored.groups.items():
        new = groups.get(key)
        other = ~np.isin(old.configs.ids, new.configs.ids if new else [])
        extra = Configs(*(column[other] for column in old.configs))
        extra = extra._replace(order=offset + extra.order)
        if new is None:
            groups[key] = old._replace(configs=extra)
            continue
        lengths = sorted({*old.about["lengths"], *new.about["lengths"]})
        conditions = list(dict.fromkeys([*new.about["conditions"], *old.about["conditions"]]))
        then, now = (group.about["fingerprint"] for group in (old, new))
        fingerprint = then | {
            "start": json.dumps(json.loads(then["start"]) | json.loads(now["start"]))
        }
        groups[key] = StoredGroup(
            old.about
            | {"lengths": lengths, "fingerprint": fingerprint}
            | {"tiles": new.about["tiles"], "conditions": conditions}
            | {"rounds": max(old.about.get("rounds", []), new.about["rounds"], key=len)}
            | {"looks": max(old.about.get("looks", 1), new.about["looks"])},
            max(old.records, new.records, key=lambda records: records[-1]),
            Configs(*map(np.concatenate, zip(new.configs, extra, strict=True))),
        )
    ranks = np.sort(np.concatenate([group.configs.order for group in groups.values()]))
    for key, (about, records, configs) in groups.items():
        order = np.searchsorted(ranks, configs.order) if stored.groups else configs.order
        groups[key] = StoredGroup(about, records, configs._replace(order=order))
    seeds = np.append(request.seeds, stored.seeds[~np.isin(stored.seeds, request.seeds)])
    return StoreIndex(seeds, groups)


def numbered(configs: Configs) -> np.ndarray:
    """The floats, and a column that numbers the copies of a repeated point by their ids."""
    order = np.lexsort((configs.ids, *configs.floats.T))
    rows, places = configs.floats[order], np.arange(len(order))
    is_new = np.append(True, (rows[1:] != rows[:-1]).any(axis=1))
    copies = np.empty(len(order))
    copies[order] = places - np.maximum.accumulate(np.where(is_new, places, 0))
    return np.column_stack([configs.floats, copies])


def _why_not(now: dict[str, Any], longest: int, changed: list[str]) -> str | None:
    """Why stored runs cannot be taken to another length, unless `changed` says more."""
    fingerprint = now["fingerprint"]
    if changed:
        return (
            "and the optimizer has changed with it. Runs cannot go on under a schedule that "
            "depends on their length; branch from them with start= or jaxsgd.resume"
            if changed == ["optimizer"]
            else None
        )
    if now["lengths"][0] < longest:
        return "and the store has not kept the runs as they were then"
    if fingerprint["halving"] != "None":
        return "which moves the rungs of halving"
    if fingerprint["keep_params"] == "False":
        return "and with keep_params=False there is nothing to go on from"
    return None


def changes(then: dict[str, str], now: dict[str, str]) -> list[str]:
    """What differs between two fingerprints, in words."""
    old, new = (json.loads(fingerprint["start"]) for fingerprint in (then, now))
    shared = old.keys() & new.keys()
    if any(old[seed] != new[seed] for seed in shared) or ((old or new) and not shared):
        return [_OTHER_START]
    names = [
        name
        for name in now
        if name not in ("versions", "start", "calls") and then[name] != now[name]
    ]
    settings = [name for name in names if not now[name].startswith(_DIGEST)]
    if settings:  # They change the traces too, so the functions are not to be blamed yet.
        return [f"{name} was {then[name]} and is {now[name]}" for name in settings]
    if len(names) > 1 and "the loop" in names:  # It holds the user's functions.
        names.remove("the loop")
    if names and then["versions"] != now["versions"]:
        names.append(f"the libraries, which were {then['versions']}")
    return names


def _describe(group: StoredGroup) -> str:
    static = [f"{name}={from_json(value)!r}" for name, value in group.about["static"].items()]
    return f"{group.about['space']}({', '.join(group.about['floats'] + static)})"
