"""Make GPU kernels faster unattended: propose, compile, verify, time, keep or revert, record."""

import os
from pathlib import Path
from typing import Any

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
