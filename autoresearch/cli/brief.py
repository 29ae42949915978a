"""The brief command: what a model's prompt would say of a run. It needs no device and no lock."""

import shlex
from typing import Any

from autoresearch.cli import answers, config, resume
from autoresearch.cli.arguments import Arguments
from autoresearch.cli.display import Display
from autoresearch.cli.job import subject_of
from autoresearch.cli.launch import launch
from autoresearch.errors import UsageError
from autoresearch.report import wording
from autoresearch.research.evidence import Evidence
from autoresearch.research.prompts import Templates
from autoresearch.search.delivery import file_names
from autoresearch.search.population import Member, Population
from autoresearch.store.folder import RunFolder


def brief(arguments: Arguments) -> int:
    if (path := arguments.paths.get("run")) is None:
        raise UsageError("brief needs a run, such as: brief run=runs/NAME")
    where = shlex.quote(f"run={path}")
    if resume.stored_config(path) is None:
        raise UsageError(f"{path} holds no run: start one with task=NAME {where}, or with submit")

    def job(values: dict[str, Any], overrides: list[str]) -> None:
        settings = config.build(resume.resumed(path, values, overrides))
        subject = subject_of(settings, {"run": path}) if settings.model else None
        workloads = tuple(subject.demands) if subject else settings.workloads
        folder, labels = RunFolder(path), [each.label for each in workloads]
        if (conditions := folder.conditions) is None:
            raise UsageError(f"{path} has no record of its device: go on with {where} once")
        place = 0 if arguments.shape is None else arguments.place(labels)
        starts = folder.starting_kernels
        populations = [
            Population(folder, each.label, [kernel for task, kernel in starts if task == each.name])
            for each in workloads
        ]
        shares = [subject.share(each) if subject else None for each in workloads]
        shapes = list(map(_shape, labels, shares, populations))
        workload, population = workloads[place], populations[place]
        evidence = Evidence(
            settings.backend, workload, settings.search, conditions, population, folder
        )
        leader = _leader(population)
        text = Templates(settings.llm.templates).brief(evidence, leader, where, shapes, place + 1)
        if arguments.json:
            file = file_names(workloads, apart=bool(settings.model))[workload]
            answers.print_json(answers.of_brief(evidence, leader, shapes, text, file))
        else:
            Display().say(text.rstrip())

    launch(job, arguments.flags, resume.with_stored_choices(path, arguments))
    return 0


def _shape(label: str, share: float | None, population: Population) -> dict[str, Any]:
    winner = population.winner
    state = winner and f"{winner.name}, {wording.verdict(population.measurement)}"
    return {
        "workload": label,
        "share": share,
        "state": state or "no kernel has passed the full check",
    }


def _leader(population: Population) -> Member | None:
    if population.winner:
        return population.winner
    return next(iter([*population.fastest(), *reversed(population.members.values())]), None)
