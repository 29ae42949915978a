"""One search, from its resolved configuration to its closing lines."""

import dataclasses
import functools
import secrets
import shlex
import time
from pathlib import Path
from typing import Any

from autoresearch.cli import config, resume
from autoresearch.cli.arguments import Arguments
from autoresearch.cli.display import Display
from autoresearch.cli.kernel_file import screened_kernel
from autoresearch.errors import Rejection, UsageError
from autoresearch.model.demand import Subject, demands
from autoresearch.model.inventory import Inventory
from autoresearch.model.survey import found_again
from autoresearch.report import model, wording
from autoresearch.report.publish import publish
from autoresearch.research.replay import Replay
from autoresearch.research.researcher import Researcher
from autoresearch.search.loop import Author, Search
from autoresearch.search.session import Plan, Result
from autoresearch.store.folder import RunFolder, holds_run, open_run, stored_inventory


def new_folder(name: str) -> Path:
    return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def has_winners(result: Result) -> bool:
    return all(result.delivery(standing).held(standing) for standing in result.standings)


def plan_for(
    values: dict[str, Any],
    settings: config.Settings,
    arguments: Arguments,
    inventory: Inventory | None = None,
) -> Plan:
    """`inventory` is for a new run of a model. An old one has its own."""
    start, warnings = None, list[str]()
    if "run" in arguments.paths and (known := stored_inventory(arguments.paths["run"])):
        inventory, warnings = found_again(known, arguments.paths.get("model"))
    try:
        if file := arguments.paths.get("start"):
            named = arguments.has("backend")
            start = (screened_kernel(file, settings.backend, backend_named=named),)
    except Rejection as failure:
        raise UsageError(str(failure)) from None
    return Plan(
        settings.backend,
        settings.workloads,
        settings.budget,
        settings.search,
        settings.judge,
        settings.seed,
        resume.to_store(values, settings),
        start,
        Subject(inventory, demands(inventory, settings.workloads), warnings) if inventory else None,
    )


def run_job(
    values: dict[str, Any],
    overrides: list[str],
    path: Path,
    arguments: Arguments,
    inventory: Inventory | None = None,
) -> Result:
    values = resume.resumed(path, values, overrides)
    settings = config.build(values)
    plan, models = plan_for(values, settings, arguments, inventory), settings.models
    if (trials := settings.budget.trials) and trials < (count := len(settings.workloads)):
        raise UsageError(f"budget.trials={trials} is for all {count} shapes: give at least {count}")
    author: Author | None = None
    try:
        if "replay" in arguments.paths:
            original = RunFolder(arguments.paths["replay"])
            author = Replay(original)
            starts = tuple(kernel for _, kernel in original.starting_kernels)
            plan = dataclasses.replace(plan, start=plan.start or starts)
        with open_run(path) as folder, Display(settings.workloads) as display:
            if models and author is None:
                display.doing("loading litellm")
                author = Researcher(settings.llm, models, settings.budget, folder)
            result = Search(plan, folder, display, functools.partial(publish, folder), author).run()
    except Rejection as failure:
        raise UsageError(str(failure)) from None
    except KeyboardInterrupt:
        if holds_run(path):
            again = "the same command" if arguments.sweep else "python -m autoresearch"
            where = shlex.quote(f"run={path.parent if arguments.sweep else path}")
            state = "" if any(path.glob("best*.py")) else " before a winner's file was written"
            Display().say(f"\nStopped{state}. To go on: {again} {where}")
        raise
    _conclude(display, result, path)
    return result


def _conclude(display: Display, result: Result, path: Path) -> None:
    first, *others = result.standings
    lines: list[tuple[str, str]] = []
    if others:
        for standing in result.standings:
            verdict, own = wording.brief_outcome(standing, result.delivery(standing))
            own += model.usage(standing, result.subject)
            display.conclusion(standing.workload.label, verdict, own)
        title, verdict = first.workload.name, wording.overall(result.standings)
    else:
        title, (verdict, lines) = first.workload.label, wording.outcome(first)
        lines += model.usage(first, result.subject)
    if subject := result.subject:
        lines += [(total.label, total.text) for total in model.totals(result, subject)]
        lines.append(("covered", model.coverage(subject.inventory)))
    lines += [("file", str(path / each.name)) for each in result.deliveries if each.kernel]
    if result.usage.requests:
        lines.append(("models", wording.usage(result.usage)))
    lines.append(("report", str(path / "report.html")))
    display.conclusion(f"{title} on {result.device.name}", verdict, lines)
