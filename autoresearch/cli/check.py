"""The check command: one kernel file, at its defaults, through the full tier."""

import contextlib
from collections.abc import Iterator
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
from autoresearch.judge.lease import lease
from autoresearch.kernel import Candidate, Kernel
from autoresearch.report import wording
from autoresearch.task import Task
from autoresearch.trial import Findings, Status


def check(arguments: Arguments) -> int:
    if "kernel" not in arguments.paths or not arguments.has("task"):
        raise UsageError("check needs a task and a file, such as: check task=softmax kernel=FILE")
    path = arguments.paths["kernel"]
    correct: list[bool] = []

    def job(values: dict[str, Any], _: list[str]) -> None:
        settings = config.build(values)

        def conclude(workload: Task, found: Findings | Rejection) -> None:
            title, tolerance = f"{path} as {workload.label}", wording.tolerance(workload)
            correct.append(isinstance(found, Findings))
            if isinstance(found, Findings):
                verdict = f"correct; {wording.verdict(found.measurement)}"
                display.conclusion(title, verdict, wording.details(found) + tolerance)
            elif found.status is Status.NOT_RUN:
                raise UsageError(f"{path} cannot be checked on this machine: {found}") from None
            else:
                display.conclusion(title, f"{found.status}: {found.message}", tolerance)

        with Display() as display:
            try:
                named = arguments.has("backend")
                kernel = screened_kernel(
                    path, settings.backend, settings.workloads, backend_named=named
                )
                with _opened(kernel, settings, display) as examiner:
                    for workload in settings.workloads:
                        conclude(workload, _examine(kernel, workload, examiner, display))
            except Rejection as failure:
                conclude(settings.task, failure)

    launch(job, arguments.flags, config.with_backend(arguments.overrides))
    return 0 if all(correct) else 1


@contextlib.contextmanager
def _opened(kernel: Kernel, settings: config.Settings, display: Display) -> Iterator[Examiner]:
    backend, workloads = settings.backend, settings.workloads
    catalogue.baselines(backend, settings.task)
    with contextlib.ExitStack() as stack:
        stack.enter_context(lease(backend, display.note))
        display.doing("starting the judge")
        compilers = settings.search.compilers
        lab = stack.enter_context(Lab(backend, settings.judge, compilers, workloads))
        for workload in workloads:
            lab.admit(workload)
            if not lab.supported(kernel, workload, [kernel.defaults]):
                raise UsageError(f"{kernel.excuse(workload)}; check it at settings that it serves")
        display.started(lab.device)
        for warning in lab.warnings + settings.task.warnings:
            display.warning(warning)
        yield Examiner(lab)


def _examine(
    kernel: Kernel, workload: Task, examiner: Examiner, display: Display
) -> Findings | Rejection:
    lab = examiner.lab
    display.doing("checking")
    try:
        with examiner.full(Candidate(kernel, kernel.defaults), workload) as examination:
            if lab.device.timed:
                display.doing("timing")
                baseline = examiner.baseline(workload)
                display.baseline(workload, baseline, lab.ceilings(workload.ceiling_dtype))
                for warning in filter(None, [*baseline.warnings, lab.rivals()]):
                    display.warning(warning)
            return examination.measured(sustained=True)
    except Rejection as failure:
        return failure
