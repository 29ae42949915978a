"""Whether the emulator can run here. This imports none of the packages that it looks for."""

import importlib.metadata
import platform
import sys

_MACHINES = ("x86_64", "aarch64")


def _installed(name: str) -> bool:
    # Not by import: `mlx` is a namespace package, so any folder of that name would pass for it.
    return any(importlib.metadata.distributions(name=name))


def missing() -> str | None:
    """What stops the emulator from running, with the mend; None if nothing does."""
    if sys.platform != "linux" or platform.machine() not in _MACHINES:
        return "the Metal emulator runs only on Linux, on x86-64 or AArch64"
    if absent := [name for name in ("mlx", "ziglang") if not _installed(name)]:
        needed = " and ".join(absent)
        return f"the Metal emulator needs {needed}: pip install 'autoresearch[emulator]'"
    return None
