"""Linear models and a multilayer perceptron over the user's own arrays."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxsgd.core.trees import PyTree
from jaxsgd.problems import networks
from jaxsgd.problems.inputs import (
    Tabular,
    as_labels,
    as_targets,
    column_names,
    encode,
    find_classes,
)
from jaxsgd.problems.losses import (
    Batch,
    classification_metrics,
    cross_entropy,
    decide,
    regression_metrics,
    squared_error,
)
from jaxsgd.problems.networks import Function, Layer, dense, forward, penalize
from jaxsgd.problems.preparation import HeldOut, Reader, Rows, Scaler, read_rows, split
from jaxsgd.training.problem import Problem, parameters
from jaxsgd.training.run import Run, require_params


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Supervised(Problem):
    """A `Problem` that also remembers how to read new rows.

    What it adds stays on the host: a JAX transformation sees a plain `Problem`, so problems with
    the same shapes share their compiled programs.

    Attributes:
        scaler: Maps raw features to the model's inputs.
        target_scaler: Maps raw targets to the model's outputs, or `None` for a classifier.
        classes: The labels in the order of the model's outputs, or `None` for a regression.
        activation: The hidden layers' activation, unless another is bound.
    """

    scaler: Scaler
    target_scaler: Scaler | None = None
    classes: np.ndarray | None = None
    activation: Function = "relu"

    def __post_init__(self) -> None:
        super().__post_init__()
        declared = parameters(self.loss).get("activation")
        if declared and declared.default != self.activation:  # Train with what `predict` uses.
            vars(self)["hyperparams"] = {"activation": self.activation, **self.hyperparams}

    def predict(self, params: PyTree, x: Tabular) -> np.ndarray:
        """The label or the target of each row of raw features. `params` may be a `Run`."""
        outputs = self._outputs(params, x)
        if self.classes is None:
            scaler = self.target_scaler
            return (
                np.asarray(outputs) * scaler.scale + scaler.shift if scaler else np.asarray(outputs)
            )
        if len(lost := np.argwhere(np.isnan(outputs))):
            raise ValueError(
                f"the model's output is NaN for row {lost[0, 0]}, so no class is the likeliest. "
                "Check whether the run diverged."
            )
        return self.classes[decide(outputs)]

    def probabilities(self, params: PyTree, x: Tabular) -> np.ndarray:
        """For each row of raw features, the probability of each of `classes`."""
        if self.classes is None:
            raise TypeError("a regression has no class probabilities. Call predict instead.")
        logits = self._outputs(params, x)
        if logits.ndim == 1:
            logits = jnp.stack([jnp.zeros_like(logits), logits], axis=1)
        return np.asarray(jax.nn.softmax(logits))

    def prepare(self, rows: PyTree) -> Rows:
        """Scale and encode raw rows `(x, y)` or `(x, y, weights)` as the problem's own were."""

        def targets(y: ArrayLike, name: str) -> np.ndarray:
            if self.classes is not None:
                return _class_reader(self.classes)(y, name)
            assert self.target_scaler is not None
            return _scaled(self.target_scaler, as_targets(y, name, self.target_scaler.columns))

        return read_rows(rows, self.scaler, targets, "")

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: tuple[Any, ...]) -> Any:
        return Problem.tree_unflatten(static, children)

    def _outputs(self, params: PyTree, x: Tabular) -> jax.Array:
        params = require_params(params) if isinstance(params, Run) else params
        activation = self.hyperparams.get("activation", self.activation)
        return forward(params, jnp.asarray(self.scaler(x)), activation)


