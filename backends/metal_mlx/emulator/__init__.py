"""Runs Metal kernels on the host, checking every access. It can tell nothing about speed."""

from typing import TYPE_CHECKING

from .counts import Counts
from .errors import CannotEmulate, KernelFault
from .install import missing

if TYPE_CHECKING:
    from .emulator import Emulator

__all__ = ["CannotEmulate", "Counts", "Emulator", "KernelFault", "missing"]


def __getattr__(name: str) -> object:
    # The emulator needs MLX, which a process that only asks what is missing must not load.
    if name == "Emulator":
        from .emulator import Emulator

        return Emulator
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
