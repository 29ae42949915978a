"""When tuning has nothing more to gain. It follows from the trials, so a resume agrees."""

import collections

from autoresearch.search.progress import Standing
from autoresearch.trial import Status, Trial

_NOISE = 1.01
_PATIENCE, _PATIENCE_AT_THE_ROOFLINE = 40, 12
_AT_THE_ROOFLINE = 0.92
_LEAST_UNCOUNTED = 6
"""A kernel's first trials are chosen knowing little of it, so their failing says nothing."""


def plateau(standing: Standing, blind_trials: int) -> str | None:
    """Why to stop, if so."""
    uncounted = max(blind_trials, _LEAST_UNCOUNTED)
    tried: collections.Counter[str] = collections.Counter()
    leader: Trial | None = None
    bar, fruitless = 0.0, 0
    for trial in standing.trials:
        tried[trial.source_hash] += 1
        works = standing.population.members[trial.source_hash].works
        speedup = (trial.speedup or 0.0) if works else 0.0
        if speedup > bar * _NOISE:
            leader, bar, fruitless = trial, speedup, 0
        elif tried[trial.source_hash] > uncounted and trial.status is not Status.UNFIT:
            fruitless += 1
    if leader is None:
        return None
    reason = f"{fruitless} trials have brought no gain"
    if fruitless >= _PATIENCE_AT_THE_ROOFLINE and _at_the_roofline(leader, standing):
        return f"the leader is at the roofline, and {reason}"
    return reason if fruitless >= _PATIENCE else None


def _at_the_roofline(leader: Trial, standing: Standing) -> bool:
    """Only that of memory: the arithmetic one is a library's rate, which a kernel may pass."""
    if not (standing.ceilings and leader.time_us and leader.speedup):
        return False
    floor_us = standing.workload.bytes / standing.ceilings.bytes_per_s * 1e6
    return leader.speedup >= 1 and floor_us >= _AT_THE_ROOFLINE * leader.time_us
