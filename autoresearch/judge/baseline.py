"""Finds the strongest thing that the user already has: the fastest verified library path."""

import ast
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from autoresearch import catalogue
from autoresearch.errors import Rejection, UsageError
from autoresearch.judge.contender import Contender
from autoresearch.judge.lab import Lab
from autoresearch.judge.statistics import median_ratio
from autoresearch.judge.timing import Race
from autoresearch.judge.values import DISTRIBUTIONS
from autoresearch.kernel import Candidate, Kernel
from autoresearch.task import Task
from autoresearch.trial import Status

_WEAK_SHARE = 0.5
# Two paths this close usually launch the same kernel, and the plainer one keeps the name.
_SAME_SPEED = 1.002


@dataclass(frozen=True)
class LibraryTime:
    name: str
    time_us: float | None
    note: str = ""


@dataclass(frozen=True)
class Baseline:
    contender: Contender
    time_us: float
    floor_s: float
    """The time at the roofline."""
    libraries: list[LibraryTime]
    others: tuple[Contender, ...] = ()
    """The other libraries. They stay loaded, since compiling one again takes seconds."""
    headroom: float = 1.0
    caveats: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.contender.candidate.kernel.name

    def floor_beside(self, own_seconds: float) -> float:
        """The floor in a race where it took `own_seconds`: the machine may have sped up since."""
        return self.floor_s / self.headroom * min(1, own_seconds * 1e6 / self.time_us)

    @property
    def warnings(self) -> list[str]:
        share = self.floor_s * 1e6 / self.time_us
        if share >= _WEAK_SHARE:
            return list(self.caveats)
        return [
            *self.caveats,
            f"the baseline, {self.name}, reaches only {share:.0%} of the roofline here, so judge "
            "a kernel by its own share as well as by its speedup",
        ]


def find_baseline(lab: Lab, workload: Task, earlier: Sequence[LibraryTime] = ()) -> Baseline:
    """One that failed `earlier` is not tried again: that would end all workloads' libraries."""
    ceilings = lab.ceilings(workload.ceiling_dtype)
    deal = lab.standing_deal(workload)
    verified: list[Contender] = []
    caveats: list[str] = []
    absent = [library for library in earlier if library.time_us is None]
    for kernel in catalogue.baselines(lab.backend, workload):
        if any(library.name == kernel.name for library in absent):
            continue
        if not _installed(kernel):
            absent.append(LibraryTime(kernel.name, None, "not installed"))
            continue
        if not _may_serve(lab, kernel, workload):
            continue
        try:
            contender = Contender(lab, lab.crew.library, Candidate(kernel, {}, library=True))
            contender.check_call(deal)
            Race(lab, deal, [contender]).quick(0)
        except Rejection as failure:
            lab.require_disk()
            absent.append(LibraryTime(kernel.name, None, failure.message.splitlines()[0]))
            if kernel.incumbent:
                caveats.append(f"{kernel.name} is not the baseline: {absent[-1].note}")
            lab.crew.retire(lab.crew.library)
            verified = [Contender(lab, lab.crew.library, kept.candidate) for kept in verified]
        else:
            verified.append(contender)
    if not verified:
        raise UsageError(f"no baseline runs here: {absent[0].name}: {absent[0].note}")
    times = Race(lab, deal, verified).full(0.3, audit=False)
    best = 0
    for place in range(1, len(verified)):
        if median_ratio(times[place], times[best]) > _SAME_SPEED:
            best = place
    best = next((at for at, each in enumerate(verified) if each.candidate.kernel.incumbent), best)
    ranked = [
        LibraryTime(contender.candidate.kernel.name, median(seconds) * 1e6)
        for contender, seconds in zip(verified, times, strict=True)
    ]
    losers = (*verified[:best], *verified[best + 1 :])
    for loser in losers:
        loser.disarm()
    if verified[best].candidate.kernel.incumbent:
        caveats += _stressed(lab, verified[best].candidate, workload)
    seconds = median(times[best])
    # A library cannot cheat: if it passes the ceiling, the ceiling was measured too low.
    floor, headroom = min(ceilings.floor_seconds(workload), seconds), ceilings.headroom(workload)
    libraries = ranked + absent
    return Baseline(verified[best], seconds * 1e6, floor, libraries, losers, headroom, (*caveats,))


def _stressed(lab: Lab, incumbent: Candidate, workload: Task) -> list[str]:
    """What it fails of the inputs that a kernel must pass. It may crash, so it runs apart."""
    failed, contender = [], None
    for distribution in DISTRIBUTIONS[1:] + workload.own_distributions:
        if contender is None:
            contender = Contender(lab, lab.crew.fresh_worker(), incumbent)
        try:
            contender.check_call(lab.deal(workload, distribution))
        except Rejection as failure:
            lab.require_disk()
            failed.append(distribution)
            if failure.status is not Status.WRONG or not contender.worker.alive:
                lab.discard(contender.worker)
                contender = None
    if contender:
        lab.discard(contender.worker)
    if not failed:
        return []
    return [
        f"{incumbent.kernel.name} stays the baseline, though it fails the check on "
        f"{', '.join(map(repr, failed))} inputs, which a kernel must pass"
    ]


def _may_serve(lab: Lab, kernel: Kernel, workload: Task) -> bool:
    try:
        return not kernel.has_supports or bool(lab.supported(kernel, workload, [{}]))
    except Rejection:  # A library may not load in a compile worker, which has no device.
        return True


def _installed(kernel: Kernel) -> bool:
    modules = [
        node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
        for node in ast.parse(kernel.source).body
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    return all(importlib.util.find_spec(str(module).partition(".")[0]) for module in modules)
