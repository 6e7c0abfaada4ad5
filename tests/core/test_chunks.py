"""Chunks change nothing: each function is compared with one plain call of it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from jaxsgd.core import chunks
from jaxsgd.core.chunks import in_chunks
from jaxsgd.core.rows import coupling
from jaxsgd.engines.cost import count_work

ROWS, KEY = 61, jax.random.key(0)
RBG = jax.random.key(0, impl="rbg")
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(ROWS, 6)).astype("f4"), RNG.integers(0, 3, ROWS).astype("i4")
W, BY_ROW = RNG.normal(size=(6, 3)).astype("f4"), RNG.random(ROWS).astype("f4")
xent = optax.softmax_cross_entropy_with_integer_labels


def recurrent(w, x, key):
    def cell(h, item):
        kept = jax.random.bernoulli(item[1], 0.8, h.shape)
        return (h := jnp.tanh(h @ w[:3] * kept + item[0][:, None])), h

    last, states = lax.scan(cell, jnp.zeros((len(x), 3)), (x.T, jax.random.split(key, 6)))
    return last + states.mean(axis=0)


def stacked_layers(w, x):
    return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x[:, :3], w.reshape(2, 3, 3))[0]


def normalized(x):
    return (x - x.mean(axis=0)) / x.std(axis=0)


# Each of these is a mean of one term for each row.
MEANS = {
    "softmax": lambda w, x, y: xent(x @ w, y).mean() + jnp.sum(w**2),
    "indexed": lambda w, x, y: -jax.nn.log_softmax(x @ w)[jnp.arange(len(y)), y].mean(),
    "indexed by NumPy": lambda w, x, y: -jax.nn.log_softmax(x @ w)[np.arange(ROWS), y].mean(),
    "indexed in time": lambda w, x, y: jnp.mean(
        jnp.sin(x[:, :, None] * w)[jnp.arange(ROWS)[:, None], jnp.arange(6), y[:, None]]
    ),
    "other keys": lambda w, x, y: jnp.mean(
        x @ w * jax.vmap(lambda k: jax.random.normal(k, (3,)))(jax.random.split(RBG, ROWS))
    ),
    "one hot": lambda w, x, y: jnp.mean((jax.nn.relu(x @ w) - jax.nn.one_hot(y, 3)) ** 2),
    "weights of its own": lambda w, x, y: xent(x @ w, y) @ BY_ROW / ROWS,
    "dropout": lambda w, x, y: xent(x * jax.random.bernoulli(KEY, 0.5, x.shape) @ w, y).mean(),
    "a key for each row": lambda w, x, y: jnp.mean(
        jax.vmap(lambda x, k: x @ w * jax.random.normal(k, (3,)))(x, jax.random.split(KEY, ROWS))
    ),
    "merged with time": lambda w, x, y: jnp.tanh(x.reshape(-1, 3) @ w.T).reshape(ROWS, -1).mean(),
    "embedding": lambda w, x, y: jnp.mean(jnp.sin(w[y] * x[:, 1:4])),
    "columns": lambda w, x, y: jnp.mean(jnp.sin(x[:, jnp.array([4, 0, 4])] * w[0]) ** 2),
    "within a row": lambda w, x, y: jnp.mean(
        jnp.sort(x @ w)[:, 0] + jnp.cumsum(x @ w, 1)[:, ::-1][:, 1] + lax.top_k(x @ w, 2)[0].sum(1)
    ),
    "joined": lambda w, x, y: jnp.mean(
        jnp.pad(
            jnp.stack(jnp.split(jnp.concatenate([x, x @ w], 1), 3, 1), 1), ((0, 0), (1, 0), (0, 1))
        )
        ** 2
    ),
    "set": lambda w, x, y: jnp.mean((x @ w).at[:, 1].set(x[:, 0] * w[0, 0]) ** 2),
    "recurrent": lambda w, x, y: xent(recurrent(w, x, KEY), y).mean(),
    "stacked layers": lambda w, x, y: xent(stacked_layers(w, x), y).mean(),
    "checkpointed": lambda w, x, y: jax.checkpoint(lambda w: xent(x @ w, y).mean())(w),
}
COUPLED = {
    "masked": lambda w, x, y: jnp.sum(xent(x @ w, y) * (y > 0)) / jnp.sum(y > 0),
    "r2": lambda w, x, y: 1 - jnp.sum((x @ w[:, 0] - y) ** 2) / jnp.sum((y - y.mean()) ** 2),
    "root": lambda w, x, y: jnp.sqrt(xent(x @ w, y).mean()),
    "worst": lambda w, x, y: xent(x @ w, y).max() - xent(x @ w, y).min() + jnp.all(y < 3),
    "median": lambda w, x, y: jnp.median(x @ w[:, 0]),
    "pairs": lambda w, x, y: jnp.mean(jnp.tanh((x @ w[:, 0])[:, None] - (x @ w[:, 1])[None])),
    "by class": lambda w, x, y: jnp.mean(
        jax.ops.segment_sum(xent(x @ w, y), y, 3) / (1 + jnp.zeros(3).at[y].add(1))
    ),
    "indexed backwards": lambda w, x, y: jnp.mean(((x @ w)[ROWS - 1 - y, y] - x[:, 0]) ** 2),
    "neighbours": lambda w, x, y: jnp.mean(jnp.diff(x @ w, axis=0) ** 2),
    "running": lambda w, x, y: jnp.mean(jnp.cumsum(x @ w, 0) * BY_ROW[:, None]),
    "first row": lambda w, x, y: jnp.mean((x @ w - x[0] @ w) ** 2),
    "mixup": lambda w, x, y: xent((x + x[jax.random.permutation(KEY, ROWS)]) @ w, y).mean(),
    "through the rows": lambda w, x, y: lax.scan(lambda s, x: (s / 2 + x @ w, 0), w[0], x)[0].sum(),
    "normalized": lambda w, x, y: xent(normalized(x @ w), y).mean(),
    "normalized often": lambda w, x, y: xent(
        normalized(jnp.tanh(normalized(jnp.tanh(normalized(x @ w))))), y
    ).mean(),
    "normalized in a scan": lambda w, x, y: xent(
        lax.scan(lambda h, _: (jnp.tanh(normalized(h)), 0), x @ w, length=2)[0], y
    ).mean(),
}


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 2e-4, 2e-6), actual, expected)


def largest(function, *args):
    """The bytes of the largest array that a function makes."""
    return count_work(jax.make_jaxpr(function)(*args).jaxpr).largest


@pytest.mark.parametrize("name", MEANS | COUPLED)
def test_values_and_gradients_are_those_of_one_call(name):
    both = jax.value_and_grad((MEANS | COUPLED)[name])

    @jax.jit
    def run(w, x, y):
        return both(w, x, y), [in_chunks(lambda t: both(w, *t), (x, y), n, name="") for n in (1, 8)]

    expected, found = run(W, X, Y)
    assert_close(found, [expected] * 2)


@pytest.mark.parametrize("name", MEANS | COUPLED)
def test_only_a_mean_over_rows_has_no_coupling(name):
    found = coupling(lambda table: (MEANS | COUPLED)[name](jnp.asarray(W), *table), (X, Y))
    assert (found is None) == (name in MEANS)


class Net(nn.Module):
    @nn.compact
    def __call__(self, images, tokens):
        images = nn.max_pool(nn.relu(nn.Conv(4, (3, 3))(images)), (2, 2), (2, 2))
        images = nn.avg_pool(nn.Conv(4, (2, 2), feature_group_count=4)(images), (2, 2))
        text = nn.LayerNorm()(nn.MultiHeadDotProductAttention(2)(nn.Embed(9, 8)(tokens)))
        text = nn.RNN(nn.GRUCell(8))(nn.gelu(text))[:, -1]
        both = jnp.concatenate([images.reshape(len(text), -1), text], axis=1)
        return nn.Dense(3)(nn.Dropout(0.2, deterministic=False)(both))


def test_a_masked_loss_of_common_layers_holds_only_a_chunk():
    rows = 997
    table = RNG.random((rows, 6, 6, 1), "f4"), RNG.integers(0, 9, (rows, 5), "i4")
    params = jax.jit(Net().init)(KEY, *table)

    @jax.grad
    def gradient(params, table):
        mask, logits = table[1][:, 0] > 2, Net().apply(params, *table, rngs={"dropout": KEY})
        return jnp.sum(xent(logits, table[1][:, 1] % 3) * mask) / mask.sum()

    def chunked(params, table):
        return in_chunks(lambda table: gradient(params, table), table, 10, name="")

    assert_close(jax.jit(chunked)(params, table), jax.jit(gradient)(params, table))
    assert largest(chunked, params, table) < largest(gradient, params, table) / 25


def test_indexing_each_row_by_its_number_holds_only_a_chunk():
    both = jax.value_and_grad(MEANS["indexed"])
    w, *table = (
        jax.ShapeDtypeStruct(*x) for x in (((6, 999), "f4"), ((5000, 6), "f4"), ((5000,), "i4"))
    )
    assert largest(lambda w, t: in_chunks(lambda t: both(w, *t), t, 10, name=""), w, table) < 10**5


def test_an_auc_holds_one_score_for_each_row():
    def auc(w, table):
        scores, y = jnp.tanh(table[0] @ w).sum(axis=1), table[1]
        return jnp.sum((scores[:, None] > scores[None]) * y[:, None] * (1 - y[None]))

    rows = 100_000
    w, *table = (jax.ShapeDtypeStruct(x, "f4") for x in ((6, 4096), (rows, 6), (rows,)))
    chunked = largest(lambda w, t: in_chunks(lambda t: auc(w, t), t, 10, name=""), w, table)
    assert chunked <= 4 * 10 * rows


def test_a_custom_derivative_survives_the_chunks():
    rounded = jax.custom_vjp(lambda x: jnp.round(x))
    rounded.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (3 * g,))

    def loss(w, table):
        return jnp.mean(rounded(table[0] @ w) ** 2) / jnp.mean(table[1])

    found = jax.jit(jax.grad(lambda w: in_chunks(lambda t: loss(w, t), (X, Y), 8, name="")))(W)
    assert_close(found, jax.grad(loss)(W, (X, Y)))


def test_a_side_effect_happens_once():
    seen = []

    def noted(x):
        jax.debug.callback(seen.append, total := x.sum())
        return total

    jax.jit(lambda x: in_chunks(noted, x, 8, name=""))(X).block_until_ready()
    jax.effects_barrier()
    np.testing.assert_allclose(seen, [X.sum()], 1e-5)


def test_what_can_neither_be_cut_nor_fit_is_refused(monkeypatch):
    monkeypatch.setattr(chunks, "free_bytes", lambda device: X.nbytes // 2)
    assert_close(
        in_chunks(lambda t: MEANS["dropout"](W, *t), (X, Y), 8, name=""), MEANS["dropout"](W, X, Y)
    )
    with pytest.raises(MemoryError, match=r"the metric needs .* 61 rows.* Use fewer rows"):
        in_chunks(lambda t: COUPLED["normalized often"](W, *t), (X, Y), 8, name="the metric")
