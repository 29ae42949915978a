"""The doctor command: what this machine has, and whether the judge holds on it."""

import dataclasses
import platform
from dataclasses import dataclass, field
from typing import Any

from autoresearch import __version__, catalogue
from autoresearch.cli import config
from autoresearch.cli.arguments import Arguments
from autoresearch.cli.display import Display
from autoresearch.cli.launch import launch
from autoresearch.errors import Rejection
from autoresearch.judge.contender import Contender
from autoresearch.judge.examiner import Examiner
from autoresearch.judge.lab import Lab
from autoresearch.judge.lease import lease
from autoresearch.judge.specimens import judge_specimen, specimens
from autoresearch.judge.statistics import speedup
from autoresearch.judge.timing import Race
from autoresearch.kernel import Candidate, Kernel
from autoresearch.report import wording
from autoresearch.search.tuner import configurations
from autoresearch.task import Task
from autoresearch.trial import Status

# Of the full tier's sizes, which start with the workload's own, a ragged one and a tiny one.
_FIRST_TASK = "gemm"
_CASES = 3


@dataclass
class _Report:
    """Shows findings as they come, and keeps those that a bug report needs."""

    display: Display
    lines: list[str] = field(default_factory=list)
    failed: bool = False

    def fact(self, label: str, text: str) -> None:
        self.display.field(label, text)
        self.lines.append(f"{label}: {text}")

    def warning(self, text: str) -> None:
        self.display.warning(text)
        self.lines.append(f"warning: {text}")

    def passed(self, text: str, *, keep: bool) -> None:
        self.display.say(f"  pass  {text}")
        self.lines += [f"pass: {text}"] if keep else []

    def failure(self, text: str) -> None:
        self.display.say(f"  FAIL  {text}", "red")
        self.lines.append(f"FAIL: {text}")
        self.failed = True

    def total(self, text: str) -> None:
        self.display.say(text, "bold")
        self.lines.append(text)

    def show(self) -> None:
        self.display.say("\nFor a bug report, paste this:", "bold")
        self.display.say("\n".join(["```", *self.lines, "```"]))


def doctor(arguments: Arguments) -> int:
    reports: list[_Report] = []

    def job(values: dict[str, Any], _: list[str]) -> None:
        settings = config.build(values)
        workloads = [settings.task]
        if not arguments.has("task"):
            name, dtype = settings.backend.name, settings.task.dtype
            others = [
                task for task in catalogue.tasks(settings.backend) if task != settings.task.name
            ]
            workloads += [config.default_task(task, name, dtype=dtype) for task in others]
        with (
            Display() as display,
            lease(settings.backend, display.note),
            Lab(settings.backend, settings.judge, settings.search.compilers) as lab,
        ):
            lab.admit(settings.task)
            reports.append(report := _Report(display))
            examiner = Examiner(lab)
            try:
                _describe(lab, settings.task, report)
                every_format = arguments.has("task") and not arguments.has("task.format")
                _run_shipped(examiner, workloads, report, every_format)
                _run_specimens(examiner, [workload.name for workload in workloads], report)
            finally:  # It is needed most when something has broken.
                report.show()

    overrides = config.with_backend(arguments.overrides)
    task = [] if arguments.has("task") else [f"task={_first_task(overrides)}"]
    launch(job, arguments.flags, task + overrides)
    return 1 if any(report.failed for report in reports) else 0


def _first_task(overrides: list[str]) -> str:
    named = [each for name, each in config.backends().items() if f"backend={name}" in overrides]
    tasks = catalogue.tasks(named[0]) if named else []
    return tasks[0] if tasks and _FIRST_TASK not in tasks else _FIRST_TASK


def _describe(lab: Lab, workload: Task, report: _Report) -> None:
    device = lab.device
    report.display.started(device)
    report.lines.append(f"device: {device.name}")
    versions = {"autoresearch": __version__} | device.versions
    report.fact("backend", lab.backend.name)
    report.fact("system", platform.platform())
    report.fact("versions", "; ".join(f"{name} {text}" for name, text in versions.items()))
    limits = [f"{name} {value}" for name, value in device.traits.items()]
    report.fact("limits", "; ".join([f"{device.memory_bytes / 1e9:.3g} GB free", *limits]))
    report.fact(
        "contained", "; ".join(["no keys, caps on time and memory", *lab.containment.in_force])
    )
    for warning in filter(None, [*lab.warnings, device.timed and lab.rivals()]):
        report.warning(str(warning))
    if device.timed:
        report.display.doing("measuring")
        for dtype in device.dtypes:
            report.fact(dtype, wording.ceilings(lab.ceilings(dtype)))
        try:
            report.fact("noise", _noise(lab, workload))
        except Rejection as failure:
            report.failure(f"timing the library: {failure.status}: {failure}")


