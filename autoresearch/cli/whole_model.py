"""The model command for a model that can be run: survey it, search, and prove the result."""

import contextlib
import time
from pathlib import Path
from typing import Any

from autoresearch import catalogue
from autoresearch.backend import Backend
from autoresearch.cli import config, resume, shapes
from autoresearch.cli.arguments import Arguments, key_of
from autoresearch.cli.display import Display
from autoresearch.cli.job import new_folder, run_job, succeeded, watch_of
from autoresearch.cli.launch import launch
from autoresearch.errors import UsageError
from autoresearch.judge.lease import lease
from autoresearch.model.demand import Subject
from autoresearch.model.inventory import Site, Survey
from autoresearch.model.scenario import Scenario
from autoresearch.proof.stage import Stage, Watch
from autoresearch.report import whole_model as wording
from autoresearch.store.folder import TRACE, open_run, stored_survey


def whole_model(source: str | None, arguments: Arguments) -> int:
    """`source` may be left out for a run that exists."""
    _refuse_foreign_keys(arguments)
    folder = arguments.paths.get("run")
    known = stored_survey(folder) if folder else None
    found: list[bool] = []

    def job(values: dict[str, Any], own: list[str]) -> None:
        path = folder or new_folder("model")
        if source:
            values["model"]["source"] = source
        settings = config.build(resume.resumed(path, values, own))
        assert settings.model is not None
        if not known:  # The search and the proof keep the device that the survey was made on.
            held.enter_context(lease(settings.backend, Display().note))
        watch, start = watch_of(settings, path), time.monotonic()
        survey = known or _survey(settings.backend, settings.model, watch, path)
        trace = path / TRACE if (path / TRACE).is_file() else None
        Display().plan(wording.heading(survey, settings.model, trace), wording.plan(survey))
        covered = any(phase.sites for phase in survey.phases)
        if arguments.plan or not covered:  # Otherwise the search gives them.
            for warning in filter(None, [*survey.warnings, survey.too_large]):
                Display().warning(warning)
        if not covered:
            raise UsageError(
                f"nothing in {settings.model.source} was recognised as work for a kernel of "
                f"{settings.backend.name}'s, so there is nothing to tune: the plan shows what "
                "was left, and `list` names the tasks"
            )
        if arguments.plan:
            return
        if survey.too_large:
            raise UsageError(survey.too_large)
        spent_s = time.monotonic() - start
        found.append(succeeded(run_job(values, own, path, arguments, survey, spent_s)))

    if known:
        overrides = resume.with_stored_choices(folder, arguments)
    else:
        chosen = config.with_backend(arguments.overrides, lambda each: each.runs_models)
        overrides = [*config.FOR_A_MODEL, *chosen]
    with contextlib.ExitStack() as held:
        launch(job, arguments.flags, overrides)
    return 0 if all(found) else 1


def _refuse_foreign_keys(arguments: Arguments) -> None:
    if arguments.tokens is not None:
        raise UsageError("tokens= is for a GGUF file: give model.batch and model.prompt")
    own = config.choices("model")["default"]
    for key in map(key_of, arguments.overrides):
        if (name := key.removeprefix("task.")) in own:
            raise UsageError(f"for a whole model, write model.{name} in place of {key}")
        if key.partition(".")[0] == "task":
            raise UsageError(f"{key} comes from the model: the keys are model.{', .'.join(own)}")


def _survey(backend: Backend, scenario: Scenario, watch: Watch, path: Path) -> Survey:
    stage = Stage(backend, scenario, watch=watch)
    with stage, open_run(path) as folder, Display() as display:
        display.doing("loading and profiling the model")
        whole, trace = stage.survey()
        if trace:
            folder.write(TRACE, trace)

    def unserved(site: Site) -> str | None:
        try:
            catalogue.baselines(backend, site.workload)
        except UsageError:
            return f"{site.task}, which {backend.name} has not got in this form"
        return None

    served = whole.narrowed(unserved)
    beyond = list(Subject.of_survey(served, scenario).demands)[shapes.MOST :]
    reason = f"the cheapest workloads, since a run takes {shapes.MOST}"
    return served.narrowed(lambda site: reason if site.workload in beyond else None)
