"""Each schedule against its formula in plain Python, with concrete and with traced arguments."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxsgd import optimizers
from jaxsgd import schedules as s


def cosine(t, peak, total_steps, floor):
    return floor + (peak - floor) * (1 + math.cos(math.pi * min(t / total_steps, 1))) / 2


def warmup_cosine(t, peak, warmup_steps, total_steps, floor, start):
    if t < warmup_steps:
        return start + (peak - start) * t / warmup_steps
    return cosine(t - warmup_steps, peak, total_steps - warmup_steps, floor)


def warmup_stable_decay(t, peak, warmup_steps, total_steps, decay_steps, floor, start):
    if t < warmup_steps:
        return start + (peak - start) * t / warmup_steps
    return np.interp(t, [total_steps - decay_steps, total_steps], [peak, floor])


def warm_restarts(t, peak, period, growth, floor):
    while t >= period:
        t, period = t - period, period * growth
    return cosine(t, peak, period, floor)


def cyclical(t, peak, period, floor):
    return np.interp(t % period, [0, period / 2, period], [floor, peak, floor])


def warmup(t, schedule, warmup_steps, start):
    return np.interp(t, [0, warmup_steps], [start, schedule])


# A schedule, its formula, and two values for each argument.
PEAK, FLOOR = {"peak": (0.1, 0.7)}, {"floor": (0.0, 0.01)}
RISE = {"warmup_steps": (0, 7), "start": (0.0, 1e-3)}
GEOMETRIC = {**PEAK, "period": (41, 47), "factor": (0.5, 1.0)}
TABLE = [
    (s.constant, lambda t, peak: peak, PEAK),
    (s.inverse_time, lambda t, peak, decay: peak / (1 + decay * t), {**PEAK, "decay": (0.0, 0.3)}),
    (s.polynomial, lambda t, peak, power: peak / (t + 1) ** power, {**PEAK, "power": (0.0, 0.6)}),
    (s.step_decay, lambda t, peak, period, factor: peak * factor ** (t // period), GEOMETRIC),
    (s.exponential, lambda t, peak, period, factor: peak * factor ** (t / period), GEOMETRIC),
    (s.cosine, cosine, {**PEAK, "total_steps": (100, 333), **FLOOR}),
    (s.warmup_cosine, warmup_cosine, {**PEAK, "total_steps": (100, 333), **FLOOR, **RISE}),
    (
        s.warmup_stable_decay,
        warmup_stable_decay,
        {**PEAK, "total_steps": (100, 333), "decay_steps": (93, 20), **FLOOR, **RISE},
    ),
    (s.warm_restarts, warm_restarts, {**PEAK, "period": (41, 7), "growth": (1, 3), **FLOOR}),
    (s.cyclical, cyclical, {**PEAK, "period": (41, 10), **FLOOR}),
    (s.warmup, warmup, {"schedule": (0.1, 0.7), **RISE}),
]
each_schedule = pytest.mark.parametrize(
    ("schedule", "formula", "arguments"), TABLE, ids=[row[0].__name__ for row in TABLE]
)
STEPS = np.arange(1000)


def pick(arguments, index):
    return {name: values[index] for name, values in arguments.items()}


def expected_rates(formula, arguments):
    return np.array([[formula(t, **pick(arguments, i)) for t in range(1000)] for i in (0, 1)])


@each_schedule
def test_formula_in_float64(schedule, formula, arguments, x64):
    rates = jax.jit(lambda t: [schedule(**pick(arguments, i))(t) for i in (0, 1)])(STEPS)
    assert_allclose(rates, expected_rates(formula, arguments), rtol=1e-12, atol=1e-16)


@each_schedule
def test_python_and_vmapped_arguments_in_float32(schedule, formula, arguments):
    @jax.jit
    def both(batched, t):
        python = jnp.stack([schedule(**pick(arguments, i))(t) for i in (0, 1)])
        return python, jax.vmap(lambda a: schedule(**a)(t))(batched)

    for rates in both({name: np.array(values) for name, values in arguments.items()}, STEPS):
        assert rates.dtype == jnp.float32
        assert_allclose(rates, expected_rates(formula, arguments), rtol=2e-6)


@each_schedule
def test_derivatives_are_finite_and_the_last_step_is_in_range(schedule, formula, arguments):
    def total(arguments):
        rates = schedule(**arguments)(np.append(STEPS, np.iinfo(np.int32).max))
        return rates[:-1].sum(), rates[-1]

    batched = {name: np.array(values, float) for name, values in arguments.items()}
    slopes, last = jax.jit(jax.vmap(jax.grad(total, has_aux=True)))(batched)
    assert np.isfinite(jax.tree.leaves(slopes)).all()
    assert ((last >= 0) & (last <= np.float32(PEAK["peak"]))).all()


@each_schedule
def test_every_argument_is_validated(schedule, formula, arguments):
    for name in arguments:
        lowest = [0] if name in ("period", "total_steps", "factor", "growth") else []
        for bad in (-1, math.nan, math.inf, np.float32(-1), *lowest):
            with pytest.raises(ValueError, match=f"^{name} is .*, but it must be"):
                schedule(**{**pick(arguments, 1), name: bad})


@each_schedule
def test_is_a_frozen_hashable_pytree_of_its_arguments(schedule, formula, arguments):
    values = pick(arguments, 1)
    built = schedule(**values)
    assert sorted(jax.tree.leaves(built)) == sorted(values.values())
    assert {built} == {jax.tree.map(lambda x: x, built)}
    assert set(jax.tree.leaves(jax.tree.map(lambda _: "x", built))) == {"x"}
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(built, next(iter(values)), 1.0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: s.cosine(0.1, 10, floor=0.2), "floor is 0.2, but it must be at most peak"),
        (lambda: s.cyclical(0.1, 10, floor=0.2), "floor is 0.2"),
        (lambda: s.warm_restarts(0.1, 10, floor=0.2), "floor is 0.2"),
        (lambda: s.warmup_cosine(0.1, 2, 10, start=0.2), "start is 0.2"),
        (lambda: s.warmup_cosine(0.1, 10, 10), "warmup_steps is 10, but it must be below total"),
        (lambda: s.exponential(0.1, factor=1.5), "factor is 1.5"),
        (lambda: s.warm_restarts(0.1, 10, growth=0.5), "growth is 0.5"),
        (lambda: s.linear_scaling(0.1, 0, 32), "batch_size is 0"),
        (lambda: s.linear_scaling(-0.1, 64, 32), "learning_rate is -0.1"),
    ],
)
def test_inconsistent_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_vmap_over_the_peak_of_warmup_cosine():
    rates = jax.vmap(lambda peak: s.warmup_cosine(peak, 2, 10)(6))(jnp.array([0.1, 0.2]))
    assert_allclose(rates, [0.05, 0.1], rtol=1e-6)


def test_a_warmup_of_no_steps_starts_at_the_peak():
    assert s.warmup(s.constant(0.1), 0)(0) == s.warmup_cosine(0.1, 0, 10)(0) == np.float32(0.1)


def test_warmup_of_an_unsigned_step():
    schedule = s.warmup(s.inverse_time(1.0, decay=1.0), warmup_steps=2)
    assert_allclose(schedule(jnp.arange(4, dtype=jnp.uint32)), [0, 0.5, 1, 0.5])


def test_tiny_end_points_survive_rounding():
    rates = [
        s.warmup(0.1, 10, start=1e-9)(0),
        s.warmup_cosine(0.1, 10, 20, start=1e-9)(0),
        s.warmup_cosine(0.1, 10, 20, floor=1e-9)(20),
        s.cosine(0.1, 10, floor=1e-9)(10),
        s.cyclical(0.1, 10, floor=1e-9)(10),
    ]
    assert_array_equal(rates, np.float32(1e-9))


def test_warmup_shifts_a_foreign_schedule_and_keeps_the_step_an_integer():
    table = jnp.array([4.0, 3.0, 2.0])
    assert_array_equal(s.warmup(lambda t: table[t], 2)(np.arange(5)), [0, 2, 4, 3, 2])


@pytest.mark.parametrize(("period", "growth"), [(10, 2), (7, 3), (64, 1.5), (41, 1)])
def test_restarts_land_on_the_exact_step(period, growth):
    starts = np.cumsum([period * growth**n for n in range(7)]).astype(int)
    before, at = jax.jit(s.warm_restarts(1.0, period, growth))(np.stack([starts - 1, starts]))
    assert_allclose(at, 1, rtol=1e-6)
    assert (before < 0.05).all()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (s.step_decay(0.1, 300), optax.exponential_decay(0.1, 300, 0.1, staircase=True)),
        (s.exponential(0.1, 0.9, 50), optax.exponential_decay(0.1, 50, 0.9)),
        (s.cosine(0.1, 500, floor=0.01), optax.cosine_decay_schedule(0.1, 500, alpha=0.1)),
        (
            s.warmup_cosine(0.1, 50, 500, floor=0.01, start=0.02),
            optax.warmup_cosine_decay_schedule(0.02, 0.1, 50, 500, end_value=0.01),
        ),
        (s.warmup(0.1, 50, start=0.02), optax.warmup_constant_schedule(0.02, 0.1, 50)),
    ],
)
def test_agrees_with_optax(ours, theirs):
    assert_allclose(*jax.jit(lambda t: (ours(t), theirs(t)))(STEPS), rtol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "stall"), [(s.exponential(0.1), 0.128251), (s.step_decay(0.1, 10), 0.311853)]
)
def test_a_finite_sum_stalls_gradient_descent(schedule, stall, x64):
    optimizer = optimizers.sgd(schedule)

    def step(_, carry):
        update, state = optimizer.update(*carry)
        return carry[0] + update, state

    theta, _ = jax.lax.fori_loop(0, 2000, step, (jnp.float64(1), optimizer.init(1.0)))
    assert_allclose(theta, stall, rtol=0, atol=5e-7)


def test_linear_scaling():
    assert s.linear_scaling(0.25, 128, 32) == 1
    assert_allclose(s.linear_scaling(s.inverse_time(0.25, 1.0), 128, 32)(np.arange(2)), [1, 0.5])
    scaled = jax.vmap(lambda size: s.linear_scaling(optax.constant_schedule(0.25), size, 32)(0))
    assert_allclose(scaled(np.array([16, 64])), [0.125, 0.5])


MEETS, SUM, SQUARES = "Ση is infinite and Ση² is finite", "Ση is finite", "Ση² is infinite"


@pytest.mark.parametrize(
    ("schedule", "reason"),
    [
        (0.1, SQUARES),
        (s.constant(0.1), SQUARES),
        (s.inverse_time(0.1, 0.01), MEETS),
        (s.inverse_time(0.1, 0.0), SQUARES),
        (s.inverse_time(0.0, 0.01), "Ση is 0"),
        (s.step_decay(0.1, 10), SUM),
        (s.step_decay(0.1, 10, factor=1), SQUARES),
        (s.exponential(0.1), SUM),
        (s.polynomial(0.1, 0.5), SQUARES),
        (s.polynomial(0.1, 0.51), MEETS),
        (s.polynomial(0.1, 1), MEETS),
        (s.polynomial(0.1, 1.01), SUM),
        (s.cosine(0.1, 10), SUM),
        (s.cosine(0.1, 10, floor=0.01), SQUARES),
        (s.warmup_cosine(0.1, 2, 10), SUM),
        (s.warmup_cosine(0.1, 2, 10, floor=0.01), SQUARES),
        (s.warm_restarts(0.1, 10), SQUARES),
        (s.cyclical(0.1, 10), SQUARES),
        (s.warmup(s.polynomial(0.1, 0.75), 5), MEETS),
        (s.warmup(s.exponential(0.1), 5), SUM),
        (s.linear_scaling(s.inverse_time(0.1, 1.0), 64, 32), MEETS),
    ],
    ids=str,
)
def test_robbins_monro(schedule, reason):
    verdict = s.robbins_monro(schedule)
    assert bool(verdict) is verdict.satisfied is (reason == MEETS)
    assert verdict.reason.startswith(reason)


def test_robbins_monro_does_not_guess():
    with pytest.raises(TypeError, match="is unknown"):
        s.robbins_monro(s.warmup(optax.constant_schedule(0.1), 5))
    with pytest.raises(TypeError, match="traced or batched"):
        jax.jit(s.robbins_monro)(s.polynomial(0.1, 1.0))


@pytest.mark.parametrize(
    "make",
    [
        lambda: s.warmup_cosine(1, 0.1, 100),
        lambda: s.warmup(0.1, 0.05),
        lambda: s.cosine(1, 0.9),
        lambda: s.step_decay(1, period=0.3),
        lambda: s.warm_restarts(1, period=0.25),
    ],
)
def test_a_length_is_never_a_fraction_of_the_run(make):
    with pytest.raises(ValueError, match="must be a number of steps"):
        make()
