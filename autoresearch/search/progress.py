"""What a search tells whoever is watching, and what it ends with."""

from dataclasses import dataclass, field

from autoresearch.backend import Ceilings, Device
from autoresearch.judge.baseline import Baseline
from autoresearch.kernel import Candidate, Kernel
from autoresearch.rewrite import Cost, Rewrite
from autoresearch.search.population import Population
from autoresearch.task import Task
from autoresearch.trial import Findings, Trial, Verdict


@dataclass(frozen=True)
class Champion:
    trial: Trial
    candidate: Candidate
    exported: Kernel
    findings: Findings


@dataclass
class Standing:
    """Where one workload's search stands."""

    workload: Task
    population: Population
    ceilings: Ceilings | None = None
    baseline: Baseline | None = None
    champion: Champion | None = None
    trials: list[Trial] = field(default_factory=list)


class Observer:
    """Ignores everything; a display overrides what it shows."""

    def started(self, device: Device) -> None: ...

    def doing(self, activity: str) -> None: ...

    def note(self, text: str) -> None: ...

    def warning(self, text: str) -> None: ...

    def baseline(self, workload: Task, found: Baseline, ceilings: Ceilings) -> None: ...

    def trial(self, trial: Trial, standing: Standing, spent: float) -> None:
        """`spent` is the share of the budget that has gone."""

    def verdict(self, verdict: Verdict, standing: Standing) -> None: ...

    def rewrite(self, rewrite: Rewrite, standing: Standing) -> None:
        """Its fate is known."""

    def spending(self, cost: Cost) -> None:
        """The run's total, requests in flight included."""
