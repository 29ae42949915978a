"""The seam of the export command. A backend names its formats in `Backend.export_formats`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol, TypeAlias, runtime_checkable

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
    file: Path = Path("best.py")
    """Of the run's folder. Winners that share one were verified together."""
    lost: bool = False
    """To the framework's own operation, which that file calls in its place."""

    def against(self, library: str) -> Peer | None:
        """None unless the two were timed in turn."""
        if (measured := self.measurement) is None:
            return None
        rivals = [Peer(measured.baseline, measured.baseline_us, measured.speedup), *measured.peers]
        return next((rival for rival in rivals if rival.name == library), None)


@dataclass(frozen=True)
class Request:
    paths: Mapping[str, Path]
    """Those of the command line. Left out, `out` is `export/FORMAT` in the run's folder."""
    name: str | None = None


class Format(Protocol):
    """Several backends may each have a format of one name. The run's own backend's is used."""

    keys: ClassVar[tuple[str, ...]]
    """What it takes besides `run` and `format`: some of `out`, `name` and `checkout`."""

    def write(self, winners: Sequence[Winner], request: Request, say: Say) -> bool:
        """Says what becomes of each winner. Returns False, and writes nothing, if none suits."""


@runtime_checkable
class Undoable(Protocol):
    """A format that changes the user's own files, and so also takes `undo=true`."""

    def undo(self, request: Request, say: Say) -> None: ...
