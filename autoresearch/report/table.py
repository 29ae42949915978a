"""The trials and rewrites as tables, for `results.tsv` and the report."""

from collections.abc import Sequence

from autoresearch.report import wording
from autoresearch.search.population import Population
from autoresearch.text import printable
from autoresearch.trial import Trial, Verdict

COLUMNS = (
    *("trial", "elapsed_s", "workload", "kernel", "params", "status"),
    *("time_us", "speedup", "decision", "message"),
)
REWRITE_COLUMNS = ("kernel", "workload", "parent", "author", "hypothesis", "result")


def rows(trials: Sequence[Trial], verdicts: Sequence[Verdict]) -> list[list[str]]:
    latest = {verdict.trial: verdict for verdict in verdicts}
    table = []
    for trial in trials:
        verdict = latest.get(trial.number)
        status = verdict.status if verdict else trial.status
        figures = [trial.time_us, trial.speedup] if status == "ok" else [None, None]
        table.append(
            [
                *(str(trial.number), f"{trial.elapsed_s:.1f}", trial.workload, trial.kernel),
                *(wording.settings(trial.params), status.value),
                *("" if figure is None else f"{figure:.5g}" for figure in figures),
                *((verdict.decision, verdict.message) if verdict else ("", trial.message)),
            ]
        )
    return table


def rewrite_rows(population: Population) -> list[list[str]]:
    table = []
    for rewrite in population.rewrites:
        parent = population.members.get(rewrite.parent or "")
        origin = [rewrite.name, rewrite.workload, parent.name if parent else "", rewrite.author]
        table.append([*origin, rewrite.hypothesis, wording.rewrite_fate(rewrite, population)])
    return table


def tsv(table: Sequence[Sequence[str]]) -> str:
    return "".join("\t".join(map(_cell, row)) + "\n" for row in [COLUMNS, *table])


def _cell(text: str) -> str:
    """On one line, and never taken for a formula or the start of a quoted field."""
    text = " ".join(printable(text).split())
    return "'" + text if text.startswith(("=", "+", "-", "@", '"')) else text
