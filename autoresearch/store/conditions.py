"""What a run measured about its device, kept so that `brief` needs no device."""

from dataclasses import dataclass, field

from autoresearch.backend import Ceilings, Device


@dataclass(frozen=True)
class Yardstick:
    baseline: str
    baseline_us: float
    floor_us: float
    """The time at the roofline."""
    ceilings: Ceilings


@dataclass(frozen=True)
class Profile:
    """Hardware counters of one trial's kernel."""

    trial: int
    source_hash: str
    lines: list[str]


@dataclass
class Conditions:
    device: Device
    yardsticks: dict[str, Yardstick] = field(default_factory=dict)
    """Like `profiles`, by the workload's label."""
    profiles: dict[str, Profile] = field(default_factory=dict)
