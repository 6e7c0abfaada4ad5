"""A graph without cycles that takes new edges and merges vertices, each in bounded time."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import Generic, TypeVar

V = TypeVar("V", bound=Hashable)

# A search for a cycle follows at most this many edges in each direction. Two vertices with so much
# between them nearly always depend on each other, and to assume so only leaves an optimization out.
_SEARCH_EDGES = 500


class Dependencies(Generic[V]):
    """Which vertices must come before which.

    Args:
        needs: for each vertex, those that must come before it.
        levels: a number for each vertex that is no less than those of its needs. Every change
            keeps this true, so a path between two vertices stays between their levels.
    """

    def __init__(self, needs: Mapping[V, Iterable[V]], levels: Mapping[V, int]) -> None:
        self.needs: dict[V, dict[V, None]] = {vertex: {} for vertex in needs}
        self._users: dict[V, dict[V, None]] = {vertex: {} for vertex in needs}
        self._levels = dict(levels)
        for vertex, earlier in needs.items():
            self._link(earlier, vertex)

    def require(self, earlier: Collection[V], vertex: V) -> bool:
        """Puts `earlier` before `vertex`. Returns false if that might close a cycle."""
        if allowed := self._reorder(earlier, vertex):
            self._link(earlier, vertex)
        return allowed

    def merge(self, first: V, second: V) -> bool:
        """Makes `second`, which needs `first`, a part of it, unless something might lie between."""
        others = [vertex for vertex in self.needs[second] if vertex != first]
        if not self.require(others, first):
            return False
        for need in self.needs.pop(second):
            del self._users[need][second]
        for user in self._users.pop(second):
            del self.needs[user][second]
            self._link([first], user)
        return True

    def _link(self, earlier: Iterable[V], vertex: V) -> None:
        for need in earlier:
            self.needs[vertex][need] = self._users[need][vertex] = None

    def _reorder(self, earlier: Collection[V], vertex: V) -> bool:
        """Levels `earlier` with `vertex`, if it can show that no path leads from it to them.

        One search goes back from `earlier` and one goes forward from `vertex`, in turns. Either is
        enough, so the cost is that of the shorter.
        """
        levels = self._levels
        low = levels[vertex]
        before = dict.fromkeys(v for v in earlier if levels[v] >= low)
        if not before:
            return True
        high, after = max(levels[v] for v in before), {vertex: None}
        searches = [
            (_search(before, self.needs, lambda v: levels[v] >= low), before, after, low),
            (_search(after, self._users, lambda v: levels[v] <= high), after, before, high),
        ]
        for _ in range(_SEARCH_EDGES):
            for search, found, opposite, level in searches:
                reached = next(search, None)
                if reached is None:
                    levels.update(dict.fromkeys(found, level))
                    return True
                if reached in opposite:
                    return False
        return False


def _search(
    found: dict[V, None], edges: Mapping[V, Iterable[V]], wanted: Callable[[V], bool]
) -> Iterator[V]:
    """Adds to `found` all that it reaches through `wanted` vertices. Yields each edge's far end."""
    pending = list(found)
    while pending:
        for vertex in edges[pending.pop()]:
            if vertex not in found and wanted(vertex):
                found[vertex] = None
                pending.append(vertex)
            yield vertex
