"""What goes into `best.py`: a workload's champion, or those of several shapes, verified as one."""

import collections
from collections.abc import Sequence

from autoresearch import catalogue
from autoresearch.errors import Rejection
from autoresearch.export.best import Winner, combined, file_text
from autoresearch.judge.examiner import Examiner
from autoresearch.kernel import Kernel
from autoresearch.search.progress import Champion, Standing
from autoresearch.task import Task


class Delivery:
    """One file, for workloads that differ only in their sizes."""

    def __init__(self, name: str, standings: list[Standing]) -> None:
        self.name, self.standings = name, standings
        self.winners: list[Winner] = []
        """Those in the file, if it is for several shapes."""
        self._combined: Kernel | None = None
        self._offered: list[Winner] = []

    @property
    def kernel(self) -> Kernel | None:
        if len(self.standings) > 1:
            return self._combined
        champion = self.standings[0].champion
        return champion.exported if champion else None

    def held(self, standing: Standing) -> Winner | None:
        """The workload's champion, if the file has it."""
        if standing.champion is None:
            return None
        own = Winner(standing.workload, standing.champion.candidate)
        if len(self.standings) == 1:
            return own
        listed = (
            w for w in self.winners if (w.workload, w.candidate) == (own.workload, own.candidate)
        )
        return next(listed, None)

    def refresh(self, examiner: Examiner) -> list[str] | None:
        """Combine and verify the champions, unless nothing has changed. Returns warnings."""
        backend = examiner.lab.backend
        framework = catalogue.baselines(backend, self.standings[0].workload)[0].name
        offered = [
            Winner(standing.workload, champion.candidate, _lost(champion, framework))
            for standing in self.standings
            if (champion := standing.champion)
        ]
        if len(self.standings) == 1 or offered == self._offered:
            return None
        self._offered, warnings = offered, []
        if not offered:
            self._combined, self.winners = None, []
        elif self._take(offered, examiner):
            # Each has passed alone, so they are at odds: keep as many as agree.
            self._combined, self.winners = None, []
            for winner in offered:
                if failure := self._take([*self.winners, winner], examiner):
                    warnings.append(
                        f"the winner at {winner.workload.label} is left out of {self.name}, "
                        f"which fails with it: {failure.message}"
                    )
        return warnings

    def _take(self, winners: list[Winner], examiner: Examiner) -> Rejection | None:
        backend = examiner.lab.backend
        try:
            kernel = combined(self.name, winners, backend, examiner.lab.device)
            as_written = Kernel.parse(self.name, file_text(kernel, backend, []))
            examiner.check_at_each(kernel, as_written, [s.workload for s in self.standings])
        except Rejection as failure:
            return failure
        self._combined, self.winners = kernel, winners
        return None


def deliveries(standings: Sequence[Standing], *, apart: bool) -> list[Delivery]:
    names = file_names([standing.workload for standing in standings], apart=apart)
    files = collections.defaultdict(list)
    for standing in standings:
        files[names[standing.workload]].append(standing)
    return [Delivery(name, group) for name, group in files.items()]


def file_names(workloads: Sequence[Task], *, apart: bool) -> dict[Task, str]:
    """A file sees only its inputs, which do not tell Q4_0 from Q4_K: so each kind has its own.

    A whole model's winners are `apart`, since each is kept or dropped by itself.
    """
    if apart:
        return {w: f"best_{number}_{w.name}.py" for number, w in enumerate(workloads, start=1)}
    kinds = {w: [("task", w.name), ("dtype", w.dtype), *w.options.items()] for w in workloads}
    common = set.intersection(*map(set, kinds.values()))
    return {
        workload: "_".join(["best", *(str(pair[1]) for pair in kind if pair not in common)]) + ".py"
        for workload, kind in kinds.items()
    }


def _lost(champion: Champion, framework: str) -> bool:
    """The file can call only the framework, so losing to another library alone does not count."""
    if (measured := champion.findings.measurement) is None or measured.speedup.verdict != "slower":
        return False
    return measured.baseline == framework or any(
        peer.speedup.verdict == "slower" for peer in measured.peers if peer.name == framework
    )
