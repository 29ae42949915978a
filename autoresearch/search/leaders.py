"""Keep or revert: takes one workload's leading trials through the full tier."""

import collections
from collections.abc import Callable, Mapping

from autoresearch.errors import Rejection
from autoresearch.export.best import standalone
from autoresearch.judge.examiner import Examiner
from autoresearch.kernel import Candidate, Kernel
from autoresearch.search.budget import Meter
from autoresearch.search.progress import Champion, Standing
from autoresearch.trial import Status, Trial, Verdict

_RETIMED = 4
_LASTING = (Status.OK, Status.WRONG, Status.REFUSED)
_REJECTIONS_BEFORE_GIVING_UP = 3


class Leaders:
    def __init__(
        self,
        examiner: Examiner,
        standing: Standing,
        kernels: Mapping[str, Kernel],
        meter: Meter,
        earlier: list[Verdict],
        record: Callable[[Verdict], None],
    ) -> None:
        self._examiner = examiner
        self._standing = standing
        self._kernels = kernels
        self._meter = meter
        self._record = record
        self._own = {trial.number: trial for trial in standing.trials}
        self._decided: dict[int, Verdict] = {}
        for verdict in earlier:
            # Other rejections may have been the machine's doing, so a resume tries those again.
            if verdict.trial in self._own and verdict.status in _LASTING:
                self._remember(verdict)
        self._retimed: dict[int, float] = {}

    def distrusted(self) -> set[str]:
        """The hashes of kernels that the full tier has rejected often, and never passed."""
        rejections: collections.Counter[str] = collections.Counter()
        passed = set()
        for number, verdict in self._decided.items():
            if verdict.decision == "rejected":
                rejections[self._own[number].source_hash] += 1
            else:
                passed.add(self._own[number].source_hash)
        often = {key for key, count in rejections.items() if count >= _REJECTIONS_BEFORE_GIVING_UP}
        return often - passed

    def restore(self, *, sustained: bool = False) -> None:
        """Judge and time the best so far afresh; if it now fails, the one before it."""
        passed = [v for v in reversed(self._decided.values()) if v.decision != "rejected"]
        for verdict in sorted(passed, key=lambda verdict: verdict.decision != "kept"):
            if self._examine(self._own[verdict.trial], None, sustained=sustained):
                return
            self._standing.champion = None

    def challengers(self) -> list[Trial]:
        """The unexamined trials that seem to beat the best so far, the most promising first."""
        champion, distrusted = self._standing.champion, self.distrusted()
        bar = 0.0
        if champion:
            if champion.findings.measurement is None:
                return []
            bar = champion.findings.measurement.speedup.ratio
        waiting = [
            trial
            for trial in self._standing.trials
            if trial.status is Status.OK
            and trial.number not in self._decided
            and trial.source_hash not in distrusted
            and self._speedup(trial) >= bar
        ]
        return sorted(waiting, key=self._speedup, reverse=True)

    def promote(self, *, sustained: bool = False) -> bool:
        """Examine the best challenger. Returns whether the full tier rejected one."""
        if self._examiner.lab.device.timed:
            for trial in self.challengers()[:_RETIMED]:
                if trial.number not in self._retimed and not self._retime(trial):
                    return True
        # A trial that was not re-timed may lead only by its luck, so the others go first.
        waiting = sorted(self.challengers(), key=lambda trial: trial.number not in self._retimed)
        champion = self._standing.champion
        return bool(waiting) and not self._examine(waiting[0], champion, sustained=sustained)

    def _speedup(self, trial: Trial) -> float:
        return self._retimed.get(trial.number, trial.speedup or 0.0)

    def _candidate(self, trial: Trial) -> Candidate:
        return Candidate(self._kernels[trial.source_hash], trial.params)

    def _retime(self, trial: Trial) -> bool:
        try:
            speedup = self._examiner.retime(self._candidate(trial), self._standing.workload)
        except Rejection as failure:
            self._reject(trial, failure)
            return False
        self._retimed[trial.number] = speedup
        return True

    def _examine(self, trial: Trial, champion: Champion | None, *, sustained: bool) -> bool:
        """Returns whether it is correct. It is kept if it also beats `champion`."""
        lab, workload = self._examiner.lab, self._standing.workload
        try:
            exported = standalone(self._candidate(trial), workload, lab.backend, lab.device)
            with self._examiner.full(exported, workload) as examination:
                gain = champion and examination.against(self._candidate(champion.trial))
                if champion and gain and gain.verdict != "faster":
                    message = (
                        f"{gain.ratio:.3f}× ({gain.low:.3f} to {gain.high:.3f}) the speed of "
                        f"trial {champion.trial.number}: no gain beyond the noise"
                    )
                    elapsed = self._meter.elapsed_s
                    self._decide(trial, Verdict(trial.number, "reverted", elapsed, message=message))
                    return True
                findings = examination.measured(sustained=sustained)
        except Rejection as failure:
            self._reject(trial, failure)
            return False
        self._standing.champion = Champion(trial, exported.kernel, findings)
        self._decide(trial, Verdict(trial.number, "kept", self._meter.elapsed_s, findings=findings))
        return True

    def _reject(self, trial: Trial, failure: Rejection) -> None:
        elapsed = self._meter.elapsed_s
        self._decide(
            trial, Verdict(trial.number, "rejected", elapsed, failure.status, failure.message)
        )

    def _decide(self, trial: Trial, verdict: Verdict) -> None:
        self._own[trial.number] = trial
        self._remember(verdict)
        self._record(verdict)

    def _remember(self, verdict: Verdict) -> None:
        self._decided.pop(verdict.trial, None)  # The order is that of the latest decisions.
        self._decided[verdict.trial] = verdict
