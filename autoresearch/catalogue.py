"""Finding and loading kernel files: a backend's own, and a user's."""

import ast
import re
from pathlib import Path

from autoresearch.backend import Backend
from autoresearch.errors import UsageError
from autoresearch.kernel import Kernel, read_source
from autoresearch.task import Task

FRAMEWORK = "framework.py"
"""The baseline that every task has. It sets tolerances, and is the fallback in `best.py`."""


def helper_import(line: str) -> re.Pattern[str]:
    """The one spelling of a helper's import that `best.py` can inline."""
    return re.compile(rf"^{re.escape(line)}[ \t]*(?:#.*)?$", re.MULTILINE)


def as_judged(source: str, backend: Backend) -> str:
    """A kernel file's text in the form that is screened, run and stored.

    Parts that the backend's own kernels share are pasted in, so that each is whole. An unaltered
    helper in a `best.py` stands for its import, and the lines after it keep their numbers.
    """
    for part in (backend.folder / "kernels" / "parts").glob("*.*h"):
        include = f'\n#include "parts/{part.name}"\n'
        source = source.replace(include, "\n" + part.read_text(encoding="utf-8"))
    for line, inlined in backend.helpers.items():
        source = source.replace(inlined, line + "\n" * inlined.count("\n"))
    return source


def load_kernel(path: Path, backend: Backend) -> Kernel:
    return Kernel.parse(path.name, as_judged(read_source(path), backend))


def guide(backend: Backend) -> str:
    """The backend's advice to whoever rewrites its kernels."""
    path = backend.folder / "guide.md"
    return path.read_text(encoding="utf-8") if path.is_file() else ""


def shipped_kernels(backend: Backend, task: str) -> list[Kernel]:
    """Those that can be checked anywhere come first, so that a short search finds a winner."""
    paths = sorted((backend.folder / "kernels" / task).glob("*.py"))
    kernels = [load_kernel(path, backend) for path in paths]
    return sorted(kernels, key=lambda kernel: backend.needs_device(kernel.source))


def tasks(backend: Backend) -> list[str]:
    """The tasks that `backend` has, which are those with the framework's baseline."""
    return sorted(path.parent.name for path in backend.folder.glob(f"baselines/*/{FRAMEWORK}"))


def baselines(backend: Backend, workload: Task) -> list[Kernel]:
    """The libraries' versions, the framework's own first. Each is named by its docstring."""
    folder = backend.folder / "baselines" / workload.name
    if not (folder / FRAMEWORK).is_file():
        has = ", ".join(tasks(backend))
        raise UsageError(f"backend {backend.name} has no task {workload.name}, only {has}")
    found = []
    for path in sorted(folder.glob("*.py"), key=lambda path: (path.name != FRAMEWORK, path)):
        source = read_source(path)
        title = ast.get_docstring(ast.parse(source)) or path.stem
        found.append(Kernel.parse(title.splitlines()[0], source))
    return [kernel for kernel in found if not kernel.unserved_option(workload)]
