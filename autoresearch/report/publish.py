"""Writes a result into the run's folder."""

import base64
import json
from pathlib import Path
from typing import Any

import jinja2

from autoresearch.export.best import file_text
from autoresearch.model.inventory import Survey
from autoresearch.report import model, table, whole_model, wording
from autoresearch.report.summary import summarise
from autoresearch.search.delivery import Delivery
from autoresearch.search.session import Result, State
from autoresearch.store.folder import RunFolder
from autoresearch.text import printable


def publish(folder: RunFolder, result: Result, with_report: bool) -> None:
    over = result.state is not State.RUNNING
    for delivery in result.deliveries:
        path = folder.path / delivery.name
        if delivery.kernel:
            header = [printable(line) for line in _header(delivery, result.device.name)]
            folder.write(delivery.name, file_text(delivery.kernel, result.backend, header).encode())
        elif over and path.exists() and not any(s.champion for s in delivery.standings):
            path.replace(path.with_name(f"rejected_{path.name}"))
    summary = json.dumps(summarise(result), indent=2, ensure_ascii=False)
    folder.write("summary.json", f"{summary}\n".encode())
    if over:
        _write_report(folder, result)


def _header(delivery: Delivery, device: str) -> list[str]:
    first, *others = delivery.standings
    if not others:
        verdict, lines = wording.outcome(first)
        title = f"{first.workload.label} on {device}, found by autoresearch"
        return [title, verdict, *(f"{label}: {text}" for label, text in lines)]
    header = [f"{len(delivery.standings)} shapes on {device}, found by autoresearch"]
    for standing in delivery.standings:
        if delivery.held(standing):
            verdict, lines = wording.brief_outcome(standing, delivery)
            header += ["", standing.workload.label, verdict]
            header += [f"{label}: {text}" for label, text in lines]
    return header


def _model_section(result: Result) -> dict[str, Any] | None:
    if (subject := result.subject) is None:
        return None
    if isinstance(subject.inventory, Survey):
        return whole_model.section(result, subject.inventory)
    return model.section(result, subject, subject.inventory)


def _write_report(folder: RunFolder, result: Result) -> None:
    from autoresearch.report.chart import progress_chart  # Matplotlib is slow to import.

    rows = table.rows(folder.trials.records, folder.verdicts.records)
    standings = result.standings
    if result.subject and result.subject.whole:
        standings = [standing for standing in standings if standing.trials] or standings[:1]
    chart = progress_chart(standings, folder.verdicts.records)
    folder.write("results.tsv", table.tsv(rows).encode())
    folder.write("progress.png", chart)
    outcomes = []
    for standing in standings:
        verdict, lines = wording.outcome(standing)
        lines += wording.route(standing, result.delivery(standing))
        lines += model.usage(standing, result.subject)
        if standing.baseline and standing.ceilings:
            lines.append(("libraries", wording.libraries(standing.baseline)))
            lines.append(("ceilings", wording.ceilings(standing.ceilings)))
        outcomes.append({"label": standing.workload.label, "verdict": verdict, "lines": lines})
    source = Path(__file__).with_name("report.html.j2").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        device=result.device,
        warnings=result.warnings,
        model=_model_section(result),
        outcomes=outcomes,
        overall=len(outcomes) > 1 and wording.overall(standings),
        chart=base64.b64encode(chart).decode(),
        columns=table.COLUMNS,
        rows=rows,
        usage=result.usage.requests and wording.usage(result.usage),
        rewrite_columns=table.REWRITE_COLUMNS,
        rewrites=[row for s in result.standings for row in table.rewrite_rows(s.population)],
    )
    folder.write("report.html", page.encode())
