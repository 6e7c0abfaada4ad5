import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.special import expit, log_softmax

import jaxsgd as sg
from jaxsgd.problems import linear_regression, logistic_regression, mlp_classifier

RNG = np.random.default_rng(0)
X = RNG.integers(0, 100, size=(60, 4)).astype(float)
Y = (X[:, 0] + RNG.normal(0, 20, 60) > 50).astype(int)
THREE = np.repeat([0, 1, 2], [30, 20, 10])
KEY = jax.random.key(0)


def assert_same_rows(first, second):
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X.tolist(), Y.tolist()),
        (X.astype(np.uint8), Y.astype(bool)),
        (X.astype(np.float16), Y[:, None].astype(float)),
        (X.astype(">i8"), 2 * Y - 1),
        (jnp.asarray(X, jnp.bfloat16), jnp.asarray(Y)),
        (X.reshape(-1, 2, 2), np.array(["no", "yes"])[Y].tolist()),
        (pd.DataFrame(X).astype("Int64"), pd.Series(np.array(["no", "yes"])[Y], dtype="category")),
        (scipy.sparse.csr_array(X), pd.DataFrame({"y": Y}, index=np.arange(60)[::-1])),
    ],
)
def test_input_as_people_have_it(x, y):
    assert_same_rows(logistic_regression(x, y), logistic_regression(X, Y))


def test_one_feature_and_a_column_of_targets():
    assert_same_rows(linear_regression(X[:, 0], X[:, 1:2]), linear_regression(X[:, :1], X[:, 1]))


def test_a_column_of_labels_does_not_broadcast():
    problem = logistic_regression([[2], [-2]], [[1], [0]], validation=0, scaling=None)
    loss = problem.loss({"w": jnp.ones(1), "b": jnp.zeros(())}, problem.data)
    assert float(loss) == pytest.approx(0.1269, abs=1e-4)


@pytest.mark.parametrize("scaling", ["standard", "minmax"])
def test_scaling_sees_only_training_rows(scaling):
    x = np.column_stack([X, np.full(60, 0.1)])
    problem = logistic_regression(x, Y, validation=(x[:5] + 1000, Y[:5]), scaling=scaling)
    shift, scale = (X.mean(0), X.std(0)) if scaling == "standard" else (X.min(0), np.ptp(X, 0))
    np.testing.assert_allclose(problem.data[0][:, :4], (X - shift) / scale, atol=1e-6)
    np.testing.assert_allclose(problem.eval_data["val"][0][:, :4], (X[:5] + 1000 - shift) / scale)
    assert not problem.data[0][:, 4].any()
    split = logistic_regression(X, Y, scaling=scaling).data[0]
    np.testing.assert_allclose(
        split.mean(0) if scaling == "standard" else split.min(0), 0, atol=1e-6
    )


def test_the_split_is_a_stratified_partition():
    held = []
    for seed in (0, 1):
        problem = logistic_regression(np.arange(60), THREE, scaling=None, seed=seed)
        rows, labels = problem.eval_data["val"]
        assert np.bincount(labels).tolist() == [6, 4, 2]
        assert sorted(np.concatenate([rows, problem.data[0]]).ravel()) == list(range(60))
        held.append(rows.tolist())
    assert held[0] != held[1]
    rare = logistic_regression(np.arange(6), [0, 0, 1, 2, 3, 3], validation=0.5)
    assert set(rare.data[1].tolist()) == {0, 1, 2, 3}


def test_regression_reaches_least_squares(x64):
    problem = linear_regression(X[:, :2], X[:, 2:], validation=0)
    run = sg.train(problem, sg.sgd(1.0), steps=100)
    design = np.column_stack([X[:, :2], np.ones(60)])
    fitted = design @ np.linalg.lstsq(design, X[:, 2:])[0]
    np.testing.assert_allclose(problem.predict(run.params, X[:, :2]), fitted)


def test_binary_gradient_is_the_hand_derived_one(x64):
    problem = logistic_regression(X, Y, l2=0.3)
    (x, y), params = map(np.asarray, problem.data), problem.init(KEY)
    residual = expit(x @ params["w"]) - y
    grads = jax.grad(problem.loss)(params, problem.data)
    np.testing.assert_allclose(grads["w"], residual @ x / len(x) + 0.3 * params["w"])
    np.testing.assert_allclose(grads["b"], residual.mean())


def test_validation_metrics_are_free_of_the_penalty(x64):
    problem = logistic_regression(X, THREE, l2=0.5)
    run = sg.train(problem, sg.sgd(0.1), steps=5)
    x, y = map(np.asarray, problem.eval_data["val"])
    logs = log_softmax(x @ np.asarray(run.params["w"]) + np.asarray(run.params["b"]), axis=1)
    assert run.history["val_loss"][-1] == pytest.approx(-logs[np.arange(len(y)), y].mean())
    assert run.history["val_accuracy"][-1] == pytest.approx(np.mean(logs.argmax(axis=1) == y))


