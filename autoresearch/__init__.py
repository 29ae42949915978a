"""Make GPU kernels faster unattended: propose, compile, verify, time, keep or revert, record."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autoresearch.backend import Backend
    from autoresearch.operation import Operation

__version__ = "0.1.0"

# In a checkout, backends/, tasks/ and conf/ lie beside this package; a wheel holds them inside it.
if not (Path(__file__).parent / "conf").is_dir():
    __path__.append(str(Path(__file__).parent.parent))


def apply(model: Any, run_dir: str | os.PathLike[str]) -> Any:
    """The faster form of `model`, from the folder that `python -m autoresearch model` wrote.

    It runs that folder's kernels in this process, and warns if they were proved on another device
    or with other libraries.
    """
    from autoresearch.proof.apply import apply  # So that importing the package stays light.

    return apply(model, Path(run_dir).expanduser())


def load(
    task: str,
    *,
    backend: "str | Backend | None" = None,
    library: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> "Operation":
    """The task's operation, as in `load("gemm", layout="linear")(a, b)`.

    It runs the kernel library's winner where that beat the framework, at the inputs' own sizes
    and dtype, on this device and with these libraries; and elsewhere the framework's operation.
    `settings` are the task's options. A size among them stands in for the inputs' own.
    Your own operation is `load("custom", path=FILE)`.
    """
    from autoresearch.operation import load

    return load(task, backend, library, settings)
