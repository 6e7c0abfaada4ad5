"""A problem at given parameters, and compiled measurements there."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsgd.core.tracing import Tracing
from jaxsgd.core.trees import PyTree, Tree
from jaxsgd.storage.layout import in_classes
from jaxsgd.training.data import is_loader
from jaxsgd.training.problem import Problem, at_step, unweighted, with_handles
from jaxsgd.training.run import Run, require_params, swept_values
from jaxsgd.training.sampling import Stream, as_seed, stream_key

_stream_key = jax.jit(stream_key, static_argnums=1)  # One dispatch in place of several.


class Point(NamedTuple):
    """Where a diagnostic measures. `step` is what a data function is told."""

    problem: Problem
    params: PyTree
    state: PyTree
    key: jax.Array
    step: jax.Array | np.int32

    @classmethod
    def of(cls, problem: Problem, params: PyTree | Run, state: PyTree, seed: ArrayLike) -> Self:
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
            run, problem = params, problem.bind(**swept_values(params, problem))
            params, kept, step = require_params(run), run.state, run.steps
            if run.carry is None or run.carry.dtypes is None:  # A store has no classes.
                like = jax.eval_shape(problem.initialize, _stream_key(seed, Stream.INIT))
                params, kept = map(in_classes, (params, kept), like, ("params", "state"))
            state = kept if state is None else state
        if params is None or (problem.has_state and state is None):
            first = Meter(problem)(Problem.initialize, problem, _stream_key(seed, Stream.INIT))
            params = first[0] if params is None else params
            state = first[1] if state is None else state
        params = jax.tree.map(jnp.asarray, params)
        problem = at_step(unweighted(problem), np.int32(step))
        return cls(problem, params, state, _stream_key(seed, Stream.EVALUATION), np.int32(step))


class Meter:
    """Makes compiled measurements on one problem, whose functions it traces once for them all.

    Products run at full precision. An accelerator may otherwise multiply in TF32, whose rounding
    would be measured as noise.
    """

    def __init__(self, problem: Problem) -> None:
        self.tracing = Tracing()
        self._problem = with_handles(problem, self.tracing)

    def __call__(
        self, function: Callable[..., Tree], first: Point | Problem, *args: object
    ) -> Tree:
        """`function(first, *args)`, where all but floats and arrays are static arguments."""
        given = first._replace(problem=self._problem) if isinstance(first, Point) else self._problem
        with self.tracing, jax.default_matmul_precision("highest"):
            return self.tracing.call(function, given, *args)
