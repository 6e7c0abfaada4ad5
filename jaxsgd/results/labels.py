"""Join the groups of a table along one axis of configurations, and put labels on it."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jaxsgd.results.matching import factorize, matching
from jaxsgd.storage.table import STATUSES, GroupRuns, RunTable, compact

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


class ConfigTable:
    """The configurations of a table, in order."""

    def __init__(self, run_table: RunTable) -> None:
        self._seeds, self._groups = run_table
        places = np.sort(np.concatenate([x.points.indices for x in self._groups]))
        self._rows = [np.searchsorted(places, x.points.indices) for x in self._groups]
        self.configs = np.empty(len(places), int)
        for rows, group_runs in zip(self._rows, self._groups, strict=True):
            self.configs[compact(rows)] = group_runs.ids

    @functools.cached_property
    def columns(self) -> dict[str, np.ndarray]:
        """The optimizer, each hyperparameter, the batch size and the length of the run."""
        each = [
            {"optimizer": group_runs.space, **group_runs.points.floats, **group_runs.points.static}
            for group_runs in self._groups
        ]
        for values, group_runs in zip(each, self._groups, strict=True):
            values |= {"batch_size": group_runs.batch_size} if group_runs.batch_size else {}
        found = dict.fromkeys(name for values in each for name in values)
        names = sorted(found, key=lambda name: name == "batch_size")
        columns = {name: self._column(name, each) for name in names}
        return columns | {
            "steps": self.join(lambda group_runs: np.full(len(group_runs.pruned), group_runs.steps))
        }

    @functools.cached_property
    def axes(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The columns that were made to vary: their values, and each configuration's among them."""
        axes = {name: factorize(x) for name, x in self.columns.items() if name != "steps"}
        return {name: axis for name, axis in axes.items() if len(axis[0]) > 1}

    def by_space(self) -> dict[str, "ConfigTable"]:
        spaces: dict[str, list[GroupRuns]] = {}
        for group_runs in self._groups:
            spaces.setdefault(group_runs.space, []).append(group_runs)
        return {name: ConfigTable(RunTable(self._seeds, groups)) for name, groups in spaces.items()}

    def show_statuses(self) -> str:
        counts = np.bincount(self.join(GroupRuns.status_codes).ravel(), minlength=len(STATUSES))
        return ", ".join(f"{n:,} {status}" for n, status in zip(counts, STATUSES, strict=True) if n)

    def nothing_finished(self, metric: str) -> ValueError:
        statuses, remedy = self.show_statuses(), "If runs diverged, try smaller learning rates."
        if "pending" in statuses:
            remedy = "Finish the sweep, or use sel to choose runs that share their seeds."
        return ValueError(
            f"no configuration has a finite {metric} on every seed ({statuses}). {remedy}"
        )

    def find(self, config: int) -> tuple[GroupRuns, int]:
        """The group of a configuration, and its row there."""
        for group_runs in self._groups:
            if (rows := np.flatnonzero(group_runs.ids == config)).size:
                return group_runs, int(rows[0])
        raise KeyError(f"no configuration has the id {config!r}. The ids are {self.configs}.")

    def join(self, of_group_runs: Callable[[GroupRuns], np.ndarray]) -> np.ndarray:
        """Put together arrays whose first axis is a group's configurations."""
        parts = [of_group_runs(group_runs) for group_runs in self._groups]
        joined = np.empty((len(self.configs), *parts[0].shape[1:]), np.result_type(*parts))
        for rows, part in zip(self._rows, parts, strict=True):
            joined[compact(rows)] = part
        return joined

    def label(self, values: np.ndarray, name: str) -> "xr.DataArray":
        import xarray as xr

        return xr.DataArray(values, self._coordinates(), ("config", "seed"), name)

    def frame(self, values: dict[str, np.ndarray]) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.columns | values, index=pd.Index(self.configs, name="config"))

    def history(self) -> "xr.Dataset":
        import xarray as xr

        steps = functools.reduce(np.union1d, (group_runs.records for group_runs in self._groups))
        variables = {}
        for name in self._groups[0].metrics():
            values = self._records(name, steps)
            extra = [f"{name}_{axis}" for axis in range(values.ndim - 3)]
            variables[name] = ("config", "seed", "step", *extra), values
        return xr.Dataset(variables, self._coordinates() | {"step": steps.astype(np.int64)})

    def select(self, wanted: dict[str, object]) -> RunTable:
        columns = {"config": self.configs, **self.columns}
        configs, seeds = np.ones(len(self.configs), bool), np.ones(len(self._seeds), bool)
        for name, value in wanted.items():
            if name == "seed":
                seeds = matching(name, self._seeds, value)
            elif name in columns:
                configs &= matching(name, columns[name], value)
            else:
                raise KeyError(f"cannot select by {name!r}; choose from {['seed', *columns]}.")
        if not configs.any():
            raise KeyError(f"no configuration has all of {wanted}.")
        groups = [
            group_runs.subset(np.flatnonzero(configs[rows]), np.flatnonzero(seeds))
            for group_runs, rows in zip(self._groups, self._rows, strict=True)
            if configs[rows].any()
        ]
        return RunTable(self._seeds[seeds], groups)

    def _coordinates(self) -> dict[str, np.ndarray | tuple[str, np.ndarray]]:
        on_config = {name: ("config", values) for name, values in self.columns.items()}
        return {"config": self.configs, "seed": self._seeds, **on_config}

    def _column(self, name: str, each: list[dict[str, object]]) -> np.ndarray:
        """Numbers, with NaN where a configuration has none; text; or the user's own objects."""
        given = [values.get(name) for values in each]
        is_float = [name in group_runs.points.floats for group_runs in self._groups]
        kinds = {float if flag else type(x) for flag, x in zip(is_float, given, strict=True)}
        kinds = {str if issubclass(kind, str) else kind for kind in kinds}
        if kinds in ({int}, {bool}, {str}):
            dtype = np.array(given).dtype
        else:
            dtype = np.dtype(float if kinds <= {int, float, type(None)} else object)
        column = np.empty(len(self.configs), dtype)
        for rows, flag, value in zip(self._rows, is_float, given, strict=True):
            if not flag:
                value, scalar = np.empty(1, dtype), value
                value[0] = scalar
            column[rows] = value
        return column

    def _records(self, name: str, steps: np.ndarray) -> np.ndarray:
        parts = [group_runs.metrics()[name] for group_runs in self._groups]
        if len(parts) == 1 and (np.diff(self._rows[0]) > 0).all():
            shared = parts[0].view()  # No copy, so nobody may write through it to the scores.
            shared.flags.writeable = False
            return shared
        if all(np.array_equal(b.records, steps) for b in self._groups) and all(
            x.ndim == 3 for x in parts
        ):
            return self.join(lambda group_runs: group_runs.metrics()[name])
        extra = np.max([part.shape[3:] for part in parts], axis=0).astype(int)
        shape = len(self.configs), len(self._seeds), len(steps), *extra
        joined = np.full(shape, np.nan, np.result_type(*parts))
        for rows, group_runs, part in zip(self._rows, self._groups, parts, strict=True):
            places = np.searchsorted(steps, group_runs.records)
            index = np.ix_(rows, np.arange(shape[1]), places, *map(np.arange, part.shape[3:]))
            joined[index] = part
        return joined
