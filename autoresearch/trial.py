"""What is recorded about kernels: trials, and the full tier's verdicts on the leading ones."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, TypeAlias

Param: TypeAlias = bool | int | float | str | None
Params: TypeAlias = dict[str, Param]


class Status(StrEnum):
    OK = "ok"
    REFUSED = "refused"
    UNFIT = "unfit"
    COMPILE_ERROR = "compile_error"
    RUNTIME_ERROR = "runtime_error"
    WRONG = "wrong"
    TIMEOUT = "timeout"
    CRASHED = "crashed"
    OUT_OF_MEMORY = "out_of_memory"
    BAD_MEASUREMENT = "bad_measurement"
    NOT_RUN = "not_run"


@dataclass(frozen=True)
class Resources:
    """What the compiler reports: the most that any of a call's launches takes."""

    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None
    occupancy: float | None = None
    """The least share of a processor's threads that can be resident at once."""
    matrix_instructions: str | None = None
    """Their names; empty if it uses none, and None where the backend cannot tell."""
    overlaps: bool = False
    """Whether the first launch may start before the kernel ahead of it ends."""


@dataclass(frozen=True)
class Speedup:
    """The rival's time over the kernel's, with its interval."""

    ratio: float
    low: float
    high: float

    @property
    def verdict(self) -> Literal["faster", "tie", "slower"]:
        return "faster" if self.low > 1 else "slower" if self.high < 1 else "tie"


@dataclass(frozen=True)
class Outcome:
    """The quick tier's findings. Its times steer the search and are never the reported ones."""

    status: Status
    message: str = ""
    time_us: float | None = None
    speedup: float | None = None
    samples: int = 0
    resources: Resources = Resources()
    peak_bytes: int | None = None
    bit_identical: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Trial(Outcome):
    number: int
    workload: str
    kernel: str
    source_hash: str
    params: Params
    elapsed_s: float
    """Of the run's budget, across resumes."""


@dataclass(frozen=True)
class Sustained:
    """Times a call under unbroken load, by the parent's clock."""

    time_us: float
    baseline_us: float


@dataclass(frozen=True)
class Peer:
    """A library other than the baseline, timed in turn with a kernel."""

    name: str
    time_us: float
    speedup: Speedup


@dataclass(frozen=True)
class Copy:
    """A copy of a workload's largest input, timed in turn with a kernel."""

    time_us: float
    bytes_per_s: float
    share: float
    """The kernel's bandwidth over the copy's."""


@dataclass(frozen=True)
class Measurement:
    """A kernel against the baseline, from samples that took no part in choosing it."""

    time_us: float
    baseline: str
    baseline_us: float
    speedup: Speedup
    samples: int
    roofline_share: float
    baseline_roofline_share: float
    launch_us: float | None = None
    baseline_launch_us: float | None = None
    sustained: Sustained | None = None
    peers: list[Peer] = field(default_factory=list)
    copy: Copy | None = None
    own_share: float | None = None
    """Of the device's time for a call that also uses the library, that in its own kernels."""


@dataclass(frozen=True)
class Findings:
    """What the full tier established about a correct kernel."""

    cases: list[str]
    peak_bytes: int | None
    bit_identical: bool | None
    resources: Resources = field(default_factory=Resources)
    measurement: Measurement | None = None
    stored: list[str] = field(default_factory=list)
    """A model's own tensors on which it was also right."""
    library_calls: list[str] = field(default_factory=list)
    """The operations that it leaves to its framework, where the task permits that."""


@dataclass(frozen=True)
class Verdict:
    """The full tier's decision on a trial."""

    trial: int
    decision: Literal["kept", "reverted", "rejected"]
    elapsed_s: float
    status: Status = Status.OK
    message: str = ""
    findings: Findings | None = None
