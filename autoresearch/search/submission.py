"""One kernel from outside the run: tuned like a model's rewrite, and always fully judged."""

import dataclasses
from dataclasses import dataclass

from autoresearch.errors import UsageError
from autoresearch.rewrite import Proposal, Rewrite
from autoresearch.search.population import Member
from autoresearch.search.session import Session, State
from autoresearch.search.study import Study


@dataclass(frozen=True)
class Receipt:
    rewrite: Rewrite
    member: Member | None
    """Its own, or that of the kernel that it duplicates."""
    study: Study


def submit_kernel(session: Session, place: int, proposal: Proposal, source: str | None) -> Receipt:
    """To the workload at `place` in the run's list."""
    meter = session.plan.meter(session.folder, with_model=True)
    with session.opened(meter):
        session.begin(rewriting=True)
        study = session.studies[place]
        if not session.open(study):
            raise UsageError(study.unserved)
        if source is not None and (parent := study.population.nearest(source)):
            proposal = dataclasses.replace(proposal, parent=parent.source_hash)
        rewrite, member = study.adopt(proposal, source)
        # A duplicate still has work to do if its twin's was cut short.
        unjudged = member and (member in study.ladder.climbing or _unverified(member))
        if member is None or not unjudged:
            return Receipt(rewrite, member, study)
        for each in session.studies:
            each.reinstate()
        study.propose(max(1, meter.trials_left), spare=False)
        for each in session.studies:  # The summary and the report are written anew for all.
            if each.is_open:
                session.measure_baseline(each)
        while study.building:
            study.step(patience_s=1.0)
            if meter.seconds_left <= 0 or meter.trials_left <= 0:
                if member.tried or member not in study.ladder.climbing:
                    break
                study.ladder.climbing[:] = [member]
            study.propose(max(1, meter.trials_left), spare=False)
        study.abandon_builds()
        if _unverified(member):
            study.examine(member)
        study.finish()
        session.deliver()
        session.warn_of_rivals()
    session.publish(State.FINISHED)
    return Receipt(rewrite, member, study)


def _unverified(member: Member) -> bool:
    return member.works and not member.verified
