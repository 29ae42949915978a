"""Writes a result into the run's folder: the winners' files and `summary.json`."""

import json

from autoresearch.export.best import file_text
from autoresearch.report import wording
from autoresearch.report.summary import summarise
from autoresearch.search.delivery import Delivery
from autoresearch.search.session import Result, State
from autoresearch.store.folder import SUMMARY, RunFolder
from autoresearch.text import printable


def publish(folder: RunFolder, result: Result) -> None:
    over = result.state is not State.RUNNING
    for delivery in result.deliveries:
        path = folder.path / delivery.name
        if delivery.kernel:
            header = [printable(line) for line in _header(delivery, result.device.name)]
            folder.write(delivery.name, file_text(delivery.kernel, result.backend, header).encode())
        elif over and path.exists() and not any(s.champion for s in delivery.standings):
            path.replace(path.with_name(f"rejected_{path.name}"))
    summary = json.dumps(summarise(result), indent=2, ensure_ascii=False)
    folder.write(SUMMARY, f"{summary}\n".encode())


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
