"""Each optimizer against an independent answer, in every precision and under every transform."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxsgd import optimizers as sg
from jaxsgd import schedules

START = np.array([1.0, -2.0, 0.5])
TARGETS = np.random.default_rng(0).normal(size=(1000, 3))


def first_update(optimizer, grads, params):
    return optimizer.update(grads, optimizer.init(params), params)[0]


def test_follows_the_published_rule_in_float64(case, x64, descend, follow):
    params = {"real": START, "complex": START * (1 + 2j)}
    targets = {"real": TARGETS, "complex": TARGETS + 1j * TARGETS[::-1]}
    path, _ = jax.jit(descend)(case(), params, targets)
    for name in params:
        expected = follow(case.reference(), params[name], targets[name])
        assert_allclose(path[name], expected, rtol=0, atol=1e-12)


def test_agrees_with_optax_for_1000_scheduled_steps(twinned, descend):
    settings = {"learning_rate": optax.cosine_decay_schedule(0.05, 1000, alpha=0.1)}
    twin = twinned.twin(**{**twinned.numbers, **twinned.flags, **settings})
    ours, theirs = jax.jit(
        lambda: [descend(o, jnp.array(START), TARGETS)[0] for o in (twinned(**settings), twin)]
    )()
    assert_allclose(ours, theirs, rtol=0, atol=5e-6)


def test_sgd_with_nesterov_is_nag():
    assert jax.tree.flatten(sg.sgd(0.1, 0.5, nesterov=True)) == jax.tree.flatten(sg.nag(0.1, 0.5))


@pytest.mark.parametrize(
    ("factory", "expected"),
    [
        (sg.momentum, [0.9]),
        (sg.nag, [0.9]),
        (sg.adagrad, [0.0, 1e-8]),
        (sg.rmsprop, [0.9, 1e-8]),
        (sg.adam, [0.9, 0.999, 1e-8]),
        (sg.adamw, [0.9, 0.999, 1e-8, 1e-4]),
    ],
)
def test_leaves_are_the_hyperparameters_with_their_documented_defaults(factory, expected):
    assert jax.tree.leaves(factory(0.1).update) == [0.1, *expected]


def test_half_precision_is_as_accurate_as_its_final_rounding(case):
    """Squares leave float16's range at once, and bfloat16 averages stall within 5,000 steps."""
    grads = {dtype: jnp.array([5e-3, 1, 300], dtype) for dtype in ("float16", "bfloat16")}
    optimizer = case(**({"b2": 0.999} if "b2" in case.numbers else {}))

    def step(state, _):
        updates, state = optimizer.update(grads, state, grads)
        return state, updates

    _, updates = jax.lax.scan(step, optimizer.init(grads), length=5000)
    for dtype, grad in grads.items():
        reference = case.reference(**({"b2": 0.999} if "b2" in case.numbers else {}))
        grad = np.asarray(grad, float)
        expected = [reference(grad, grad) for _ in range(5000)]
        assert updates[dtype].dtype == dtype
        tolerance = float(jnp.finfo(dtype).eps)
        assert_allclose(np.asarray(updates[dtype], float), expected, rtol=tolerance)


def test_float16_adam_keeps_small_and_large_gradients():
    grads = jnp.array([5e-3, 300], jnp.float16)
    assert_allclose(first_update(sg.adam(1e-3, eps=1e-4), grads, grads), [-9.804e-4, -1e-3], 1e-3)


@pytest.mark.parametrize("factory", [sg.adam, sg.adamw])
@pytest.mark.parametrize("decays", [{"b2": 0.999999}, {"b1": 0.999999}, {"b1": 0.0, "b2": 0.0}])
def test_bias_correction_is_accurate_at_both_ends(factory, decays):
    optimizer = factory(1.0, **decays)
    for call in (first_update, jax.jit(first_update)):
        assert_allclose(call(optimizer, 1.0, 0.0), -1, rtol=3e-7)


def test_python_and_traced_hyperparameters_agree(case, descend):
    """A decay near 1 shows whether `1 - decay` was formed before or after rounding."""
    near_one = {name: 0.9999 for name in case.numbers if name in ("b1", "b2", "decay")}
    optimizer = case(learning_rate=1e-3, **near_one)
    start, targets = jnp.zeros(3), TARGETS[:20] + 3
    (python, state), (traced, traced_state) = jax.jit(
        lambda traced: [descend(o, start, targets) for o in (optimizer, traced)]
    )(optimizer)
    assert_allclose(python, traced, rtol=1e-6)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-6), state, traced_state)


