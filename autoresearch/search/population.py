"""One workload's kernels: how each has fared, who came from whom, and which are worth building on.

All of it follows from the run's journals, so a resume and `brief` see what the run saw.
"""

import heapq
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from autoresearch.kernel import Kernel
from autoresearch.rewrite import Rewrite
from autoresearch.search import likeness
from autoresearch.store.folder import RunFolder
from autoresearch.trial import Measurement, Param, Params, Status, Trial, Verdict

_ARCHIVE = 32
_DESIGNS = 6
_SAME_DESIGN = 0.7
_GREED = 4
"""A kernel with 0.84 of the leader's speed is chosen half as often."""


@dataclass(frozen=True)
class Failure:
    status: Status
    message: str
    params: Params


@dataclass(eq=False)
class Member:
    name: str
    source_hash: str
    rewrite: Rewrite | None = None
    """None for a kernel that the run started from."""
    tried: int = 0
    unfit: int = 0
    failed: int = 0
    best: Trial | None = None
    verified: Trial | None = None
    """The last of its trials to pass the full tier."""
    stumble: Failure | None = None
    """Its first failed trial; an unfit one only if there is no other."""
    rejection: Failure | None = None
    by_value: dict[str, dict[Param, float]] = field(default_factory=dict)
    """For each parameter, the best speedup that each of its values has had."""
    children: list[Rewrite] = field(default_factory=list)

    @property
    def works(self) -> bool:
        return self.best is not None and (self.verified is not None or self.rejection is None)

    @property
    def failure(self) -> Failure | None:
        return None if self.works else self.rejection or self.stumble

    @property
    def speedup(self) -> float:
        """Zero unless it works. Where nothing is timed, all that work are equal."""
        return (self.best.speedup or 1.0) if self.best and self.works else 0.0


class Pedigree:
    """What the journals say. It reads no source."""

    def __init__(self, folder: RunFolder, workload: str, starts: Mapping[str, str]) -> None:
        """`starts` are names, by hash."""
        self.members = {key: Member(name, key) for key, name in starts.items()}
        self.starts = list(self.members.values())
        self.rewrites: list[Rewrite] = []
        self.kept: list[tuple[Trial, Verdict]] = []
        """The last is the best so far."""
        self._fingerprints: dict[str, Member] = {}
        self._archive: dict[Member, frozenset[int] | None] = {}
        for rewrite in folder.rewrites.records:
            if rewrite.workload == workload:
                self.add(rewrite)
        trials = {t.number: t for t in folder.trials.records if t.workload == workload}
        for trial in trials.values():
            self.tell(trial)
        for verdict in folder.verdicts.records:
            if verdict.trial in trials:
                self.rule(trials[verdict.trial], verdict)

    @property
    def winner(self) -> Member | None:
        """The kernel of the best trial so far."""
        return self.members[self.kept[-1][0].source_hash] if self.kept else None

    @property
    def measurement(self) -> Measurement | None:
        """Of the best trial so far."""
        findings = self.kept[-1][1].findings if self.kept else None
        return findings.measurement if findings else None

    def add(self, rewrite: Rewrite) -> None:
        self.rewrites.append(rewrite)
        if origin := self.origin(rewrite):
            origin.children.append(rewrite)
        if rewrite.source_hash and rewrite.source_hash not in self.members:
            member = Member(rewrite.name, rewrite.source_hash, rewrite)
            self.members[rewrite.source_hash] = member
            if rewrite.flaw:
                member.stumble = Failure(Status.REFUSED, rewrite.message, {})
            if rewrite.fingerprint:
                self._fingerprints[rewrite.fingerprint] = member

    def tell(self, trial: Trial) -> None:
        member = self.members.setdefault(trial.source_hash, Member(trial.kernel, trial.source_hash))
        member.tried += 1
        if trial.status is not Status.OK:
            unfit = trial.status is Status.UNFIT
            if member.stumble is None or not (unfit or member.failed):
                member.stumble = Failure(trial.status, trial.message, trial.params)
            member.unfit += unfit
            member.failed += not unfit
            return
        if member.best is None or (trial.speedup or 0) > (member.best.speedup or 0):
            member.best = trial
            self._archive.setdefault(member)
        for name, value in trial.params.items() if trial.speedup else ():
            bests = member.by_value.setdefault(name, {})
            bests[value] = max(bests.get(value, 0.0), trial.speedup or 0.0)

    def rule(self, trial: Trial, verdict: Verdict) -> None:
        member = self.members[trial.source_hash]
        if verdict.decision == "rejected":
            member.rejection = Failure(verdict.status, verdict.message, trial.params)
            member.verified = None if member.verified == trial else member.verified
            if member.best and member.best.number == trial.number:
                member.best = member.verified
            self.kept = [pair for pair in self.kept if pair[0] != trial]
            return
        member.verified, member.best = trial, member.best or trial
        self._archive.setdefault(member)
        if verdict.decision == "kept":
            self.kept.append((trial, verdict))
        if measured := verdict.findings and verdict.findings.measurement:
            # Better than any of its short timings, of which the best is a lucky one.
            member.best = replace(trial, time_us=measured.time_us, speedup=measured.speedup.ratio)

    def ancestors(self, rewrite: Rewrite | None) -> Iterator[Member]:
        """The parent first."""
        while rewrite and (parent := self.members.get(rewrite.parent or "")):
            yield parent
            older = parent.rewrite and parent.rewrite.number < rewrite.number
            rewrite = parent.rewrite if older else None

    def origin(self, rewrite: Rewrite) -> Member | None:
        """What its idea was tried on: the parent, or for a repair the last ancestor to work."""
        ancestors = self.ancestors(rewrite)
        return next((member for member in ancestors if member.works or not member.rewrite), None)


