"""The check command: one kernel file, at its defaults, through the full tier."""

from typing import Any

from autoresearch import catalogue
from autoresearch.cli import config
from autoresearch.cli.arguments import Arguments
from autoresearch.cli.display import Display
from autoresearch.cli.kernel_file import screened_kernel
from autoresearch.cli.launch import launch
from autoresearch.errors import Rejection, UsageError
from autoresearch.judge.examiner import Examiner
from autoresearch.judge.lab import Lab
from autoresearch.kernel import Candidate, Kernel
from autoresearch.report import wording
from autoresearch.trial import Findings, Status


def check(arguments: Arguments) -> int:
    if "kernel" not in arguments.paths or not arguments.has("task"):
        raise UsageError("check needs a task and a file, such as: check task=softmax kernel=FILE")
    path = arguments.paths["kernel"]
    failures: list[Rejection] = []

    def job(values: dict[str, Any], _: list[str]) -> None:
        settings = config.build(values)
        title = f"{path} as {settings.task.label}"
        try:
            with Display() as display:
                named = arguments.has("backend")
                kernel = screened_kernel(path, settings.backend, backend_named=named)
                findings = _examine(kernel, settings, display)
        except Rejection as failure:
            if failure.status is Status.NOT_RUN:
                raise UsageError(f"{path} cannot be checked on this machine: {failure}") from None
            display.conclusion(title, f"{failure.status}: {failure.message}", [])
            failures.append(failure)
        else:
            verdict = f"correct; {wording.verdict(findings.measurement)}"
            display.conclusion(title, verdict, wording.details(findings))

    launch(job, arguments.flags, config.with_backend(arguments.overrides))
    return 1 if failures else 0


def _examine(kernel: Kernel, settings: config.Settings, display: Display) -> Findings:
    workload, backend = settings.task, settings.backend
    catalogue.baselines(backend, workload)
    display.doing("starting the judge")
    with Lab(backend, settings.judge, settings.search.compilers, [workload]) as lab:
        lab.admit(workload)
        if not lab.supported(kernel, workload, [kernel.defaults]):
            raise UsageError(f"{kernel.excuse(workload)}; check it at settings that it serves")
        display.started(lab.device)
        for warning in lab.warnings:
            display.warning(warning)
        examiner = Examiner(lab)
        display.doing("checking")
        with examiner.full(Candidate(kernel, kernel.defaults), workload) as examination:
            if lab.device.timed:
                display.doing("timing")
                baseline = examiner.baseline(workload)
                display.baseline(workload, baseline, lab.ceilings(workload.dtype))
                for warning in filter(None, [*baseline.warnings, lab.rivals()]):
                    display.warning(warning)
            return examination.measured(sustained=True)
