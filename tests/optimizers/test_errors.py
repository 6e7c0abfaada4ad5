"""Bad hyperparameters and bad trees are refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsgd import optimizers as sg

DECAYS = ("momentum", "decay", "b1", "b2")
PARAMS = {"layer": {"w": np.ones(3, np.float32)}}
LEAF = r"\['layer'\]\['w'\]"


def like_params(leaf):
    return {"layer": {"w": leaf}}


@pytest.mark.parametrize(
    "form",
    [float, np.float32, jnp.asarray, lambda x: np.array([0.5, x])],
    ids=["python", "numpy", "jax", "array"],
)
def test_every_hyperparameter_is_validated(case, form):
    for name in case.numbers:
        for bad in [-0.1, np.nan, np.inf] + [1.0, 1.5] * (name in DECAYS):
            with pytest.raises(ValueError, match=rf"^{name} is .*, but it must be"):
                case(**{name: form(bad)})


@pytest.mark.parametrize("bad", ["0.1", True, 1j, np.array(True)])
def test_hyperparameters_must_be_real_numbers(case, bad):
    for name in case.numbers:
        with pytest.raises(TypeError, match=f"^{name} is .* real number"):
            case(**{name: bad})


def test_unflattening_does_not_validate(case):
    assert set(jax.tree.leaves(jax.tree.map(lambda _: "x", case()))) == {"x"}


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: sg.sgd(0.1, nesterov=True), ValueError, "nesterov is True, but momentum is None"),
        (lambda: sg.sgd(0.1, 0.9, nesterov="no"), TypeError, "nesterov .* True or False"),
        (lambda: sg.rmsprop(0.1, eps_in_sqrt=1), TypeError, "eps_in_sqrt .* True or False"),
        (lambda: sg.adam(None), TypeError, "learning_rate is None"),
        (lambda: sg.adam({"w": 0.1}), TypeError, "wrap it in per_leaf"),
        (lambda: sg.per_leaf({"w": -1.0}), ValueError, r"rates\['w'\] is -1.0"),
        (lambda: (o := sg.adamw(0.1)).update(1.0, o.init(1.0)), ValueError, "given no params"),
    ],
)
def test_misuse(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_an_array_hyperparameter_is_not_broadcast(case):
    state = case().init(PARAMS)
    for name in case.numbers:
        with pytest.raises(ValueError, match=rf"{name} has shape \(3,\)"):
            case(**{name: np.full(3, 0.5)}).update(PARAMS, state, PARAMS)


@pytest.mark.parametrize("leaf", [100, np.array([100]), np.array(True), "text"])
def test_parameters_must_be_floating_point(case, leaf):
    with pytest.raises(TypeError, match=f"params{LEAF} has type"):
        case().init(like_params(leaf))


@pytest.mark.parametrize(
    ("grads", "error", "message"),
    [
        (like_params(np.ones((3, 1))), ValueError, rf"grads{LEAF} has shape \(3, 1\).* \(3,\)"),
        (like_params(1.0), ValueError, rf"grads{LEAF} has shape \(\)"),
        (like_params(np.ones(3, int)), TypeError, f"grads{LEAF} has type int"),
        (like_params(np.ones(3, complex)), TypeError, f"grads{LEAF} is complex64"),
        ({"other": np.ones(3)}, ValueError, "different structures"),
    ],
)
def test_gradients_must_match_the_parameters(case, grads, error, message):
    optimizer = case()
    with pytest.raises(error, match=message):
        optimizer.update(grads, optimizer.init(PARAMS), PARAMS)


@pytest.mark.parametrize("factory", [sg.momentum, sg.nag, sg.adagrad, sg.rmsprop, sg.adam])
def test_shapes_are_checked_against_the_state_when_there_are_no_params(factory):
    optimizer = factory(0.1)
    with pytest.raises(ValueError, match=rf"grads{LEAF} has shape \(3, 1\)"):
        optimizer.update(like_params(np.ones((3, 1))), optimizer.init(PARAMS))
