"""`best.py`: a kernel with its parameters built in, which needs only its framework."""

import ast
from pathlib import Path

import jinja2

from autoresearch import catalogue
from autoresearch.backend import Backend, Device
from autoresearch.export.rename import renamed
from autoresearch.kernel import Candidate, Kernel
from autoresearch.task import Task

_TEMPLATE = jinja2.Template(
    Path(__file__).with_name("best.py.j2").read_text(encoding="utf-8"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
# The full tier goes past 32-bit offsets only if the run's own size does.
_UNCHECKED_ELEMENTS = 2**31


def standalone(candidate: Candidate, workload: Task, backend: Backend, device: Device) -> Candidate:
    """The exported form, which is what the full tier judges. The kernel's lines stay in place."""
    kernel, framework = candidate.kernel, catalogue.baselines(backend, workload)[0]
    # An exported kernel can be exported again, so its earlier names must stay free.
    marks = ("_best", *(f"_best{number}" for number in range(2, 1000)))
    mark = next(mark for mark in marks if mark + "_" not in kernel.source)
    arrays = workload.array_inputs
    huge = any(
        workload.elements(operand) >= _UNCHECKED_ELEMENTS
        for operand in (*arrays, *workload.outputs)
    )
    public = ("run", "supports", "SPACE", "BUILT_IN")
    guard = backend.export_guard(workload, device).strip() + "\n"
    guard_names = [node.name for node in ast.parse(guard).body if isinstance(node, ast.FunctionDef)]
    source = _TEMPLATE.render(
        mark=mark,
        kernel=renamed(kernel.source, {name: f"{mark}_kernel_{name}" for name in public}).rstrip(),
        framework=renamed(_without_docstring(framework.source), {"run": f"{mark}_framework"}),
        guard=renamed(guard, {name: mark + name for name in guard_names}),
        workload=workload,
        arrays=arrays,
        alias=backend.framework_alias,
        places=_places(workload),
        most_elements=None if huge else _UNCHECKED_ELEMENTS,
        params=candidate.params,
        has_supports=kernel.has_supports,
        kernel_keywords=candidate.params | kernel.option_keywords(workload),
        framework_keywords=framework.option_keywords(workload),
        traits=device.traits,
    )
    return Candidate(Kernel.parse(kernel.name, source), {})


def file_text(exported: Kernel, backend: Backend, header: list[str]) -> str:
    source = exported.source
    for line, inlined in backend.helpers.items():
        source = inlined.join(catalogue.helper_import(line).split(source))
    comments = "".join(f"# {' '.join(line.split())}\n" for line in header)
    return f"{comments}\n{source}"


def _places(workload: Task) -> dict[str, str]:
    """Where to read each size, in the list of the inputs' shapes."""
    places = {
        axis: f"shapes[{position}][{place}]"
        for position, operand in enumerate(workload.array_inputs)
        for place, axis in enumerate(operand.axes)
    }
    return {name: places[name] for name in workload.size_names}


def _without_docstring(source: str) -> str:
    return source.split('"""', 2)[-1].lstrip()
