"""One search, from its resolved configuration to its closing lines."""

import contextlib
import dataclasses
import secrets
import shlex
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from autoresearch.backend import Backend
from autoresearch.cli import config, resume
from autoresearch.cli.arguments import Arguments
from autoresearch.cli.display import Display
from autoresearch.cli.kernel_file import screened_kernel
from autoresearch.cli.report import reporting
from autoresearch.errors import Rejection, UsageError
from autoresearch.judge import host
from autoresearch.judge.lease import lease
from autoresearch.model.demand import Subject
from autoresearch.model.inventory import Inventory, Survey
from autoresearch.model.scenario import Scenario
from autoresearch.model.survey import found_again
from autoresearch.proof.prove import prove
from autoresearch.proof.stage import Watch
from autoresearch.report import model, whole_model, wording
from autoresearch.research.replay import Replay
from autoresearch.research.researcher import Researcher
from autoresearch.search.loop import Author, Search
from autoresearch.search.session import Plan, Result, State
from autoresearch.store.folder import (
    MODEL_LOG,
    PAGE,
    RunFolder,
    holds_run,
    open_run,
    stored_inventory,
    stored_survey,
)
from autoresearch.store.library import Library
from autoresearch.text import counted

_TRUST = "model.trust_remote_code"


def new_folder(name: str) -> Path:
    return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def succeeded(result: Result) -> bool:
    if result.subject and result.subject.whole:
        return bool(result.champions and result.proof and result.proof.verdict != "wrong")
    return all(result.delivery(standing).held(standing) for standing in result.standings)


@contextlib.contextmanager
def device_for(
    folder: RunFolder, backend: Backend, display: Display, arguments: Arguments
) -> Iterator[None]:
    """Entered before the budget's clock starts."""
    model = conditions.device.name if (conditions := folder.conditions) else None
    with lease(backend, display.note, model) as slot:
        if slot and arguments.on_device:
            arguments.on_device(slot.name)
        yield


def watch_of(settings: config.Settings, path: Path) -> Watch:
    return Watch(60 * settings.budget.build_minutes, path / MODEL_LOG)


def subject_of(
    settings: config.Settings, paths: Mapping[str, Path], found: Inventory | Survey | None = None
) -> Subject | None:
    run = paths.get("run")
    if settings.model:
        if not isinstance(survey := found or (run and stored_survey(run)), Survey):
            raise UsageError(f"{run} has lost its survey.json: restore it, or give a new run=")
        return Subject.of_survey(survey, settings.model)
    warnings: list[str] = []
    if run and (known := stored_inventory(run)):
        found, warnings = found_again(known, paths.get("model"))
    if isinstance(found, Inventory):
        return Subject.of_file(found, settings.workloads, warnings)
    return None


def plan_for(
    values: dict[str, Any],
    settings: config.Settings,
    arguments: Arguments,
    inventory: Inventory | Survey | None = None,
) -> Plan:
    """`inventory` is for a new run of a model. An old one has its own."""
    start, subject = None, subject_of(settings, arguments.paths, inventory)
    try:
        if file := arguments.paths.get("start"):
            named = arguments.has("backend")
            start = (
                screened_kernel(file, settings.backend, settings.workloads, backend_named=named),
            )
    except Rejection as failure:
        raise UsageError(str(failure)) from None
    return Plan(
        settings.backend,
        tuple(subject.demands) if subject and subject.whole else settings.workloads,
        settings.budget,
        settings.search,
        settings.judge,
        settings.seed,
        resume.to_store(values, settings),
        start,
        subject,
        library=Library.chosen(arguments.paths.get("library")),
        recalls=not arguments.in_sweep,  # Jobs that are compared must not help one another.
    )