class Population(Pedigree):
    """Also knows the kernels' designs, and so which to build on."""

    def __init__(self, folder: RunFolder, workload: str, starts: Sequence[Kernel]) -> None:
        super().__init__(folder, workload, {kernel.hash: kernel.name for kernel in starts})
        self._folder = folder
        for kernel in reversed(starts):
            self._fingerprints.setdefault(likeness.fingerprint(kernel), self.members[kernel.hash])
        fastest = heapq.nlargest(4 * _ARCHIVE, self._archive, key=lambda member: member.speedup)
        self._archive = dict.fromkeys([*fastest, *self.starts])
        self.trim()

    def twin(self, source_hash: str, fingerprint: str | None) -> Member | None:
        return self.members.get(source_hash) or self._fingerprints.get(fingerprint or "")

    def nearest(self, source: str) -> Member | None:
        """The likely parent of a source that comes from outside."""
        latest = [self.members[r.source_hash] for r in self.rewrites[-3:] if r.source_hash]
        own = likeness.phrases(source)

        def alike(member: Member) -> float:
            theirs = likeness.phrases(self._folder.source(member.source_hash))
            return likeness.similarity(own, theirs)

        return max([*self.designs(), *latest, *self.starts], key=alike, default=None)

    def fastest(self) -> list[Member]:
        working = (member for member in self._archive if member.works)
        return sorted(working, key=lambda member: member.speedup, reverse=True)

    def share(self, member: Member) -> float:
        """Of the leader's speed."""
        lead = max((other.speedup for other in self._archive), default=0.0)
        return member.speedup / max(lead, member.speedup, 1e-9)

    def designs(self) -> list[Member]:
        """The fastest kernel of each of a few distinct designs, the leader first."""
        chosen: list[Member] = []
        for member in self.fastest():
            alike = (likeness.similarity(self._phrases(member), self._phrases(m)) for m in chosen)
            if len(chosen) < _DESIGNS and max(alike, default=0) < _SAME_DESIGN:
                chosen.append(member)
        return chosen

    def trim(self) -> None:
        """Forget as parents those that are neither fast nor different."""
        stay = list(dict.fromkeys([*self.designs(), *self.fastest()]))[:_ARCHIVE]
        self._archive = {member: self._archive[member] for member in stay}

    def parents(self, chance: random.Random, asked: Mapping[str, int]) -> list[Member]:
        """All that could be the next parent, in a random order that favours the fast and untried.

        `asked` counts the requests in flight for each hash.
        """

        def wait(member: Member) -> float:
            uses = len(member.children) + asked.get(member.source_hash, 0)
            return chance.expovariate(max(self.share(member), 1e-9) ** _GREED / (1 + uses))

        return sorted(self.designs(), key=wait) or self.starts or list(self.members.values())[-1:]

    def _phrases(self, member: Member) -> frozenset[int]:
        known = self._archive[member] or likeness.phrases(self._folder.source(member.source_hash))
        self._archive[member] = known
        return known
