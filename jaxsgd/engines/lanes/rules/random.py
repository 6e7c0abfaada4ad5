"""Rules for random numbers. The keys' dtype has already shown that their `impl` is threefry."""

import math

import jax
import numpy as np

from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes import threefry
from jaxsgd.engines.lanes.expr import Expr, select
from jaxsgd.engines.lanes.graph import Array, Builder, Index, Shape
from jaxsgd.engines.lanes.rules.elementwise import convert
from jaxsgd.engines.lanes.rules.layout import flatten, unstack
from jaxsgd.engines.lanes.rules.table import Out, require, rule


def _encrypt(keys: Array, index: Index, shape: Shape) -> tuple[Expr, Expr]:
    """Two random words for each element of `shape`, for each key."""
    require(jax.config.values["jax_threefry_partitionable"], "jax_threefry_partitionable=False")
    counter = flatten(index[len(keys.shape) :], shape)
    key = threefry.halves(keys.element)
    if math.prod(shape) < 2**32:
        return threefry.threefry(key, (ex.const(0, key[0].dtype), counter.astype(np.uint32)))
    return threefry.threefry(key, threefry.halves(counter))


@rule("random_seed", ignore=["impl"])
def _random_seed(g: Builder, out: Out, seeds: Array) -> Array:
    word = np.uint64 if seeds.dtype.itemsize == 8 else np.uint32
    return g.elementwise(lambda seed: seed.astype(word).astype(out.dtype), seeds)


@rule("random_wrap", ignore=["impl"])
def _random_wrap(g: Builder, out: Out, data: Array) -> Array:
    return g.elementwise(threefry.join, *unstack(g, out, data, axis=len(out.shape)))


@rule("random_unwrap")
def _random_unwrap(g: Builder, out: Out, keys: Array) -> Array:
    return g.map(out.shape, lambda i: select(i[-1].eq(0), *threefry.halves(keys.element)))


@rule("random_split")
def _random_split(g: Builder, out: Out, keys: Array, *, shape: Shape) -> Array:
    return g.map(out.shape, lambda i: threefry.join(*_encrypt(keys, i, shape)))


@rule("random_fold_in")
def _random_fold_in(g: Builder, out: Out, keys: Array, data: Array) -> Array:
    def fold(key: Expr, word: Expr) -> Expr:
        counter = threefry.halves(word.astype(np.uint32))
        return threefry.join(*threefry.threefry(threefry.halves(key), counter))

    return g.elementwise(fold, keys, data)


@rule("random_bits", ignore=["bit_width"])
def _random_bits(g: Builder, out: Out, keys: Array, *, shape: Shape, num_streams: int = 1) -> Array:
    require(num_streams == 1, f"num_streams={num_streams}")

    def element(i: Index) -> Expr:
        x, y = _encrypt(keys, i, shape)
        return threefry.join(x, y) if out.dtype.itemsize == 8 else (x ^ y).astype(out.dtype)

    return g.map(out.shape, element)


@rule("threefry2x32")
def _threefry2x32(g: Builder, out: Out, *words: Array) -> list[Array]:
    both = g.elementwise(lambda *w: threefry.join(*threefry.threefry(w[:2], w[2:])), *words)
    high = g.elementwise(lambda word: threefry.halves(word)[0], both)
    return [high, convert(g, out, both)]
