import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxsgd as sg

X, Y = np.arange(12.0).reshape(6, 2), np.array([0, 1, 1, 0, 1, 0])

STATEFUL = {"has_state": True, "loss": lambda p, state, batch: (p, p)}


def regression(data, **more):
    loss = lambda w, batch: jnp.mean((batch[0] @ w - batch[1]) ** 2)  # noqa: E731
    return sg.Problem(lambda key: jnp.ones(2), loss, data, **more)


def final(problem):
    return sg.train(problem, sg.sgd(1e-3), steps=5, batch_size=4).params


@pytest.mark.parametrize(
    "data",
    [
        (X.tolist(), Y.tolist()),
        (list(X), list(Y)),
        [X, Y],
        (X.astype(np.float16), Y.astype(bool)),
        (X.astype(">f8"), Y.astype(np.uint8)),
        (X.astype(np.longdouble), Y.astype(object)),
        (np.asfortranarray(X), Y[::-1][::-1]),
        (pd.DataFrame(X), pd.Series(Y, index=Y[::-1])),
        (pd.DataFrame(X).convert_dtypes(), pd.Series(Y, dtype="category")),
        (jnp.asarray(X), tuple(Y.tolist())),
    ],
)
def test_every_form_of_data_gives_one_result(data):
    np.testing.assert_allclose(final(regression(data)), final(regression((X, Y))), rtol=1e-6)


def test_a_problem_keeps_its_own_copy_of_the_data():
    x = X.astype(np.float32)
    problem = regression((x, Y))
    x[:] = 0
    np.testing.assert_array_equal(problem.data[0], X)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, Y[:5]), r"data\[0\] has 6, data\[1\] has 5"),
        ((X[:0], Y[:0]), "has no rows"),
        ((), "has no rows"),
        ({"x": X, "scale": 2.0}, r"data\['scale'\] has no rows"),
        ((X, ["a"] * 6), "not numbers"),
        ((X, [1, None, 1, 0, 1, 0]), "not numbers"),
        (([[1.0], [1.0, 2.0]], Y), "rows of different shapes"),
        ((X, Y + 2**40), "does not fit in int32"),
        ((X, np.ma.masked_equal(Y, 0)), r"data\[1\] has masked entries"),
        ((X * 1e300, Y), "does not fit in float32"),
    ],
)
def test_bad_data_is_refused(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        regression(data)


@pytest.mark.parametrize(
    ("sets", "message"), [((X, Y), "must name its sets"), ({"train": (X, Y)}, "cannot name")]
)
def test_bad_evaluation_sets_are_refused(sets, message):
    with pytest.raises((ValueError, TypeError), match=message):
        regression((X, Y), eval_data=sets)


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"loss": lambda p, b: p * jnp.ones(3)}, r"real scalar, got float32\[3\]"),
        ({"loss": lambda p, b: (p, p)}, "Further numbers go in a dict"),
        ({"loss": lambda p, b: (p, {"loss": p})}, "Choose another name"),
        ({"loss": lambda p, b, step=0.1: p}, "something else, rename it"),
        ({"loss": lambda p, key, b: p}, "after the batch"),
        ({"init": lambda key: {"n": 100}}, r"params\['n'\] is of type int"),
        ({"init": lambda key: None}, "no parameters"),
        ({"has_state": True}, "init must return the pair"),
        (STATEFUL | {"init": lambda key: (1.0, 0)}, "starts as int32 and becomes float32"),
        (STATEFUL | {"init": lambda key: (1.0, None)}, "structure that init gave it"),
    ],
)
@pytest.mark.parametrize("entry", ["train", "sweep"])
def test_bad_functions_are_refused_before_anything_compiles(
    functions, message, entry, compilations
):
    def run():
        problem = sg.Problem(**{"init": lambda key: 1.0, "loss": lambda p, b: p, **functions})
        if entry == "train":
            sg.train(problem, sg.sgd(0.1), steps=1)
        sg.sweep(problem, sg.grid(sg.sgd, learning_rate=0.1), seeds=1, steps=1)

    with pytest.raises((ValueError, TypeError), match=message):
        run()
    assert not compilations


def test_a_problem_passes_through_jit_with_its_data_as_arguments():
    problem = regression((np.tile(X, (1000, 1)), np.tile(Y, 1000)))
    jaxpr = jax.make_jaxpr(final)(problem)
    assert [aval.shape for aval in jaxpr.in_avals] == [(6000, 2), (6000,)]
    assert all(np.size(constant) < 100 for constant in jaxpr.consts)


def test_bind_sets_hyperparameters_and_refuses_unknown_ones(logistic):
    sizes = [
        jnp.linalg.norm(sg.train(logistic.bind(l2=l2), sg.sgd(0.1), steps=50).params["w"])
        for l2 in (0.0, 3.0)
    ]
    assert sizes[1] < sizes[0] / 5
    with pytest.raises(TypeError, match="declares"):
        logistic.bind(l3=1.0)


