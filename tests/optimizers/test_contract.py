"""Each optimizer as a citizen of Optax: its wrappers, its trees, and the libraries built on it."""

import os
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState
from numpy.testing import assert_allclose

from jaxsgd import optimizers as sg
from jaxsgd import schedules

START = np.array([1.0, -2.0, 0.5], np.float32)
TARGETS = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)


def types(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), tree)


def test_wrappers_that_leave_the_rule_alone(case, descend, follow):
    wrapped = {
        "chain": optax.chain(optax.clip_by_global_norm(1e6), case()),
        "inject": optax.inject_hyperparams(case.factory)(**case.numbers, **case.flags),
        "masked": optax.masked(case(), True),
        "finite": optax.apply_if_finite(case(), 1),
        "plateau": optax.chain(case(), optax.contrib.reduce_on_plateau(patience=100)),
    }
    optimizer = optax.partition(wrapped, {name: name for name in wrapped})
    params, targets = dict.fromkeys(wrapped, START), dict.fromkeys(wrapped, TARGETS)
    paths, state = descend(optimizer, params, targets, value=1.0, unknown=object())
    expected = follow(case.reference(), START, TARGETS)
    for name, path in paths.items():
        assert_allclose(path, expected, atol=2e-6, err_msg=name)
        assert_allclose(sg.current_learning_rate(state.inner_states[name]), 0.05)


def test_clipping_accumulation_and_skipping(case):
    inner = optax.chain(optax.clip(0.5), case())
    optimizer = optax.apply_if_finite(optax.MultiSteps(inner, 2), 1)
    grads = np.insert(TARGETS, 1, np.nan, axis=0)
    _, updates = jax.lax.scan(
        lambda state, grad: optimizer.update(grad, state, START)[::-1], optimizer.init(START), grads
    )
    reference, expected = case.reference(), np.zeros_like(grads)
    expected[2::2] = [reference(g.clip(-0.5, 0.5), START) for g in TARGETS.reshape(3, 2, 3).mean(1)]
    assert_allclose(updates, expected, atol=1e-6)


def test_lookahead(case):
    optimizer = optax.lookahead(case(), sync_period=1, slow_step_size=0.5)
    start = START / 100  # Lookahead subtracts parameters, which would round away a small step.
    params = optax.LookaheadParams.init_synced(start)
    updates, state = jax.jit(optimizer.update)(TARGETS[0], optimizer.init(params), params)
    assert_allclose(updates.slow, case.reference()(TARGETS[0], start) / 2, rtol=1e-5)
    assert_allclose(sg.current_learning_rate(state), 0.05)


def test_an_injected_rate_can_be_set(case):
    optimizer = optax.inject_hyperparams(case.factory)(**case.numbers, **case.flags)
    state = optax.tree.set(optimizer.init(START), learning_rate=jnp.float32(0.25))
    assert optax.tree.get(state, "learning_rate") == sg.current_learning_rate(state) == 0.25
    expected = case.reference(learning_rate=0.25)(TARGETS[0], START)
    assert_allclose(optimizer.update(TARGETS[0], state, START)[0], expected, rtol=1e-5)


def test_a_state_carries_over_to_another_rate(case):
    state = case(learning_rate=9.0).init(START)
    update, _ = case(learning_rate=lambda step: 0.05).update(TARGETS[0], state, START)
    assert_allclose(update, case.reference()(TARGETS[0], START), rtol=1e-5)


def test_state_has_optax_field_names_and_works_with_its_tree_tools(case):
    optimizer, params = case(), {"w": START}
    state = optimizer.init(params)
    assert optax.tree.get(state, "count") == 0
    marked = optax.tree.map_params(optimizer, lambda _: "slot", state)
    assert [getattr(marked, name) for name in case.slots] == [{"w": "slot"}] * len(case.slots)
    assert marked.count is state.count
    assert marked.next_rate is state.next_rate
    for name in case.slots if case.twin else ():
        theirs = case.twin(**case.numbers).init(params)
        assert_allclose(optax.tree.get(state, name)["w"], optax.tree.get(theirs, name)["w"])


@pytest.mark.parametrize("wide", [False, True])
def test_state_keeps_its_structure_and_dtypes(case, wide):
    dtypes = ["bfloat16", "float16", "float32", "complex64"] + wide * ["float64", "complex128"]
    with jax.enable_x64(wide), jax.numpy_rank_promotion("raise"):
        params = {dtype: jax.ShapeDtypeStruct((2, 3), dtype) for dtype in dtypes}
        params |= {"none": None, "empty": jax.ShapeDtypeStruct((0,), "float32")}
        numbers = {name: np.float64(value) for name, value in case.numbers.items()}
        for optimizer in (case(**numbers), case(learning_rate=schedules.cosine(0.1, 10))):
            state = jax.eval_shape(optimizer.init, params)
            updates, new_state = jax.eval_shape(optimizer.update, params, state, params)
            assert types(updates) == types(params)
            assert types(new_state) == types(state)
    assert all(leaf.dtype.itemsize >= 4 for leaf in jax.tree.leaves(state))
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize("empty", [{}, None, {"a": None, "b": ()}])
def test_empty_trees(case, empty):
    optimizer = case()
    updates, state = optimizer.update(empty, optimizer.init(empty), empty)
    assert updates == empty
    assert state.count == 1


