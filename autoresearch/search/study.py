"""One workload's search: propose, compile, verify, time, record, and now and then promote."""

import concurrent.futures
import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from autoresearch.errors import Rejection
from autoresearch.judge.examiner import Examiner
from autoresearch.kernel import Candidate, Kernel
from autoresearch.search.budget import Meter
from autoresearch.search.leaders import Leaders
from autoresearch.search.progress import Observer, Standing
from autoresearch.search.tuner import Tuner, configurations
from autoresearch.settings import SearchSettings
from autoresearch.store.folder import RunFolder
from autoresearch.task import Task
from autoresearch.trial import Resources, Trial, Verdict

# Tuning goes on this many times as long as the last promotion took, before the next one.
_TUNING_PER_PROMOTION = 6
_FIRST_PROMOTION_S = 10.0
_CLOSING_ATTEMPTS = 3


class Study:
    def __init__(
        self,
        workload: Task,
        kernels: Sequence[Kernel],
        examiner: Examiner,
        folder: RunFolder,
        meter: Meter,
        observer: Observer,
        on_new_best: Callable[[], None],
    ) -> None:
        trials = [trial for trial in folder.trials.records if trial.workload == workload.label]
        self.standing = Standing(workload, trials=trials)
        self.seconds = 0.0
        """Spent on this workload's trials by this process."""
        self.promotion_s = 0.0
        self.exhausted = False
        self.building: dict[Future[Resources], Candidate] = {}
        self._kernels = {kernel.hash: kernel for kernel in kernels}
        self._examiner, self._lab = examiner, examiner.lab
        self._folder = folder
        self._meter = meter
        self._observer = observer
        self._on_new_best = on_new_best
        self._leaders = Leaders(
            examiner, self.standing, self._kernels, meter, folder.verdicts.records, self._record
        )
        self._next_promotion = _FIRST_PROMOTION_S
        self._bar = max((trial.speedup or 0.0 for trial in trials), default=0.0)
        self._tuner: Tuner

    def prepare(self, settings: SearchSettings, seed: int) -> list[str]:
        """Learn what each kernel serves, and what was tried. Returns why some cannot take part."""
        workload, excuses = self.standing.workload, []
        self._tuner = Tuner(settings, None if self._lab.device.timed else settings.untimed_trials)
        for kernel in self._kernels.values():
            try:
                supported = self._lab.supported(kernel, workload, configurations(kernel, seed))
            except Rejection as failure:
                excuses.append(f"{kernel.name} does not load: {failure}")
                continue
            self._tuner.add(kernel, supported)
            if not supported:
                excuses.append(kernel.excuse(workload))
        for trial in self.standing.trials:
            self._tuner.tell(trial.source_hash, trial.params, trial)
        self._retire_distrusted()
        return excuses

    def measure_baseline(self) -> None:
        if self._lab.device.timed:
            self._observer.doing("timing the libraries")
            self.standing.ceilings = self._lab.ceilings(self.standing.workload.dtype)
            self.standing.baseline = self._examiner.baseline(self.standing.workload)
            self._observer.baseline(self.standing)

    def restore(self) -> None:
        self._observer.doing("judging the best so far again")
        self._leaders.restore()

    def propose(self, most: float) -> None:
        """Keep the compile pool busy, with no more than `most` candidates waiting."""
        while len(self.building) < min(most, self._lab.crew.compilers + 2):
            if (candidate := self._tuner.ask()) is None:
                self.exhausted = not self.building
                return
            self.building[self._lab.build(candidate, self.standing.workload)] = candidate

    def step(self, patience_s: float) -> None:
        """Judge the oldest candidate that has been built, if one is ready in time."""
        start = time.monotonic()
        self._observer.doing("tuning")
        concurrent.futures.wait(self.building, patience_s, concurrent.futures.FIRST_COMPLETED)
        if build := next((build for build in self.building if build.done()), None):
            self._judge(self.building.pop(build), build)
        self.seconds += time.monotonic() - start

    def promote_if_due(self) -> None:
        if self.seconds >= self._next_promotion and self._leaders.challengers():
            self._promote(sustained=False)
            self._next_promotion = self.seconds + _TUNING_PER_PROMOTION * self.promotion_s

    def abandon_builds(self) -> None:
        for build in self.building:
            build.cancel()
        self.building.clear()

    def finish(self) -> None:
        """Settle the winner, and give it its closing measurement."""
        self._settle()
        champion = self.standing.champion
        measurement = champion and champion.findings.measurement
        if measurement and not measurement.sustained:
            self._observer.doing("measuring the winner")
            self._leaders.restore(sustained=True)
            if self.standing.champion is None:
                self._settle()

    def _settle(self) -> None:
        """Promote until the full tier passes a leader; with a best in hand, only a few times."""
        for attempts in itertools.count(1):
            rejected = self._promote(sustained=True)
            if not rejected or (self.standing.champion and attempts >= _CLOSING_ATTEMPTS):
                return

    def _judge(self, candidate: Candidate, build: Future[Resources]) -> None:
        workload = self.standing.workload
        outcome = self._examiner.quick(candidate, workload, build, self._bar)
        trial = Trial(
            **vars(outcome),
            number=self._folder.trials.records[-1].number + 1 if self._folder.trials.records else 1,
            workload=workload.label,
            kernel=candidate.kernel.name,
            source_hash=candidate.kernel.hash,
            params=candidate.params,
            elapsed_s=self._meter.elapsed_s,
        )
        self._folder.trials.append(trial)
        self.standing.trials.append(trial)
        self._tuner.tell(trial.source_hash, trial.params, trial)
        self._bar = max(self._bar, trial.speedup or 0.0)
        self._observer.trial(trial, self.standing, self._meter.spent)

    def _promote(self, *, sustained: bool) -> bool:
        start = time.monotonic()
        self._observer.doing("putting the leader through the full check")
        rejected = self._leaders.promote(sustained=sustained)
        if rejected:
            self._retire_distrusted()
            self._bar = 0.0  # It may have been set by the rejected trial.
        self.promotion_s = time.monotonic() - start
        return rejected

    def _retire_distrusted(self) -> None:
        for source_hash in self._leaders.distrusted():
            self._tuner.retire(self._kernels[source_hash])

    def _record(self, verdict: Verdict) -> None:
        self._folder.verdicts.append(verdict)
        self._observer.verdict(verdict, self.standing)
        if verdict.decision == "kept":
            self._on_new_best()
