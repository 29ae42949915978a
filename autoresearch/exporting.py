"""The seam of the export command. A backend names its formats in `Backend.export_formats`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeAlias

from autoresearch.backend import Device
from autoresearch.kernel import Candidate
from autoresearch.task import Task
from autoresearch.trial import Measurement, Peer

Say: TypeAlias = Callable[[str], None]


@dataclass(frozen=True)
class Winner:
    """A kernel that passed the full tier, and that its run's `best.py` holds."""

    workload: Task
    candidate: Candidate
    device: Device
    measurement: Measurement | None

    def against(self, library: str) -> Peer | None:
        """None unless the two were timed in turn."""
        if (measured := self.measurement) is None:
            return None
        rivals = [Peer(measured.baseline, measured.baseline_us, measured.speedup), *measured.peers]
        return next((rival for rival in rivals if rival.name == library), None)


class Format(Protocol):
    """`paths` are those of the command line. Both methods raise `UsageError`."""

    def write(self, winners: Sequence[Winner], paths: Mapping[str, Path], say: Say) -> bool:
        """Says what becomes of each winner. Returns False, and writes nothing, if none suits."""

    def undo(self, paths: Mapping[str, Path], say: Say) -> None: ...
