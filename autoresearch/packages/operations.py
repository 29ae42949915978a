"""Groups winners into an export's functions: one for each file that a run verified."""

import collections
import keyword
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from autoresearch import catalogue
from autoresearch.backend import Backend, Device
from autoresearch.custom.definition import Definition
from autoresearch.custom.tasks import CustomTask
from autoresearch.export import best
from autoresearch.exporting import Say, Winner
from autoresearch.judge.timing import batch_calls
from autoresearch.kernel import Kernel
from autoresearch.packages.record import Operation, Shape
from autoresearch.report import wording
from autoresearch.task import Task
from autoresearch.text import printable

_TAKEN = ("uses_kernel", "operation", "record", "torch", "len", "name")
_VAGUE = ("operation", "model", "module", "run", "forward")
_UNTIMED_FLOOR_S = 1e-6


@dataclass(frozen=True)
class Function:
    record: Operation
    workload: Task
    """The first. The others differ only in their sizes."""
    source: str
    """That of `best.py`."""
    baselines: list[Kernel]

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def rivals(self) -> list[Kernel]:
        return [each for each in self.baselines if each.name in _rivals(self.record.shapes)]

    @property
    def definition(self) -> Definition | None:
        return self.workload.definition if isinstance(self.workload, CustomTask) else None

    @property
    def places(self) -> dict[str, tuple[int, int]]:
        return best.size_places(self.workload)


def functions(winners: Sequence[Winner], backend: Backend, say: Say) -> list[Function]:
    files = collections.defaultdict(list)
    for winner in winners:
        files[winner.file].append(winner)
    groups = list(files.values())
    names = _names([group[0].workload for group in groups])
    return [_function(*pair, backend, say) for pair in zip(names, groups, strict=True)]


def outcome(shape: Shape) -> str:
    verdict = wording.verdict(shape.measurement)
    return f"{verdict}, so the framework runs here" if shape.lost else verdict


def identifier(text: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")
    return name if name[:1].isalpha() and not keyword.iskeyword(name) else f"op_{name}".rstrip("_")


def _title(workload: Task) -> str:
    if not isinstance(workload, CustomTask):
        return workload.name
    title, file = workload.definition.title, PurePath(workload.definition.file)
    return (
        file.stem if title.lower() in _VAGUE else re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", title)
    )


def _names(workloads: list[Task]) -> list[str]:
    """The task's, then what sets it apart from others of that task, and then a number."""
    kinds = [{"dtype": each.dtype} | each.options for each in workloads]
    plain = []
    for workload, kind in zip(workloads, kinds, strict=True):
        kin = [k for w, k in zip(workloads, kinds, strict=True) if _title(w) == _title(workload)]
        own = [
            str(value) if isinstance(value, str) else f"{key} {value}"
            for key, value in kind.items()
            if any(other.get(key) != value for other in kin)
        ]
        plain.append(identifier(" ".join([_title(workload), *own])))
    return [
        f"{name}_{plain[: place + 1].count(name)}" if [*plain, *_TAKEN].count(name) > 1 else name
        for place, name in enumerate(plain)
    ]


def _function(name: str, winners: list[Winner], backend: Backend, say: Say) -> Function:
    workload, device, file = winners[0].workload, winners[0].device, winners[0].file
    held = [best.Winner(each.workload, each.candidate, each.lost) for each in winners]
    kernel = best.combined(file.name, held, backend, device)
    verified = best.file_text(kernel, backend, [])
    if file.is_file() and _code(file.read_text("utf-8-sig", "replace")) != _code(verified):
        say(
            f"warning: {file} was edited, or is from another release. The export holds the "
            "verified kernel; to have an edit verified, give it to submit"
        )
    shapes = [_shape(winner, device) for winner in winners]
    header = [f"{name}, on {device.name}"]
    for shape in shapes:
        say(f"{name}: {shape.label}: {outcome(shape)}")
        header += ["", shape.label, outcome(shape)]
    for warning in workload.warnings:
        say(f"warning: {name}: {warning}")
    baselines = [
        each
        for each in catalogue.baselines(backend, workload)
        if each.name in _rivals(shapes) or not each.incumbent
    ]
    titles = [each.name for each in baselines]
    needs_device = backend.needs_device(kernel.source)
    record = Operation(name, device, needs_device, titles, shapes, workload.warnings)
    source = best.file_text(kernel, backend, [printable(line) for line in header])
    return Function(record, workload, source, baselines)


def _rivals(shapes: list[Shape]) -> set[str]:
    return {shape.measurement.baseline for shape in shapes if shape.measurement}


def _code(text: str) -> str:
    """Without the comments at its head, which hold the figures."""
    return re.sub(r"\A(#.*\n|\s)*", "", text).rstrip()


def _shape(winner: Winner, device: Device) -> Shape:
    workload, measured, kernel = winner.workload, winner.measurement, winner.candidate.kernel
    floor_s = measured.roofline_share * measured.time_us / 1e6 if measured else 0
    return Shape(
        label=workload.label,
        values={**workload.sizes, **workload.options, "dtype": workload.dtype},
        kernel=kernel.name,
        source_hash=kernel.hash,
        params=winner.candidate.params,
        lost=winner.lost,
        measurement=measured,
        calls=batch_calls(workload, floor_s or _UNTIMED_FLOOR_S, device),
    )
