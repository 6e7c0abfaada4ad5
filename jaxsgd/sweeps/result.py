"""The result of a sweep: labelled views of its ledger."""

import dataclasses
import functools
import os
import pathlib
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxsgd.sweeps import labels
from jaxsgd.sweeps.ledger import STATUSES, Book, Ledger
from jaxsgd.sweeps.store.writer import save
from jaxsgd.training.data import PyTree
from jaxsgd.training.metrics import direction, require_metric

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

OK, DIVERGED, PRUNED, PENDING = range(len(STATUSES))


@dataclasses.dataclass(frozen=True)
class Winner:
    """The best configuration. `score` is its mean over seeds."""

    config: int
    optimizer: str
    hyperparams: dict[str, Any]
    score: float


class Result:
    """What `sweep` and `load` return.

    Attributes:
        configs: The index of each configuration. A selection keeps the indices of the whole.
        seeds: The value of each seed.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._table = labels.Table(ledger)
        self.configs, self.seeds = self._table.configs, ledger.seeds

    @property
    def optimizers(self) -> list[str]:
        """The names of the spaces, in order."""
        return list(dict.fromkeys(book.space for book in self._ledger.books))

    @property
    def metrics(self) -> list[str]:
        """The names of the scalar records."""
        found = (item for book in self._ledger.books for item in book.metrics().items())
        return list(dict.fromkeys(name for name, values in found if values.ndim == 3))

    @functools.cached_property
    def history(self) -> "xr.Dataset":
        """The records, over `(config, seed, step)`.

        `optimizer`, each hyperparameter, `batch_size` and `steps` (the run's length) are
        coordinates on `config`. NaN stands where a run took no record: after it was pruned, or at
        the steps of configurations with another batch size.
        """
        return self._table.history()

    @functools.cached_property
    def status(self) -> "xr.DataArray":
        """`"ok"`, `"diverged"`, `"pruned"` or `"pending"`, over `(config, seed)`."""
        return self._table.label(STATUSES[self._table.join(Book.status_codes)], "status")

    @property
    def stopped_at(self) -> "xr.DataArray":
        """The step at which `stop` ended each run; NaN if it did not."""

        def steps(book: Book) -> np.ndarray:
            if (at := book.ends()["stopped_at"]) is None:
                return np.full(book.reached.shape, np.nan)
            return np.where((at >= 0) & (book.reached >= 0), at, np.nan)

        return self._table.label(self._table.join(steps), "stopped_at")

    def hyperparams(self, config: int) -> dict[str, Any]:
        """The values that a configuration was given."""
        book, row = self._table.find(config)
        return book.points.at(row)

    def params(self, config: int, seed: int, *, best: bool = False) -> PyTree:
        """A run's final parameters, or with `best` those that `keep_best` chose.

        Args:
            config: The configuration's index.
            seed: The seed's value.
        """
        return self._model("params", config, seed, best)

    def state(self, config: int, seed: int, *, best: bool = False) -> PyTree:
        """The model state that goes with `params`."""
        return self._model("state", config, seed, best)

    def scores(self, metric: str, *, mode: str | None = None, at: str = "last") -> "xr.DataArray":
        """Each run's score, over `(config, seed)`.

        A run that diverged, or whose metric is NaN, has the worst score there is: an infinity,
        which no mean drops. A pruned or pending run has NaN.

        Args:
            mode: `"min"` or `"max"`, if the metric's name does not say.
            at: Score the `"last"` record, or the `"best"` one.
        """
        return self._table.label(self._scores(metric, mode, at), metric)

    def best(self, metric: str, *, mode: str | None = None, at: str = "last") -> Winner:
        """The configuration with the best mean score, among those whose seeds all finished well."""
        means = self._scores(metric, mode, at).mean(axis=1)
        if not np.isfinite(means).any():
            raise ValueError(
                f"no configuration has a finite {metric} on every seed ({self._counts()}). If runs "
                "diverged, try smaller learning rates."
            )
        place = int(
            np.argmin(np.where(np.isfinite(means), direction(metric, mode) * means, np.inf))
        )
        config = int(self.configs[place])
        space = self._table.find(config)[0].space
        return Winner(config, space, self.hyperparams(config), float(means[place]))

    def summary(self, metric: str | None = None, *, mode: str | None = None) -> "pd.DataFrame":
        """A row for each configuration: its values, its runs by status, and its last records.

        Each metric is a mean over all seeds, with its standard deviation. One diverged seed makes
        that mean the worst there is. Given a `metric`, the rows are ranked by it, best first.
        """
        import pandas as pd

        codes = self._table.join(Book.status_codes)
        columns = dict(self._table.columns)
        for code, status in enumerate(STATUSES.tolist()):
            if code < 2 or (codes == code).any():
                columns[status] = (codes == code).sum(axis=1)
        for name in self.metrics:
            values = self._values(name, "last", _worst(name, mode if name == metric else None))
            with np.errstate(invalid="ignore"):
                columns[name] = values.mean(axis=1)
                if len(self.seeds) > 1:
                    columns[f"{name}_std"] = values.std(axis=1, ddof=1)
        frame = pd.DataFrame(columns, index=pd.Index(self.configs, name="config"))
        if metric is None:
            return frame
        costs = direction(metric, mode) * self._scores(metric, mode, "last").mean(axis=1)
        # Unfinished configurations come after the finished ones, and diverged ones come last.
        return frame.iloc[
            np.lexsort(
                (np.nan_to_num(costs, nan=np.finfo(float).max, posinf=np.inf), columns["diverged"])
            )
        ]

    def steps_to(self, metric: str, target: float, *, mode: str | None = None) -> "xr.DataArray":
        """The first recorded step at which a run is as good as `target`, over `(config, seed)`.

        "Never" is infinity, which no mean drops. A run that diverged never reached the target,
        whatever it passed on the way. A pending run has NaN.
        """
        require_metric(metric, self.metrics)
        sign, target = direction(metric, mode), float(target)
        if not np.isfinite(target):
            raise ValueError(f"target must be a finite number, got {target}.")

        def first(book: Book) -> np.ndarray:
            values, codes = book.metrics()[metric].real, book.status_codes()
            hits = np.isfinite(values) & (sign * values <= sign * target)
            never = (codes == DIVERGED) | ~hits.any(axis=-1)
            steps = book.records[hits.argmax(axis=-1)]
            return np.select([codes == PENDING, never], [np.nan, np.inf], steps)

        return self._table.label(self._table.join(first), f"steps_to_{metric}")

    def steps_summary(
        self, metric: str, target: float, *, mode: str | None = None
    ) -> "pd.DataFrame":
        """For each configuration, the share of seeds that `reached` the target, and `median_steps`.

        The median counts every seed, so it is infinite unless more than half of them got there.
        The rows are ranked by it.
        """
        steps = self.steps_to(metric, target, mode=mode).values
        columns = {"reached": np.isfinite(steps).mean(axis=1), "median_steps": np.median(steps, 1)}
        order = np.lexsort((-columns["reached"], columns["median_steps"]))
        return self._table.frame(columns).iloc[order]

    def sel(self, **coordinates: Any) -> "Result":
        """The part with the given `optimizer`, hyperparameters, `config` or `seed`.

        Each is a value, a list of values, or a slice that includes both ends. A float matches up
        to rounding.
        """
        return Result(self._table.select(coordinates))

    def save(self, store: str | os.PathLike[str]) -> None:
        """Write to a new store, for `load` to read or a `sweep` to extend."""
        save(pathlib.Path(store).expanduser(), self._ledger)

    def __repr__(self) -> str:
        return "\n".join(self._headlines())

    def _headlines(self) -> list[str]:
        lines = [
            f"Result: {len(self.configs):,} configurations x {len(self.seeds):,} seeds "
            f"({self._counts()})",
            f"  metrics: {', '.join(self.metrics)}",
        ]
        for space in self.optimizers:
            books = [book for book in self._ledger.books if book.space == space]
            names = dict.fromkeys(name for book in books for name in book.points.at(0))
            steps = sorted({book.steps for book in books})
            length = f"{steps[0]:,}" + (f" to {steps[-1]:,}" if len(steps) > 1 else "")
            count = sum(len(book.pruned) for book in books)
            lines.append(
                f"  {space}: {count:,} over {', '.join(names) or 'nothing'}; {length} steps"
            )
        return lines

    def _counts(self) -> str:
        counts = np.bincount(self._table.join(Book.status_codes).ravel(), minlength=len(STATUSES))
        return ", ".join(f"{n:,} {status}" for n, status in zip(counts, STATUSES, strict=True) if n)

    def _scores(self, metric: str, mode: str | None, at: str) -> np.ndarray:
        require_metric(metric, self.metrics)
        if at not in ("last", "best"):
            raise ValueError(f'at must be "last" or "best", got {at!r}.')
        return self._values(metric, at, direction(metric, mode) * np.inf)

    def _values(self, metric: str, at: str, worst: float) -> np.ndarray:
        def values(book: Book) -> np.ndarray:
            records, codes = book.metrics()[metric].real, book.status_codes()
            extreme = np.fmin if worst > 0 else np.fmax
            score = (records[..., -1] if at == "last" else extreme.reduce(records, -1)).astype(
                float
            )
            return np.select(
                [codes > 1, (codes == 1) | ~np.isfinite(score)], [np.nan, worst], score
            )

        return self._table.join(values)

    def _model(self, part: str, config: int, seed: int, best: bool) -> PyTree:
        book, row = self._table.find(config)
        if seed not in self.seeds:
            raise KeyError(f"no run has seed {seed!r}. The seeds are {self.seeds}.")
        run = row, int(np.argmax(self.seeds == seed))
        ends = book.ends()["best"] if best else book.ends()
        if ends is None:
            raise ValueError('no best parameters were kept. Sweep with keep_best="val_loss".')
        if part not in ends:
            raise ValueError("no parameters were kept. Sweep with keep_params=True, or use train.")
        if book.reached[run] < book.steps:
            status = STATUSES[book.status_codes()[run]]
            raise ValueError(f"that run did not finish ({status}), so it has no final parameters.")
        ends = book.outcome.build([_to_jax(array[run]) for array in book.outcomes])
        return (ends["best"] if best else ends)[part]


def _to_jax(array: np.ndarray) -> Any:
    """A copy on the device, unless JAX would round it: float64 that is loaded with x64 off."""
    copy = np.array(array)
    return jax.device_put(copy) if jax.dtypes.canonicalize_dtype(copy.dtype) == copy.dtype else copy


def _worst(metric: str, mode: str | None) -> float:
    try:
        return direction(metric, mode) * np.inf
    except ValueError:
        return np.nan
