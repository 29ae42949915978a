"""`best.py`: winners with their parameters built in, which need only their framework."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autoresearch import catalogue
from autoresearch.backend import Backend, Device
from autoresearch.export.rename import Globals, globals_of, renamed
from autoresearch.kernel import CONTRACT, Candidate, Kernel
from autoresearch.task import Constant, Scalar, Task
from autoresearch.templates import template

_TEMPLATE = Path(__file__).with_name("best.py.j2")
_UNCHECKED_ELEMENTS = 2**31
_PUBLIC = (*CONTRACT, "kernel_for", "fallback")
_FUTURE = re.compile(r"^from __future__ import [\w, ]+(?:#.*)?\n", re.MULTILINE)


@dataclass(frozen=True)
class Winner:
    workload: Task
    candidate: Candidate
    lost: bool = False
    """To the framework's own operation, which then runs in its place."""

    @property
    def most_elements(self) -> int | None:
        """The full tier goes past 32-bit offsets only if the workload does."""
        workload = self.workload
        largest = max(map(workload.elements, (*workload.array_inputs, *workload.outputs)))
        return _UNCHECKED_ELEMENTS if largest < _UNCHECKED_ELEMENTS else None


def standalone(candidate: Candidate, workload: Task, backend: Backend, device: Device) -> Candidate:
    """The exported form, which is what the full tier judges. The kernel's lines stay in place."""
    winners = [Winner(workload, candidate)]
    return Candidate(combined(candidate.kernel.name, winners, backend, device), {})


def combined(name: str, winners: Sequence[Winner], backend: Backend, device: Device) -> Kernel:
    """One file for the winners of workloads that differ only in their sizes."""
    kernels = list({each.candidate.kernel.hash: each.candidate.kernel for each in winners}.values())
    # An exported kernel can be exported again, so its earlier names must stay free.
    marks = ("_best", *(f"_best{number}" for number in range(2, 1000)))
    mark = next(mark for mark in marks if all(mark + "_" not in k.source for k in kernels))
    prefixes = {
        kernel.hash: f"{mark}_kernel{number if len(kernels) > 1 else ''}_"
        for number, kernel in enumerate(kernels, start=1)
    }
    dispatch = _dispatch(winners, mark, prefixes, backend, device)
    names = {kernel.hash: globals_of(kernel.source) for kernel in kernels}
    fixed = [globals_of(dispatch), *_helpers_names(backend)]
    parts = []
    for kernel in kernels:
        others = [*fixed, *(names[key] for key in names if key != kernel.hash)]
        clashes = set(_PUBLIC).union(*map(names[kernel.hash].clashes, others))
        source = renamed(kernel.source, {old: prefixes[kernel.hash] + old for old in clashes})
        parts.append(source.rstrip())
    if len(kernels) > 1:
        futures = "".join(dict.fromkeys(line for part in parts for line in _FUTURE.findall(part)))
        parts = [
            f"# Kernel {number}: {kernel.name!r}\n\n{_FUTURE.sub('', part)}"
            for number, (kernel, part) in enumerate(zip(kernels, parts, strict=True), start=1)
        ]
        parts[0] = futures + parts[0]
    return Kernel.parse(name, "\n\n\n".join([*parts, dispatch]))


def file_text(exported: Kernel, backend: Backend, header: list[str]) -> str:
    source = exported.source
    for line, inlined in backend.helpers.items():
        before, *after = catalogue.helper_import(line).split(source)
        source = before + inlined * bool(after) + "".join(after)
    comments = "".join(" ".join(["#", *line.split()]) + "\n" for line in header)
    return f"{comments}\n{source}"


def size_places(workload: Task) -> dict[str, tuple[int, int]]:
    """Where to read each size: which array, and which of its axes."""
    places = {
        axis: (position, place)
        for position, operand in enumerate(workload.array_inputs)
        for place, axis in enumerate(operand.axes)
    }
    return {name: places[name] for name in workload.size_names}


def _dispatch(
    winners: Sequence[Winner], mark: str, prefixes: dict[str, str], backend: Backend, device: Device
) -> str:
    workload = winners[0].workload
    framework = catalogue.baselines(backend, workload)[0]
    guard = backend.export_guard(workload, device).strip() + "\n"
    return template(_TEMPLATE).render(
        mark=mark,
        winners=winners,
        prefixes=prefixes,
        framework=_framework(framework, mark, backend, own=bool(workload.own_baselines)),
        constants=[one for one in workload.inputs if isinstance(one, Constant)],
        bounded=[one for one in workload.inputs if isinstance(one, Scalar) and one.bounds],
        guard=renamed(guard, {name: mark + name for name in globals_of(guard).own}),
        workload=workload,
        arrays=workload.array_inputs,
        alias=backend.framework_alias,
        places=size_places(workload),
        framework_keywords=framework.option_keywords(workload),
        traits=device.traits,
    )


def _framework(baseline: Kernel, mark: str, backend: Backend, *, own: bool) -> str:
    """The user's `own` code keeps its names to itself, and runs only when it is first needed."""
    source = _without_docstring(baseline.source)
    if not own:
        return renamed(source, {"run": f"{mark}_framework"})
    begins, ends = catalogue.ORIGINAL
    return (
        f"{backend.framework_import}\n\n\n@functools.cache\ndef {mark}_original():\n"
        f"{begins}{textwrap.indent(source, '    ')}\n    return run\n{ends}\n\n"
        f"def {mark}_framework(*inputs, **options):\n"
        f"    return {mark}_original()(*inputs, **options)\n"
    )


def _helpers_names(backend: Backend) -> list[Globals]:
    """What inlining adds to a file's names, beyond those that the import line gave it."""
    found = []
    for line, source in backend.helpers.items():
        names, imported = globals_of(source), globals_of(line).borrowed
        found.append(Globals(names.own - imported.keys(), names.borrowed | imported))
    return found


def _without_docstring(source: str) -> str:
    return source.split('"""', 2)[-1].lstrip()