def linear_regression(
    x: Tabular,
    y: ArrayLike,
    *,
    validation: HeldOut = 0.2,
    test: HeldOut = None,
    sample_weight: ArrayLike | None = None,
    scaling: str | None = "standard",
    init: Function = "xavier",
    l2: float = 0.0,
    seed: int = 0,
) -> Supervised:
    """Least squares for one target or several: the loss is half the mean squared error.

    Targets are scaled like the features, and the losses are those of the scaled targets. `val_mae`
    and `predict` are in the targets' own units. The options and the parameters are those of
    `logistic_regression`.

    >>> import jaxsgd as sg
    >>> problem = linear_regression([0, 1, 2, 3], [1, 3, 5, 7], validation=0)
    >>> run = sg.train(problem, sg.sgd(0.5), steps=50)
    >>> problem.predict(run.params, [10]).round(2).tolist()
    [21.0]
    """
    _check(init, l2)
    read = functools.partial(as_targets, columns=column_names(y))
    held_out = {"test": test, "val": validation}
    data, sets, scaler = split((x, y, sample_weight), read, held_out, scaling, seed)
    targets = dataclasses.replace(Scaler.fit(data[1], scaling), columns=column_names(y))

    def scaled(rows: Rows) -> Rows:
        return rows[0], _scaled(targets, rows[1]), *rows[2:]

    data, sets = scaled(data), {name: scaled(rows) for name, rows in sets.items()}

    def loss(params: PyTree, batch: Batch, l2: float | jax.Array | None = l2 or None) -> jax.Array:
        return penalize(squared_error(forward(params, batch[0]), *batch[1:]), params, l2)

    def evaluate(params: PyTree, batch: Batch) -> dict[str, jax.Array]:
        return regression_metrics(targets.scale, forward(params, batch[0]), *batch[1:])

    initialize = _linear(len(scaler.shift), data[1].shape[1:], init)
    return Supervised(initialize, loss, data, sets, evaluate, scaler=scaler, target_scaler=targets)


def logistic_regression(
    x: Tabular,
    y: ArrayLike,
    *,
    validation: HeldOut = 0.2,
    test: HeldOut = None,
    sample_weight: ArrayLike | None = None,
    scaling: str | None = "standard",
    init: Function = "xavier",
    l2: float = 0.0,
    classes: ArrayLike | None = None,
    seed: int = 0,
) -> Supervised:
    """Logistic regression for two classes, and softmax regression for more.

    It records `val_loss` and `val_accuracy`. The parameters are `{"w": ..., "b": ...}`, and a sweep
    can vary `l2` and `init_scale`.

    Args:
        x: Features, one row per example. Further axes are flattened.
        y: One label per row: whole numbers, booleans or text.
        validation: The fraction of each class to hold out, a pair `(x_val, y_val)`, or 0.
        test: Likewise, for a set that is recorded as `test_loss` and `test_accuracy`.
        sample_weight: How much each row counts in the loss and the metrics. Rows that are held out
            keep theirs, and a given set may have its own as a third item.
        scaling: `"standard"`, `"minmax"` or `None`. It is fitted on the training rows.
        init: `"xavier"`, `"he"`, `"zeros"` or a function from `jax.nn.initializers`.
        l2: Adds `l2 / 2` times the squared weights to the training loss, but not to `val_loss`.
        classes: The labels in order, or their number if they count from 0. Any other label is then
            an error. By default they are the distinct values of `y`, sorted.
        seed: Decides which rows are held out.

    >>> import jaxsgd as sg
    >>> problem = logistic_regression([1, 2, 8, 9], ["fail", "fail", "pass", "pass"], validation=0)
    >>> run = sg.train(problem, sg.sgd(0.5), steps=50)
    >>> problem.predict(run.params, [3, 7]).tolist()
    ['fail', 'pass']
    """
    _check(init, l2)
    rows, held_out = (x, as_labels(y, "y"), sample_weight), {"test": test, "val": validation}
    classes = find_classes(rows[1], classes)
    data, sets, scaler = split(rows, _class_reader(classes), held_out, scaling, seed)

    def loss(params: PyTree, batch: Batch, l2: float | jax.Array | None = l2 or None) -> jax.Array:
        return penalize(cross_entropy(forward(params, batch[0]), *batch[1:]), params, l2)

    def evaluate(params: PyTree, batch: Batch) -> dict[str, jax.Array]:
        return classification_metrics(forward(params, batch[0]), *batch[1:])

    initialize = _linear(len(scaler.shift), _logits(classes), init)
    return Supervised(initialize, loss, data, sets, evaluate, scaler=scaler, classes=classes)


