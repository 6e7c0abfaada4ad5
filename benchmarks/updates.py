"""Times one jitted update of each optimizer against Optax's: `python -m benchmarks.updates`."""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxsgd as sg
from benchmarks import timing

RATE = 1e-3
SMALL_LEAF_SIZE = 64

# Ours and Optax's, set to follow the same rule.
PAIRS = {
    "sgd": (sg.sgd(RATE), optax.sgd(RATE)),
    "sgd, momentum": (sg.sgd(RATE, 0.9), optax.sgd(RATE, 0.9)),
    "momentum": (sg.momentum(RATE), optax.chain(optax.ema(0.9, debias=False), optax.sgd(RATE))),
    "nag": (sg.nag(RATE), optax.sgd(RATE, 0.9, nesterov=True)),
    "adagrad": (sg.adagrad(RATE, 0.1, 1e-7, eps_in_sqrt=True), optax.adagrad(RATE)),
    "rmsprop": (sg.rmsprop(RATE, eps_in_sqrt=True), optax.rmsprop(RATE)),
    "adam": (sg.adam(RATE), optax.adam(RATE)),
    "adamw": (sg.adamw(RATE), optax.adamw(RATE)),
}


class Contestant:
    """A compiled update with its parameters and state, which it donates as a training loop does."""

    def __init__(self, optimizer: optax.GradientTransformation, grads: Any) -> None:
        def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
            updates, state = optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self.step: Callable[..., Any] = jax.jit(step, donate_argnums=(0, 1))
        self.grads = grads
        self.params = jax.tree.map(jnp.zeros_like, grads)
        self.state = optimizer.init(self.params)
        self.update(3)

    def update(self, calls: int) -> None:
        for _ in range(calls):
            self.params, self.state = self.step(self.params, self.state, self.grads)
        jax.block_until_ready((self.params, self.state))


def race(name: str, grads: Any, rounds: int, calls: int) -> list[Any]:
    """The time of one update of ours and of Optax's, and the speed-up."""
    ours, theirs = (Contestant(optimizer, grads) for optimizer in PAIRS[name])
    times = timing.race(
        {"ours": lambda: ours.update(calls), "theirs": lambda: theirs.update(calls)}, rounds
    )
    for mine, other in zip(ours.params, theirs.params, strict=True):
        np.testing.assert_allclose(mine, other, rtol=1e-3, atol=1e-7, err_msg=name)
    each = [timing.show_time(np.median(seconds) / calls) for seconds in times.values()]
    return [*each, timing.ratio(times["theirs"], times["ours"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4_000_000, help="elements of the large leaf")
    parser.add_argument("--leaves", type=int, default=500, help="number of small leaves")
    parser.add_argument("--rounds", type=int, default=21, help="timings of each contestant")
    parser.add_argument("--calls", type=int, default=20, help="updates in each timing")
    parser.add_argument("--only", nargs="+", choices=PAIRS, default=PAIRS, help="optimizers to run")
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    timing.print_machine()
    timing.print_header("Optimizer", "Leaves × size", "jaxsgd", "Optax", "Speed-up")
    for leaves, size in ((1, options.size), (options.leaves, SMALL_LEAF_SIZE)):
        grads = [jax.device_put(rng.standard_normal(size, np.float32)) for _ in range(leaves)]
        for name in options.only:
            cells = race(name, grads, options.rounds, options.calls)
            timing.print_row([name, f"{leaves} × {size:,}", *cells])


if __name__ == "__main__":
    main()
