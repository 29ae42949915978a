"""How a run's workloads share its budget: equally, or for a model by Amdahl's law."""

import collections
from collections.abc import Sequence

from autoresearch.model.demand import Demand, Subject
from autoresearch.search.progress import Standing
from autoresearch.task import Task

# The roofline is only a measurement, so even a kernel that reaches it may have this much to gain.
_LEAST_GAIN = 0.02
_LEAST_US = 1e-3


def weights(standings: Sequence[Standing], subject: Subject | None) -> dict[Task, float]:
    """For a model, the part of its step's time that each workload might still save.

    Steps of different numbers of tokens count alike, however long each takes.
    """
    if subject is None:
        return {standing.workload: 1.0 for standing in standings}
    timed = subject.whole or all(standing.baseline for standing in standings)
    steps: dict[int, float] = collections.defaultdict(lambda: subject.rest_us)
    gains = {}
    for standing in standings:
        demand = subject.demands[standing.workload]
        cost, floor = _times(standing, demand) if timed else (standing.workload.bytes, 0)
        steps[demand.tokens] += demand.calls * cost
        gains[standing.workload] = demand.calls * max(cost - floor, _LEAST_GAIN * cost)
    return {each: gain / steps[subject.demands[each].tokens] for each, gain in gains.items()}


def _times(standing: Standing, demand: Demand) -> tuple[float, float]:
    """Of the fastest that is known, the baseline included, and at the roofline."""
    if (baseline := standing.baseline) is None:
        floor_s = standing.ceilings.floor_seconds(standing.workload) if standing.ceilings else 0
        return demand.surveyed_us or _LEAST_US, floor_s * 1e6
    speedup = max([1.0, *(member.speedup for member in standing.population.fastest()[:1])])
    return baseline.time_us / speedup, baseline.floor_s * 1e6
