"""Opens the kernel file that a user has named."""

from collections.abc import Sequence
from pathlib import Path

from autoresearch import catalogue
from autoresearch.backend import Backend
from autoresearch.cli import config
from autoresearch.errors import Rejection, UsageError
from autoresearch.judge.screen import screen
from autoresearch.kernel import Kernel, read_source
from autoresearch.kernelbench.solution import as_kernel
from autoresearch.task import Task


def screened_kernel(
    path: Path, backend: Backend, workloads: Sequence[Task] = (), *, backend_named: bool
) -> Kernel:
    if not backend_named:
        require_own_backend(path, backend)
    source = as_kernel(read_source(path), workloads[0]) if workloads else read_source(path)
    kernel = Kernel.parse(path.name, catalogue.as_judged(source, backend))
    screen(kernel, backend)
    return kernel


def require_own_backend(path: Path, default: Backend) -> None:
    """A file written for another backend is not a wrong kernel, if the user named none."""
    if _passes(path, default):
        return
    for name, other in config.backends().items():
        if _passes(path, other):
            raise UsageError(
                f"{path} is not for {default.name}, the default here: add backend={name}"
            )


def _passes(path: Path, backend: Backend) -> bool:
    try:
        screen(catalogue.load_kernel(path, backend), backend)
    except Rejection:
        return False
    return True
