"""Times a winner in turn with the slower libraries and a copy, since only such ratios hold."""

from statistics import median

from autoresearch.errors import Rejection
from autoresearch.judge.baseline import Baseline
from autoresearch.judge.contender import Contender
from autoresearch.judge.lab import Lab
from autoresearch.judge.mailbox import Deal
from autoresearch.judge.statistics import median_ratio, speedup
from autoresearch.judge.timing import Race
from autoresearch.kernel import Candidate, Kernel
from autoresearch.task import Task
from autoresearch.trial import Copy, Peer

_SHARE = 0.3
"""Of the samples that the baseline gets."""


def race_peers(
    lab: Lab, deal: Deal, subject: Contender, baseline: Baseline
) -> tuple[list[Peer], Copy | None]:
    workload, library = deal.workload, baseline.contender.worker
    others = baseline.others
    try:
        copies = [Contender(lab, library, copier) for copier in _copiers(lab, workload)]
        if not (others or copies):
            return [], None
        own, *times = Race(lab, deal, [subject, *others, *copies]).full(_SHARE, audit=False)
        for contender in (*others, *copies):
            contender.disarm()
    except Rejection:
        if subject.failed:
            raise
        lab.crew.retire(library)  # The verdict does not rest on these figures.
        return [], None
    peers = [
        Peer(other.candidate.kernel.name, median(seconds) * 1e6, speedup(own, seconds))
        for other, seconds in zip(others, times, strict=False)
    ]
    if not copies:
        return peers, None
    fastest = min(times[len(others) :], key=median)
    moved = 2 * max(map(workload.bytes_of, workload.array_inputs))
    share = median_ratio(own, fastest) * workload.bytes / moved
    return peers, Copy(median(fastest) * 1e6, moved / median(fastest), share)


def _copiers(lab: Lab, workload: Task) -> list[Candidate]:
    """Of the largest input. None unless memory is what limits the workload."""
    ceilings = lab.ceilings(workload.ceiling_dtype)
    if workload.bytes / ceilings.bytes_per_s < ceilings.floor_seconds(workload):
        return []
    largest = max(workload.array_inputs, key=workload.bytes_of)
    if largest.dtype in ("bool", "uint32"):  # torch cannot negate these.
        return []
    place = workload.inputs.index(largest)
    sources = [
        f"def run(*inputs):\n    x = inputs[{place}]\n    return {expression}\n"
        for expression in lab.backend.copies
    ]
    return [Candidate(Kernel.parse("a copy", source), {}, library=True) for source in sources]
