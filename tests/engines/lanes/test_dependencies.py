"""The graph that fusion asks about cycles, against a search of every path."""

import random

import pytest

from jaxsgd.engines.lanes.dependencies import Dependencies


def ancestors(needs, vertices):
    found, pending = set(vertices), list(vertices)
    while pending:
        fresh = needs[pending.pop()] - found
        found |= fresh
        pending += fresh
    return found


@pytest.mark.parametrize("seed", range(20))
def test_only_changes_that_close_a_cycle_are_refused(seed):
    rng = random.Random(seed)
    needs = {v: set(rng.sample(range(v), min(v, rng.randrange(3)))) for v in range(50)}
    graph = Dependencies(needs, {v: v for v in needs})
    for _ in range(80):
        vertex, *earlier = rng.sample(sorted(needs), 3)
        if rng.random() < 0.5 or not needs[vertex]:
            allowed = vertex not in ancestors(needs, earlier)
            assert graph.require(earlier, vertex) == allowed
            needs[vertex] |= set(earlier) if allowed else set()
        else:
            first = rng.choice(sorted(needs[vertex]))
            allowed = first not in ancestors(needs, needs[vertex] - {first})
            assert graph.merge(first, vertex) == allowed
            if allowed:
                needs[first] |= needs.pop(vertex) - {first}
                needs = {v: {first if u == vertex else u for u in us} for v, us in needs.items()}
        assert {v: set(us) for v, us in graph.needs.items()} == needs


def test_a_long_chain_is_no_obstacle_unless_it_lies_between():
    last = 5000
    needs = {0: [], 1: [], 2: [1], **{v: [v - 1] for v in range(3, last)}, last: [0, 1, last - 1]}
    graph = Dependencies(needs, {v: v for v in needs})
    assert not graph.merge(1, last)
    assert graph.merge(0, last)
