"""A problem at given parameters, and compiled measurements there."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsgd.training.cache import cached
from jaxsgd.training.data import PyTree, is_loader
from jaxsgd.training.problem import Problem
from jaxsgd.training.sampling import Stream, as_seed, stream_key
from jaxsgd.training.train import Run

_stream_key = jax.jit(stream_key, static_argnums=1)  # One dispatch in place of several.


class Point(NamedTuple):
    """Where a diagnostic measures. `step` is what a data function is told."""

    problem: Problem
    params: PyTree
    state: PyTree
    key: jax.Array
    step: Any

    @classmethod
    def of(cls, problem: Problem, params: PyTree | Run, state: PyTree, seed: int) -> Self:
        """The end of a run, or the given parameters. What is left out is as `train` starts it."""
        if not isinstance(problem, Problem):
            raise TypeError(f"problem must be a jaxsgd.Problem, got {type(problem).__name__}.")
        if is_loader(problem.data):
            raise TypeError(
                "the problem's data is a loader, whose rows cannot be drawn at will. Pass "
                "dataclasses.replace(problem, data=rows) with some of its rows as arrays."
            )
        seed, step = as_seed(seed), 0
        if isinstance(params, Run):
            state = params.state if state is None else state
            params, step = params.params, params.steps
        if params is None or (problem.has_state and state is None):
            first = call(Problem.initialize, problem, _stream_key(seed, Stream.INIT))
            params = first[0] if params is None else params
            state = first[1] if state is None else state
        params = jax.tree.map(jnp.asarray, params)
        return cls(problem, params, state, _stream_key(seed, Stream.EVALUATION), np.int32(step))


def call(function: Callable[..., Any], *args: PyTree, **static: Any) -> Any:
    """`function(*args, **static)`, compiled once, with products at full precision.

    An accelerator may otherwise multiply in TF32, whose rounding would be measured as noise.
    """
    leaves, structure = jax.tree.flatten(args)

    def build() -> Callable[..., Any]:
        bound = functools.partial(function, **static)
        return jax.jit(lambda leaves: bound(*jax.tree.unflatten(structure, leaves)))

    with (
        jax.default_matmul_precision("highest"),
        cached((function, structure, static), build) as (program, _),
    ):
        return program(leaves)
