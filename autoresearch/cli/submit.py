"""The submit command: tune, judge and record one kernel file in a run."""

import dataclasses
import shlex
from pathlib import Path
from typing import Any

from autoresearch.cli import answers, config, resume
from autoresearch.cli.arguments import Arguments
from autoresearch.cli.display import Display
from autoresearch.cli.job import device_for, plan_for
from autoresearch.cli.kernel_file import require_own_backend
from autoresearch.cli.launch import launch
from autoresearch.cli.report import reporting
from autoresearch.errors import Rejection, UsageError
from autoresearch.kernel import read_source
from autoresearch.kernelbench.solution import as_kernel
from autoresearch.research.evidence import Evidence
from autoresearch.research.prompts import Templates
from autoresearch.research.replies import LONGEST_HYPOTHESIS
from autoresearch.rewrite import Flaw, Proposal
from autoresearch.search.delivery import file_names
from autoresearch.search.session import Session
from autoresearch.search.submission import submit_kernel
from autoresearch.settings import AUTO, Budget
from autoresearch.store.folder import holds_run, open_run
from autoresearch.text import clipped
from autoresearch.trial import Status


def submit(arguments: Arguments) -> int:
    if not {"run", "kernel"} <= arguments.paths.keys():
        raise UsageError("submit needs a run and a file: submit run=DIR kernel=FILE note=TEXT")
    path, file = arguments.paths["run"], arguments.paths["kernel"]
    proposal, source = _read(file, arguments.note)
    correct: list[bool] = []

    def job(values: dict[str, Any], overrides: list[str]) -> None:
        # This command's budget is not stored, and a search's does not turn a submission away.
        given = config.typed("budget", values["budget"], Budget)
        values = values | {"budget": config.resolved(config.choices("budget")["default"])}
        values = resume.resumed(path, values, [o for o in overrides if not o.startswith("budget")])
        settings = config.build(values)
        plan = plan_for(values, settings, arguments)
        place = arguments.place([workload.label for workload in plan.workloads])
        if not holds_run(path) and not arguments.has("backend") and source is not None:
            require_own_backend(file, settings.backend)
        minutes = None if given.minutes == AUTO else given.minutes
        budget = Budget(minutes, given.trials)
        plan = dataclasses.replace(plan, budget=budget, start=plan.start or ())
        templates = Templates(settings.llm.templates)
        with (
            open_run(path) as folder,
            Display(plan.workloads, to_stderr=arguments.json) as display,
            device_for(folder, settings.backend, display, arguments),
            reporting(folder) as publish,
        ):
            session = Session(plan, folder, display, publish)
            text = source and as_kernel(source, plan.workloads[place])
            receipt = submit_kernel(session, place, proposal, text)
            workload, population = plan.workloads[place], receipt.study.population
            evidence = Evidence(
                plan.backend, workload, plan.search, session.conditions, population, folder
            )
        best_file = file_names(plan.workloads, apart=plan.whole)[workload]
        answer = answers.of_submission(evidence, receipt, best_file)
        correct.append(answer["status"] is Status.OK)
        if arguments.json:
            answers.print_json(answer)
            return
        display.say(f"\n{file} is {answer['name']}: {answer['decision']}", "bold")
        if not receipt.rewrite.source_hash:
            display.say(receipt.rewrite.message)
        if receipt.member:
            display.say(templates.evidence(evidence, receipt.member).rstrip())
        if best := evidence.state(None)["best"]:
            display.say(f"\nThe best so far is {best['name']}, in {answer['best']['file']}")
            display.say(f"Against the baseline: {best['verdict']}", "bold")
        if plan.whole and answer["decision"] == "kept":
            where = shlex.quote(f"run={path}")
            display.say(f"To prove the model with it: python -m autoresearch model {where}")

    launch(job, arguments.flags, resume.with_stored_choices(path, arguments))
    return 0 if all(correct) else 1


def _read(file: Path, note: str) -> tuple[Proposal, str | None]:
    note = clipped(note.encode(errors="replace").decode(), LONGEST_HYPOTHESIS)
    proposal = Proposal(author="submit", parent=None, hypothesis=note)
    try:
        return proposal, read_source(file)
    except Rejection as failure:
        return dataclasses.replace(proposal, flaw=Flaw.REFUSED, message=failure.message), None
