"""What a run's folder says of the run. It needs no device, and nothing in it is imported or run.

Verdicts come from the journals, which are never behind. The summary adds what they lack.
"""

import collections
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from autoresearch.backend import Ceilings, Device
from autoresearch.errors import UsageError
from autoresearch.judge.baseline import LibraryTime
from autoresearch.report import wording
from autoresearch.report.model import Total
from autoresearch.rewrite import Cost, Request
from autoresearch.search.population import Pedigree
from autoresearch.search.session import State
from autoresearch.store.conditions import Yardstick
from autoresearch.store.files import read_json
from autoresearch.store.folder import SUMMARY, RunFolder
from autoresearch.trial import Measurement, Status, Trial, Verdict

_PROVISIONAL = {State.RUNNING: "the run is still going", State.STOPPED: "the run did not finish"}


@dataclass(frozen=True)
class _Baseline:
    name: str | None = None


@dataclass(frozen=True)
class _Best:
    trial: int | None = None
    file: str | None = None
    speedup: float | None = None


@dataclass(frozen=True)
class _Model:
    proved: bool = False
    totals: list[Total] = field(default_factory=list)


@dataclass(frozen=True)
class Entry:
    """A workload in `summary.json`."""

    workload: str | None = None
    task: str = ""
    verdict: str | None = None
    baseline: _Baseline = _Baseline()
    best: _Best = _Best()
    flops: float = 0
    bytes: float = 0
    remarks: dict[str, str] = field(default_factory=dict)
    libraries: list[LibraryTime] = field(default_factory=list)


@dataclass(frozen=True)
class Summary(Entry):
    """As much of `summary.json` as reports need."""

    state: State = State.FINISHED
    backend: str = ""
    device: str = ""
    trials: int = 0
    elapsed_s: float = 0.0
    llm: Cost = field(default_factory=Cost)
    warnings: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    model: _Model = field(default_factory=_Model)
    workloads: list[Entry] = field(default_factory=list)

    @classmethod
    def of(cls, path: Path) -> Self:
        file = path / SUMMARY
        return read_json(file, cls) if file.is_file() else cls(state=State.STOPPED)

    @classmethod
    def or_warning(cls, path: Path) -> Self:
        """If it is damaged, that of a run which has yet to finish."""
        try:
            return cls.of(path)
        except UsageError as error:
            return cls(state=State.STOPPED, warnings=[str(error)])

    @property
    def is_final(self) -> bool:
        return self.state is State.FINISHED

    @property
    def is_unproved(self) -> bool:
        """Whether it is of a whole model, and has the figures of other winners than its own."""
        return self.task == "model" and not self.model.proved

    @property
    def entries(self) -> Sequence[Entry]:
        """Those that have the run's verdict. A whole model has one of its own."""
        return self.workloads if self.workloads and self.task != "model" else [self]

    @property
    def speedup(self) -> float | None:
        """The whole run's, by which a sweep compares its jobs. None unless all of it was timed."""
        if self.is_unproved:
            return None
        ratios = [total.speedup for total in self.model.totals]
        ratios = ratios or [entry.best.speedup for entry in self.entries]
        return statistics.geometric_mean(filter(None, ratios)) if all(ratios) else None


@dataclass(frozen=True)
class Shape:
    """One workload's search."""

    number: int
    label: str
    pedigree: Pedigree
    trials: list[Trial]
    decisions: dict[int, Verdict]
    """Each trial's latest, for those that met the full tier."""
    yardstick: Yardstick | None
    entry: Entry

    @property
    def measurement(self) -> Measurement | None:
        return self.pedigree.measurement

    @property
    def ceilings(self) -> Ceilings | None:
        return self.yardstick.ceilings if self.yardstick else None

    @property
    def baseline(self) -> str | None:
        if self.measurement:
            return self.measurement.baseline
        return self.yardstick.baseline if self.yardstick else None

    @property
    def ceiling(self) -> float | None:
        """The speedup at the roofline."""
        if self.measurement:
            return 1 / self.measurement.baseline_roofline_share
        return self.yardstick.baseline_us / self.yardstick.floor_us if self.yardstick else None

    @property
    def verdict(self) -> str:
        if self.pedigree.winner:
            return wording.verdict(self.measurement)
        return wording.no_winner(len(self.trials))

    def fault(self, trial: Trial) -> Trial | Verdict | None:
        """The record of its failure, in either tier."""
        last = self.decisions.get(trial.number, trial)
        return None if last.status is Status.OK else last

    def speed(self, trial: Trial) -> float | None:
        """By its brief timing. None if it failed, or the full tier has only failed its kernel."""
        member = self.pedigree.members[trial.source_hash]
        wrong = self.fault(trial) or (member.rejection and not member.verified)
        return None if wrong else trial.speedup


class Account:
    def __init__(self, folder: RunFolder, *, running: bool) -> None:
        self.folder, self.summary = folder, Summary.of(folder.path)
        self.requests: list[Request] = list(folder.requests)
        conditions = folder.conditions
        self.device: Device | None = conditions.device if conditions else None
        self._yardsticks = conditions.yardsticks if conditions else {}
        ended = (self.summary.state, self.summary.trials)
        finished = ended == (State.FINISHED, len(folder.trials.records))
        self.state = State.RUNNING if running else State.FINISHED if finished else State.STOPPED

    @property
    def provisional(self) -> str | None:
        """Why, if it is."""
        return _PROVISIONAL.get(self.state)

    @cached_property
    def elapsed_s(self) -> float:
        folder = self.folder
        journals = (folder.trials.records, folder.verdicts.records, folder.rewrites.records)
        return max([self.summary.elapsed_s, *(each[-1].elapsed_s for each in journals if each)])

    @cached_property
    def shapes(self) -> list[Shape]:
        """In the run's order, and numbered as `shape=` numbers them."""
        folder = self.folder
        listed = self.summary.workloads or [self.summary]
        entries = {each.workload: each for each in listed if each.workload}
        trials = collections.defaultdict(list)
        for trial in folder.trials.records:
            trials[trial.workload].append(trial)
        rewritten = (rewrite.workload for rewrite in folder.rewrites.records)
        latest = {verdict.trial: verdict for verdict in folder.verdicts.records}
        return [
            Shape(
                number,
                label,
                Pedigree(folder, label, folder.starting_names),
                trials[label],
                {t.number: latest[t.number] for t in trials[label] if t.number in latest},
                self._yardsticks.get(label),
                entries.get(label, Entry()),
            )
            for number, label in enumerate(
                dict.fromkeys([*entries, *self._yardsticks, *trials, *rewritten]), start=1
            )
        ]

    @property
    def searched(self) -> list[Shape]:
        """A whole model may leave some of its workloads alone."""
        begun = (shape for shape in self.shapes if shape.trials or shape.pedigree.rewrites)
        return list(begun) or self.shapes[:1]
