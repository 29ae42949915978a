"""Which of a whole model's workloads are searched at all, and when.

Before its first trial a workload costs the compiling and timing of its libraries, and after its
last a full check. A model has more workloads than a short run can pay that for.
"""

from statistics import fmean

from autoresearch.search.session import Session
from autoresearch.search.study import Study

# Of a request's time: a gain that is opened at once, and one that a default run does not look for.
_PRESSING, _NEGLIGIBLE = 0.01, 0.001
# Until they are measured: the libraries, and the full check. Then the least tuning worth having.
_OPENING_S, _CLOSING_S, _TUNING_S = 8.0, 10.0, 8.0


def closing_seconds(session: Session) -> float:
    """What it will take to settle the winners of all that are open."""
    usual = _usual_closing_s(session)
    return sum(
        study.promotion_s or usual
        for study in session.studies
        if study.is_open and not study.is_settled
    )


def coming_gain(session: Session) -> float:
    """Of those that are next to be opened, whose share the open ones must leave."""
    gains = session.gains
    return sum(gains[study] for study in _waiting(session) if gains[study] >= _PRESSING)


def next_to_open(session: Session) -> Study | None:
    gains, meter = session.gains, session.meter
    waiting = _waiting(session)
    opened = [study for study in session.studies if study.is_open]
    if (best := max(waiting, key=gains.__getitem__, default=None)) is None or not opened:
        return best
    busy = [study for study in opened if not (study.exhausted or study.levelled)]
    if meter.trials_left <= sum(not study.standing.trials for study in busy):
        return None
    if gains[best] < _NEGLIGIBLE and meter.ends_at_plateau:
        return None
    if gains[best] < min(_PRESSING, max(map(gains.__getitem__, busy), default=0)):
        return None
    known = [study.opening_s for study in opened if study.opening_s]
    needed = closing_seconds(session) + _usual_closing_s(session) + _TUNING_S
    needed += fmean(known or [_OPENING_S]) + sum(max(0, _TUNING_S - s.seconds) for s in busy)
    return best if meter.seconds_left > needed else None


def _waiting(session: Session) -> list[Study]:
    return [study for study in session.studies if not (study.is_open or study.unserved)]


def _usual_closing_s(session: Session) -> float:
    known = [study.promotion_s for study in session.studies if study.promotion_s]
    return fmean(known or [_CLOSING_S])
