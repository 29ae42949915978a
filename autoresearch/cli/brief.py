"""The brief command: what a model's prompt would say of a run. It needs no device and no lock."""

import shlex
from typing import Any

from autoresearch.cli import answers, config, resume
from autoresearch.cli.arguments import Arguments
from autoresearch.cli.display import Display
from autoresearch.cli.launch import launch
from autoresearch.errors import UsageError
from autoresearch.research.evidence import Evidence
from autoresearch.research.prompts import Templates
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
        folder, workload = RunFolder(path), settings.task
        if (conditions := folder.conditions) is None:
            raise UsageError(f"{path} has no record of its device: go on with {where} once")
        population = Population(folder, workload.label, [k for _, k in folder.starting_kernels])
        evidence = Evidence(
            settings.backend, workload, settings.search, conditions, population, folder
        )
        leader = _leader(population)
        text = Templates(settings.llm.templates).brief(evidence, leader, where)
        if arguments.json:
            answers.print_json(answers.of_brief(evidence, leader, text))
        else:
            Display().say(text.rstrip())

    launch(job, arguments.flags, resume.with_stored_choices(path, arguments))
    return 0


def _leader(population: Population) -> Member | None:
    if population.winner:
        return population.winner
    return next(iter([*population.fastest(), *reversed(population.members.values())]), None)
