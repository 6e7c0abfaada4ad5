"""The answer to "which optimizer is best?" across several conditions, and how it is shown."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsgd.core.display import html_page, show_hyperparams, show_value, text_table
from jaxsgd.results.comparison import Comparison, against_baseline, table_note
from jaxsgd.results.intervals import OVERALL_METHOD, Estimate
from jaxsgd.results.labels import index_of_rows
from jaxsgd.results.tables import Cell, Number, Table

if TYPE_CHECKING:
    import pandas as pd

_MOST_NAMED = 3


@dataclasses.dataclass(frozen=True)
class Standing:
    """One optimizer of an `OverallComparison`.

    Attributes:
        mean_rank: Its rank when tuned, averaged over the conditions. The best rank is 1.
        firsts: The number of conditions in which it is first.
        gap: How far it is behind the leader, from -1 to 1; `None` for the leader. It is 1 if it is
            clearly behind in every condition, however little.
        versus: How far it is behind the baseline, likewise.
    """

    optimizer: str
    mean_rank: float
    firsts: int
    gap: Estimate | None
    versus: Estimate | None

    @property
    def separated(self) -> bool:
        """Whether the leader is shown to be better over these conditions."""
        return self.gap is not None and self.gap.low > 0


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class OverallComparison:
    """What `Result.compare` returns for several conditions. `overall["adam"]` is a `Standing`.

    Attributes:
        conditions: The values of each.
        comparisons: The `Comparison` within each.
        standings: One for each optimizer, by mean rank. The first is the leader.
        method: How the overall verdict was reached.
    """

    conditions: tuple[dict[str, Any], ...]
    comparisons: tuple[Comparison, ...]
    standings: tuple[Standing, ...]
    baseline: str | None
    method: str = OVERALL_METHOD

    @property
    def mean_ranks(self) -> dict[str, float]:
        """The mean rank of each optimizer, best first."""
        return {standing.optimizer: standing.mean_rank for standing in self.standings}

    @property
    def winner(self) -> str | None:
        """The leader, if it is separated from every other optimizer and no run is pending."""
        leader, *rivals = self.standings
        decided = rivals and all(rival.separated for rival in rivals) and not self._pending
        return leader.optimizer if decided else None

    @property
    def verdict(self) -> str:
        """The conclusion, in a sentence or two."""
        (leader, *rivals), count = self.standings, len(self.conditions)
        name, over = leader.optimizer, f"over these {count:,} conditions"
        if not rivals:
            return f"{name} is the only optimizer, so there is nothing to compare."
        if self._pending:
            return f"{name} leads so far, but runs are pending. Finish the sweep."
        if self.baseline is not None:
            gaps = {x.optimizer: x.versus for x in self.standings if x.versus}
            return against_baseline(f"{self.baseline}, {over}", gaps)
        if self.winner is None:
            close = ", ".join(rival.optimizer for rival in rivals if not rival.separated)
            why = ": one seed gives no interval" if self.comparisons[0].seeds == 1 else ""
            return f"{name} leads {over}, but is not separated from {close}{why}."
        losses = [
            f"{compared.entries[0].optimizer} is better with {show_hyperparams(where)}"
            for where, compared in zip(self.conditions, self.comparisons, strict=True)
            if compared[name].separated
        ]
        if len(losses) > _MOST_NAMED:
            losses = [f"another is better in {len(losses):,} of them"]
        return f"{name} is best {over}" + f", though {'; '.join(losses)}" * bool(losses) + "."

    def profile(self) -> "pd.DataFrame":
        """The performance profile of Dolan and Moré, with a column for each optimizer.

        For each `ratio`, it gives the share of conditions in which the optimizer's mean score is
        within that factor of the best one.
        """
        import pandas as pd

        scores = np.array(
            [[x[name].score.mean for name in self.mean_ranks] for x in self.comparisons]
        )
        if (negative := (scores < 0) & np.isfinite(scores)).any():
            place = int(negative.any(axis=1).argmax())
            raise ValueError(
                f"a profile needs scores of 0 or more, and {self.comparisons[place].report} is "
                f"negative with {show_hyperparams(self.conditions[place])}. Report another metric."
            )
        is_min = np.array([[compared.mode == "min"] for compared in self.comparisons])
        with np.errstate(divide="ignore", invalid="ignore"):
            costs = np.where(np.isfinite(scores), np.where(is_min, scores, 1 / scores), np.nan)
            best = np.fmin.reduce(costs, axis=1, keepdims=True)
            ratios = np.where(costs == best, 1, costs / best)
        steps = np.union1d(1.0, ratios[np.isfinite(ratios)])
        shares = (ratios <= steps[:, None, None]).mean(axis=1)
        return pd.DataFrame(shares, pd.Index(steps, name="ratio"), list(self.mean_ranks))

    def to_frame(self) -> "pd.DataFrame":
        """The rows of `Comparison.to_frame`, indexed by the conditions and the optimizer."""
        import pandas as pd

        frames = [compared.to_frame() for compared in self.comparisons]
        pairs = zip(self.conditions, frames, strict=True)
        rows = [where | {"optimizer": name} for where, frame in pairs for name in frame.index]
        return pd.concat(frames).set_axis(index_of_rows(rows))

    def to_latex(self, labels: Mapping[str, str] | None = None) -> str:
        """A `tabular` for the booktabs package, with a row for each condition and metric."""
        return self._table().relabelled(labels).latex()

    def to_markdown(self, labels: Mapping[str, str] | None = None) -> str:
        """The same table in Markdown. In both, `labels` has text to show in place of names."""
        return self._table().relabelled(labels).markdown()

    def __getitem__(self, optimizer: str) -> Standing:
        if optimizer not in (names := list(self.mean_ranks)):
            raise KeyError(f"no optimizer is named {optimizer!r}; choose from {names}.")
        return self.standings[names.index(optimizer)]

    def __repr__(self) -> str:
        table = [f"  {line}" for line in text_table(self._columns())]
        return "\n".join([*self._heading(), *table, *self._notes()])

    def _repr_html_(self) -> str:
        import pandas as pd

        columns = self._columns()
        index = columns.pop("")
        return html_page(self._heading(), pd.DataFrame(columns, index), self._notes())

    @property
    def _pending(self) -> bool:
        return any(entry.pending for compared in self.comparisons for entry in compared.entries)

    def _heading(self) -> list[str]:
        headings = dict.fromkeys(compared.description for compared in self.comparisons)
        return [self.verdict, *headings]

    def _columns(self) -> dict[str, list[str]]:
        def cell(compared: Comparison, name: str) -> str:
            entry = compared[name]
            return "-" if entry.config is None else f"{entry.score.mean:.4g}" + " *" * entry.is_top

        labels = [*map(show_hyperparams, self.conditions), "mean rank", "behind by"]
        return {"": labels} | {
            x.optimizer: [
                *(cell(compared, x.optimizer) for compared in self.comparisons),
                f"{x.mean_rank:.2f}",
                f"{gap:.2f}" if (gap := x.gap if self.baseline is None else x.versus) else "-",
            ]
            for x in self.standings
        }

    def _notes(self) -> list[str]:
        notes = ["* is first in its condition, or not separated from the first."]
        if (first := self.comparisons[0]).seeds > 1:
            notes.append(f"{100 * first.level:g}% intervals, from -1 to 1: {self.method}.")
        places: dict[str, list[str]] = {}
        for where, compared in zip(self.conditions, self.comparisons, strict=True):
            for flag in (f"{x.optimizer}: {flag}" for x in compared.entries for flag in x.flags):
                places.setdefault(flag, []).append(show_hyperparams(where))
        for flag, found in places.items():
            shown = "; ".join(found) if len(found) <= _MOST_NAMED else f"{len(found)} conditions"
            notes.append(f"{flag} ({shown}).")
        return notes

    def _table(self) -> Table:
        has_metrics = len({name for x in self.comparisons for name in x.reports}) > 1
        labels = [*self.conditions[0], *["metric"] * has_metrics]
        rows: list[list[Cell]] = []
        for where, compared in zip(self.conditions, self.comparisons, strict=True):
            for metric in compared.reports:
                cells = [compared.cell(name, metric) for name in self.mean_ranks]
                rows.append([*map(show_value, where.values()), *[metric] * has_metrics, *cells])
        ranks = [Number(f"{x.mean_rank:.2f}", is_best=not x.separated) for x in self.standings]
        footer: list[Cell] = ["mean rank", *[""] * (len(labels) - 1), *ranks]
        note = table_note(self.comparisons)
        return Table([*labels, *self.mean_ranks], rows, len(labels), note, footer)
