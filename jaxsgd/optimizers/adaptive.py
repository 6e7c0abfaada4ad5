"""AdaGrad and RMSprop, which divide each gradient by the size of the earlier ones."""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple

import jax
import optax
from jax.typing import ArrayLike

from jaxsgd.core.trees import Numeric, PyTree
from jaxsgd.optimizers.hyperparameters import Average, Decay, Flag, NonNegative
from jaxsgd.optimizers.numerics import abs_square, floor_eps, root
from jaxsgd.optimizers.rates import LearningRate
from jaxsgd.optimizers.rule import LeafStep, Rule


class AdagradState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    next_rate: PyTree
    sum_of_squares: PyTree


class RmspropState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    next_rate: PyTree
    nu: PyTree


class RmspropMomentumState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    next_rate: PyTree
    nu: PyTree
    trace: PyTree


class Adagrad(Rule):
    State = AdagradState
    slots = ("sum_of_squares",)

    initial_accumulator_value: NonNegative
    eps: NonNegative
    eps_in_sqrt: Flag

    def accumulator(self, slot: str, param: ArrayLike) -> jax.Array:
        zeros = super().accumulator(slot, param)
        return zeros + self.astype(zeros.dtype).initial_accumulator_value

    def formula(self, rate: Numeric, count: jax.Array) -> LeafStep:
        scale, eps = -rate, floor_eps(self.eps, in_sqrt=self.eps_in_sqrt)

        def step(grad: jax.Array, total: jax.Array) -> tuple[jax.Array, ...]:
            total = total + abs_square(grad)
            return grad * scale / root(total, eps, in_sqrt=self.eps_in_sqrt), total

        return step


class Rmsprop(Rule):
    State: ClassVar[Any] = RmspropState
    slots: ClassVar[tuple[str, ...]] = ("nu",)

    decay: Average
    eps: NonNegative
    eps_in_sqrt: Flag

    def formula(self, rate: Numeric, count: jax.Array) -> LeafStep:
        scale = -rate
        eps = floor_eps(self.eps, in_sqrt=self.eps_in_sqrt)

        def step(grad: jax.Array, nu: jax.Array) -> tuple[jax.Array, ...]:
            nu = nu * self.decay.old + abs_square(grad) * self.decay.new
            return grad * scale / root(nu, eps, in_sqrt=self.eps_in_sqrt), nu

        return step


class RmspropMomentum(Rmsprop):
    State = RmspropMomentumState
    slots = ("nu", "trace")

    momentum: Decay

    def formula(self, rate: Numeric, count: jax.Array) -> LeafStep:
        rmsprop_step = super().formula(rate, count)

        def step(grad: jax.Array, nu: jax.Array, trace: jax.Array) -> tuple[jax.Array, ...]:
            update, nu = rmsprop_step(grad, nu)
            trace = trace * self.momentum + update
            return trace, nu, trace

        return step


def adagrad(
    learning_rate: LearningRate,
    initial_accumulator_value: NonNegative = 0.0,
    eps: NonNegative = 1e-8,
    eps_in_sqrt: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """AdaGrad: steps that shrink with the sum of all squared gradients so far.

    ::

        G ← G + |g|²
        θ ← θ − ηg / (√G + ε)

    Optax's defaults differ: `initial_accumulator_value=0.1, eps=1e-7, eps_in_sqrt=True`.
    PyTorch's `eps` is 1e-10.

    Args:
        learning_rate: η, a number, a schedule or `per_leaf` rates.
        initial_accumulator_value: G before the first step.
        eps: ε.
        eps_in_sqrt: divide by √(G + ε) instead.

    >>> optimizer = adagrad(1.0)
    >>> _, state = optimizer.update(3.0, optimizer.init(0.0))
    >>> print(f"{optimizer.update(4.0, state)[0]:.2f}")
    -0.80
    """
    return Adagrad(learning_rate, initial_accumulator_value, eps, eps_in_sqrt).transformation()


def rmsprop(
    learning_rate: LearningRate,
    decay: Decay = 0.9,
    eps: NonNegative = 1e-8,
    eps_in_sqrt: bool = False,
    *,
    momentum: Decay | None = None,
) -> optax.GradientTransformationExtraArgs:
    """RMSprop: steps scaled by a moving average of the squared gradients.

    ::

        s ← γs + (1 − γ)|g|²
        θ ← θ − ηg / (√s + ε)

    Optax's default is `eps_in_sqrt=True`, and PyTorch's decay is 0.99.

    Args:
        learning_rate: η, a number, a schedule or `per_leaf` rates.
        decay: γ, in [0, 1).
        eps: ε.
        eps_in_sqrt: divide by √(s + ε) instead.
        momentum: heavy-ball momentum on the steps, after the learning rate as in Optax.

    >>> optimizer = rmsprop(0.1, decay=0.75)
    >>> print(f"{optimizer.update(5.0, optimizer.init(0.0))[0]:.2f}")
    -0.20
    """
    if momentum is None:
        return Rmsprop(learning_rate, decay, eps, eps_in_sqrt).transformation()
    return RmspropMomentum(learning_rate, decay, eps, eps_in_sqrt, momentum).transformation()