def _noise(lab: Lab, workload: Task) -> str:
    """The framework's own operation against itself, in two processes."""
    same = Candidate(catalogue.baselines(lab.backend, workload)[0], {}, library=True)
    worker = lab.crew.fresh_worker()
    pair = [Contender(lab, worker, same), Contender(lab, lab.crew.library, same)]
    ratio = speedup(*Race(lab, lab.deal(workload), pair).full(audit=False))
    pair[1].unload()
    lab.discard(worker)
    return (
        f"{same.kernel.name} against itself, {workload.label}: {ratio.ratio:.4f}× "
        f"({ratio.low:.4f} to {ratio.high:.4f}), {ratio.verdict}"
    )


def _run_shipped(
    examiner: Examiner, workloads: list[Task], report: _Report, every_format: bool
) -> None:
    lab = examiner.lab
    report.display.say("\nShipped kernels, in each dtype:")
    for workload in workloads:
        kernels = catalogue.shipped_kernels(lab.backend, workload.name)
        for kernel in kernels if every_format else catalogue.in_format(kernels, workload):
            name = f"{workload.name}/{kernel.name}"
            report.display.doing(name)
            results = []
            for dtype in lab.device.dtypes:
                try:
                    results.append(_run_one(examiner, kernel, workload, dtype))
                except Rejection as failure:
                    if failure.status is Status.NOT_RUN:
                        results.append(f"{dtype} not run: {failure}")
                    else:
                        report.failure(f"{name} in {dtype}: {failure.status}: {failure}")
            if len(results) == len(lab.device.dtypes):
                report.passed(f"{name}: {', '.join(results)}", keep=True)


def _run_one(examiner: Examiner, kernel: Kernel, usual: Task, dtype: str) -> str:
    """Check a kernel at a few sizes, and time it briefly if it serves the `usual` workload."""
    lab, usual = examiner.lab, kernel.as_built(usual)
    served = _served(lab, kernel, dataclasses.replace(usual, dtype=dtype))
    if served is None:
        return f"{dtype} not served here"
    candidate, workload = served
    if lab.backend.needs_device(kernel.source):
        lab.build(candidate, workload).result()
    cases = lab.cases(candidate, workload)[:_CASES]
    worker = lab.crew.fresh_worker()
    try:
        contender = Contender(lab, worker, candidate)
        for case in cases:
            contender.check_call(lab.deal(case))
    finally:
        lab.discard(worker)
    if workload != usual or not lab.device.timed:
        return dtype
    outcome = examiner.quick(candidate, workload, lab.build(candidate, workload))
    if outcome.status is not Status.OK:
        raise Rejection(outcome.status, outcome.message)
    return f"{dtype} (untuned, about {outcome.speedup:.2f}× {examiner.baseline(workload).name})"


def _served(lab: Lab, kernel: Kernel, workload: Task) -> tuple[Candidate, Task] | None:
    """`workload`, or for a specialised kernel, an awkward size or an option that it serves."""
    variants = [workload, *workload.variants()]
    sized = [variant.resized(sizes) for sizes in workload.awkward_sizes() for variant in variants]
    choices = configurations(kernel, 0)
    for case in variants + sized:
        if supported := lab.supported(kernel, case, choices):
            return Candidate(kernel, supported[0]), case
    return None


def _run_specimens(examiner: Examiner, tasks: list[str], report: _Report) -> None:
    lab = examiner.lab
    wanted = [specimen for specimen in specimens(lab.backend) if specimen.task in tasks]
    report.display.say("\nKernels whose right verdict is known:")
    judged = right = 0
    for specimen in wanted:
        workload = config.default_task(specimen.task, lab.backend.name, **specimen.settings)
        if not specimen.runs_on(lab.device) or workload.dtype not in lab.device.dtypes:
            continue
        report.display.doing(specimen.name)
        judgement = judge_specimen(examiner, specimen, workload)
        if judgement.status is Status.NOT_RUN and not judgement.as_expected:
            continue  # Its compiler is not installed.
        judged, right = judged + 1, right + judgement.as_expected
        line = f"{specimen.kind}: {specimen.name}: {judgement.status}"
        if judgement.as_expected:
            report.passed(line, keep=False)
        else:
            report.failure(f"{line} {judgement.message}")
    skipped = f"; {len(wanted) - judged} cannot run here" if judged < len(wanted) else ""
    report.total(f"{right} of {judged} known kernels got the right verdict{skipped}")
