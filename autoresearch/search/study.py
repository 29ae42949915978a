"""One workload's search: propose, compile, verify, time, record, and now and then promote."""

import collections
import concurrent.futures
import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from autoresearch.errors import Rejection
from autoresearch.judge.examiner import Examiner
from autoresearch.judge.screen import screen
from autoresearch.kernel import Candidate, Kernel
from autoresearch.rewrite import Flaw, Proposal, Rewrite
from autoresearch.search.budget import Meter
from autoresearch.search.intake import vet
from autoresearch.search.ladder import CLOSE, KEPT_TUNABLE, Ladder
from autoresearch.search.leaders import Leaders
from autoresearch.search.plateau import plateau
from autoresearch.search.population import Member, Population
from autoresearch.search.progress import Observer, Standing
from autoresearch.search.tuner import QUEUED, Tuner, configurations
from autoresearch.settings import SearchSettings
from autoresearch.store.folder import RunFolder
from autoresearch.store.recalled import Recalled
from autoresearch.task import Task
from autoresearch.trial import Resources, Status, Trial, Verdict

# Tuning goes on this many times as long as the last promotion took, before the next one.
_TUNING_PER_PROMOTION = 6
_FIRST_PROMOTION_S = 10.0
# A search that ends at its plateau is usually over by then, and needs only its closing check.
_FIRST_PROMOTION_IF_BRIEF_S = 40.0
_CLOSING_ATTEMPTS = 3
# The full check of a slower kernel takes long, and a model's first reply usually makes it moot.
_WORTH_KEEPING_EARLY = 0.1
# A resume looks this far back for rewrites whose tuning was cut short.
_RESUMED_REWRITES = 16