def test_a_none_gradient_leaves_its_parameter_and_state_alone(case):
    optimizer, params = case(), {"free": START, "frozen": START}
    state = optimizer.init(params)
    updates, new_state = optimizer.update({"free": START, "frozen": None}, state, params)
    assert updates["frozen"] is None
    assert all(getattr(new_state, n)["frozen"] is getattr(state, n)["frozen"] for n in case.slots)


def test_state_can_be_donated(case):
    optimizer = case()
    update, _ = jax.jit(optimizer.update, donate_argnums=1)(START, optimizer.init(START), START)
    assert_allclose(update, case.reference()(START, START), rtol=1e-5)


def test_new_values_reuse_the_compiled_program(case):
    traces = []

    @jax.jit
    def rate(optimizer):
        traces.append(None)
        return optimizer.init(START).next_rate

    for peak in (0.25, 0.5):
        assert rate(case(learning_rate=schedules.inverse_time(peak, peak))) == peak
    assert len(traces) == 1


def test_foreign_schedules_and_mask_functions_are_not_leaves():
    optimizer = sg.adamw(optax.constant_schedule(0.1), mask=sg.decay_mask)
    assert jax.tree.leaves(optimizer.update) == [0.9, 0.999, 1e-8, 1e-4]


def test_flax_train_state(case):
    tx = case(learning_rate=schedules.constant(jnp.array(0.05)))
    state = TrainState.create(apply_fn=None, params={"w": START}, tx=tx)
    state = jax.jit(lambda state: state.apply_gradients(grads={"w": TARGETS[0]}))(state)
    state = serialization.from_bytes(state, serialization.to_bytes(state))
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    assert_allclose(state.params["w"], START + case.reference()(TARGETS[0], START), rtol=1e-6)


def test_flax_nnx(case, nnx):
    class Model(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.array(START))

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: jnp.sum(m.w[...] ** 2) / 2)(model))

    model = Model()
    optimizer = nnx.Optimizer(model, case(), wrt=nnx.Param)
    step(model, optimizer)
    assert_allclose(model.w[...], START + case.reference()(START, START), rtol=1e-6)
    rate = sg.current_learning_rate(optimizer.opt_state)
    assert isinstance(rate, jax.Array)
    assert_allclose(rate, 0.05)


def test_equinox(case):
    class Model(eqx.Module):
        w: jax.Array
        activation: object = jax.nn.relu

    @eqx.filter_jit
    def step(model, optimizer):
        state = optimizer.init(eqx.filter(model, eqx.is_array))
        grads = eqx.filter_grad(lambda m: jnp.sum(m.w**2) / 2)(model)
        return eqx.apply_updates(model, optimizer.update(grads, state, model)[0])

    model = step(Model(jnp.array(START)), case())
    assert_allclose(model.w, START + case.reference()(START, START), rtol=1e-6)


FRESH_PROCESS = """
import jax, numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jaxsgd import optimizers as sg, schedules

rate = schedules.warmup(schedules.cosine(0.1, 10, floor=0.01), 2, start=0.01)
factories = [sg.sgd, sg.momentum, sg.nag, sg.adagrad, sg.rmsprop, sg.adam, sg.adamw]
optimizers = [factory(rate) for factory in factories]
jax.config.update("jax_num_cpu_devices", 2)  # Raises if anything above started a backend.

whole = np.arange(1, 5, dtype=np.float32)
step = jax.jit(lambda p, states: [o.update(p, s, p) for o, s in zip(optimizers, states)])
expected = step(whole, [o.init(whole) for o in optimizers])
for axis_type in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("x",), axis_types=(axis_type,))
    with jax.set_mesh(mesh):
        params = jax.device_put(whole, NamedSharding(mesh, PartitionSpec("x")))
        states = [o.init(params) for o in optimizers]
        results = step(params, states)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), results, expected)
    for leaf in jax.tree.leaves((states, results)):
        assert not leaf.ndim or leaf.sharding.is_equivalent_to(params.sharding, 1), leaf.sharding
"""


def test_creation_starts_no_backend_and_sharding_is_kept():
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-c", FRESH_PROCESS], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
