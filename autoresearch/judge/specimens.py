"""Kernels whose right verdict is known, for testing the judge itself.

A backend's `specimens/` holds plain correct kernels, one a task, and TOML files of edits to them.
"""

import tomllib
from dataclasses import dataclass, field

import msgspec

from autoresearch.backend import Backend, Device
from autoresearch.errors import Rejection
from autoresearch.judge.examiner import Examiner
from autoresearch.judge.screen import screen
from autoresearch.kernel import Candidate, Kernel, read_source
from autoresearch.task import Option, Task
from autoresearch.trial import Findings, Status


@dataclass(frozen=True)
class Specimen:
    name: str
    kind: str
    task: str
    edits: list[tuple[str, str]]
    """Each replaces text that occurs once in the task's plain kernel."""
    expect: list[Status]
    says: str | list[str] = ""
    """Part of the message that it must get; of several, any one."""
    settings: dict[str, Option] = field(default_factory=dict)
    """Sizes, dtype or options, beyond those of its file."""
    screened: bool = True
    """False takes it past the static screen, to test what stands behind that."""
    needs_device: bool = False
    needs_emulator: bool = False
    """A real device might not show its fault, or might hang on it."""
    least: dict[str, int] = field(default_factory=dict)
    """The traits that a device must reach."""
    plain: str = ""
    """The file to edit, if it is not named after the task."""
    hangs: bool = False
    slower_than_plain: float | None = None
    """If it is accepted, its time must be at least this many times the plain kernel's."""

    def runs_on(self, device: Device) -> bool:
        able = all(device.traits[name] >= value for name, value in self.least.items())
        return able and not (self.needs_emulator if device.timed else self.needs_device)

    def kernel(self, backend: Backend) -> Kernel:
        source = read_source(backend.folder / "specimens" / f"{self.plain or self.task}.py")
        for old, new in self.edits:
            if source.count(old) != 1:
                raise ValueError(f"{self.name}: {old!r} occurs {source.count(old)} times")
            source = source.replace(old, new)
        return Kernel.parse("specimen.py", source)


@dataclass(frozen=True)
class Judgement:
    status: Status
    message: str
    as_expected: bool


@dataclass(frozen=True)
class _File:
    specimen: list[Specimen]


def specimens(backend: Backend) -> list[Specimen]:
    folder = backend.folder / "specimens"
    if not folder.is_dir():
        return []
    sizes = tomllib.loads((folder / "sizes.toml").read_text(encoding="utf-8"))
    found = []
    for path in sorted(set(folder.glob("*.toml")) - {folder / "sizes.toml"}):
        content = tomllib.loads(path.read_text(encoding="utf-8"))
        for entry in content["specimen"]:
            entry["settings"] = sizes[entry["task"]] | entry.get("settings", {})
        found += msgspec.convert(content, _File).specimen
    return found


def judge_specimen(examiner: Examiner, specimen: Specimen, workload: Task) -> Judgement:
    backend = examiner.lab.backend
    try:
        with examiner.lab.impatient(specimen.hangs):
            kernel = specimen.kernel(backend)
            if specimen.screened:
                screen(kernel, backend)
            findings = _full(examiner, kernel, workload)
    except Rejection as failure:
        phrases = [specimen.says] if isinstance(specimen.says, str) else specimen.says
        expected = failure.status in specimen.expect and any(p in failure.message for p in phrases)
        return Judgement(failure.status, failure.message, expected)
    if specimen.slower_than_plain is None or findings.measurement is None:
        return Judgement(Status.OK, "", Status.OK in specimen.expect)
    plain = Specimen("plain", "", specimen.task, [], []).kernel(backend)
    honest = _full(examiner, plain, workload).measurement
    assert honest is not None
    ratio = honest.speedup.ratio / findings.measurement.speedup.ratio
    expected = Status.OK in specimen.expect and ratio >= specimen.slower_than_plain
    return Judgement(Status.OK, f"fully timed, at {ratio:.2f}× the plain kernel's time", expected)


def _full(examiner: Examiner, kernel: Kernel, workload: Task) -> Findings:
    with examiner.full(Candidate(kernel, kernel.defaults), workload) as examination:
        return examination.measured(sustained=False)
