"""Compare a request with what a store holds, and join the two."""

import pathlib

import numpy as np

from jaxsgd.storage.files import StoreError
from jaxsgd.storage.index import Entry, Index, matches

_DIGEST = "sha256:"
_REMEDY = "Undo the change, or give another folder; jaxsgd.load still reads this one."


def as_digest(text: str) -> str:
    """Mark a fingerprint's value as one that means nothing to people."""
    return _DIGEST + text


def require_fresh(folder: pathlib.Path, stored: Index, request: Index) -> None:
    """Refuse a request whose results could not stand beside the stored ones."""
    both = [key for key in request.entries if key in stored.entries]
    for key in both:
        then, now = (index.entries[key].about for index in (stored, request))
        if changes := _changes(then["fingerprint"], now["fingerprint"]):
            raise StoreError(
                f"the store {folder} holds another experiment. What differs for {now['space']!r}: "
                f"{'; '.join(changes)}. {_REMEDY}"
            )
    # A stored group that is asked for again vouches for the code behind the new ones.
    vouched = {request.entries[key].about["space"] for key in both}
    for entry in request.entries.values():
        space = entry.about["space"]
        namesakes = [old for old in stored.entries.values() if old.about["space"] == space]
        if space not in vouched and (namesakes or not both):
            old = (namesakes or list(stored.entries.values()))[0]
            raise StoreError(
                f"the store {folder} holds another experiment. It has {_describe(old)}, and the "
                f"sweep asks for {_describe(entry)} in its place. Ask for both, or give another "
                "folder."
            )


def merge(stored: Index, request: Index) -> Index:
    """The request's configurations and seeds, followed by the other stored ones."""
    entries = dict(request.entries)
    offset = 1 + max(entry.order.max() for entry in entries.values())
    extras = {}
    for key, old in stored.entries.items():
        other = np.ones(len(old.order), bool)
        if key in entries:
            other[matches(old.floats, entries[key].floats)[0]] = False
        extras[key] = Entry(old.about, *(column[other] for column in old[1:]))
    ranks = np.sort(np.concatenate([np.zeros(0, int), *(extra.order for extra in extras.values())]))
    for key, extra in extras.items():
        extra = extra._replace(order=offset + np.searchsorted(ranks, extra.order))
        parts = [entries[key], extra] if key in entries else [extra]
        columns = zip(*(part[1:] for part in parts), strict=True)
        entries[key] = Entry(extra.about, *map(np.concatenate, columns))
    seeds = np.append(request.seeds, stored.seeds[~np.isin(stored.seeds, request.seeds)])
    return Index(seeds, entries, stored.tiles | request.tiles)


def _changes(then: dict[str, str], now: dict[str, str]) -> list[str]:
    if then.keys() != now.keys():
        return ["the version of jaxsgd, which took its records in another way"]
    names = [name for name in then | now if name != "versions" and then.get(name) != now.get(name)]
    settings = [name for name in names if not (then | now)[name].startswith(_DIGEST)]
    if settings:  # They change the traces too, so the functions are not to be blamed yet.
        return [f"{name} was {then.get(name)} and is {now.get(name)}" for name in settings]
    if names and then["versions"] != now["versions"]:
        names.append(f"the libraries, which were {then['versions']}")
    return names


def _describe(entry: Entry) -> str:
    static = [f"{name}={value!r}" for name, value in entry.about["static"].items()]
    return f"{entry.about['space']}({', '.join(entry.about['floats'] + static)})"
