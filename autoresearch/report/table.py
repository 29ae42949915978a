"""Tables of text, and `results.tsv`, which a spreadsheet must read as text and numbers alone."""

import functools
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass

from autoresearch.report import wording
from autoresearch.text import printable
from autoresearch.trial import Trial, Verdict

COLUMNS = (
    *("trial", "elapsed_s", "workload", "kernel", "params", "status"),
    *("time_us", "speedup", "decision", "message"),
)
# Where a formula or a quoted field could begin. Some spreadsheets also split at `,` and `;`, and
# some take the signs' full-width forms.
_FORMULA = re.compile(r'^(?=[=+\-@"\uff1d\uff0b\uff0d\uff20])|(?<=[,;])(?=[ "]*=)')


@dataclass(frozen=True)
class Table:
    title: str
    columns: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]

    @property
    def lines(self) -> list[str]:
        rows = [[" ".join(cell.split()) for cell in row] for row in [self.columns, *self.rows]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def rows(
    trials: Sequence[Trial], verdicts: Sequence[Verdict], timed: Container[int]
) -> list[list[str]]:
    """Only the trials whose numbers are in `timed` show a speed."""
    latest = {verdict.trial: verdict for verdict in verdicts}
    table = []
    for trial in trials:
        verdict = latest.get(trial.number)
        status = verdict.status if verdict else trial.status
        figures = [trial.time_us, trial.speedup] if trial.number in timed else [None, None]
        table.append(
            [
                *(str(trial.number), f"{trial.elapsed_s:.1f}", trial.workload, trial.kernel),
                *(wording.settings(trial.params), status.value),
                *("" if figure is None else f"{figure:.5g}" for figure in figures),
                *((verdict.decision, verdict.message) if verdict else ("", trial.message)),
            ]
        )
    return table


def tsv(columns: Sequence[str], table: Sequence[Sequence[str]]) -> str:
    return "".join("\t".join(map(_cell, row)) + "\n" for row in [columns, *table])


@functools.lru_cache(1 << 12)  # Most cells repeat.
def _cell(text: str) -> str:
    return _FORMULA.sub("'", " ".join(printable(text).split()))
