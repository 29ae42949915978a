"""The run: one scheduler hands the budget to the workloads' studies. It knows no device."""

import time

from autoresearch.errors import Rejection, UsageError
from autoresearch.search import agenda
from autoresearch.search.budget import Meter
from autoresearch.search.progress import Observer
from autoresearch.search.session import Plan, Publish, Result, Session, State
from autoresearch.search.study import Study
from autoresearch.store.folder import RunFolder

# Changing workload costs a new reference, so each keeps the device for a while.
_SLICE_S, _SHORTEST_SLICE_S = 5.0, 0.01
_PLATEAU = "tuning has reached a plateau (give budget.minutes to go on past it)"


class Author:
    """What brings new kernels to a search. This one brings none, so the tuner works alone."""

    writing = False
    """Whether more kernels may come."""
    ending: str | None = None
    """Why none will, if that ends the search once those in hand have had their tuning."""

    def admit(self, session: Session) -> None:
        """The device is known, and nothing has been written yet."""

    def begin(self) -> None:
        """The studies exist. The libraries have not been timed yet."""

    def attend(self) -> None:
        """Hand the studies what has come, and ask for more. Called between trials."""

    def wait(self) -> None:
        """The device is idle: return when something has come, or within a second."""

    def close(self) -> None: ...


class Search:
    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        observer: Observer,
        publish: Publish,
        author: Author | None = None,
    ) -> None:
        self._session = Session(plan, folder, observer, publish)
        self._author = author or Author()
        self._meter: Meter

    @property
    def seconds_for_proof(self) -> float:
        return self._meter.seconds_for_proof

    @property
    def _studies(self) -> list[Study]:
        return [study for study in self._session.studies if study.is_open]

    def run(self) -> Result:
        session, author = self._session, self._author
        plan, folder = session.plan, session.folder
        self._meter = plan.meter(folder, with_model=author.writing)
        with session.opened(self._meter):
            try:
                self._open()
                self._tune_and_finish()
            finally:
                author.close()
        return session.publish(State.FINISHED)

    def _open(self) -> None:
        session = self._session
        self._author.admit(session)
        session.begin(rewriting=self._author.writing)
        if session.plan.whole:
            self._open_first()
        if self._ended() is None:
            self._author.begin()
            self._propose_ahead(self._studies[0], spare=True)
        for study in self._studies:
            session.measure_baseline(study)
            study.restore()

    def _propose_ahead(self, study: Study, *, spare: bool) -> None:
        """These compile while the libraries are timed."""
        study.propose(self._meter.trials_left / len(self._session.studies), spare=spare)

    def _open_first(self) -> None:
        """Those that an earlier process worked on, or else the one with most to gain."""
        session = self._session
        asked = {request.workload for request in session.folder.requests}
        for study in session.studies:
            standing = study.standing
            if standing.trials or study.population.rewrites or standing.workload.label in asked:
                session.open(study)
        while not self._studies:
            if (first := agenda.next_to_open(session)) is None:
                raise UsageError(f"no kernel serves this model: {session.studies[0].unserved}")
            session.open(first)

    def _open_next(self) -> bool:
        """For a whole model. Returns whether there was one that is worth its cost."""
        session, start = self._session, time.monotonic()
        if not session.plan.whole or (study := agenda.next_to_open(session)) is None:
            return False
        if not session.open(study):
            session.observer.note(f"no kernel serves {study.standing.workload.label}")
            return True
        self._propose_ahead(study, spare=False)
        try:
            session.measure_baseline(study)
        except (UsageError, Rejection) as error:  # The other workloads may be sound.
            study.abandon_builds()
            study.is_open, study.unserved = False, str(error)
            session.warn(f"left out: {study.standing.workload.label}: {error}")
        study.opening_s = time.monotonic() - start
        return True

    def _tune_and_finish(self) -> None:
        try:
            self._tune()
            self._author.close()
            for study in self._studies:
                if not study.is_settled:
                    study.finish(sustained=not self._session.plan.whole)
            self._session.deliver()
            self._session.warn_of_rivals()
        except KeyboardInterrupt:
            self._author.close()
            self._session.publish(State.STOPPED)
            raise

    def _tune(self) -> None:
        author = self._author
        while self._ended() is None:
            author.attend()
            self._session.deliver(if_due=True)
            self._session.report_if_due()
            active = [study for study in self._studies if not study.exhausted]
            if all(study.standing.trials for study in active) and self._open_next():
                continue
            if active:
                self._give_slice(*self._next(active))
            elif author.writing:
                if not any(study.promote_if_due(idle=True) for study in self._studies):
                    author.wait()
            else:
                break
        observer = self._session.observer
        levelled = [study for study in self._studies if study.plateau]
        for study in levelled:
            observer.note(f"{study.standing.workload.label}: {study.plateau}")
        idle = _PLATEAU if levelled else "nothing is left to try"
        observer.note(f"{self._ended() or author.ending or idle}: settling the winner")
        for study in self._studies:
            study.abandon_builds()

    def _next(self, active: list[Study]) -> tuple[Study, float]:
        """The study that is furthest behind its share of the budget, and that share."""
        plan, weights = self._session.plan, self._session.weights
        if plan.subject:  # A given budget outlasts the plateaus, but goes elsewhere first.
            active = [study for study in active if not study.levelled] or active

        def had(study: Study) -> tuple[float, float]:
            """Trials are shared if they are what is limited; else time, once each has one."""
            trials, weight = len(study.standing.trials), weights[study]
            return trials / weight if plan.budget.trials else min(trials, 1), study.seconds / weight

        study = min(active, key=had)
        claims = sum(weights[each] for each in active) + agenda.coming_gain(self._session)
        return study, weights[study] / claims

    def _give_slice(self, study: Study, share: float) -> None:
        seconds = min(_SLICE_S, max(_SHORTEST_SLICE_S, self._meter.seconds_left * share))
        until, left = study.seconds + seconds, self._meter.trials_left
        owed = sum(not (s is study or s.standing.trials or s.exhausted) for s in self._studies)
        last = len(study.standing.trials) + max(1, min(left * share, left - owed))
        while study.seconds < until and self._ended() is None:
            self._author.attend()
            study.propose(last - len(study.standing.trials), spare=self._author.ending is None)
            if not study.building:
                if study.exhausted and self._session.plan.whole and not self._session.rewriting:
                    study.finish(sustained=False)  # Then its cost is known, and need not be kept.
                return
            study.step(patience_s=1.0)
            # A whole model's workloads can afford only their closing checks.
            if not self._session.plan.whole and self._ended() is None:
                study.confirm_earlier_best()
            if self._meter.seconds_left > 3 * self._closing_s():
                study.promote_if_due()

    def _closing_s(self) -> float:
        if self._session.plan.whole:
            return agenda.closing_seconds(self._session)
        return sum(2 * study.promotion_s for study in self._studies)

    def _ended(self) -> str | None:
        if self._meter.trials_left <= 0:
            return "budget.trials is reached"
        # However short the budget, a workload that has no trial yet gets one.
        begun = all(study.standing.trials or study.exhausted for study in self._studies)
        if self._meter.seconds_left <= self._closing_s() and begun:
            return "budget.minutes is reached"
        return None
