"""Rules that put elements in order.

Each finds a permutation by comparing integers, with the position as the last key, and then gathers
the operands by it. No two elements are equal in that order, so every sort is stable.
"""

from collections.abc import Sequence

import numpy as np

from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes.expr import BOOL, INDEX, Expr, select
from jaxsgd.engines.lanes.graph import Array, Builder, Index, full
from jaxsgd.engines.lanes.rules.elementwise import rank
from jaxsgd.engines.lanes.rules.layout import interleave, put, replace, without
from jaxsgd.engines.lanes.rules.table import Out, require, rule

_POSITION = np.dtype(np.int32)


def _sort_key(x: Expr) -> Expr:
    """An integer in the order of `sort`, where the zeros are equal and every NaN comes last."""
    if x.dtype.kind != "f":
        return x
    word = rank(x)
    return select(x.ne(x), np.iinfo(word.dtype).max, select(x.eq(0), 0, word))


def _precedes(left: Sequence[Expr], right: Sequence[Expr]) -> Expr:
    """Compares two lists of keys, of which the first counts most."""
    result = left[-1] < right[-1]
    for a, b in zip(left[-2::-1], right[-2::-1], strict=True):
        result = (a < b) | (a.eq(b) & result)
    return result


def _network(size: int) -> list[int]:
    """The stages of a bitonic sort. In each, position `i` meets position `i ^ stage`.

    Every pair puts its smaller element first. Positions past the end then act as if they held
    infinity, so the network sorts any length without padding.
    """
    stages = []
    for level in range((size - 1).bit_length()):
        stages += [(2 << level) - 1, *(1 << k for k in reversed(range(level)))]
    return stages


def _argsort(g: Builder, keys: Sequence[Array], axis: int) -> Array:
    """The positions in ascending order of their keys, from a loop over the network's stages."""
    shape, size = keys[0].shape, keys[0].shape[axis]
    positions = g.map(shape, lambda i: i[axis].astype(_POSITION))
    if size < 2:
        return positions
    stages = g.constant(np.array(_network(size), INDEX))

    def step(state: list[Array]) -> list[Array]:
        _, done, *columns = state
        stage = g.map((), lambda _: stages[[done.element]]).element

        def partner(i: Index) -> Index:
            other = i[axis] ^ stage
            return replace(i, axis, select(other < size, other, i[axis]))

        def swaps(i: Index) -> Expr:
            j = partner(i)
            return _precedes([x[j] for x in columns], [x[i] for x in columns]).eq(i[axis] < j[axis])

        def exchange(x: Array) -> Array:
            return g.map(shape, lambda i: select(swapped[i], x[partner(i)], x[i]))

        swapped = g.map(shape, swaps)
        done = g.elementwise(lambda n: n + 1, done)
        return [g.elementwise(lambda n: n < stages.shape[0], done), done, *map(exchange, columns)]

    state = [full((), True, BOOL), full((), 0, INDEX), *keys, positions]
    varying = any(key.varying for key in keys)
    return g.loop(state, [False, False, *[varying] * (len(keys) + 1)], step)[-1]


def _smallest(g: Builder, key: Array, axis: int, count: int) -> Array:
    """The first `count` results of `_argsort`, from one search along the axis for each."""
    rest, size = without(key.shape, [axis]), key.shape[axis]
    highest = ex.identity("min", key.dtype)

    def step(state: list[Array]) -> list[Array]:
        _, done, last_key, last_position, found = state

        def candidate(i: Index, r: Index) -> tuple[Expr, Expr, Expr]:
            """An element's key and position, and whether it comes after the last one found."""
            here = key[interleave(i, [axis], r)], r[0].astype(_POSITION)
            return *here, _precedes([last_key[i], last_position[i]], here)

        def remaining_key(i: Index, r: Index) -> Expr:
            value, _, remains = candidate(i, r)
            return select(remains, value, highest)

        def best_position(i: Index, r: Index) -> Expr:
            value, position, remains = candidate(i, r)
            return select(remains & value.eq(best[i]), position, size - 1)

        best = g.reduce("min", rest, (size,), remaining_key)
        position = g.reduce("min", rest, (size,), best_position)
        found = put(g, found, axis, done.element, position)
        done = g.elementwise(lambda n: n + 1, done)
        return [g.elementwise(lambda n: n < count, done), done, best, position, found]

    before_all = [Array(rest, ex.identity("max", key.dtype)), full(rest, -1, _POSITION)]
    found = full((*rest[:axis], count, *rest[axis:]), 0, _POSITION)
    state = [full((), True, BOOL), full((), 0, INDEX), *before_all, found]
    return g.loop(state, [False, False, *[key.varying] * 3], step)[-1]


def _permute(g: Builder, x: Array, axis: int, positions: Array) -> Array:
    return g.map(positions.shape, lambda i: x[replace(i, axis, positions[i].astype(INDEX))])


@rule("sort", ignore=["is_stable"])
def _sort(g: Builder, out: Out, *operands: Array, dimension: int, num_keys: int) -> list[Array]:
    if 0 in out.shape:
        return list(operands)
    require(out.shape[dimension] < 2**31, "an axis this long")
    positions = _argsort(g, [g.elementwise(_sort_key, x) for x in operands[:num_keys]], dimension)
    return [_permute(g, x, dimension, positions) for x in operands]


@rule("top_k", ignore=["is_stable"])
def _top_k(g: Builder, out: Out, x: Array, *, k: int, axis: int) -> list[Array]:
    if 0 in out.shape:
        return [full(out.shape, 0, out.dtype), full(out.shape, 0, _POSITION)]
    require(x.shape[axis] < 2**31, "an axis this long")
    # Unlike `sort`, this tells the zeros apart, and puts a NaN at the end that its sign says.
    key = g.elementwise(lambda a: ~rank(a), x)
    # A search costs about as much as a stage of the network.
    if k <= len(_network(x.shape[axis])):
        positions = _smallest(g, key, axis, k)
    else:
        positions = g.map(out.shape, _argsort(g, [key], axis).__getitem__)
    return [_permute(g, x, axis, positions), positions]
