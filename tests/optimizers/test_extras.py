"""Reading the rate, rates per leaf, decay masks and Nesterov's iterate."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxsgd import optimizers as sg
from jaxsgd import schedules

ONES = np.ones(3, np.float32)


class Affine(eqx.Module):
    weight: object
    bias: object

    def __call__(self, x):
        raise AssertionError("A tree of settings was called as a function.")


def test_current_learning_rate_is_that_of_the_next_update(case):
    optimizer = optax.chain(optax.identity(), case(learning_rate=schedules.exponential(1.0, 0.5)))
    state, reference = optimizer.init(ONES), case.reference()
    for rate in (1.0, 0.5, 0.25):
        assert sg.current_learning_rate(state) == rate
        update, state = optimizer.update(ONES, state, ONES)
        assert_allclose(update, reference(ONES, ONES, learning_rate=rate), rtol=1e-5)


def test_current_learning_rate_includes_only_its_own_plateau_factor():
    plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=1)
    theirs = optax.chain(optax.sgd(1.0), plateau)
    optimizer = optax.chain(optax.partition({0: sg.sgd(1.0), 1: theirs}, [0, 1]), plateau)
    state = optimizer.init([1.0, 1.0])
    for _ in range(3):
        updates, state = optimizer.update([1.0, 1.0], state, value=1.0)
    assert jax.jit(sg.current_learning_rate)(state) == -updates[0] == 0.25


def test_current_learning_rate_reads_any_injected_optimizer():
    assert sg.current_learning_rate(optax.inject_hyperparams(optax.lion)(0.5).init(ONES)) == 0.5


def test_current_learning_rate_needs_exactly_one():
    with pytest.raises(ValueError, match="holds no learning rate"):
        sg.current_learning_rate(optax.adam(0.1).init(ONES))
    both = optax.partition({"a": sg.sgd(0.1), "b": sg.adam(0.2)}, ["a", "b"])
    with pytest.raises(ValueError, match=r"2 learning rates.*opt_state\.inner_states\['a'\]"):
        sg.current_learning_rate(both.init([ONES, ONES]))


def test_a_rate_per_leaf(case):
    rates = {"body": 0.5, "head": Affine(schedules.exponential(0.25, 0.5), lambda step: 2.0)}
    params = {"body": [ONES, None, ONES], "head": Affine(ONES, ONES)}
    optimizer = case(learning_rate=sg.per_leaf(rates))
    updates, state = jax.jit(lambda o: o.update(params, o.init(params), params))(optimizer)
    for update, rate in zip(jax.tree.leaves(updates), [0.5, 0.5, 0.25, 2.0], strict=True):
        assert_allclose(update, case.reference(learning_rate=rate)(ONES, ONES), rtol=1e-5)
    assert jax.tree.leaves(sg.current_learning_rate(state)) == [0.5, 0.125, 2.0]


@pytest.mark.parametrize(
    ("rates", "message"),
    [({"b": 0.1}, "learning_rate does not match"), ({"a": None}, r"params\['a'\] has a gradient")],
)
def test_rates_must_cover_the_parameters(rates, message):
    optimizer = sg.sgd(sg.per_leaf(rates))
    with pytest.raises(ValueError, match=message):
        optimizer.update({"a": ONES}, optimizer.init({"a": ONES}))


def decay_of(optimizer, params):
    zeros = jax.tree.map(jnp.zeros_like, params)
    return jax.tree.leaves(optimizer.update(zeros, optimizer.init(params), params)[0])


@pytest.mark.parametrize(
    "mask",
    [Affine(True, False), Affine(np.ones((2, 2), bool), jnp.array(False)), sg.decay_mask],
    ids=["callable module", "arrays", "function"],
)
def test_masks_decay_the_chosen_leaves(mask):
    params, settings = Affine(jnp.ones((2, 2)), jnp.ones(2)), {"weight_decay": 0.5, "mask": mask}
    injected = optax.inject_hyperparams(sg.adamw, static_args="mask")(1.0, **settings)
    for weight, bias in (
        decay_of(sg.adamw(1.0, **settings), params),
        jax.jit(decay_of)(sg.adamw(1.0, **settings), params),
        decay_of(injected, params),
    ):
        assert_allclose(weight, -0.5)
        assert_allclose(bias, 0)


def test_bad_masks_are_refused():
    with pytest.raises(ValueError, match="mask does not match"):
        decay_of(sg.adamw(0.1, mask={"b": True}), {"a": ONES})
    with pytest.raises(TypeError, match="mask holds 'a'"):
        decay_of(sg.adamw(0.1, mask="a"), {"a": ONES})
    with pytest.raises(TypeError, match='static_args="mask"'):
        optax.inject_hyperparams(sg.adamw)(0.1, mask=sg.decay_mask).init(ONES)


def selected(params):
    mask = jax.tree.leaves_with_path(sg.decay_mask(params))
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path, on in mask if on]


def test_decay_mask_goes_by_rank_and_by_name():
    matrix = np.ones((2, 2))
    params = {
        "LayerNorm_0": {"gain": matrix},
        "PreNorm_0": {"dense": {"w": matrix, "b": ONES}},
        "final_norm": matrix,
        "normalizing_flow": {"w": matrix},
        "scale": {"w": matrix, "scale": matrix},
        "temperature": 1.0,
    }
    assert selected(params) == ["PreNorm_0.dense.w", "normalizing_flow.w", "scale.w"]


def test_decay_mask_spares_the_matrix_shaped_bias_of_an_equinox_layer():
    convolution = jax.eval_shape(lambda: eqx.nn.Conv2d(2, 2, 3, key=jax.random.key(0)))
    assert selected(convolution) == ["weight"]


def test_decay_mask_spares_the_matrix_shaped_bias_of_an_nnx_layer(nnx):
    general = nnx.eval_shape(lambda: nnx.LinearGeneral(2, (2, 2), rngs=nnx.Rngs(0)))
    assert selected(nnx.state(general)) == ["kernel.value"]


def test_nesterov_stores_the_look_ahead_and_recovers_the_textbook_iterates():
    optimizer, params = sg.nag(0.1), 1.0
    state = optimizer.init(params)
    assert sg.nesterov_iterate(params, state) == 1
    for stored, textbook in [(0.81, 0.9), (0.5751, 0.729), (0.327321, 0.51759)]:
        update, state = optimizer.update(params, state)
        params += update
        assert_allclose([params, sg.nesterov_iterate(params, state)], [stored, textbook], 1e-6)


def test_nesterov_iterate_is_a_gradient_step_from_the_last_look_ahead(descend):
    """Under a schedule and rates per leaf, inside a partition that another optimizer shares."""
    rates = sg.per_leaf({"a": schedules.exponential(0.4, 0.5), "b": 0.3, "c": 0.0})
    labels = {"a": "nag", "b": "nag", "c": "adam"}
    optimizer = optax.partition({"nag": sg.nag(rates), "adam": sg.adam(0.1)}, labels)
    path, state = descend(optimizer, dict.fromkeys("abc", ONES), dict.fromkeys("abc", np.zeros(3)))
    iterate = sg.nesterov_iterate({name: steps[-1] for name, steps in path.items()}, state)
    assert_allclose(iterate["a"], path["a"][-2] * (1 - 0.1), rtol=1e-5)
    assert_allclose(iterate["b"], path["b"][-2] * (1 - 0.3), rtol=1e-5)
    assert_allclose(iterate["c"], path["c"][-1], rtol=0)


def test_nesterov_iterate_of_an_nnx_model(nnx):
    class Model(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.ones(3))

    model = Model()
    optimizer = nnx.Optimizer(model, sg.nag(0.1), wrt=nnx.Param)
    optimizer.update(model, nnx.state(model))
    iterate = sg.nesterov_iterate(nnx.state(model), optimizer.opt_state)
    assert isinstance(iterate["w"], nnx.Param)
    assert_allclose(iterate["w"][...], 0.9, rtol=1e-6)


def test_nesterov_iterate_needs_nesterov():
    with pytest.raises(ValueError, match="holds no Nesterov momentum"):
        sg.nesterov_iterate(ONES, sg.sgd(0.1, 0.9).init(ONES))