@pytest.mark.parametrize(("init", "variance"), [("xavier", 2 / 2004), ("he", 2 / 4)])
def test_initialization(init, variance):
    first, _ = mlp_classifier(X, Y, hidden=2000, init=init).init(KEY)
    assert np.var(first["w"]) == pytest.approx(variance, rel=4 * np.sqrt(2 / 8000))


def test_a_sweep_varies_the_model():
    axes = {"hidden": [(4,), (5, 3)], "activation": "tanh", "l2": [0.0, 0.1], "init_scale": 0.5}
    space = sg.grid(sg.sgd, learning_rate=0.1, **axes)
    result = sg.sweep(mlp_classifier(X, THREE), space, seeds=1, steps=5, batch_size=8)
    alone = mlp_classifier(X, THREE, hidden=(5, 3), activation="tanh", l2=0.1).bind(init_scale=0.5)
    run = sg.train(alone, sg.sgd(0.1), steps=5, batch_size=8)
    np.testing.assert_allclose(result.history["val_loss"][3, 0], run.history["val_loss"], 1e-5)


def test_prediction_keeps_labels_column_names_and_a_bound_activation():
    table, labels = pd.DataFrame(X, columns=list("abcd")), np.array(["no", "yes"])[Y]
    problem = mlp_classifier(table, labels, hidden=4, validation=(table[list("dcba")], labels))
    problem = problem.bind(activation="tanh")
    run = sg.train(problem, sg.adam(0.1), steps=20)
    shuffled = table[list("badc")]
    accuracy = np.mean(problem.predict(run.params, shuffled) == labels)
    assert accuracy == pytest.approx(float(run.history["val_accuracy"][-1]))
    chances = problem.probabilities(run.params, shuffled)[np.arange(60), Y]
    assert -np.log(chances).mean() == pytest.approx(float(run.history["val_loss"][-1]), rel=1e-5)


def replaced(values, value):
    return [*values[:7].tolist(), value, *values[8:].tolist()]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": replaced(THREE, 3), "classes": 3}, "3 in row 7"),
        ({"y": replaced(THREE, -1), "classes": 3}, "-1 in row 7"),
        ({"y": replaced(THREE, 0.5)}, "0.5 in row 7"),
        ({"y": replaced(THREE.astype(str), np.nan)}, "nan in row 7"),
        ({"y": pd.Series(replaced(THREE, None), dtype="Int64")}, "in row 7"),
        ({"validation": (X, replaced(THREE, 3))}, "y_val holds 3 in row 7"),
        ({"x": replaced(X, [0, 0, np.nan, 0])}, "nan in row 7, column 2"),
        ({"x": replaced(X, [0, 0, pd.NA, 0])}, "nan in row 7, column 2"),
        ({"x": replaced(X, [0, 0, "a", 0])}, "real numbers"),
        ({"x": X[:-1]}, "59 rows and y has 60"),
        ({"x": []}, "one or more rows"),
        ({"y": np.eye(3)[THREE]}, "one-hot"),
        ({"y": np.zeros(60)}, "two or more"),
        ({"validation": (X[:, :2], THREE)}, "x_val has 2 features"),
        ({"validation": 1}, "fraction"),
        ({"validation": 0.001}, "holds out none"),
        ({"scaling": "robust"}, "scaling must be"),
        ({"init": "lecun"}, "init must be"),
        ({"activation": "step"}, "activation must be"),
        ({"hidden": (8, 0)}, "width in hidden"),
        ({"l2": -1}, "l2 must be"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        mlp_classifier(**{"x": X, "y": THREE} | options)


def test_a_replaced_activation_is_used_in_training_as_in_prediction():
    replaced = dataclasses.replace(mlp_classifier(X, Y, hidden=2), activation="tanh")
    built = mlp_classifier(X, Y, hidden=2, activation="tanh")
    params = [{"w": np.ones((4, 2)), "b": np.ones(2)}, {"w": np.ones(2), "b": np.ones(())}]
    found, expected = (p.objective(params, None, p.data, KEY)[0] for p in (replaced, built))
    assert found == expected


def test_predict_takes_a_run_and_makes_no_label_of_nan():
    problem = logistic_regression(X, Y)
    run = sg.train(problem, sg.sgd(0.1), steps=1)
    np.testing.assert_array_equal(problem.predict(run, X), problem.predict(run.params, X))
    with pytest.raises(ValueError, match="NaN for row 0"):
        problem.predict({**run.params, "b": np.array(np.nan)}, X)


def test_validation_targets_are_matched_by_name():
    y = pd.DataFrame(X[:, :2], columns=["a", "b"])
    problem = linear_regression(X, y, validation=(X, y[["b", "a"]]))
    np.testing.assert_array_equal(problem.eval_data["val"][1], problem.data[1])


def test_masked_entries_are_missing():
    with pytest.raises(ValueError, match="x holds nan in row 1"):
        linear_regression(np.ma.masked_equal([1, -999, 3], -999), [1, 2, 3], validation=0)
    with pytest.raises(ValueError, match="y holds nan in row 2"):
        logistic_regression([1, 2, 3], np.ma.masked_equal([0, 1, -1], -1), validation=0)


def test_a_feature_that_varies_only_by_rounding_is_constant():
    problem = linear_regression([0.3, 0.1 + 0.2], [1, 2], validation=0)
    np.testing.assert_allclose(problem.scaler([0.3, 0.4]), [[0], [0.1]], atol=1e-12)


@pytest.mark.parametrize("scaling", ["standard", "minmax"])
def test_targets_are_scaled_and_predictions_are_not(scaling):
    masses = 3500 + 8 * (X[:, 0] - 50) + 5 * X[:, 1]
    problem = linear_regression(X, masses, validation=(X[:9], masses[:9] + 40), scaling=scaling)
    run = sg.train(problem, sg.adam(0.01), epochs=300, batch_size=8)
    np.testing.assert_allclose(problem.predict(run.params, X), masses, rtol=2e-3)
    assert run.history["val_mae"][-1] == pytest.approx(40, abs=3)


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, pd.DataFrame])
@pytest.mark.parametrize("scaling", ["standard", "minmax"])
def test_a_column_that_varies_by_a_float32_rounding_step_is_constant(form, scaling):
    column = np.where(
        np.arange(60) % 3, np.float32(0.3), np.nextafter(np.float32(0.3), np.float32(1))
    )
    x = np.c_[column, np.float32(1e7) + Y.astype(np.float32)]
    scaled = logistic_regression(form(x), Y, scaling=scaling).scaler([[0.31, 1e7], [0.31, 1e7 + 1]])
    assert scaled[0, 0] == pytest.approx(0.01, rel=1e-4)
    assert scaled[1, 1] - scaled[0, 1] >= 1  # Whole numbers are exact, however close.


