"""What a backend tells the package formats about its framework."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import ClassVar

from autoresearch.backend import Device

TEMPLATES = Path(__file__).with_name("templates")


class Flavour:
    """As it stands, it makes plain functions. A framework with more to offer subclasses it."""

    rig: ClassVar[str]
    """A module with `open_rig(device: Device) -> tuple[Runtime, bool]`, for an export's checks.

    The flag says whether the real device is there. The export gets a copy of the module, and of
    all that it imports from this package or the backend's.
    """
    framework: ClassVar[str]
    """The distribution that the functions need, as `Device.versions` names it."""
    operations: ClassVar[str] = ""
    """The dotted name of the class that `Backend.operations` makes, if it has one."""
    folder: ClassVar[Path] = TEMPLATES
    """Holds `functions.py.j2` and `use.md.j2`. Any `operation.py` there goes into the package as
    `_operation.py`, and any `test_*.py` among its checks."""

    def requirements(self, device: Device, imported: Collection[str]) -> list[str]:
        """`imported` are the top-level modules that the kernels import."""
        return [at_least(self.framework, device)]

    def left_out(self, device: Device) -> tuple[str, ...]:
        """Packages that the rig imports, and does without in an export from `device`."""
        return ()

    def variant(self, device: Device) -> str:
        """The name of the build, for a framework that the `kernels` library knows."""
        raise NotImplementedError


def at_least(distribution: str, device: Device) -> str:
    """No older than the series that was verified."""
    series = re.match(r"\d+\.\d+", device.versions.get(distribution, ""))
    return f"{distribution}>={series[0]}" if series else distribution
