"""The two tiers: a quick check of every trial, and the full one that a best kernel must pass."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from statistics import median

from autoresearch.errors import Rejection
from autoresearch.judge.baseline import Baseline, find_baseline
from autoresearch.judge.contender import Contender, new_shift
from autoresearch.judge.lab import Lab
from autoresearch.judge.mailbox import Deal
from autoresearch.judge.peers import race_peers
from autoresearch.judge.process.child import Child
from autoresearch.judge.statistics import median_ratio, speedup
from autoresearch.judge.stored import check_stored
from autoresearch.judge.timing import Race, require_plausible
from autoresearch.judge.values import DISTRIBUTIONS, NORMAL
from autoresearch.kernel import Candidate, Kernel
from autoresearch.model.inventory import StoredInput
from autoresearch.task import Task
from autoresearch.trial import Findings, Measurement, Outcome, Resources, Speedup, Status

# Frameworks never unload compiled code, so the trials' worker is retired before it adds up.
_TRIALS_PER_WORKER = 200
_REPEATS = 3
# Of the samples that a reported figure gets.
_DUEL_SHARE, _RETIME_SHARE = 0.6, 0.2
_ENDURANCE_CALLS, _ENDURANCE_S = 128, 0.1
_LAUNCH_CALLS, _LAUNCH_S = 5, 0.05
_RANGE_HINT = "\nA kernel must serve every size that its `supports(case, params)` does not exclude."


class Examiner:
    """Judges candidates, which must already have passed the static screen."""

    def __init__(
        self, lab: Lab, stored: Mapping[Task, Sequence[StoredInput]] | None = None
    ) -> None:
        self.lab = lab
        self.stored = stored or {}
        """A model's own weights, on which the full tier also checks a workload's kernels."""
        self._baselines: dict[Task, Baseline] = {}
        self._worker: Child | None = None
        self._served = 0

    def baseline(self, workload: Task) -> Baseline:
        known = self._baselines.get(workload)
        if known and known.contender.failed:
            self.lab.crew.retire(known.contender.worker)
        if known is None or not known.contender.worker.alive:
            earlier = known.libraries if known else []
            known = self._baselines[workload] = find_baseline(self.lab, workload, earlier)
        return known

    def quick(
        self, candidate: Candidate, workload: Task, build: Future[Resources], bar: float = 0
    ) -> Outcome:
        """Verify at the run's own size, and time briefly. `bar` is the leader's speedup."""
        resources = Resources()
        try:
            resources = build.result()
            outcome = self._quick(candidate, workload, bar)
        except Rejection as failure:
            self.lab.require_disk()
            outcome = Outcome(failure.status, failure.message)
        return dataclasses.replace(outcome, resources=resources)

    def retime(self, candidate: Candidate, workload: Task) -> float:
        """A leader's speedup from more samples, since the best of many short timings is lucky."""
        baseline = self.baseline(workload)
        with self._in_shared_worker(candidate) as contender:
            race = Race(self.lab, self.lab.standing_deal(workload), [contender, baseline.contender])
            return median_ratio(*race.full(_RETIME_SHARE, audit=False))

    @contextlib.contextmanager
    def full(self, candidate: Candidate, workload: Task) -> Iterator["Examination"]:
        """Verify in a fresh process, which then stays for the timing. Raises `Rejection`."""
        try:
            cases = self.lab.cases(candidate, workload)
            # An interpreted case runs no compiled code; one real compile shows that it builds.
            built = cases if self.lab.device.timed else [workload]
            builds = [self.lab.build(candidate, case) for case in built]
            for case, build in zip(built, builds, strict=True):
                try:
                    build.result()
                except Rejection as failure:
                    for other in builds:  # They might each hang as well.
                        other.cancel()
                    hint = _RANGE_HINT if case != workload else ""
                    message = f"{case.label}: {failure.message}{hint}"
                    raise Rejection(failure.status, message) from None
            worker = self.lab.crew.fresh_worker()
            try:
                contender = Contender(self.lab, worker, candidate)
                yield Examination(self, contender, workload, cases, builds[0].result())
            finally:
                self.lab.discard(worker)
        except Rejection:
            self.lab.require_disk()
            raise

    def check_at_each(self, kernel: Kernel, as_written: Kernel, workloads: Sequence[Task]) -> None:
        """Verify, in one fresh process, a file whose parts have each passed the full tier.

        `as_written` is the same with its helpers inlined, and is called as a user would call it.
        """
        lab, candidate = self.lab, Candidate(kernel, kernel.defaults)
        worker = lab.crew.fresh_worker()
        try:
            served = [each for each in workloads if lab.supported(kernel, each, [kernel.defaults])]
            cases = dict.fromkeys(
                case for each in served for case in lab.cases(candidate, each)[:2]
            )
            built = cases if lab.device.timed else served
            for build in [lab.build(candidate, case) for case in built]:
                build.result()
            watched = Contender(lab, worker, candidate)
            for case in cases:
                watched.check_call(lab.deal(case))
            if lab.device.timed:
                plain = Contender(lab, worker, Candidate(as_written, {}, library=True))
                for workload in workloads:
                    plain.check_call(lab.deal(workload))
        except Rejection:
            lab.require_disk()
            raise
        finally:
            lab.discard(worker)

    def duel(self, challenger: Contender, incumbent: Candidate, deal: Deal) -> Speedup | None:
        """The challenger's speedup over the incumbent; None if the incumbent itself fails."""
        baseline = self.baseline(deal.workload)
        try:
            with self._in_shared_worker(incumbent) as holder:
                race = Race(self.lab, deal, [challenger, holder, baseline.contender])
                return speedup(*race.full(_DUEL_SHARE, audit=False)[:2])
        except Rejection:
            if challenger.failed:
                raise
            return None

    def _quick(self, candidate: Candidate, workload: Task, bar: float) -> Outcome:
        if not self.lab.device.timed:
            deal = self.lab.standing_deal(self.lab.cases(candidate, workload)[0])
            with self._in_shared_worker(candidate) as contender:
                contender.check_call(deal)
            return Outcome(Status.OK)
        baseline = self.baseline(workload)
        deal = self.lab.standing_deal(workload)
        with self._in_shared_worker(candidate) as contender:
            contender.check_call(deal)
            times = Race(self.lab, deal, [contender, baseline.contender]).quick(bar)
            require_plausible(median(times[0]), baseline.floor_beside(median(times[1])))
        return Outcome(
            Status.OK,
            time_us=median(times[0]) * 1e6,
            speedup=median_ratio(*times),
            samples=len(times[0]),
            peak_bytes=contender.peak_bytes,
            bit_identical=contender.bit_identical,
        )

    @contextlib.contextmanager
    def _in_shared_worker(self, candidate: Candidate) -> Iterator[Contender]:
        if self._worker is None:
            self._worker, self._served = self.lab.crew.fresh_worker(), 0
        self._served += 1
        worker, keep = self._worker, False
        try:
            contender = Contender(self.lab, worker, candidate)
            yield contender
            contender.unload()
            keep = self._served < _TRIALS_PER_WORKER
        finally:
            if not keep:
                self._worker = None
                self.lab.discard(worker)