@pytest.mark.parametrize("rows", [3, 1000])
def test_a_column_that_float32_would_blur_is_refused(rows):
    x = np.c_[np.ones(rows), 1.7e9 + np.arange(rows)]
    with pytest.raises(ValueError, match=r"data\[0\]\[:, 1\] runs from 17.*Centre it"):
        regression((x, np.ones(rows)))
    with pytest.raises(ValueError, match=r"eval_data\['val'\]\[1\] runs from.*Centre it"):
        regression((X, Y), eval_data={"val": (x - x[0], x[:, 1])})


@pytest.mark.parametrize(
    "column",
    [
        np.full(6, 1.7e9 + 1),
        [0.3, 0.1 + 0.2] * 3,
        1.7e9 + 1e6 * X[:, 0],
        2.0**24 + X[:, 0],
        [np.nan, np.inf, *range(4)],
    ],
)
def test_a_column_that_loses_nothing_is_accepted(column):
    np.testing.assert_array_equal(regression((X, column)).data[1], np.float32(column))


@pytest.mark.parametrize(
    "error",
    [
        lambda out, y: y - out,
        lambda out, y: out[:, None] @ jnp.ones((1, 1)) - y[:, 0],
        lambda out, y: jnp.tanh(out) * (2 * y - 1),
        lambda out, y: jnp.where(out > 0, y, 0),
        lambda out, y: y[:, 0].reshape(-1, 1) - out,
        lambda out, y: jnp.sum(y * out[:, None], axis=1, keepdims=True) - out,
        jax.jit(lambda out, y: y - out),
    ],
)
def test_a_column_beside_a_vector_of_rows_is_refused(fit, error):
    loss = lambda w, batch: jnp.mean(error(batch[0] @ w, batch[1]) ** 2)  # noqa: E731
    problem = sg.Problem(lambda key: jnp.ones(2), loss, (X, Y[:, None]))
    with pytest.raises(ValueError, match=r"shapes \(4, 1\) and \(4,\).*squeeze"):
        fit(problem, steps=1, batch_size=4)
    with pytest.raises(ValueError, match=r"shapes \(6, 1\) and \(6,\)"):
        sg.diagnostics.sharpness(problem)
    metric = regression(
        (X, Y), eval_data={"val": (X, Y[:, None])}, evaluate=lambda w, x: {"mse": loss(w, x)}
    )
    with pytest.raises(ValueError, match=r"shapes \(6, 1\) and \(6,\)"):
        fit(metric, steps=1)


@pytest.mark.parametrize(
    "pairs",
    [
        lambda out, y: out[:, None] - out,
        lambda out, y: jnp.exp(out)[:, None] * 2 - y[:, 0],
        lambda out, y: y - out[None, :],
        lambda out, y: y * out[:, None] - y.T,
        lambda out, y: out.reshape(-1, 1) - out,
        lambda out, y: y.sum(axis=1, keepdims=True) + (y * out[:, None]).sum(axis=1),
        lambda out, y: y * out[:, None] - jnp.arange(6.0),  # Six columns are not the six rows.
    ],
)
def test_pairs_that_are_asked_for_work(pairs):
    loss = lambda w, batch: jnp.mean(pairs(batch[0] @ w, batch[1]) ** 2)  # noqa: E731
    problem = sg.Problem(lambda key: jnp.full(2, 0.1), loss, (X, Y[:, None]))
    run = sg.train(problem, sg.sgd(0.0), steps=1)
    np.testing.assert_allclose(run.history["train_loss"][0], loss(run.params, problem.data), 1e-6)


def test_an_update_of_the_wrong_shape_is_refused(fit):
    def factory():
        return optax.stateless(lambda g, _: -g.mean(axis=0))

    with pytest.raises(ValueError, match=r"shape \(\) for params, which has shape \(2,\)"):
        fit(regression((X, Y)), factory, {}, steps=1)


def test_a_method_that_would_be_ignored_is_refused():
    class Penalized(sg.Problem):
        def objective(self, *args, **kwargs):
            return 0.0, None

    with pytest.raises(TypeError, match=r"Penalized overrides Problem\.objective"):
        sg.train(Penalized(lambda key: 1.0, lambda p, batch: p), sg.sgd(0.1), steps=1)


@pytest.mark.parametrize(
    "pick",
    [
        lambda logits, y: logits * jax.nn.one_hot(y, 2),
        lambda logits, y: logits[jnp.arange(len(y)), y],
    ],
)
def test_a_column_of_class_labels_is_refused(pick):
    def run(labels):
        loss = lambda w, batch: pick(batch[0] * w, batch[1]).mean()  # noqa: E731
        return sg.train(
            sg.Problem(lambda key: jnp.ones(2), loss, (X, labels)), sg.sgd(0.1), steps=1
        )

    assert not run(Y).diverged
    with pytest.raises(ValueError, match=r"shapes \(6, 1.*\) and \(6,.*squeeze"):
        run(Y[:, None])


def test_the_columns_of_an_evaluation_table_are_matched_by_name():
    frame = pd.DataFrame(X, columns=["a", "b"])
    problem = regression((frame, Y), eval_data={"val": (frame[["b", "a"]][:3], Y[:3])})
    np.testing.assert_array_equal(problem.eval_data["val"][0], X[:3])
