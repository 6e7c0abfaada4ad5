"""The answer to "which optimizer is best?", and how it is shown."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsgd.core.display import html_page, show_hyperparams, text_table
from jaxsgd.results.intervals import METHOD, Estimate
from jaxsgd.results.tables import Cell, Number, Table

if TYPE_CHECKING:
    import pandas as pd

_VERSUS = "versus", "versus_low", "versus_high"


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """One optimizer of a `Comparison`, tuned. Scores are of the reported metric.

    Attributes:
        config: Its best configuration; `None` if none finished well on every seed.
        scores: That configuration's score for each of the seeds that all optimizers have finished.
        score: Their `mean`, with an interval from `low` to `high`.
        gap: How much worse it is than the leader, likewise; `None` for the leader.
        separated: Whether the leader is shown to be better.
        versus: How much worse it is than the baseline, if there is one. Below 0 it is better.
        others: Its score for each seed in each of the further reported metrics.
        configs, runs: The numbers of configurations and of runs that it was given.
        steps: The steps that all of its runs took.
        contenders: The number of configurations that luck could have made its best.
        diverged, pending: The numbers of its runs with these statuses.
        edges: The axes on which `config` is at the `"low"` or the `"high"` edge of the space.
        near_divergence: Whether a neighbour of `config` diverged.
    """

    optimizer: str
    config: int | None
    hyperparams: dict[str, Any]
    scores: np.ndarray
    score: Estimate
    configs: int
    runs: int
    steps: int
    diverged: int
    pending: int
    contenders: int = 0
    edges: dict[str, str] = dataclasses.field(default_factory=dict)
    near_divergence: bool = False
    gap: Estimate | None = None
    separated: bool = False
    versus: Estimate | None = None
    others: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def is_top(self) -> bool:
        """Whether it is the leader, or has a score that is not separated from the leader's."""
        is_close = self.gap is None or (np.isfinite(self.gap.low) and not self.separated)
        return self.config is not None and bool(is_close)

    @property
    def flags(self) -> list[str]:
        """Reasons to doubt that the optimizer is well tuned."""
        flags = [
            f"best {name} is at the {end} edge of its range" for name, end in self.edges.items()
        ]
        if self.near_divergence:
            flags.append("best configuration is next to one that diverged")
        if self.config is None:
            flags.append(
                f"no configuration finished well on every seed ({self.diverged:,} of "
                f"{self.runs:,} runs diverged)"
            )
        if self.pending:
            flags.append(f"{self.pending:,} of {self.runs:,} runs are pending")
        return flags


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """What `Result.compare` returns. `comparison["adam"]` is that optimizer's entry.

    Attributes:
        metric: What each optimizer was tuned on.
        report: What the optimizers are compared on.
        mode: `"min"` or `"max"`, for `report`.
        entries: One for each optimizer, best first. The first is the leader.
        baseline: The optimizer that the verdict sets the others against, if any.
        method: How the intervals were made.
    """

    metric: str
    report: str
    mode: str
    level: float
    seeds: int
    entries: tuple[Entry, ...]
    baseline: str | None = None
    method: str = METHOD

    @property
    def reports(self) -> list[str]:
        """`report`, and the further metrics that are shown."""
        return [self.report, *self.entries[0].others]

    @property
    def description(self) -> str:
        """What is compared, in a line."""
        better = "lower" if self.mode == "min" else "higher"
        seeds = "1 seed" if self.seeds == 1 else f"{self.seeds:,} paired seeds"
        return f"{self.report} ({better} is better), tuned on {self.metric}, {seeds}"

    @property
    def winner(self) -> str | None:
        """The leader, if it is separated from every other optimizer and no run is pending."""
        leader, *rivals = self.entries
        decided = rivals and all(rival.separated for rival in rivals) and not self._pending
        return leader.optimizer if decided else None

    @property
    def verdict(self) -> str:
        """The conclusion, in a sentence."""
        leader, *rivals = self.entries
        if leader.config is None:
            return "No optimizer finished well on every seed."
        if self.baseline is not None and rivals and not self._pending:
            gaps = {entry.optimizer: entry.versus for entry in self.entries if entry.versus}
            return against_baseline(self.baseline, gaps)
        if self.winner is not None:
            return f"{self.winner} is best."
        if not rivals:
            return f"{leader.optimizer} is the only optimizer, so there is nothing to compare."
        if self._pending:
            return f"{leader.optimizer} leads so far, but runs are pending. Finish the sweep."
        close = ", ".join(rival.optimizer for rival in rivals if not rival.separated)
        why = ": one seed gives no interval" if self.seeds == 1 else ""
        return f"{leader.optimizer} leads, but is not separated from {close}{why}."

    def to_frame(self) -> "pd.DataFrame":
        """A row for each optimizer, best first. The leader's gap is zero."""
        import pandas as pd

        def row(entry: Entry) -> dict[str, object]:
            gap = entry.gap or Estimate(0.0, 0.0, 0.0)
            counts = ("separated", "configs", "steps", "contenders", "diverged", "pending")
            return {
                **entry.score._asdict(),
                **dict(zip(("gap", "gap_low", "gap_high"), gap, strict=True)),
                **(
                    dict(zip(_VERSUS, entry.versus or (0.0,) * 3, strict=True))
                    if self.baseline
                    else {}
                ),
                **{name: scores.mean() for name, scores in entry.others.items()},
                **{name: getattr(entry, name) for name in (*counts, "config", "hyperparams")},
                "flags": "; ".join(entry.flags),
            }

        names = pd.Index([entry.optimizer for entry in self.entries], name="optimizer")
        return pd.DataFrame(map(row, self.entries), names).astype({"config": "Int64"})

    def to_latex(self, labels: Mapping[str, str] | None = None) -> str:
        """A `tabular` for the booktabs package, with a row for each optimizer."""
        return self._table().relabelled(labels).latex()

    def to_markdown(self, labels: Mapping[str, str] | None = None) -> str:
        """The same table in Markdown. In both, `labels` has text to show in place of names."""
        return self._table().relabelled(labels).markdown()

    def cell(self, optimizer: str, metric: str) -> Cell:
        """What a paper's table shows of one optimizer in one of the `reports`."""
        entry = self[optimizer]
        if metric == self.report:
            return Number.of(entry.scores, entry.is_top)
        return Number.of(entry.others[metric])

    def __getitem__(self, optimizer: str) -> Entry:
        entries = {entry.optimizer: entry for entry in self.entries}
        if optimizer not in entries:
            raise KeyError(f"no optimizer is named {optimizer!r}; choose from {list(entries)}.")
        return entries[optimizer]

    def __repr__(self) -> str:
        rows = self._rows()
        table = [f"  {x}" for x in text_table({name: [x[name] for x in rows] for name in rows[0]})]
        return "\n".join([*self._heading(), *table, *self._notes()])

    def _repr_html_(self) -> str:
        import pandas as pd

        rows = self._rows()
        table = pd.DataFrame(rows, [row.pop("optimizer") for row in rows])
        return html_page(self._heading(), table, self._notes())

    @property
    def _pending(self) -> bool:
        return any(entry.pending for entry in self.entries)

    def _heading(self) -> list[str]:
        return [self.verdict, self.description]

    def _table(self) -> Table:
        names = [entry.optimizer for entry in self.entries]
        rows = [[name, *(self.cell(name, metric) for metric in self.reports)] for name in names]
        return Table(["optimizer", *self.reports], rows, 1, table_note([self]))

    def _rows(self) -> list[dict[str, str]]:
        behind = "behind by" if self.baseline is None else f"behind {self.baseline} by"
        gap = operator.attrgetter("gap" if self.baseline is None else "versus")
        return [
            {
                "optimizer": entry.optimizer,
                "mean": "-" if entry.config is None else str(entry.score),
                behind: str((entry.config is not None and gap(entry)) or "-"),
                **{name: f"{scores.mean():.4g}" for name, scores in entry.others.items()},
                "configs": f"{entry.configs:,}",
                "steps": f"{entry.steps:,}",
                "best at": show_hyperparams(entry.hyperparams) or "-",
            }
            for entry in self.entries
        ]

    def _notes(self) -> list[str]:
        notes = [f"{100 * self.level:g}% intervals: {self.method}."] if self.seeds > 1 else []
        return notes + [f"{x.optimizer}: {flag}." for x in self.entries for flag in x.flags]


def against_baseline(baseline: str, gaps: Mapping[str, Estimate]) -> str:
    """The verdict on each optimizer, from how much worse than the baseline it is."""
    found: dict[str, list[str]] = {"better": [], "not separated": [], "worse": []}
    for name, gap in gaps.items():
        found["worse" if gap.low > 0 else "better" if gap.high < 0 else "not separated"].append(
            name
        )
    parts = (
        f"{', '.join(names)} {'is' if len(names) == 1 else 'are'} {what}"
        for what, names in found.items()
        if names
    )
    return f"Against {baseline}: {'; '.join(parts)}."


def table_note(comparisons: Sequence[Comparison]) -> str:
    """What a reader needs to know of a paper's table."""
    described = "; ".join(dict.fromkeys(compared.description for compared in comparisons))
    return (
        f"Mean and standard deviation of {described}. Bold marks the best, and those not separated "
        f"from it at {100 * comparisons[0].level:g}%."
    )
