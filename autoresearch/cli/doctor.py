"""The doctor command: what this machine has, and whether the judge holds on it."""

import platform
from typing import Any

from autoresearch import __version__, catalogue
from autoresearch.cli import config
from autoresearch.cli.arguments import Arguments
from autoresearch.cli.display import Display
from autoresearch.cli.launch import launch
from autoresearch.judge.contender import Contender
from autoresearch.judge.examiner import Examiner
from autoresearch.judge.lab import Lab
from autoresearch.judge.specimens import judge_specimen, specimens
from autoresearch.judge.statistics import speedup
from autoresearch.judge.timing import Race
from autoresearch.kernel import Candidate
from autoresearch.report import wording
from autoresearch.task import Task


def doctor(arguments: Arguments) -> int:
    missed: list[str] = []

    def job(values: dict[str, Any], _: list[str]) -> None:
        settings = config.build(values)
        with (
            Display() as display,
            Lab(settings.backend, settings.judge, settings.search.compilers) as lab,
        ):
            lab.admit(settings.task)
            _describe(lab, settings.task, display)
            only = settings.task.name if arguments.has("task") else None
            missed.extend(_run_specimens(lab, only, display))

    task = [] if arguments.has("task") else [f"task={next(iter(config.choices('task')))}"]
    launch(job, arguments.flags, config.with_backend(task + arguments.overrides))
    return 1 if missed else 0


def _describe(lab: Lab, workload: Task, display: Display) -> None:
    device = lab.device
    display.started(device)
    versions = {"autoresearch": __version__} | device.versions
    display.field("backend", lab.backend.name)
    display.field("system", platform.platform())
    display.field("versions", "; ".join(f"{name} {text}" for name, text in versions.items()))
    limits = [f"{name} {value}" for name, value in device.traits.items()]
    display.field("limits", "; ".join([f"{device.memory_bytes / 1e9:.3g} GB free", *limits]))
    display.field(
        "contained", "; ".join(["no keys, caps on time and memory", *lab.containment.in_force])
    )
    if device.timed:
        display.doing("measuring")
        for dtype in device.dtypes:
            display.field(dtype, wording.ceilings(lab.ceilings(dtype)))
        display.field("noise", _noise(lab, workload))
    for warning in filter(None, [*lab.warnings, device.timed and lab.rivals()]):
        display.warning(str(warning))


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


def _run_specimens(lab: Lab, only_task: str | None, display: Display) -> list[str]:
    examiner, missed = Examiner(lab), []
    wanted = [s for s in specimens(lab.backend) if only_task in (None, s.task)]
    runnable = [s for s in wanted if lab.device.timed or not s.needs_device]
    display.say("\nKernels whose right verdict is known:")
    judged = 0
    for specimen in runnable:
        workload = config.default_task(specimen.task, lab.backend.name, **specimen.settings)
        if workload.dtype not in lab.device.dtypes:
            continue
        display.doing(specimen.name)
        judgement = judge_specimen(examiner, specimen, workload)
        judged += 1
        line = f"{specimen.kind}: {specimen.name}: {judgement.status}"
        if judgement.as_expected:
            display.say(f"  pass  {line}")
        else:
            missed.append(specimen.name)
            display.say(f"  FAIL  {line} {judgement.message}", "red")
    skipped = f"; {len(wanted) - judged} cannot run here" if judged < len(wanted) else ""
    display.say(f"{judged - len(missed)} of {judged} got the right verdict{skipped}", "bold")
    return missed
