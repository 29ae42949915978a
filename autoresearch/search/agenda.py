"""Which of a whole model's workloads are searched at all, and when.

Before its first trial a workload costs the compiling and timing of its libraries, and after its
last a full check. A model has more workloads than a short run can pay that for.
"""

from statistics import fmean

from autoresearch.search.session import Session
from autoresearch.search.study import Study

# Of a request's time: a gain that is opened at once, and one that a default run does not look for.
_PRESSING, _NEGLIGIBLE = 0.01, 0.001
# Until they are measured: the libraries, and the full check.
_OPENING_S, _CLOSING_S = 5.0, 8.0
# The least tuning worth having. Most of a pressing gain comes with each kernel's defaults.
_TUNING_S, _PRESSING_TUNING_S = 8.0, 3.0
# Of the proof's time: a phase that has kernels is built with and without them, at two lengths.
_FURTHER_PHASE = 0.5


def closing_seconds(session: Session, *more: Study) -> float:
    """What it will take to settle the winners of all that are open, and to prove more phases."""
    opened = [*_opened(session), *more]
    usual = fmean([study.promotion_s for study in opened if study.promotion_s] or [_CLOSING_S])
    proving = max(0, _phases(session, opened) - 1) * _FURTHER_PHASE * session.meter.proof_s
    return proving + sum(study.promotion_s or usual for study in opened if not study.is_settled)


def coming_gain(session: Session) -> float:
    """Of those that are next to be opened, whose share the open ones must leave."""
    return sum(gain for study, gain in _waiting(session) if _is_pressing(session, study, gain))


def next_to_open(session: Session) -> Study | None:
    opened, meter = _opened(session), session.meter
    busy = [study for study in opened if not (study.exhausted or study.levelled)]
    if opened and meter.trials_left <= sum(not study.standing.trials for study in busy):
        return None
    bar = max(map(session.gains.__getitem__, busy), default=0)
    if meter.ends_at_plateau:
        bar = max(bar, _NEGLIGIBLE)
    opening_s = fmean([study.opening_s for study in opened if study.opening_s] or [_OPENING_S])
    for study, gain in _waiting(session):
        pressing = _is_pressing(session, study, gain)
        tuning_s = _PRESSING_TUNING_S if pressing else _TUNING_S
        needed = opening_s + closing_seconds(session, study)
        needed += sum(max(0, tuning_s - each.seconds) for each in [*busy, study])
        if not opened or ((pressing or gain >= bar) and meter.seconds_left > needed):
            return study
    return None


def _is_pressing(session: Session, study: Study, gain: float) -> bool:
    """The first of a phase never is: its proof would take the others' time."""
    opened = _opened(session)
    return gain >= _PRESSING and _phases(session, [*opened, study]) == _phases(session, opened)


def _opened(session: Session) -> list[Study]:
    return [study for study in session.studies if study.is_open]


def _waiting(session: Session) -> list[tuple[Study, float]]:
    """With their gains, the largest first."""
    left = [pair for pair in session.gains.items() if not (pair[0].is_open or pair[0].unserved)]
    return sorted(left, key=lambda pair: -pair[1])


def _phases(session: Session, studies: list[Study]) -> int:
    workloads, subject = {study.standing.workload for study in studies}, session.plan.subject
    phases = subject.whole.phases if subject and subject.whole else []
    return sum(any(site.workload in workloads for site in phase.sites) for phase in phases)
