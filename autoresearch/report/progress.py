"""One workload's progress as points, for the page's chart and for `progress.png`."""

from dataclasses import dataclass
from typing import Self, TypeAlias

from autoresearch.report.account import Shape
from autoresearch.trial import Speedup

Point: TypeAlias = tuple[float, float]
_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))
# A ceiling this far above everything else would flatten a linear chart.
_DISTANT = 4


@dataclass(frozen=True)
class Progress:
    """Times are in `unit`, and speeds are over the baseline's. A wrong kernel has no speed."""

    unit: str
    end: float
    baseline: str
    ceiling: float
    tried: list[Point]
    reverted: list[Point]
    failed: list[float]
    kept: list[tuple[float, Speedup, int]]
    """With the trial's number."""

    @classmethod
    def of(cls, shape: Shape, elapsed_s: float) -> Self | None:
        """None if nothing was timed."""
        if shape.baseline is None or shape.ceiling is None or not shape.trials:
            return None
        unit, seconds = next((each for each in _UNITS if elapsed_s >= 3 * each[1]), _UNITS[-1])
        found = cls(unit, elapsed_s / seconds, shape.baseline, shape.ceiling, [], [], [], [])
        kept = {trial.number for trial, _ in shape.pedigree.kept}
        for trial in shape.trials:
            time, decided = trial.elapsed_s / seconds, shape.decisions.get(trial.number)
            if shape.fault(trial):
                found.failed.append(time)
            elif (speed := shape.speed(trial)) and trial.number not in kept:
                reverted = decided and decided.decision == "reverted"
                (found.reverted if reverted else found.tried).append((time, speed))
        for trial, verdict in shape.pedigree.kept:
            if verdict.findings and (measured := verdict.findings.measurement):
                found.kept.append((verdict.elapsed_s / seconds, measured.speedup, trial.number))
        return found

    @property
    def speeds(self) -> list[float]:
        """With the baseline's."""
        quick = (speed for _, speed in self.tried + self.reverted)
        return [1.0, *quick, *(speedup.high for _, speedup, _ in self.kept)]

    @property
    def logarithmic(self) -> bool:
        return self.ceiling > _DISTANT * max(self.speeds)

    @property
    def steps(self) -> list[Point]:
        """The corners of the line of the best so far, up to the end of the run."""
        ends = [time for time, _, _ in self.kept[1:]] + [self.end]
        spans = zip(self.kept, ends, strict=False)
        return [(at, speedup.ratio) for (start, speedup, _), end in spans for at in (start, end)]
