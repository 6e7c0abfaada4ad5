"""Random programs, each decided by a seed, that check themselves against XLA."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxsgd.optimizers as own

from .harness import check

OPTIMIZERS = {
    **{
        name: getattr(own, name)
        for name in ("sgd", "momentum", "nag", "adagrad", "rmsprop", "adam", "adamw")
    },
    **{
        f"optax.{name}": getattr(optax, name)
        for name in ("adam", "adabelief", "adadelta", "adamax", "lamb", "lion", "radam", "yogi")
    },
    "clipped": lambda rate: optax.chain(
        optax.clip_by_global_norm(0.5),
        optax.sgd(optax.warmup_cosine_decay_schedule(0.1, 1.0, 2, 8), momentum=0.9, nesterov=True),
        optax.scale(rate),
    ),
    "accumulated": lambda rate: optax.MultiSteps(own.adam(rate), 2),
}
ACTIVATIONS = [
    jax.nn.relu,
    jax.nn.gelu,
    functools.partial(jax.nn.gelu, approximate=False),
    jax.nn.silu,
    jax.nn.softplus,
    jax.nn.elu,
    jax.nn.sigmoid,
    jax.nn.leaky_relu,
    jnp.tanh,
    jnp.sin,
]
LOSSES = [
    optax.softmax_cross_entropy_with_integer_labels,
    lambda z, y: optax.sigmoid_binary_cross_entropy(z, jax.nn.one_hot(y, z.shape[-1])),
    lambda z, y: optax.huber_loss(z[:, 0], y.astype(z.dtype)),
    lambda z, y: -jax.nn.log_softmax(z)[jnp.arange(len(y)), y],
]


def _pick(rng, items):
    return items[rng.integers(len(items))]


def _layer(kind, activation, weights, bias, h, key):
    z = h @ weights + bias
    if kind == "normalized":
        z = z * lax.rsqrt(jnp.mean(z * z, axis=-1, keepdims=True) + 0.1)
    if kind == "attention":
        z = jax.nn.softmax(z @ z.T / z.shape[-1]) @ z
    if kind == "gated":
        z = z * jax.nn.sigmoid(jnp.roll(z, 1, axis=-1))
    if kind == "dropout":
        return jnp.where(jax.random.bernoulli(key, 0.8, z.shape), activation(z) / 0.8, 0)
    return jax.checkpoint(activation)(z) if kind == "remat" else activation(z)


def check_model(seed, width, optimizer=None):
    """Trains a random network as a sweep would: legs of steps, evaluation and records.

    It runs in float64 when JAX does. Only then is the tolerance tight, since adaptive optimizers
    magnify the rounding of a gradient that is nearly zero.
    """
    rng = np.random.default_rng(seed)
    dtype = jnp.result_type(float)
    factory = OPTIMIZERS[optimizer or _pick(rng, list(OPTIMIZERS))]
    sizes = [_pick(rng, [1, 2, 3, 5, 7, 8, 13, 16, 23]) for _ in range(rng.integers(2, 5))]
    kinds = ["plain", "plain", "normalized", "attention", "gated", "dropout", "remat"]
    layers = [(_pick(rng, kinds), _pick(rng, ACTIVATIONS)) for _ in sizes[2:]]
    criterion, embedded, many_seeds = _pick(rng, LOSSES), rng.random() < 0.25, rng.random() < 0.4
    rows, batch, legs, steps = 12, _pick(rng, [1, 2, 5, 8, 11]), 2, 3

    def predict(params, x, key):
        h = params["table"][x] if embedded else x
        for k, layer in enumerate(layers):
            h = _layer(*layer, *params["layers"][k], h, jax.random.fold_in(key, k))
        return h @ params["layers"][-1][0] + params["layers"][-1][1]

    def loss(params, x, y, key):
        return criterion(predict(params, x, key), y).mean()

    def segment(rate, key_data, table, x, y, leg_count, step_count, *leaves):
        params, transform = tree.unflatten(leaves), factory(rate)
        key = jax.random.wrap_key_data(key_data)

        def step(i, state):
            params, moments, total = state
            taken = [leaf.at[table[i]].get(mode="promise_in_bounds") for leaf in (x, y)]
            value, grads = jax.value_and_grad(loss)(params, *taken, jax.random.fold_in(key, i))
            updates, moments = transform.update(grads, moments, params)
            return optax.apply_updates(params, updates), moments, total + value

        def evaluate(params):
            chunks = (x.reshape(3, 4, *x.shape[1:]), y.reshape(3, 4))
            return lax.scan(lambda s, c: (s + loss(params, *c, key), None), 0.0, chunks)[0]

        def leg(j, state):
            params, moments, records = state
            first = j * step_count
            state = lax.fori_loop(first, first + step_count, step, (params, moments, 0.0))
            score = lax.cond(j > 0, evaluate, lambda _: jnp.zeros(()), state[0])
            return *state[:2], records.at[j].set(jnp.stack([state[2], score]))

        state = (params, transform.init(params), jnp.zeros((legs, 2)))
        params, _, records = lax.fori_loop(0, leg_count, leg, state)
        return params, records

    def normal(*shape):
        return rng.normal(size=shape).astype(dtype)

    pairs = itertools.pairwise(sizes)
    params = {"layers": [(normal(width, a, b) / a**0.5, normal(width, b) / 4) for a, b in pairs]}
    params["table"] = normal(width, 6, sizes[0])
    leaves, tree = jax.tree.flatten(params)
    lanes = (width,) * many_seeds
    args = [
        np.geomspace(1e-4, 1e-2, width).astype(dtype),
        rng.integers(2**32, size=(*lanes, 2), dtype=np.uint32),
        rng.integers(rows, size=(*lanes, legs * steps, batch), dtype=np.int32),
        rng.integers(6, size=rows, dtype=np.int32) if embedded else normal(rows, sizes[0]),
        rng.integers(sizes[-1], size=rows, dtype=np.int32),
        np.int32(legs),
        np.int32(steps),
    ]
    varying = [True, many_seeds, many_seeds, *[False] * 4, *[True] * len(leaves)]
    tolerance = 1e-8 if dtype == np.float64 else 2e-3
    check(segment, args + leaves, varying, widths=[width], rtol=tolerance, atol=tolerance)


def _tangle(rng, pool, scalars, depth):
    """Adds random functions of the square integer matrices in `pool` to it."""
    n = len(pool[0])

    def nested(seed, carried, *more_scalars):
        inner = np.random.default_rng(seed)
        values = _tangle(inner, [*pool[-2:], *carried], [*scalars, *more_scalars], depth + 1)
        return tuple(_pick(inner, values[-5 - len(carried) :]) for _ in carried)

    for _ in range(rng.integers(1, 7)):
        a, b, c = (_pick(rng, pool[-6:]) for _ in range(3))
        k, seed = _pick(rng, scalars), int(rng.integers(2**31))
        pool = [*pool, *_pick(rng, _MOVES + _LOOPS * (depth < 2))(a, b, c, k, n, nested, seed)]
    return pool


_MOVES = [
    lambda a, b, c, k, *_: [a + b, a * 3 - c],
    lambda a, b, c, k, *_: [a * k + 1],
    lambda a, b, c, k, *_: [a.T],
    lambda a, b, c, k, *_: [a.T - b],
    lambda a, b, c, k, *_: [a[::-1] ^ b],
    lambda a, b, c, k, *_: [a @ b + c],
    lambda a, b, c, k, *_: [a - (b.T @ c).T],
    lambda a, b, c, k, *_: [jnp.where(a > b, c, a)],
    lambda a, b, c, k, *_: [a - b.max(axis=0) + c.sum(axis=1, keepdims=True, dtype=a.dtype)],
    lambda a, b, c, k, *_: [a + b.sum(dtype=a.dtype)],
    lambda a, b, c, k, *_: [jnp.broadcast_to(a[k], a.shape)],
    lambda a, b, c, k, *_: [a.at[k].set(b[0])],
    lambda a, b, c, k, *_: [a.at[:, k].add(a[0])],
    lambda a, b, c, k, n, *_: [a.at[b[0] % (n + 1)].add(c)],
    lambda a, b, c, k, n, *_: [a[b[:, 0] % (n + 1)]],
    lambda a, b, c, k, n, *_: [jnp.roll(a.T.ravel(), 1).reshape(n, n)],
    lambda a, b, c, k, *_: [lax.cumsum(a, axis=1)],
]
_LOOPS = 2 * [
    lambda a, b, c, k, n, nested, seed: lax.fori_loop(
        0, 3, lambda i, s: nested(seed, s, i.astype(k.dtype)), (a, b, c)
    ),
    lambda a, b, c, k, n, nested, seed: lax.scan(
        lambda s, row: (nested(seed, s, row[0]), s[0][0] + row), (a, b), c, reverse=seed % 2 == 0
    )[1:],
    lambda a, b, c, k, n, nested, seed: lax.cond(
        k % 2 == 0, lambda *s: nested(seed, s), lambda *s: nested(seed + 1, s), a, b, c
    ),
]


def check_tangle(seed, width):
    """Random nested loops over shared integer arrays, which expose any misplaced write."""
    rng = np.random.default_rng(seed)
    n = _pick(rng, [1, 2, 3, 4, 5, 7, 16, 17])
    varying = [True, *(rng.random(4) < 0.5)]

    def program(a, b, c, j, k, count):
        def step(i, carried):
            inner = np.random.default_rng(seed)
            pool = _tangle(inner, [c, *carried], [i, j, k], 0)
            return tuple(_pick(inner, pool[-6:]) for _ in carried)

        return lax.fori_loop(jnp.int32(0), count, step, (a, b, a + c, b))

    shapes = [(n, n)] * 3 + [()] * 2
    args = [
        rng.integers(-9, 9, size=(width,) * int(flag) + shape, dtype=np.int32)
        for shape, flag in zip(shapes, varying, strict=True)
    ]
    check(program, [*args, np.int32(rng.integers(5))], [*varying, False], widths=[width])
