"""Join the groups of a table along one axis of configurations, and put labels on it."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsgd.core.display import show_hyperparams, show_value
from jaxsgd.results.matching import factorize, matching
from jaxsgd.spaces import combined, rows_by_label
from jaxsgd.storage.table import STATUSES, GroupRuns, RunTable, compact

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


class ConfigTable:
    """The configurations of a table, in order.

    Attributes:
        conditions: The names of the columns that are never tuned.
    """

    def __init__(self, run_table: RunTable) -> None:
        self._seeds, self.groups = self.run_table = run_table
        places = np.sort(np.concatenate([x.points.indices for x in self.groups]))
        self._rows = [np.searchsorted(places, x.points.indices) for x in self.groups]
        self.conditions = list(dict.fromkeys(name for x in self.groups for name in x.conditions))
        self.configs = np.empty(len(places), int)
        for rows, group_runs in zip(self._rows, self.groups, strict=True):
            self.configs[compact(rows)] = group_runs.ids

    @functools.cached_property
    def columns(self) -> dict[str, np.ndarray]:
        """The optimizer, each condition and hyperparameter, the batch size and the length."""
        each = [
            {"optimizer": group_runs.space, **group_runs.points.floats, **group_runs.points.static}
            for group_runs in self.groups
        ]
        for values, group_runs in zip(each, self.groups, strict=True):
            if group_runs.batch_size and "batch_size" not in group_runs.conditions:
                values["batch_size"] = group_runs.batch_size
            values.setdefault("steps", group_runs.steps)
        found = dict.fromkeys(
            ["optimizer", *self.conditions, *(x for values in each for x in values)]
        )
        last = {x: k for k, x in enumerate(["batch_size", "steps"], 1) if x not in self.conditions}
        return {x: self._column(x, each) for x in sorted(found, key=lambda x: last.get(x, 0))}

    @functools.cached_property
    def axes(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The columns that were made to vary: their values, and each configuration's among them."""
        given = {name for group_runs in self.groups for name in group_runs.points.at(0)}
        implied = {"steps", "batch_size"} if len(self.cells) > 1 else {"steps"}
        axes = {n: factorize(x) for n, x in self.columns.items() if n in given or n not in implied}
        return {name: axis for name, axis in axes.items() if len(axis[0]) > 1}

    @functools.cached_property
    def cells(self) -> list[np.ndarray]:
        """The places of the configurations of each condition."""
        return self.places_by(self.conditions)

    def places_by(self, names: Sequence[str]) -> list[np.ndarray]:
        """The places of the configurations that agree in some columns, by first appearance."""
        if not names:
            return [np.arange(len(self.configs))]
        codes = [factorize(self.columns[name])[1] for name in names]
        return rows_by_label(combined(codes, len(self.configs)))

    def values_at(self, place: int, names: Sequence[str]) -> dict[str, Any]:
        """What a configuration has in some columns, as Python's values."""
        group_runs, row = self.find(self.configs[place])
        known = {"optimizer": group_runs.space, "batch_size": group_runs.batch_size}
        known |= {"steps": group_runs.steps} | group_runs.points.at(row)
        return {name: known.get(name) for name in names}

    def hyperparams(self, config: int) -> dict[str, Any]:
        group_runs, row = self.find(config)
        return {n: x for n, x in group_runs.points.at(row).items() if n not in self.conditions}

    def varying(self, conditions: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in conditions.items() if name in self.axes}

    def require_one_condition(self, verb: str, apart_from: Collection[str] = ()) -> None:
        """Refuse what would have to choose among conditions."""
        for name in (x for x in self.conditions if x in self.axes and x not in apart_from):
            first = show_hyperparams(self.values_at(0, [name]))
            raise ValueError(
                f"{verb} would choose among the values of {name}, which is a condition and is "
                f"never tuned. Take one with sel({first}), or average them with mean({name!r}). "
                "summary, optimum and compare give every condition at once."
            )

    def within_conditions(
        self, function: Callable[[np.ndarray], np.ndarray], values: np.ndarray
    ) -> np.ndarray:
        """Apply a function that gives a number for each configuration to each condition's."""
        if len(self.cells) == 1:
            return function(values)
        found = np.empty(len(values))
        for places in self.cells:
            found[places] = function(values[places])
        return found

    def ranked(self, *keys: np.ndarray) -> np.ndarray:
        """The places by condition, and within each in the order of `np.lexsort`."""
        return np.concatenate([x[np.lexsort([key[x] for key in keys])] for x in self.cells])

    def by_condition(self) -> list[tuple[dict[str, Any], "ConfigTable"]]:
        return [(self.values_at(x[0], self.conditions), self.part(x)) for x in self.cells]

    def by_space(self) -> dict[str, "ConfigTable"]:
        spaces: dict[str, list[GroupRuns]] = {}
        for group_runs in self.groups:
            spaces.setdefault(group_runs.space, []).append(group_runs)
        return {name: ConfigTable(RunTable(self._seeds, groups)) for name, groups in spaces.items()}

    def part(self, places: np.ndarray) -> "ConfigTable":
        """The configurations at some places."""
        if len(places) == len(self.configs):
            return self
        chosen = np.zeros(len(self.configs), bool)
        chosen[places] = True
        return ConfigTable(self._subset(chosen, np.ones(len(self._seeds), bool)))

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """The inverse of `join`."""
        return [values[rows] for rows in self._rows]

    @property
    def metrics(self) -> list[str]:
        """The names of the scalar records that any group has."""
        found = (leaf for group_runs in self.groups for leaf in group_runs.record.leaves)
        return list(dict.fromkeys(leaf.path[0] for leaf in found if not leaf.shape))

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
        for group_runs in self.groups:
            if (rows := np.flatnonzero(group_runs.ids == config)).size:
                return group_runs, int(rows[0])
        raise KeyError(f"no configuration has the id {config!r}. The ids are {self.configs}.")

    def join(self, of_group_runs: Callable[[GroupRuns], np.ndarray]) -> np.ndarray:
        """Put together arrays whose first axis is a group's configurations."""
        parts = [of_group_runs(group_runs) for group_runs in self.groups]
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

        steps = functools.reduce(np.union1d, (group_runs.records for group_runs in self.groups))
        variables = {}
        for name in dict.fromkeys(name for x in self.groups for name in x.metrics()):
            values = self._records(name, steps)
            extra = [f"{name}_{axis}" for axis in range(values.ndim - 3)]
            variables[name] = ("config", "seed", "step", *extra), values
        return xr.Dataset(variables, self._coordinates() | {"step": steps.astype(np.int64)})

    def records(self) -> "pd.DataFrame":
        """A row for each record that a run has taken."""
        import pandas as pd

        frames, codes = [], self.join(GroupRuns.status_codes)
        for rows, group_runs in zip(self._rows, self.groups, strict=True):
            taken = np.nonzero(group_runs.records <= group_runs.reached[..., None])
            places, steps = rows[taken[0]], group_runs.records[taken[2]].astype(np.int64)
            own = {"config": self.configs[places], "seed": self._seeds[taken[1]], "step": steps}
            own |= {name: column[places] for name, column in self.columns.items()}
            own["status"] = STATUSES[codes[places, taken[1]]]
            spent = np.minimum(steps, group_runs.steps_taken()[taken[:2]])
            own.setdefault("compute", spent * group_runs.flops()[taken[:2]].astype(float))
            own |= {name: x[taken] for name, x in group_runs.metrics().items() if x.ndim == 3}
            frames.append(pd.DataFrame(own, index=places))
        return pd.concat(frames).sort_index(kind="stable").reset_index(drop=True)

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
        return self._subset(configs, seeds)

    def _subset(self, configs: np.ndarray, seeds: np.ndarray) -> RunTable:
        groups = [
            group_runs.subset(np.flatnonzero(configs[rows]), np.flatnonzero(seeds))
            for group_runs, rows in zip(self.groups, self._rows, strict=True)
            if configs[rows].any()
        ]
        return RunTable(self._seeds[seeds], groups)

    def _coordinates(self) -> dict[str, np.ndarray | tuple[str, np.ndarray]]:
        on_config = {name: ("config", values) for name, values in self.columns.items()}
        return {"config": self.configs, "seed": self._seeds, **on_config}

    def _column(self, name: str, each: list[dict[str, object]]) -> np.ndarray:
        """Numbers, with NaN where a configuration has none; text; or the user's own objects."""
        given = [values.get(name) for values in each]
        is_float = [name in group_runs.points.floats for group_runs in self.groups]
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
        having = [
            (r, x) for r, x in zip(self._rows, self.groups, strict=True) if name in x.metrics()
        ]
        parts = [group_runs.metrics()[name] for _, group_runs in having]
        if len(self.groups) == 1 and (np.diff(self._rows[0]) > 0).all():
            shared = parts[0].view()  # No copy, so nobody may write through it to the scores.
            shared.flags.writeable = False
            return shared
        is_even = all(np.array_equal(x.records, steps) for x in self.groups)
        if is_even and len(parts) == len(self.groups) and all(x.ndim == 3 for x in parts):
            return self.join(lambda group_runs: group_runs.metrics()[name])
        extra = np.max([part.shape[3:] for part in parts], axis=0).astype(int)
        shape = len(self.configs), len(self._seeds), len(steps), *extra
        joined = np.full(shape, np.nan, np.result_type(*parts))
        for (rows, group_runs), part in zip(having, parts, strict=True):
            places = np.searchsorted(steps, group_runs.records)
            index = np.ix_(rows, np.arange(shape[1]), places, *map(np.arange, part.shape[3:]))
            joined[index] = part
        return joined


def index_of_rows(rows: Sequence[dict[str, Any]]) -> "pd.Index":
    """A pandas index of some values. Those that cannot be hashed are there as text."""
    import pandas as pd

    def key(value: Any) -> Any:
        return value if isinstance(value, Hashable) else show_value(value)

    frame = pd.DataFrame([{name: key(x) for name, x in row.items()} for row in rows])
    return frame.set_index(list(frame)).index
