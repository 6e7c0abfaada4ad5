"""Gradient descent and its momentum variants."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxsgd.core.trees import Numeric, PyTree
from jaxsgd.optimizers import rates
from jaxsgd.optimizers.hyperparameters import Average, Decay, flag
from jaxsgd.optimizers.rates import LearningRate
from jaxsgd.optimizers.rule import LeafStep, Rule, rate_dtype


class SgdState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    next_rate: PyTree


class HeavyBallState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    next_rate: PyTree
    trace: PyTree


class MomentumState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    next_rate: PyTree
    ema: PyTree


class NesterovState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    next_rate: PyTree
    trace: PyTree
    look_ahead: PyTree = None  # ηβ of the last update: the parameters are θ − look_ahead·trace.


class Sgd(Rule):
    State = SgdState

    def formula(self, rate: Numeric, count: jax.Array) -> LeafStep:
        scale = -rate
        return lambda grad: (grad * scale,)


class HeavyBall(Rule):
    State = HeavyBallState
    slots = ("trace",)

    momentum: Decay

    def formula(self, rate: Numeric, count: jax.Array) -> LeafStep:
        scale = -rate

        def step(grad: jax.Array, trace: jax.Array) -> tuple[jax.Array, ...]:
            trace = trace * self.momentum + grad
            return trace * scale, trace

        return step


class Momentum(Rule):
    State = MomentumState
    slots = ("ema",)

    decay: Average

    def formula(self, rate: Numeric, count: jax.Array) -> LeafStep:
        scale = -rate

        def step(grad: jax.Array, ema: jax.Array) -> tuple[jax.Array, ...]:
            ema = ema * self.decay.old + grad * self.decay.new
            return ema * scale, ema

        return step


class Nesterov(Rule):
    State = NesterovState
    slots = ("trace",)

    momentum: Decay

    def formula(self, rate: Numeric, count: jax.Array) -> LeafStep:
        scale = -rate

        def step(grad: jax.Array, trace: jax.Array) -> tuple[jax.Array, ...]:
            trace = trace * self.momentum + grad
            return (trace * self.momentum + grad) * scale, trace

        return step

    def init(self, params: PyTree) -> NesterovState:
        state = super().init(params)
        return state._replace(look_ahead=jax.tree.map(jnp.zeros_like, state.next_rate))

    def update(
        self, updates: PyTree, state: NesterovState, params: PyTree
    ) -> tuple[PyTree, NesterovState]:
        used = rates.evaluate(self.learning_rate, state.count)
        look_ahead = jax.tree.map(lambda rate: rate * self.momentum, used)
        updates, state = super().update(updates, state, params)
        return updates, state._replace(look_ahead=rates.as_arrays(look_ahead, rate_dtype(state)))


def sgd(
    learning_rate: LearningRate, momentum: Decay | None = None, nesterov: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent, plain or with heavy-ball momentum.

    ::

        v ← βv + g
        θ ← θ − ηv

    Args:
        learning_rate: η, a number, a schedule or `per_leaf` rates.
        momentum: β, in [0, 1). With `None` the step is −ηg and no velocity is kept.
        nesterov: use Nesterov's rule, as `nag` does. Needs `momentum`.

    >>> optimizer = sgd(0.5, momentum=0.5)
    >>> state = optimizer.init(0.0)
    >>> for _ in range(3):
    ...     update, state = optimizer.update(1.0, state)
    ...     print(update)
    -0.5
    -0.75
    -0.875
    """
    if flag("nesterov", nesterov):
        if momentum is None:
            raise ValueError(
                "nesterov is True, but momentum is None. Nesterov's rule needs a momentum: pass "
                "one, such as momentum=0.9."
            )
        return nag(learning_rate, momentum)
    rule = Sgd(learning_rate) if momentum is None else HeavyBall(learning_rate, momentum)
    return rule.transformation()


def momentum(
    learning_rate: LearningRate, decay: Decay = 0.9
) -> optax.GradientTransformationExtraArgs:
    """Descent along a moving average of the gradients.

    ::

        v ← βv + (1 − β)g
        θ ← θ − ηv

    This is heavy ball, `sgd(η(1 − β), momentum=β)`, scaled so that the step under a steady
    gradient does not depend on β.

    Args:
        learning_rate: η, a number, a schedule or `per_leaf` rates.
        decay: β, in [0, 1).

    >>> optimizer = momentum(1.0, decay=0.75)
    >>> print(optimizer.update(1.0, optimizer.init(0.0))[0])
    -0.25
    """
    return Momentum(learning_rate, decay).transformation()


def nag(
    learning_rate: LearningRate, momentum: Decay = 0.9
) -> optax.GradientTransformationExtraArgs:
    """Nesterov's accelerated gradient.

    ::

        v ← βv + ∇ℓ(θ − ηβv)
        θ ← θ − ηv

    As in Optax and PyTorch, the parameters that you hold are the look-ahead point θ − ηβv, where
    the gradient is needed. `nesterov_iterate` recovers θ.

    Args:
        learning_rate: η, a number, a schedule or `per_leaf` rates.
        momentum: β, in [0, 1).

    >>> optimizer = nag(0.1)
    >>> print(f"{optimizer.update(1.0, optimizer.init(1.0))[0]:.2f}")
    -0.19
    """
    return Nesterov(learning_rate, momentum).transformation()
