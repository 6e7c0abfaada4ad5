"""Adam and AdamW, which keep bias-corrected averages of the gradient and of its square."""

from __future__ import annotations

from typing import NamedTuple

import jax
import optax
from jax import lax
from jax.typing import ArrayLike

from jaxsgd.core.trees import Numeric, PyTree
from jaxsgd.optimizers.hyperparameters import Average, Decay, NonNegative
from jaxsgd.optimizers.masks import Mask, select
from jaxsgd.optimizers.numerics import abs_square, bias_correction, floor_eps, root
from jaxsgd.optimizers.rates import LearningRate
from jaxsgd.optimizers.rule import LeafStep, Rule, cast


class AdamState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    next_rate: PyTree
    mu: PyTree
    nu: PyTree


class Adam(Rule):
    State = AdamState
    slots = ("mu", "nu")

    b1: Average
    b2: Average
    eps: NonNegative

    def formula(self, rate: Numeric, count: jax.Array) -> LeafStep:
        # η·(m/c₁) / (√(v/c₂) + ε) = (η√c₂/c₁)·m / (√v + ε√c₂), so the corrections cost nothing
        # per element.
        t = count.astype(rate.dtype)
        root_c2 = lax.sqrt(bias_correction(self.b2.new, t))
        scale = -rate * root_c2 / bias_correction(self.b1.new, t)
        eps = floor_eps(self.eps * root_c2)

        def step(grad: jax.Array, mu: jax.Array, nu: jax.Array) -> tuple[jax.Array, ...]:
            mu = mu * self.b1.old + grad * self.b1.new
            nu = nu * self.b2.old + abs_square(grad) * self.b2.new
            return mu * scale / root(nu, eps), mu, nu

        return step


class AdamW(Adam):
    weight_decay: NonNegative
    mask: Mask

    def operands(self, params: PyTree, grads: PyTree) -> list[list[ArrayLike | None]]:
        if params is None and grads is not None:
            raise ValueError(
                "adamw was given no params, but weight decay needs them. Call "
                "update(grads, state, params)."
            )
        return [select(self.mask, params, grads)]

    def formula(self, rate: Numeric, count: jax.Array) -> LeafStep:
        adam_step, shrink = super().formula(rate, count), rate * self.weight_decay

        def step(
            grad: jax.Array, mu: jax.Array, nu: jax.Array, decayed: ArrayLike | None
        ) -> tuple[jax.Array, ...]:
            update, mu, nu = adam_step(grad, mu, nu)
            if decayed is not None:
                update = update - cast(decayed, update.dtype) * shrink
            return update, mu, nu

        return step


def adam(
    learning_rate: LearningRate, b1: Decay = 0.9, b2: Decay = 0.999, eps: NonNegative = 1e-8
) -> optax.GradientTransformationExtraArgs:
    """Adam: momentum and RMSprop together, both corrected for starting at zero.

    With t counting from 1::

        m ← β₁m + (1 − β₁)g         m̂ = m / (1 − β₁ᵗ)
        v ← β₂v + (1 − β₂)|g|²      v̂ = v / (1 − β₂ᵗ)
        θ ← θ − ηm̂ / (√v̂ + ε)

    The defaults are those of Optax and PyTorch.

    Args:
        learning_rate: η, a number, a schedule or `per_leaf` rates.
        b1: β₁, in [0, 1).
        b2: β₂, in [0, 1).
        eps: ε.

    >>> optimizer = adam(0.1)
    >>> print(f"{optimizer.update(250.0, optimizer.init(0.0))[0]:.4f}")
    -0.1000
    """
    return Adam(learning_rate, b1, b2, eps).transformation()


def adamw(
    learning_rate: LearningRate,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 1e-4,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam with weight decay that bypasses the moments.

    With m̂ and v̂ as in `adam`::

        θ ← θ − η(m̂ / (√v̂ + ε) + λθ)

    The defaults are Optax's. PyTorch's `weight_decay` is 1e-2. `update` needs `params`.

    Args:
        learning_rate: η, a number, a schedule or `per_leaf` rates.
        b1: β₁, in [0, 1).
        b2: β₂, in [0, 1).
        eps: ε.
        weight_decay: λ.
        mask: the leaves to decay, by default all. A tree of booleans with the structure of the
            parameters or a prefix of it, or a function that returns one, such as `decay_mask`.

    >>> optimizer = adamw(0.1, weight_decay=0.5)
    >>> print(f"{optimizer.update(0.0, optimizer.init(4.0), 4.0)[0]:.2f}")
    -0.20
    """
    return AdamW(learning_rate, b1, b2, eps, weight_decay, mask).transformation()
