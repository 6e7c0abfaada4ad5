"""Reading and keeping a result of 80,000 runs, or ten times as many."""

import functools
import os
import pathlib
import tempfile
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

import jaxsgd as sg
from benchmarks.interfaces.loops import Pair

METRIC = "full_loss"


@functools.cache
def big_result(scale: int) -> sg.Result:
    rates = np.geomspace(1e-3, 3, 5000 * scale)
    spaces = {name: sg.grid(getattr(sg, name), learning_rate=rates) for name in ("sgd", "adam")}
    problem = sg.problems.quadratic([1.0, 3.0], noise=0.1)
    return sg.sweep(problem, spaces, seeds=8, steps=100, record_every=10)


def _means(history: xr.Dataset) -> xr.DataArray:
    with np.errstate(over="ignore"):  # Some runs have diverged.
        return history[METRIC].isel(step=-1).fillna(np.inf).mean("seed")


def summary(scale: int) -> Pair:
    """`summary`, 80,000 runs."""
    result = big_result(scale)

    def by_hand() -> pd.DataFrame:
        last = result.history.isel(step=-1).fillna(np.inf)
        with np.errstate(all="ignore"):
            frames = (x.to_dataframe() for x in (last.mean("seed"), last.std("seed", skipna=False)))
            return pd.concat(frames, axis=1)

    return result.summary, by_hand


def best(scale: int) -> Pair:
    """`best`."""
    result = big_result(scale)
    return lambda: result.best(METRIC), lambda: int(_means(result.history).argmin("config"))


def compare(scale: int) -> Pair:
    """`compare`.

    By hand: each optimizer's best configuration, and one paired t interval.
    """
    result = big_result(scale)

    def by_hand() -> Any:
        chosen = [int(x.idxmin()) for _, x in _means(result.history).groupby("optimizer")]
        return stats.ttest_rel(*result.history[METRIC][chosen, :, -1].values).confidence_interval()

    return lambda: result.compare(METRIC), by_hand


def save_and_load(scale: int) -> Pair:
    """`save`, then `load`.

    By hand: the history and as many parameters through `np.savez`, with a sync, and back.
    """
    result = big_result(scale)
    params = np.zeros((*result.status.shape, 2), np.float32)

    def ours() -> xr.Dataset:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            result.save(folder)
            return sg.load(folder).history

    def by_hand() -> xr.Dataset:
        variables = result.history.variables
        with tempfile.TemporaryDirectory(dir=".") as folder:
            with open(path := pathlib.Path(folder, "result.npz"), "wb") as file:
                np.savez(file, params=params, **{name: x.values for name, x in variables.items()})
                os.fsync(file.fileno())
            with np.load(path) as saved:
                arrays = dict(saved)
        return xr.Dataset({name: (x.dims, arrays[name]) for name, x in variables.items()})

    return ours, by_hand


CASES = [summary, best, compare, save_and_load]
