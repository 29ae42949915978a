"""Opens the kernel file that a user has named."""

import contextlib
from pathlib import Path

from autoresearch import catalogue
from autoresearch.backend import Backend
from autoresearch.cli import config
from autoresearch.errors import Rejection, UsageError
from autoresearch.judge.screen import screen
from autoresearch.kernel import Kernel


def screened_kernel(path: Path, backend: Backend, *, backend_named: bool) -> Kernel:
    """A file written for another backend is not a wrong kernel, if the user named none."""
    kernel = catalogue.load_kernel(path, backend)
    try:
        screen(kernel, backend)
    except Rejection:
        for name, other in ({} if backend_named else config.backends()).items():
            with contextlib.suppress(Rejection):
                screen(catalogue.load_kernel(path, other), other)
                message = f"{path} is not for {backend.name}, the default here: add backend={name}"
                raise UsageError(message) from None
        raise
    return kernel
