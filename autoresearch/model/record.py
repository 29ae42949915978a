"""`proof.json`: which kernels go into a model, and what was measured of it with them."""

from dataclasses import dataclass, field
from enum import StrEnum

from autoresearch.backend import Device
from autoresearch.model.scenario import Scenario
from autoresearch.task import Option
from autoresearch.trial import Peer, Speedup

FORMAT = 1


class Fate(StrEnum):
    KEPT = "kept"
    WRONG = "wrong"
    UNUSED = "unused"
    NO_GAIN = "no_gain"
    NO_KERNEL = "no_kernel"
    UNSEARCHED = "unsearched"


@dataclass
class Placement:
    """What became of one workload in one phase."""

    task: str
    values: dict[str, Option]
    workload: str
    source_hash: str | None
    """Of the winner's exported form."""
    fate: Fate
    reason: str = ""
    calls: int = 0
    """That reached the kernel while the outputs were checked."""
    gain: Speedup | None = None
    """Of the model with this kernel over the model without, if the two were timed."""


@dataclass(frozen=True)
class Error:
    """Root mean squares of the difference from the reference, relative to the reference's."""

    overall: float
    worst_row: float


@dataclass(frozen=True)
class Check:
    prompt: int | None
    """None for the scenario's own."""
    error: Error
    own_error: Error
    """The original's."""
    calls: dict[str, int]
    """That reached each workload's kernel."""


@dataclass
class PhaseProof:
    name: str
    tokens: int
    placements: list[Placement]
    checks: list[Check] = field(default_factory=list)
    failure: str | None = None
    """Why the patched model cannot be used even with no kernel in it."""
    time_us: float | None = None
    rivals: list[Peer] = field(default_factory=list)
    """The fastest first."""
    skipped: list[str] = field(default_factory=list)
    """What there was no time for."""

    @property
    def kept(self) -> list[Placement]:
        return [each for each in self.placements if each.fate is Fate.KEPT]

    @property
    def verdict(self) -> str:
        if self.failure:
            return "wrong"
        return self.rivals[0].speedup.verdict if self.rivals else "untimed"


@dataclass(frozen=True)
class Proof:
    format: int
    backend: str
    device: Device
    """Its versions include those of the libraries that define models."""
    scenario: Scenario
    phases: list[PhaseProof]
    warnings: list[str]
    elapsed_s: float

    @property
    def verdict(self) -> str:
        """The worst news among the phases; a tie in one does not hide a gain in another."""
        found = {phase.verdict for phase in self.phases}
        return next(v for v in ("wrong", "slower", "faster", "tie", "untimed") if v in found)

    @property
    def offered(self) -> dict[str, str]:
        """The winners that it was given, by workload."""
        placements = (each for phase in self.phases for each in phase.placements)
        return {each.workload: each.source_hash for each in placements if each.source_hash}
