"""What `tune` returns."""

from typing import Any

from jaxsgd.core.display import show_count, show_hyperparams, show_where
from jaxsgd.results.result import Result
from jaxsgd.storage.table import RunTable


class Tuned(Result):
    """The `Result` of each optimizer's best configuration, on seeds that took no part in tuning.

    Attributes:
        search: A `Result` of everything that was tried. Runs that were not needed are `"pruned"`.
        doubts: A sentence for each optimizer that did not train, or whose choice is doubtful.
    """

    def __init__(self, run_table: RunTable, search: Result, doubts: list[str]) -> None:
        super().__init__(run_table)
        self.search, self.doubts = search, doubts

    def chosen(self, optimizer: str | None = None, **conditions: Any) -> dict[str, Any]:
        """The hyperparameters that were chosen for an optimizer, in one condition."""
        part = self.sel(**({"optimizer": optimizer} if optimizer else {}), **conditions)
        if len(part.configs) > 1:
            raise ValueError(
                f"that leaves {len(part.configs)} choices. Name one of {self.optimizers}, and a "
                f"value for each of the conditions {list(self.conditions)}."
            )
        return part.hyperparams(int(part.configs[0]))

    def sel(self, **coordinates: Any) -> "Tuned":
        """As `Result.sel`, with the search of those optimizers and conditions."""
        shared = {n: x for n, x in coordinates.items() if n in ("optimizer", *self.conditions)}
        return Tuned(self._table.select(coordinates), self.search.sel(**shared), self.doubts)

    @property
    def _searched(self) -> Result:
        return self.search

    def _headlines(self) -> list[str]:
        table, tried = self._table, show_count(len(self.search.configs), "configuration")
        lines = [f"Tuned over {tried}, and run on {show_count(len(self.seeds), 'new seed')}"]
        for place, config in enumerate(self.configs):
            where = table.values_at(place, ["optimizer", *table.conditions])
            values = show_hyperparams(self.hyperparams(config)) or "nothing to tune"
            lines.append(f"  {where.pop('optimizer')}{show_where(where)}: {values}")
        return lines + self.doubts
