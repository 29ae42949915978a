"""`record.json`: what an export holds, and what was measured of it."""

from dataclasses import dataclass

from autoresearch.backend import Device
from autoresearch.task import Option
from autoresearch.trial import Measurement, Params

FORMAT = 1
FILE = "record.json"


@dataclass(frozen=True)
class Shape:
    """One workload, with its winner."""

    label: str
    values: dict[str, Option]
    """Its sizes, options and dtype."""
    kernel: str
    source_hash: str
    params: Params
    lost: bool
    """To the framework, which runs here in the kernel's place."""
    measurement: Measurement | None
    calls: int
    """The most in a timed batch."""


@dataclass(frozen=True)
class Operation:
    name: str
    device: Device
    needs_device: bool
    """No interpreter or emulator runs its kernels."""
    baselines: list[str]
    """The framework's own first. Each is in `checks/baselines/<name>_<place>.py`."""
    shapes: list[Shape]
    warnings: list[str]
    """The task's own, such as that it could let a wrong kernel pass."""


@dataclass(frozen=True)
class Record:
    format: int
    name: str
    variant: str | None
    """The folder in `build/`, in a `kernels` repository."""
    backend: str
    exported_by: str
    environment: dict[str, str]
    """The variables under which it was timed."""
    sample_seconds: float
    operations: list[Operation]
