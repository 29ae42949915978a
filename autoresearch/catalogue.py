"""Finding and loading kernel files: a backend's own, and a user's."""

import ast
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from autoresearch import family
from autoresearch.backend import Backend
from autoresearch.errors import UsageError
from autoresearch.kernel import Kernel, read_source
from autoresearch.task import Task

FRAMEWORK = "framework"
"""The baseline that every task has. It sets tolerances, and is the fallback in `best.py`."""
ORIGINAL = ("    # The task's own code begins.\n", "    # The task's own code ends.\n")
"""Around the user's code in `best.py`, which no kernel's rules hold for, and no judge runs."""


def helper_import(line: str) -> re.Pattern[str]:
    """The one spelling of a helper's import that `best.py` can inline."""
    return re.compile(rf"^{re.escape(line)}[ \t]*(?:#.*)?$", re.MULTILINE)


def as_judged(source: str, backend: Backend) -> str:
    """A kernel file's text in the form that is screened, run and stored.

    Parts that the backend's own kernels share are pasted in, so that each is whole. An unaltered
    helper in a `best.py` stands for its import, and the lines after it keep their numbers.
    """
    for part in (backend.folder / "kernels" / "parts").glob("*.*h"):
        include = re.compile(rf'(?m)^[ \t]*#include "parts/{re.escape(part.name)}"[ \t]*\n')
        source = part.read_text(encoding="utf-8").join(include.split(source))
    for line, inlined in backend.helpers.items():
        source = source.replace(inlined, line + "\n" * inlined.count("\n"))
    original = re.compile("^{}.*?^{}".format(*map(re.escape, ORIGINAL)), re.MULTILINE | re.DOTALL)
    return original.sub(lambda found: "    pass" + "\n" * found[0].count("\n"), source)


def load_kernel(path: Path, backend: Backend) -> Kernel:
    return Kernel.parse(path.name, as_judged(read_source(path), backend))


def guide(backend: Backend) -> str:
    """The backend's advice to whoever rewrites its kernels."""
    path = backend.folder / "guide.md"
    return path.read_text(encoding="utf-8") if path.is_file() else ""


def shipped_kernels(backend: Backend, task: str, *workloads: Task) -> list[Kernel]:
    """Of a family, the formats of `workloads`, or every format if there are none.

    Those that can be checked anywhere come first, so that a short search finds a winner.
    """
    sources = _sources(backend.folder / "kernels" / task, workloads)
    kernels = [Kernel.parse(name, as_judged(source, backend)) for name, source in sources.items()]
    return sorted(kernels, key=lambda kernel: backend.needs_device(kernel.source))


def in_format(kernels: Iterable[Kernel], workload: Task) -> list[Kernel]:
    """Without those that were built for another format."""
    own = workload.options.get("format")
    return [kernel for kernel in kernels if kernel.built_in.get("format", own) == own]


def tasks(backend: Backend) -> list[str]:
    """The tasks that `backend` has, which are those with the framework's baseline."""
    paths = backend.folder.glob(f"baselines/*/{FRAMEWORK}.py*")
    return sorted({path.parent.name for path in paths})


def require_task(backend: Backend, task: str) -> None:
    if task not in tasks(backend):
        has = ", ".join(tasks(backend))
        raise UsageError(f"backend {backend.name} has no task {task}, only {has}")


def baselines(backend: Backend, workload: Task) -> list[Kernel]:
    """The libraries' versions, the framework's own first. Each is named by its docstring."""
    if workload.own_baselines:
        return [_titled(workload.name, source) for source in workload.own_baselines]
    require_task(backend, workload.name)
    folder = backend.folder / "baselines" / workload.name
    sources = _sources(folder, [workload])
    if not any(name.startswith(FRAMEWORK) for name in sources):
        has = ", ".join(family.formats(folder / (FRAMEWORK + family.SUFFIX)))
        wanted = workload.options["format"]
        raise UsageError(f"backend {backend.name} has no format {wanted}, only {has}")
    names = sorted(sources, key=lambda name: not name.startswith(FRAMEWORK))
    found = [_titled(name.removesuffix(".py"), sources[name]) for name in names]
    return [kernel for kernel in found if not kernel.unserved_option(workload)]


def _titled(name: str, source: str) -> Kernel:
    return Kernel.parse((ast.get_docstring(ast.parse(source)) or name).splitlines()[0], source)


def _sources(folder: Path, workloads: Sequence[Task]) -> dict[str, str]:
    """The text of each kernel file in `folder` by name, with its families rendered."""
    sources = {path.name: read_source(path) for path in folder.glob("*.py")}
    wanted = {workload.options.get("format") for workload in workloads}
    for path in folder.glob("*" + family.SUFFIX):
        stem, formats = path.name.removesuffix(family.SUFFIX), family.formats(path)
        if not formats:
            sources[f"{stem}.py"] = family.render(path)
        for format in formats:
            if format in wanted or not workloads:
                sources[f"{stem}_{format}.py"] = family.render(path, format)
    return dict(sorted(sources.items()))
