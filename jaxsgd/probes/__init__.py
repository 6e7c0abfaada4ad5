"""Measurements that `train` and `sweep` take at each record, inside the compiled loop.

Pass a probe as it is, or call it with keyword options first:

>>> import jaxsgd as sg
>>> problem = sg.Problem(lambda key: {"w": 3.0, "b": 4.0}, lambda p, _: p["w"] ** 2 + p["b"])
>>> probes = [sg.probes.param_norm, sg.probes.grad_norm(per_leaf=True)]
>>> sorted(sg.train(problem, sg.sgd(0.1), steps=1, probes=probes).history)
['grad_norm', 'grad_norm.b', 'grad_norm.w', 'param_norm', 'step', 'train_loss']

Your own probe is a function of a `Snapshot`. It returns a dict of arrays, or one array that is
recorded under the function's name.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxsgd.core.checks import as_count
from jaxsgd.core.trees import PyTree
from jaxsgd.optimizers.inspection import rate_of_step
from jaxsgd.probes.lanczos import hessian_sharpness
from jaxsgd.probes.moments import example_moments, require_examples
from jaxsgd.probes.norms import norm
from jaxsgd.training.data import take_rows
from jaxsgd.training.problem import Problem, unweighted
from jaxsgd.training.records import Probe, Record
from jaxsgd.training.sampling import Sampler
from jaxsgd.training.step import Snapshot

__all__ = [
    "HISTOGRAM_EDGES",
    "Snapshot",
    "grad_histogram",
    "grad_norm",
    "learning_rate",
    "noise_scale",
    "param_norm",
    "path",
    "sharpness",
    "update_ratio",
]

HISTOGRAM_EDGES = tuple(10.0**power for power in range(-12, 5))


@Probe
def grad_norm(snapshot: Snapshot, *, per_leaf: bool = False) -> Record:
    """The norm of the batch gradient, before any clipping.

    With `per_leaf`, also that of each leaf, as `grad_norm.<path>`.

    >>> import jaxsgd as sg
    >>> problem = sg.Problem(lambda key: 4.0, lambda x, batch: x**2 / 2)
    >>> print(sg.train(problem, sg.sgd(0.5), steps=2, probes=[grad_norm]).history["grad_norm"])
    [4. 2. 1.]
    """
    return _measure("grad_norm", norm, per_leaf, snapshot.grads)


@Probe
def param_norm(snapshot: Snapshot, *, per_leaf: bool = False) -> Record:
    """The norm of the parameters, and with `per_leaf` that of each leaf.

    >>> import jaxsgd as sg
    >>> problem = sg.Problem(lambda key: -4.0, lambda x, batch: x**2 / 2)
    >>> print(sg.train(problem, sg.sgd(0.5), steps=2, probes=[param_norm]).history["param_norm"])
    [4. 2. 1.]
    """
    return _measure("param_norm", norm, per_leaf, snapshot.params)


@Probe
def update_ratio(snapshot: Snapshot, *, per_leaf: bool = False) -> Record:
    """‖update‖ / ‖parameters‖, and with `per_leaf` that of each leaf.

    It is infinite for parameters that are moving away from zero.

    >>> import jaxsgd as sg
    >>> problem = sg.Problem(lambda key: 4.0, lambda x, batch: x**2 / 2)
    >>> sg.train(problem, sg.sgd(0.5), steps=1, probes=[update_ratio]).history["update_ratio"]
    Array([0.5, 0.5], dtype=float32)
    """

    def ratio(updates: PyTree, params: PyTree) -> jax.Array:
        moved = norm(updates)
        return moved / jnp.where(moved == 0, 1, norm(params))

    return _measure("update_ratio", ratio, per_leaf, snapshot.updates, snapshot.params)


@Probe
def learning_rate(snapshot: Snapshot) -> Record:
    """The rate of the next update, as `current_learning_rate`; one for each rate of a `per_leaf`.

    An Optax optimizer shows its rate only under `optax.inject_hyperparams`.

    >>> import jaxsgd as sg
    >>> problem = sg.Problem(lambda key: 4.0, lambda x, batch: x**2 / 2)
    >>> optimizer = sg.sgd(sg.schedules.exponential(1.0, factor=0.5))
    >>> run = sg.train(problem, optimizer, steps=2, probes=[learning_rate])
    >>> print(run.history["current_learning_rate"])
    [1.   0.5  0.25]
    """
    try:
        rate = rate_of_step(snapshot.opt_state, snapshot.next_opt_state)
    except ValueError as error:
        raise ValueError(
            f"probes.learning_rate cannot read this optimizer's rate. {error} For example: "
            "optax.inject_hyperparams(optax.lion)(learning_rate=1e-4)."
        ) from None
    return _by_path("current_learning_rate", rate)


@Probe
def path(snapshot: Snapshot) -> Record:
    """The parameters as one vector, in the order of `jax.flatten_util.ravel_pytree`.

    >>> import jaxsgd as sg
    >>> problem = sg.Problem(lambda key: (4.0, 1.0), lambda p, batch: p[0] ** 2 / 2)
    >>> sg.train(problem, sg.sgd(0.5), steps=1, probes=[path]).history["path"].tolist()
    [[4.0, 1.0], [2.0, 1.0]]
    """
    return {"path": ravel_pytree(snapshot.params)[0]}


@Probe
def grad_histogram(
    snapshot: Snapshot, *, edges: Sequence[float] = HISTOGRAM_EDGES, per_leaf: bool = False
) -> Record:
    """The share of the gradient's entries whose size falls in each bin.

    There is one more bin than `edges`, which by default are the decades from 1e-12 to 1e4. The
    first bin holds all that is below them; the last holds all that is above, and NaN.

    >>> import jaxsgd as sg
    >>> problem = sg.Problem(lambda key: jnp.array([0.0, 2.0, -3.0, 50.0]), lambda x, _: x @ x / 2)
    >>> run = sg.train(problem, sg.sgd(0.1), steps=1, probes=[grad_histogram(edges=[1, 10])])
    >>> run.history["grad_histogram"][0].tolist()
    [0.25, 0.5, 0.25]
    """
    if np.ndim(edges) != 1 or not len(edges) or not (np.diff(edges, prepend=0) > 0).all():
        raise ValueError(f"edges must be positive and increasing, such as [1e-3, 1]; got {edges}.")

    def shares(grads: PyTree) -> jax.Array:
        sizes = [jnp.abs(leaf).reshape(1, -1) for leaf in jax.tree.leaves(grads)]
        below = sum((x < jnp.asarray(edges, x.dtype)[:, None]).sum(axis=1) for x in sizes)
        total = sum(x.size for x in sizes)
        return jnp.diff(below, prepend=0, append=total) / max(total, 1)

    return _measure("grad_histogram", shares, per_leaf, snapshot.grads)


@Probe
def sharpness(
    snapshot: Snapshot,
    *,
    rows: int | None = 1024,
    iterations: int = 32,
    tolerance: float = 1e-3,
    chunk_size: int = 1024,
) -> Record:
    """The largest eigenvalue of the Hessian, and `sharpness_converged`, which is 1 or 0.

    Args:
        rows: Measure on a fixed sample of this many training rows; `None` for all. Streamed data
            is measured on the step's batch.
        iterations: The most Hessian-vector products to spend on a record.
        tolerance: The relative residual that counts as converged.
        chunk_size: The rows to differentiate at once. It does not change the result.

    >>> import jaxsgd as sg
    >>> problem = sg.Problem(lambda key: 1.0, lambda x, batch: 1.5 * x**2)
    >>> print(sg.train(problem, sg.sgd(0.1), steps=1, probes=[sharpness]).history["sharpness"])
    [3. 3.]
    """
    top = hessian_sharpness(
        snapshot.problem,
        snapshot.params,
        snapshot.state,
        fixed_rows(snapshot.problem, rows, snapshot.batch),
        snapshot.key,
        iterations=as_count("iterations", iterations),
        tolerance=tolerance,
        chunk_size=as_count("chunk_size", chunk_size),
    )
    return {"sharpness": top.value, "sharpness_converged": top.converged.astype(top.value.dtype)}


@Probe
def noise_scale(snapshot: Snapshot, *, rows: int | None = 1024) -> Record:
    """tr Σ/‖∇R‖², from per-example gradients: the batch size at which noise equals signal.

    A table is measured on a fixed sample of `rows`, or exactly if that is `None` or covers it.
    Streamed data is measured on the step's batch. A sample estimates both terms without bias, and
    gives infinity where it cannot tell the gradient from zero.

    >>> import jaxsgd as sg
    >>> problem = sg.Problem(lambda key: 0.0, lambda p, x: jnp.mean((p - x) ** 2), [1.0, 3.0])
    >>> print(sg.train(problem, sg.sgd(0.25), steps=1, probes=[noise_scale]).history["noise_scale"])
    [0.25 1.  ]
    """
    problem, batch = snapshot.problem, fixed_rows(snapshot.problem, rows, snapshot.batch)
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(batch)]
    if not shapes or min(shapes) < (2,):
        raise ValueError(
            f"noise_scale needs two or more rows to compare, and has a batch of shapes {shapes}. "
            "Give the problem a table of rows, or stream larger batches."
        )
    with jax.default_matmul_precision("highest"):
        require_examples(problem, snapshot.params, snapshot.state, batch, snapshot.key)
        moments = example_moments(problem, snapshot.params, snapshot.state, batch, snapshot.key)
    variance, signal = moments.estimates()
    if total := problem.rows:  # The sample has no row twice.
        variance, signal = variance * (1 - 1 / total), signal + variance / total
    if moments.size == total:  # The same, but free of cancellation.
        signal = moments.squared_norm
    return {"noise_scale": variance / jnp.where(variance == 0, 1, jnp.maximum(signal, 0))}


def fixed_rows(problem: Problem, rows: int | None, batch: PyTree = None) -> PyTree:
    """The same random `rows` of the table at every step and seed; if it has none, `batch`."""
    if problem.rows is None:
        return batch
    problem = unweighted(problem)
    assert problem.rows
    if rows is None or (rows := as_count("rows", rows)) >= problem.rows:
        return problem.data
    sampler = Sampler(problem.rows, rows, "reshuffle")
    return take_rows(problem.data, sampler.batches(0, sampler.cursor(0), 1)[0])


def _measure(
    name: str, function: Callable[..., jax.Array], per_leaf: bool, *trees: PyTree
) -> Record:
    leaves = _by_path(name, jax.tree.map(function, *trees)) if per_leaf else {}
    return leaves | {name: function(*trees)}


def _by_path(name: str, tree: PyTree) -> Record:
    return {
        ".".join([name, *(jax.tree_util.keystr((key,), simple=True) for key in keys)]): leaf
        for keys, leaf in jax.tree.leaves_with_path(tree)
    }