def test_the_parameters_of_a_sweep_know_their_activation(tmp_path):
    problem = mlp_classifier(X, THREE, hidden=4)
    space = sg.grid(
        sg.adam, learning_rate=0.1, activation=["relu", "tanh", jax.nn.sigmoid, jnp.sin]
    )
    result = sg.sweep(problem, space, seeds=1, steps=5, store=tmp_path)
    for source in (result, sg.load(tmp_path)):
        for config, activation in enumerate([jax.nn.relu, jnp.tanh, jax.nn.sigmoid, jnp.sin]):
            first, last = params = source.params(config, 0)
            logits = activation(problem.scaler(X) @ first["w"] + first["b"]) @ last["w"] + last["b"]
            if activation is jnp.sin:
                with pytest.raises(ValueError, match=r"function sin.*bind\(activation"):
                    problem.predict(params, X)
            bound = problem.bind(activation=jnp.sin) if activation is jnp.sin else problem
            np.testing.assert_allclose(bound.probabilities(params, X), jax.nn.softmax(logits), 1e-4)


def test_sample_weights_give_weighted_least_squares_and_weighted_metrics():
    rng = np.random.default_rng(0)
    x, y, weights = rng.normal(size=(40, 2)), rng.normal(size=40), rng.uniform(0, 5, 40)
    test = x[30:], y[30:], weights[30:]
    options = {"validation": 0, "test": test, "sample_weight": list(weights[:30])}
    problem = sg.problems.linear_regression(x[:30], y[:30], **options)
    run = sg.train(problem, sg.sgd(0.5), steps=200)
    design, root = np.c_[x, np.ones(40)], np.sqrt(weights[:30])
    expected = design[30:] @ np.linalg.lstsq(design[:30] * root[:, None], y[:30] * root)[0]
    np.testing.assert_allclose(problem.predict(run, x[30:]), expected, rtol=1e-4)
    error = np.average(np.abs(expected - y[30:]), weights=weights[30:])
    np.testing.assert_allclose(run.history["test_mae"][-1], error, rtol=1e-4)


def test_the_test_rows_are_apart_from_the_others_and_keep_their_weights():
    rows = np.arange(100.0)
    options = {"validation": 0.2, "test": 0.3, "scaling": None, "sample_weight": rows + 1}
    problem = sg.problems.logistic_regression(rows, rows < 10, **options)
    sets = [problem.data, problem.eval_data["val"], problem.eval_data["test"]]
    assert [(len(y), y.sum()) for _, y, _ in sets] == [(50, 5), (20, 2), (30, 3)]
    assert sorted(np.concatenate([x[:, 0] for x, _, _ in sets])) == list(rows)
    for x, _, weights in sets:
        np.testing.assert_allclose(weights, (x[:, 0] + 1) / (x + 1).mean(), rtol=1e-5)