class Study:
    def __init__(
        self,
        workload: Task,
        starts: Sequence[Kernel],
        recalled: Sequence[tuple[Recalled, Kernel]],
        examiner: Examiner,
        folder: RunFolder,
        meter: Meter,
        observer: Observer,
        on_new_best: Callable[[], None],
        on_failure: Callable[[Trial, Status, str], None],
    ) -> None:
        self._recalled = [each for each, _ in recalled]
        # A model's first request builds on the first of these.
        starts = [*(k for each, k in recalled if each.leads), *starts, *(k for _, k in recalled)]
        starts = list({kernel.hash: kernel for kernel in starts}.values())
        trials = [trial for trial in folder.trials.records if trial.workload == workload.label]
        self.population = Population(folder, workload.label, starts)
        self.standing = Standing(workload, self.population, trials=trials)
        self.examiner, self._lab = examiner, examiner.lab
        self.seconds = 0.0
        """Spent on this workload's trials by this process."""
        self.promotion_s = 0.0
        """What it took to judge the best so far, and so may take to judge the winner."""
        self.is_open = False
        """Whether it takes part in the search. Of a whole model's, only some may."""
        self.is_settled = False
        self.opening_s = 0.0
        self.unserved: str | None = None
        """Why it cannot be opened, if it cannot."""
        self.exhausted = False
        self.plateau: str | None = None
        """Why its tuning has ended early, if it has."""
        self.building: dict[Future[Resources], Candidate] = {}
        self.ladder: Ladder
        self.settled: collections.deque[Rewrite] = collections.deque()
        """Rewrites whose fate is known, for their author to take."""
        self._starts = starts
        self._folder = folder
        self._meter = meter
        self._observer = observer
        self._on_new_best, self._on_failure = on_new_best, on_failure
        self._earlier_best: Trial | None = None
        self._leaders = Leaders(examiner, self.standing, folder, meter, self._record)
        brief = meter.ends_at_plateau
        self._next_promotion = _FIRST_PROMOTION_IF_BRIEF_S if brief else _FIRST_PROMOTION_S
        self._may_promote = True
        self._final = False
        self._bar = max((member.speedup for member in self.population.fastest()), default=0.0)

    @property
    def levelled(self) -> str | None:
        """Why more tuning promises nothing, if it does not."""
        if self._tuner.has_met_all and not self.ladder.climbing:
            return plateau(self.standing, self._settings.random_trials)
        return None

    def prepare(self, settings: SearchSettings, seed: int, *, rewriting: bool) -> list[str]:
        """Learn what each kernel serves, and what was tried. Returns why some cannot take part."""
        population = self.population
        self._settings, self._seed, self._rewriting = settings, seed, rewriting
        self._tuner = Tuner(settings, None if self._lab.device.timed else settings.untimed_trials)
        self.ladder = Ladder(self._tuner, population, settings)
        excuses = [excuse for kernel in self._starts if (excuse := self._enter(kernel))]
        recent = [r.source_hash for r in population.rewrites[-_RESUMED_REWRITES:] if not r.flaw]
        members = [population.members[key] for key in recent if key]
        unfinished = [member for member in members if member.tried < self.ladder.owed(member)]
        for member in dict.fromkeys([*unfinished, *population.fastest()[:KEPT_TUNABLE]]):
            if member.rewrite:
                self._enter(self._folder.kernel(member.name, member.source_hash))
        for trial in self.standing.trials:
            self._tuner.tell(trial.source_hash, trial.params, trial)
        self._retire_distrusted()
        climbers = [*(population.starts if rewriting else []), *unfinished]
        self.ladder.climbing += [m for m in climbers if self._tuner.is_open(m.source_hash)]
        return excuses

    def restore(self) -> None:
        self._observer.doing("judging the best so far again")
        self._leaders.restore()

    def reinstate(self) -> None:
        """For a short visit: the best so far is not judged again, and a new best is final."""
        self._leaders.reinstate()
        self._final = True

    def adopt(self, proposal: Proposal, source: str | None) -> tuple[Rewrite, Member | None]:
        """Record a proposal, and start tuning it if it is a new kernel.

        Also returns its member, or the one that it duplicates.
        """
        earlier, population = self._folder.rewrites.records, self.population
        number = earlier[-1].number + 1 if earlier else 1
        vetted = vet(proposal, source, f"rewrite {number}", self._lab.backend, population)
        parent = population.members.get(proposal.parent or "")
        if vetted.kernel and (excuse := self._enter(vetted.kernel, parent)):
            vetted = vetted.flawed(Flaw.REFUSED, excuse)
        if vetted.source is not None:
            self._folder.keep_source(vetted.source)
        rewrite = Rewrite(
            **vars(vetted.proposal),
            number=number,
            workload=self.standing.workload.label,
            source_hash=None if vetted.source is None else Kernel.hash_of(vetted.source),
            fingerprint=vetted.fingerprint,
            elapsed_s=self._meter.elapsed_s,
        )
        self._folder.rewrites.append(rewrite)
        population.add(rewrite)
        if vetted.kernel:
            self.ladder.climbing.append(population.members[vetted.kernel.hash])
            self.exhausted = False
        else:
            self._announce(rewrite)
        return rewrite, vetted.twin or population.members.get(rewrite.source_hash or "")

    def propose(self, most: float, *, spare: bool) -> None:
        """Keep the compile pool busy, with no more than `most` candidates waiting.

        With `spare`, a run of rewrites also tunes its leaders beyond their due.
        """
        for member in self.ladder.finished(self._in_flight()):
            self._conclude(member)
        if self._meter.ends_at_plateau:
            self.plateau = self.levelled or self.plateau
        if self.plateau:
            self.abandon_builds()
            self.exhausted = True
            return
        while len(self.building) < min(most, self._lab.crew.compilers + QUEUED):
            recalled = (self._tuner.ask_for(r.source_hash, r.params) for r in self._recalled)
            candidate = next(filter(None, recalled), None) or self.ladder.ask(self._in_flight())
            if candidate is None and not self._rewriting:
                climbing = {member.source_hash for member in self.ladder.climbing}
                candidate = self._tuner.ask(set(self._tuner.kernels) - climbing)
            elif candidate is None and spare:
                candidate = self.ladder.ask_spare()
            if candidate is None:
                self.exhausted = not self.building and not self.ladder.climbing
                return
            self.building[self._lab.build(candidate, self.standing.workload)] = candidate

    def step(self, patience_s: float) -> None:
        """Judge the oldest candidate that has been built, if one is ready in time."""
        start = time.monotonic()
        self._observer.doing("tuning")
        # However short the budget, a repeat search must not end below its earlier best.
        leading = [build for build, each in self.building.items() if self._leads(each)]
        builds = leading or list(self.building)
        concurrent.futures.wait(builds, patience_s, concurrent.futures.FIRST_COMPLETED)
        if build := next((build for build in builds if build.done()), None):
            self._judge(self.building.pop(build), build)
        self.seconds += time.monotonic() - start

    def confirm_earlier_best(self) -> None:
        """As soon as it has had its trial. From then on, only a duel can unseat it."""
        if trial := self._earlier_best:
            self._earlier_best = None
            with self._promoting():
                self._leaders.confirm(trial)

    def promote_if_due(self, *, idle: bool = False) -> bool:
        """Returns whether it did. A kernel that is still climbing may make it needless."""
        due = idle or (self.seconds >= self._next_promotion and not self.ladder.climbing)
        if not (due and self._may_promote):
            return False
        least = _WORTH_KEEPING_EARLY if self._rewriting and self._lab.device.timed else 0
        leading = self._leaders.challengers()[:1]
        self._may_promote = any((trial.speedup or 0) >= least for trial in leading)
        if self._may_promote:
            start = time.monotonic()
            with self._promoting():
                self._leaders.promote()
            self._next_promotion = self.seconds + _TUNING_PER_PROMOTION * (time.monotonic() - start)
        return self._may_promote

    def examine(self, member: Member) -> None:
        """Put a kernel's best trials through the full tier, however slow they are."""
        with self._promoting():
            self._leaders.try_kernel(member.source_hash, sustained=self._final)

    def abandon_builds(self) -> None:
        for build in self.building:
            build.cancel()
        self.building.clear()

    def finish(self, *, sustained: bool = True) -> None:
        """Settle the winner, and if `sustained`, give it its closing measurement."""
        self._settle(sustained=sustained)
        self.is_settled = True
        champion = self.standing.champion
        measurement = champion and champion.findings.measurement
        if sustained and measurement and not measurement.sustained:
            self._observer.doing("measuring the winner")
            self._leaders.restore(sustained=True)
            if self.standing.champion is None:
                self._settle(sustained=True)

    def _enter(self, kernel: Kernel, parent: Member | None = None) -> str | None:
        """Give a kernel to the tuner. Returns why not, if it cannot take part."""
        workload = self.standing.workload
        inherited = parent.best.params if parent and parent.best else None
        choices = configurations(kernel, self._seed, inherited)
        recalled = [each.params for each in self._recalled if each.source_hash == kernel.hash]
        choices += [params for params in recalled if params not in choices]  # Of a sampled space.
        try:
            screen(kernel, self._lab.backend)  # A folder may have come from elsewhere.
            supported = self._lab.supported(kernel, workload, choices)
        except Rejection as failure:
            return f"{kernel.name} does not load: {failure}"
        self._tuner.add(kernel, supported)
        return None if supported else kernel.excuse(workload)

    def _leads(self, candidate: Candidate) -> bool:
        setting = candidate.kernel.hash, candidate.params
        return any(r.leads and (r.source_hash, r.params) == setting for r in self._recalled)

    def _in_flight(self) -> collections.Counter[str]:
        return collections.Counter(candidate.kernel.hash for candidate in self.building.values())

    def _conclude(self, member: Member) -> None:
        """One that is close will be a parent, so its faults at other sizes must show now."""
        if member.rewrite and not member.verified and self.population.share(member) >= CLOSE:
            self.examine(member)
        self.ladder.step_off(member)
        if member.rewrite:
            self._announce(member.rewrite)

    def _announce(self, rewrite: Rewrite) -> None:
        self.settled.append(rewrite)
        self._observer.rewrite(rewrite, self.standing)

    def _settle(self, *, sustained: bool) -> None:
        """Promote until the full tier passes a leader; with a best in hand, only a few times."""
        for attempts in itertools.count(1):
            with self._promoting():
                rejected = self._leaders.promote(sustained=sustained)
            if not rejected or (self.standing.champion and attempts >= _CLOSING_ATTEMPTS):
                return

    def _judge(self, candidate: Candidate, build: Future[Resources]) -> None:
        workload = self.standing.workload
        outcome = self.examiner.quick(candidate, workload, build, self._bar)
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
        self.population.tell(trial)
        self._tuner.tell(trial.source_hash, trial.params, trial)
        self._bar = max(self._bar, trial.speedup or 0.0)
        self._may_promote |= self._leaders.challenges(trial)
        self._observer.trial(trial, self.standing, self._meter.spent)
        if trial.status is not Status.OK:
            self._on_failure(trial, trial.status, trial.message)
        elif self._leads(candidate):
            self._earlier_best = trial

    @contextlib.contextmanager
    def _promoting(self) -> Iterator[None]:
        start, champion = time.monotonic(), self.standing.champion
        self._observer.doing("putting a leader through the full check")
        yield
        self._retire_distrusted()
        if self.standing.champion is not champion:
            self.promotion_s = time.monotonic() - start

    def _retire_distrusted(self) -> None:
        for source_hash in self._leaders.distrusted():
            self._tuner.retire(source_hash)

    def _record(self, trial: Trial, verdict: Verdict) -> None:
        self._folder.verdicts.append(verdict)
        self.population.rule(trial, verdict)
        self._observer.verdict(verdict, self.standing)
        if verdict.decision == "kept":
            self._on_new_best()
        elif verdict.decision == "rejected":
            self._bar, self._may_promote = 0.0, True  # The bar may have been this trial's.
            self._on_failure(trial, verdict.status, verdict.message)
