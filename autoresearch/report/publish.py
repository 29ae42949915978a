"""Writes a result into the run's folder."""

import base64
import json
from pathlib import Path

import jinja2

from autoresearch.export.best import file_text
from autoresearch.report import table, wording
from autoresearch.report.summary import best_file, summarise
from autoresearch.search.session import Result
from autoresearch.store.folder import RunFolder
from autoresearch.text import printable


def publish(folder: RunFolder, result: Result, with_report: bool) -> None:
    for place, standing in enumerate(result.standings):
        if standing.champion:
            verdict, lines = wording.outcome(standing)
            header = [
                f"{standing.workload.label} on {result.device.name}, found by autoresearch",
                verdict,
                *(f"{label}: {text}" for label, text in lines),
            ]
            header = [printable(line) for line in header]
            text = file_text(standing.champion.exported, result.backend, header)
            folder.write(best_file(place), text.encode())
        elif with_report and (earlier := folder.path / best_file(place)).exists():
            earlier.replace(earlier.with_name(f"rejected_{earlier.name}"))
    summary = json.dumps(summarise(result), indent=2, ensure_ascii=False)
    folder.write("summary.json", f"{summary}\n".encode())
    if with_report:
        _write_report(folder, result)


def _write_report(folder: RunFolder, result: Result) -> None:
    from autoresearch.report.chart import progress_chart  # Matplotlib is slow to import.

    rows = table.rows(folder.trials.records, folder.verdicts.records)
    chart = progress_chart(result.standings, folder.verdicts.records)
    folder.write("results.tsv", table.tsv(rows).encode())
    folder.write("progress.png", chart)
    outcomes = []
    for standing in result.standings:
        verdict, lines = wording.outcome(standing)
        if standing.baseline and standing.ceilings:
            lines.append(("libraries", wording.libraries(standing.baseline)))
            lines.append(("ceilings", wording.ceilings(standing.ceilings)))
        outcomes.append({"label": standing.workload.label, "verdict": verdict, "lines": lines})
    source = Path(__file__).with_name("report.html.j2").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        device=result.device,
        warnings=result.warnings,
        outcomes=outcomes,
        chart=base64.b64encode(chart).decode(),
        columns=table.COLUMNS,
        rows=rows,
        usage=result.usage.requests and wording.usage(result.usage),
        rewrite_columns=table.REWRITE_COLUMNS,
        rewrites=[row for s in result.standings for row in table.rewrite_rows(s.population)],
    )
    folder.write("report.html", page.encode())