def test_a_decay_that_float32_would_round_to_one(case, descend, follow):
    near_one = {name: 1 - 1e-9 for name in case.numbers if name in ("b1", "b2", "decay")}
    numbers, targets = near_one | {"learning_rate": 1e-6}, TARGETS[:9]
    path, _ = descend(case(**numbers), jnp.zeros(3), targets)
    assert_allclose(path, follow(case.reference(**numbers), np.zeros(3), targets), rtol=1e-4)
    traced, _ = jax.jit(descend)(case(**numbers), jnp.zeros(3), targets)
    assert (np.sign(traced[0]) == np.sign(path[0])).all()  # It moves, though jit rounds the decay.


def test_float32_hyperparameters_vmap_over_bfloat16_in_a_scan(case, descend, follow):
    scales = np.array([1.0, 0.5], np.float32)
    start, targets = jnp.array(START, jnp.bfloat16), jnp.array(TARGETS[:3], jnp.bfloat16)
    numbers = {name: value * scales for name, value in case.numbers.items()}
    paths, state = jax.jit(
        jax.vmap(lambda n: descend(case(**n), start, targets), out_axes=0),
    )(numbers)
    assert paths.dtype == jnp.bfloat16
    assert_array_equal(state.count, 3)
    for index, path in enumerate(paths):
        reference = case.reference(**{name: float(v[index]) for name, v in numbers.items()})
        assert_allclose(np.asarray(path, float), follow(reference, START, TARGETS[:3]), atol=0.02)


def test_count_is_not_batched_with_the_hyperparameters(case):
    def count(numbers):
        optimizer = case(**numbers)
        return optimizer.update(numbers["learning_rate"], optimizer.init(0.0), 0.0)[1].count

    numbers = {name: jax.ShapeDtypeStruct((2,), jnp.float32) for name in case.numbers}
    assert jax.eval_shape(jax.vmap(count, out_axes=None), numbers).shape == ()


def test_hypergradients_match_differences_at_a_zero_gradient(case, x64, descend, follow):
    start, targets = np.array([1.0, 0.0]), np.zeros((3, 2))

    def loss(numbers):
        return jnp.sum(descend(case(**numbers), start, targets)[0][-1] ** 2) / 2

    def reference_loss(**changes):
        return np.sum(follow(case.reference(**changes), start, targets)[-1] ** 2) / 2

    for name, derivative in jax.jit(jax.grad(loss))(case.numbers).items():
        low, mid, high = (reference_loss(**{name: case.numbers[name] + h}) for h in (0, 1e-6, 2e-6))
        assert_allclose(derivative, (4 * mid - 3 * low - high) / 2e-6, rtol=1e-5, atol=1e-8)


def test_adam_rate_gradient_and_curvature_at_a_zero_gradient(descend):
    def loss(rate):
        return jnp.sum(descend(sg.adam(rate), jnp.array([1.0, 0.0]), jnp.zeros((2, 2)))[0][-1] ** 2)

    slope, curvature = jax.jit(jax.value_and_grad(jax.grad(loss)))(0.1)
    assert_allclose(slope / 2, -1.592898, rtol=1e-6)
    assert np.isfinite(curvature)


def test_adam_decays_have_the_right_derivative_at_zero():
    # The first update is −η·sign(g) whatever the decays are.
    slopes = jax.grad(lambda b: first_update(sg.adam(1.0, *b), 2.0, 0.0))((0.0, 0.0))
    assert_allclose(slopes, 0, atol=1e-6)


@pytest.mark.parametrize("factory", [sg.adagrad, sg.rmsprop, sg.adam, sg.adamw])
def test_zero_eps_and_a_zero_gradient_give_no_update(factory):
    flags = [{"eps_in_sqrt": True}] if factory in (sg.adagrad, sg.rmsprop) else []
    for options in [{}, *flags]:
        assert first_update(factory(0.1, eps=0.0, **options), 0.0, 0.0) == 0


def test_a_nan_gradient_is_not_hidden(case):
    assert np.isnan(first_update(case(), np.nan, 0.0))


def test_count_saturates(case):
    largest = np.iinfo(np.int32).max
    optimizer = case(learning_rate=schedules.constant(0.1))
    state = optimizer.init(1.0)._replace(count=jnp.int32(largest))
    update, state = optimizer.update(1.0, state, 1.0)
    assert state.count == largest
    assert -np.inf < update < 0


def test_adam_costs_one_root_and_one_division_per_element():
    params, optimizer = jnp.ones(7), sg.adam(0.1)
    text = jax.jit(optimizer.update).lower(params, optimizer.init(params)).as_text()
    per_element = [line for line in text.splitlines() if line.endswith(": tensor<7xf32>")]
    counts = {op: sum(f"stablehlo.{op}" in line for line in per_element) for op in ("sqrt", "div")}
    assert counts == {"sqrt": 1, "div": 1}
    assert len(per_element) <= 12  # Eleven operations and the return.