def run_job(
    values: dict[str, Any],
    overrides: list[str],
    path: Path,
    arguments: Arguments,
    inventory: Inventory | Survey | None = None,
    spent_s: float = 0.0,
) -> Result:
    values = resume.resumed(path, values, overrides)
    settings = config.build(values)
    plan, models = plan_for(values, settings, arguments, inventory), settings.models
    plan = dataclasses.replace(plan, spent_s=spent_s)
    if settings.model and settings.model.trust_remote_code and not arguments.has(_TRUST):
        # The folder may have come from someone else.
        raise UsageError(f"{path} runs the model's own code: to allow that, add {_TRUST}=true")
    if (trials := settings.budget.trials) and trials < (count := len(settings.workloads)):
        raise UsageError(f"budget.trials={trials} is for all {count} shapes: give at least {count}")
    author: Author | None = None
    try:
        if "replay" in arguments.paths:
            original = RunFolder(arguments.paths["replay"])
            author = Replay(original)
            starts = tuple(kernel for _, kernel in original.starting_kernels)
            plan = dataclasses.replace(plan, start=plan.start or starts)
        with (
            open_run(path) as folder,
            Display(plan.workloads) as display,
            device_for(folder, settings.backend, display, arguments),
            reporting(folder, display) as publish,
        ):
            if models and author is None:
                display.doing("loading litellm")
                author = Researcher(settings.llm, models, settings.budget, folder)
            search = Search(plan, folder, display, publish, author)
            result = search.run()
            # An earlier proof must not outlive its kernels.
            if settings.model and (result.champions or result.proof):
                watch, seconds = watch_of(settings, path), search.seconds_for_proof
                publish(dataclasses.replace(result, state=State.RUNNING), True)
                ending = dataclasses.replace(result, state=State.STOPPED)
                try:
                    ending = _proved(result, settings.model, seconds, watch, folder, display)
                finally:
                    publish(result := ending, True)
    except Rejection as failure:
        raise UsageError(str(failure)) from None
    except KeyboardInterrupt:
        if holds_run(path) and not arguments.in_sweep:
            where = shlex.quote(f"run={path}")
            state = "" if any(path.glob("best*.py")) else " before a winner's file was written"
            Display().say(f"\nStopped{state}. To go on: python -m autoresearch {where}")
        raise
    (_conclude_model if plan.whole else _conclude)(display, result, path)
    return result


def _proved(
    result: Result,
    scenario: Scenario,
    seconds: float,
    watch: Watch,
    folder: RunFolder,
    display: Display,
) -> Result:
    assert result.subject is not None
    assert result.subject.whole is not None
    display.say(f"\nProving the model with {counted(len(result.champions), 'kernel')}", "bold")
    for champion in result.champions.values():
        folder.keep_source(champion.exported.source)
    survey, champions = result.subject.whole, result.champions
    searched = {standing.workload for standing in result.standings if standing.trials}
    backend, device = result.backend, result.device
    with host.awake():
        proof = prove(
            backend, device, scenario, survey, champions, seconds, display, searched, watch
        )
    folder.keep_proof(proof)
    return dataclasses.replace(
        result,
        proof=proof,
        warnings=result.warnings + proof.warnings,
        elapsed_s=result.elapsed_s + proof.elapsed_s,
    )


def _conclude_model(display: Display, result: Result, path: Path) -> None:
    lines = whole_model.details(result.proof) if result.proof else []
    if result.proof:
        display.tables(whole_model.outcome(result.proof))
    if succeeded(result):
        lines.append(("use", f"model = autoresearch.apply(model, {str(path)!r})"))
    lines += _closing_lines(result, path)
    display.conclusion(f"The model on {result.device.name}", whole_model.verdict(result), lines)


def _conclude(display: Display, result: Result, path: Path) -> None:
    first, *others = result.standings
    lines: list[tuple[str, str]] = []
    if others:
        for standing in result.standings:
            verdict, own = wording.brief_outcome(standing, result.delivery(standing))
            own += model.usage(standing, result.subject)
            display.conclusion(standing.workload.label, verdict, own)
        title = first.workload.name
        verdict = wording.tally([standing.population for standing in result.standings])
    else:
        title, (verdict, lines) = first.workload.label, wording.outcome(first)
        lines += model.usage(first, result.subject)
    if (subject := result.subject) and isinstance(subject.inventory, Inventory):
        lines += [(total.label, total.text) for total in model.totals(result, subject)]
        lines.append(("covered", model.coverage(subject.inventory)))
    lines += [("file", str(path / each.name)) for each in result.deliveries if each.kernel]
    lines += _closing_lines(result, path)
    display.conclusion(f"{title} on {result.device.name}", verdict, lines)


def _closing_lines(result: Result, path: Path) -> list[tuple[str, str]]:
    used = [("models", wording.usage(result.usage))] if result.usage.requests else []
    return [*used, ("report", str(path / PAGE))]
