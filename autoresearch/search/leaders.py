"""Keep or revert: takes one workload's leading trials through the full tier."""

import collections
from collections.abc import Callable
from typing import Literal

from autoresearch.errors import Rejection
from autoresearch.export.best import standalone
from autoresearch.judge.examiner import Examination, Examiner
from autoresearch.kernel import Candidate
from autoresearch.search.budget import Meter
from autoresearch.search.progress import Champion, Standing
from autoresearch.store.folder import RunFolder
from autoresearch.trial import Status, Trial, Verdict

_RETIMED = 4
_LASTING = (Status.OK, Status.WRONG, Status.REFUSED)
_REJECTIONS_BEFORE_GIVING_UP = 3


class Leaders:
    def __init__(
        self,
        examiner: Examiner,
        standing: Standing,
        folder: RunFolder,
        meter: Meter,
        record: Callable[[Trial, Verdict], None],
    ) -> None:
        self._examiner = examiner
        self._standing = standing
        self._folder = folder
        self._meter = meter
        self._record = record
        self._own = {trial.number: trial for trial in standing.trials}
        self._decided: dict[int, Verdict] = {}
        for verdict in folder.verdicts.records:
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

    def reinstate(self) -> None:
        """Take the best so far on its stored figures. A duel with it is timed afresh anyway."""
        for trial, verdict in self._standing.population.kept[-1:]:
            assert verdict.findings is not None
            self._standing.champion = Champion(
                trial, self._candidate(trial), self._exported(trial).kernel, verdict.findings
            )

    def challenges(self, trial: Trial) -> bool:
        """Whether an unexamined trial seems to beat the best so far."""
        if trial.status is not Status.OK or trial.number in self._decided:
            return False
        if (champion := self._standing.champion) is None:
            return True
        measured = champion.findings.measurement
        return measured is not None and self._speedup(trial) >= measured.speedup.ratio

    def challengers(self) -> list[Trial]:
        """The most promising first."""
        distrusted = self.distrusted()
        waiting = filter(self.challenges, self._standing.trials)
        trusted = [trial for trial in waiting if trial.source_hash not in distrusted]
        return sorted(trusted, key=self._speedup, reverse=True)

    def promote(self, *, sustained: bool = False) -> bool:
        """Examine the best challenger. Returns whether the full tier rejected one."""
        return self._examine_best(self.challengers, sustained=sustained)

    def confirm(self, trial: Trial) -> None:
        """Examine this trial, whatever others promise."""
        if trial.number not in self._decided:
            self._examine(trial, self._standing.champion, sustained=False)

    def try_kernel(self, source_hash: str, *, sustained: bool) -> None:
        """Examine a kernel's best trials until one passes: a fault may be one setting's alone."""
        own = [t for t in self._standing.trials if t.source_hash == source_hash]

        def waiting() -> list[Trial]:
            fresh = [t for t in own if t.status is Status.OK and t.number not in self._decided]
            return sorted(fresh, key=self._speedup, reverse=True)

        for _ in range(_REJECTIONS_BEFORE_GIVING_UP):
            if not self._examine_best(waiting, sustained=sustained):
                return

    def _examine_best(self, ranked: Callable[[], list[Trial]], *, sustained: bool) -> bool:
        if self._examiner.lab.device.timed:
            for trial in ranked()[:_RETIMED]:
                if trial.number not in self._retimed and not self._retime(trial):
                    return True
        # A trial that was not re-timed may lead only by its luck, so the others go first.
        waiting = sorted(ranked(), key=lambda trial: trial.number not in self._retimed)
        champion = self._standing.champion
        return bool(waiting) and not self._examine(waiting[0], champion, sustained=sustained)

    def _speedup(self, trial: Trial) -> float:
        return self._retimed.get(trial.number, trial.speedup or 0.0)

    def _candidate(self, trial: Trial) -> Candidate:
        return Candidate(self._folder.kernel(trial.kernel, trial.source_hash), trial.params)

    def _exported(self, trial: Trial) -> Candidate:
        lab = self._examiner.lab
        return standalone(self._candidate(trial), self._standing.workload, lab.backend, lab.device)

    def _retime(self, trial: Trial) -> bool:
        try:
            speedup = self._examiner.retime(self._candidate(trial), self._standing.workload)
        except Rejection as failure:
            self._reject(trial, failure)
            return False
        self._retimed[trial.number] = speedup
        return True

    def _examine(
        self, trial: Trial, champion: Champion | None, *, sustained: bool, again: bool = False
    ) -> bool:
        """Returns whether it is correct. It is kept if it also beats `champion`."""
        try:
            exported = self._exported(trial)
            with self._examiner.full(exported, self._standing.workload) as examination:
                better, message = self._duel(examination, champion) if champion else (True, "")
                findings = examination.measured(sustained=sustained) if better else None
        except Rejection as failure:
            self._reject(trial, failure)
            return False
        if better is None and not again:
            # The champion failed in the duel. Only the full tier's own word unseats it.
            self.restore()
            return self._examine(trial, self._standing.champion, sustained=sustained, again=True)
        if findings:
            self._standing.champion = Champion(
                trial, self._candidate(trial), exported.kernel, findings
            )
        decision: Literal["kept", "reverted"] = "kept" if findings else "reverted"
        elapsed = self._meter.elapsed_s
        self._decide(trial, Verdict(trial.number, decision, elapsed, Status.OK, message, findings))
        return True

    def _duel(self, examination: Examination, champion: Champion) -> tuple[bool | None, str]:
        """Whether the challenger is faster, if that could be told, and in words."""
        holder = f"trial {champion.trial.number}"
        if not self._examiner.lab.device.timed:
            return False, f"correct, but nothing is timed here, so {holder} stays"
        if (gain := examination.against(self._candidate(champion.trial))) is None:
            return None, f"correct, but {holder} could not be timed against it, and stays"
        text = f"{gain.ratio:.3f}× ({gain.low:.3f} to {gain.high:.3f}) the speed of {holder}"
        doubt = ": no gain beyond the noise" if gain.verdict == "tie" else ""
        return gain.verdict == "faster", text + doubt

    def _reject(self, trial: Trial, failure: Rejection) -> None:
        elapsed = self._meter.elapsed_s
        self._decide(
            trial, Verdict(trial.number, "rejected", elapsed, failure.status, failure.message)
        )

    def _decide(self, trial: Trial, verdict: Verdict) -> None:
        self._own[trial.number] = trial
        self._remember(verdict)
        self._record(trial, verdict)

    def _remember(self, verdict: Verdict) -> None:
        self._decided.pop(verdict.trial, None)  # The order is that of the latest decisions.
        self._decided[verdict.trial] = verdict