class Examination:
    """A candidate that has passed the full check in a process of its own."""

    def __init__(
        self,
        examiner: Examiner,
        contender: Contender,
        workload: Task,
        cases: list[Task],
        resources: Resources,
    ) -> None:
        self._examiner, self._lab = examiner, examiner.lab
        self._contender = contender
        self._workload = workload
        distributions = DISTRIBUTIONS + workload.own_distributions
        self._check_thoroughly(cases[0], distributions)
        peak_bytes, library_calls = contender.peak_bytes, contender.library_calls
        own = examiner.stored.get(workload, ())
        stored = check_stored(self._lab, contender, workload, cases[0], own)
        try:
            self._check_other_sizes(cases[1:], distributions)
        except Rejection as failure:
            raise Rejection(failure.status, failure.message + _RANGE_HINT) from None
        cheapest = min(cases, key=lambda case: case.flops)
        contender.check_many_calls(self._lab.deal(cheapest), _ENDURANCE_CALLS, _ENDURANCE_S)
        deal = self._lab.deal(cases[0])
        contender.check_many_calls(deal, 1, 0)
        contender.check_call(deal, new_shift(), "after many calls")
        timed = self._lab.device.timed
        self.findings = Findings(
            [case.label for case in cases],
            peak_bytes if timed else None,
            contender.bit_identical if timed else None,
            resources,
            stored=stored,
            library_calls=library_calls,
        )

    def against(self, incumbent: Candidate) -> Speedup | None:
        self._examiner.baseline(self._workload)  # Finding it would replace the deal.
        return self._examiner.duel(self._contender, incumbent, self._lab.deal(self._workload))

    def measured(self, *, sustained: bool) -> Findings:
        """The findings with figures from fresh samples, where there is a device to time.

        A `sustained` measurement is a closing one, and also times the other libraries.
        """
        if not self._lab.device.timed:
            return self.findings
        baseline = self._examiner.baseline(self._workload)
        pair = [self._contender, baseline.contender]
        deal = self._lab.deal(self._workload)
        race = Race(self._lab, deal, pair)
        times = race.full()
        seconds = median(times[0])
        require_plausible(seconds, baseline.floor_beside(median(times[1])))
        under_load = race.sustained(times) if sustained else None
        launches = [
            contender.check_many_calls(deal, _LAUNCH_CALLS, _LAUNCH_S) * 1e6 for contender in pair
        ]
        own_share = self._contender.own_share(deal) if self.findings.library_calls else None
        self._check_timed_batch()
        peers, copy = (
            race_peers(self._lab, self._lab.deal(self._workload), pair[0], baseline)
            if sustained
            else ([], None)
        )
        separate = self._lab.backend.asynchronous
        measurement = Measurement(
            time_us=seconds * 1e6,
            baseline=baseline.name,
            baseline_us=median(times[1]) * 1e6,
            speedup=speedup(*times),
            samples=len(times[0]),
            roofline_share=baseline.floor_s / seconds,
            baseline_roofline_share=baseline.floor_s / median(times[1]),
            launch_us=launches[0] if separate else None,
            baseline_launch_us=launches[1] if separate else None,
            sustained=under_load,
            peers=peers,
            copy=copy,
            own_share=own_share,
        )
        return dataclasses.replace(self.findings, measurement=measurement)

    def _check_timed_batch(self) -> None:
        """Skipped work may not show in a mean of normal values, but does on the task's own."""
        contender = self._contender
        for distribution in self._workload.own_distributions:
            deal = self._lab.deal(self._workload, distribution)
            contender.sample(deal, [0] * contender.calls)
            contender.check_sample(deal, secrets.randbelow(contender.calls), 0)

    def _check_other_sizes(self, cases: list[Task], distributions: tuple[str, ...]) -> None:
        for case in cases[:1]:
            self._check_thoroughly(case, distributions)
        # Values and tiling interact, so the longest rows or sums also get every distribution.
        longest = max(cases, key=lambda case: case.longest_sum, default=None)
        for case in cases[1:]:
            some = (NORMAL, secrets.choice(DISTRIBUTIONS[1:]), *case.own_distributions)
            for distribution in distributions if case is longest else some:
                self._contender.check_call(self._lab.deal(case, distribution))

    def _check_thoroughly(self, case: Task, distributions: tuple[str, ...]) -> None:
        deal = self._lab.deal(case)
        self._contender.check_call(deal)
        for _ in range(_REPEATS if self._lab.device.timed else 0):
            self._contender.check_call(deal, occasion="on a repeat of the same call")
        for operand in case.array_inputs:
            deal = self._lab.nudge(deal, operand.name)
            occasion = f"after one element of `{operand.name}` changed since the call before"
            self._contender.check_call(deal, occasion=occasion)
        for distribution in distributions[1:]:
            self._contender.check_call(self._lab.deal(case, distribution))