def mlp_classifier(
    x: Tabular,
    y: ArrayLike,
    *,
    hidden: int | Sequence[int] = (64,),
    activation: Function = "relu",
    validation: HeldOut = 0.2,
    test: HeldOut = None,
    sample_weight: ArrayLike | None = None,
    scaling: str | None = "standard",
    init: Function = "he",
    l2: float = 0.0,
    classes: ArrayLike | None = None,
    seed: int = 0,
) -> Supervised:
    """A multilayer perceptron with a cross-entropy loss.

    The parameters are a list of layers `{"w": ..., "b": ...}`. A sweep can vary `hidden`,
    `activation`, `l2` and `init_scale`. The other options are those of `logistic_regression`.

    Args:
        hidden: The width of each hidden layer.
        activation: `"relu"`, `"tanh"`, `"sigmoid"`, `"gelu"`, `"silu"` or a function.

    >>> import jaxsgd as sg
    >>> corners = [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> problem = mlp_classifier(corners, [0, 1, 1, 0], hidden=16, validation=0)
    >>> run = sg.train(problem, sg.adam(0.05), steps=100)
    >>> problem.predict(run.params, corners).tolist()
    [0, 1, 1, 0]
    """
    _check(init, l2)
    networks.choose("activation", activation, networks.ACTIVATIONS)
    hidden = networks.as_widths(hidden)
    rows, held_out = (x, as_labels(y, "y"), sample_weight), {"test": test, "val": validation}
    classes = find_classes(rows[1], classes)
    data, sets, scaler = split(rows, _class_reader(classes), held_out, scaling, seed)
    features, logits = len(scaler.shift), _logits(classes)

    usual = activation

    def initialize(
        key: jax.Array,
        hidden: int | Sequence[int] = hidden,
        init_scale: float | jax.Array = 1.0,
        activation: Function = activation,
    ) -> PyTree:
        widths = networks.as_widths(hidden)
        inputs, outputs = [features, *widths], [*((width,) for width in widths), logits]
        layers = zip(jax.random.split(key, len(inputs)), inputs, outputs, strict=True)
        params = [dense(*layer, init, init_scale) for layer in layers]
        return params if activation == usual else networks.note_activation(params, activation)

    def loss(
        params: PyTree,
        batch: Batch,
        activation: Function = activation,
        l2: float | jax.Array | None = l2 or None,
    ) -> jax.Array:
        return penalize(
            cross_entropy(forward(params, batch[0], activation), *batch[1:]), params, l2
        )

    def evaluate(
        params: PyTree, batch: Batch, activation: Function = activation
    ) -> dict[str, jax.Array]:
        return classification_metrics(forward(params, batch[0], activation), *batch[1:])

    return Supervised(
        initialize,
        loss,
        data,
        sets,
        evaluate,
        scaler=scaler,
        classes=classes,
        activation=activation,
    )


def _linear(features: int, outputs: tuple[int, ...], init: Function) -> Callable[..., Layer]:
    def initialize(key: jax.Array, init_scale: float | jax.Array = 1.0) -> Layer:
        return dense(key, features, outputs, init, init_scale)

    return initialize


def _class_reader(classes: np.ndarray) -> Reader:
    return lambda labels, name: encode(as_labels(labels, name), classes, name)


def _scaled(scaler: Scaler, targets: np.ndarray) -> np.ndarray:
    return scaler(targets, "y").reshape(targets.shape)


def _logits(classes: np.ndarray) -> tuple[int, ...]:
    return () if len(classes) == 2 else (len(classes),)


def _check(init: Function, l2: object) -> None:
    networks.choose("init", init, networks.INITIALIZERS)
    if not (isinstance(l2, numbers.Real) and 0 <= float(l2) < math.inf):
        raise ValueError(
            f"l2 must be one number of 0 or more, got {l2!r}. To vary it, make it an axis of a "
            "sweep or call problem.bind(l2=...)."
        )
