"""Times contenders in turn. Every timed call gets new values, cold caches and poisoned outputs."""

import math
import random
import time
from collections.abc import Sequence
from statistics import median

from autoresearch.backend import Device
from autoresearch.errors import Rejection
from autoresearch.judge.bench import LONGEST_SAMPLE_S
from autoresearch.judge.contender import Contender, new_shift
from autoresearch.judge.lab import Lab
from autoresearch.judge.mailbox import Deal
from autoresearch.judge.statistics import FEWEST_PAIRS, median_ratio
from autoresearch.task import Task
from autoresearch.trial import Status, Sustained

OVER_CEILING = 1.3
"""A good kernel can pass a measured ceiling by a little. By this much, the timing is wrong."""

_BATCH_S = 0.003
_MOST_CALLS = 64
_BATCH_SHARE_OF_MEMORY = 1 / 32
_FULL_S, _FULL_ROUNDS = 1.5, 150
# Long samples are also slow to stage, so a full timing may last this many times one's length.
_FULL_S_PER_SAMPLE_S = 400
_QUICK_S = 0.5
# After this many rounds, a trial ends unless it has this share of the leader's speed.
_QUICK_CUTS = {1: 0.4, 3: 0.85, 6: 0.95, 10: math.inf}
_RANDOM_AUDITS = 4
_SUSTAINED_S, _SUSTAINED_BLOCKS = 0.5, 2
# How far the two clocks may honestly differ: waking a process takes longer on some cores.
_CLOCK_SLACK_S, _SUSTAINED_SLACK_S, _CLOCK_SLACK_SHARE = 0.5e-3, 10e-3, 0.02

_RANDOM = random.SystemRandom()

Times = list[list[float]]
"""Seconds a call: for each contender, for each round."""


def batch_calls(workload: Task, floor_s: float, device: Device) -> int:
    """The most calls in a timed batch, given the time of one at the roofline."""
    by_memory = int(device.memory_bytes * _BATCH_SHARE_OF_MEMORY) // workload.bytes
    return max(1, min(_MOST_CALLS, math.ceil(_BATCH_S / floor_s), by_memory))


class Race:
    """The first contender is the one on trial. The last is a baseline, whose clock is trusted."""

    def __init__(self, lab: Lab, deal: Deal, contenders: Sequence[Contender]) -> None:
        self._deal = deal
        self._contenders = contenders
        self._subject = contenders[0]
        workload = deal.workload
        memory = int(lab.device.memory_bytes * _BATCH_SHARE_OF_MEMORY)
        floor_s = lab.ceilings(workload.ceiling_dtype).floor_seconds(workload)
        most = batch_calls(workload, floor_s, lab.device)
        # A batch has a fixed cost, so all get the same length: that of the slowest.
        waiting = list(contenders)
        while waiting:
            for contender in waiting:
                contender.arm(deal, most, 2 * memory)
                most = contender.calls
            waiting = [contender for contender in contenders if contender.calls > most]
        self._calls = most
        for contender in contenders:
            contender.sample(deal, [0] * most)  # The first replay also uploads.
        self._repeats = self._repeats_for(lab.backend.sample_seconds, 2 * memory)
        self._full_s = max(_FULL_S, _FULL_S_PER_SAMPLE_S * lab.backend.sample_seconds)
        self._samples: list[list[tuple[float, float]]] = []

    def quick(self, bar: float) -> Times:
        """A short timing, cut shorter for a kernel whose speedup is clearly under `bar`.

        One slot holds the dealt values unshifted, for which the judge has the reference ready.
        """
        self._samples = [[] for _ in self._contenders]
        slot = _RANDOM.randrange(self._calls)
        deadline = time.monotonic() + _QUICK_S
        for rounds in range(1, max(_QUICK_CUTS) + 1):
            shifts = [0 if place == slot else new_shift() for place in range(self._calls)]
            self._round(shifts)
            times = self._times()
            lost = median_ratio(times[0], times[-1]) < _QUICK_CUTS.get(rounds, 0) * bar
            if lost or time.monotonic() > deadline:
                break
        self._subject.check_sample(self._deal, slot, 0)
        return times

    def full(self, share: float = 1.0, *, audit: bool = True) -> Times:
        """Enough fresh rounds for an interval. The worker cannot know which will be checked."""
        self._samples = [[] for _ in self._contenders]
        whole, *spot = _RANDOM.sample(range(FEWEST_PAIRS), 1 + _RANDOM_AUDITS)
        spent, fastest_audited = 0.0, math.inf
        for number in range(max(FEWEST_PAIRS, int(_FULL_ROUNDS * share))):
            if number >= FEWEST_PAIRS and spent > self._full_s * share:
                break
            shifts = [new_shift() for _ in range(self._calls)]
            start = time.monotonic()
            seconds = self._round(shifts)
            spent += time.monotonic() - start
            # A sample that skipped work would be a fast one, so records are always checked.
            if audit and (number in (whole, *spot) or seconds < 0.9 * fastest_audited):
                slots = range(len(shifts))
                for slot in slots if number == whole else [_RANDOM.choice(slots)]:
                    self._subject.check_sample(self._deal, slot, shifts[slot])
                fastest_audited = min(fastest_audited, seconds)
        return self._times()

    def sustained(self, times: Times) -> Sustained:
        """The first and last contenders under unbroken load, by the parent's clock alone."""
        blocks: dict[int, list[float]] = {0: [], -1: []}
        clocks = []
        for block in range(_SUSTAINED_BLOCKS):
            for place in (0, -1) if block % 2 else (-1, 0):
                contender = self._contenders[place]
                repeats = math.ceil(_SUSTAINED_S / (median(times[place]) * self._calls))
                shifts = [new_shift() for _ in range(self._calls)]
                reported, wall = contender.sample(self._deal, shifts, repeats, sustained=True)
                blocks[place].append(wall / (repeats * self._calls))
                if place == 0:
                    clocks.append((reported, wall))
                    contender.check_sample(self._deal, self._calls - 1, shifts[-1])
        require_agreement(clocks)
        return Sustained(median(blocks[0]) * 1e6, median(blocks[-1]) * 1e6)

    def _repeats_for(self, seconds: float, memory: int) -> int:
        """How often a sample repeats the batch to last `seconds`, each time into new memory."""
        if not seconds:
            return 1
        workload, shifts = self._deal.workload, [0] * self._calls
        times = [max(c.sample(self._deal, shifts)[0], 1e-6) for c in self._contenders]
        outputs = sum(map(workload.bytes_of, workload.outputs))
        allocated = self._calls * max(outputs, *(c.call_bytes for c in self._contenders))
        most = min(int(LONGEST_SAMPLE_S / max(times)), memory // allocated)
        repeats = max(1, min(most, math.ceil(seconds / min(times))))
        for contender in self._contenders if repeats > 1 else []:
            contender.sample(self._deal, shifts, repeats)  # New memory is slow at its first use.
        return repeats

    def _round(self, subject_shifts: list[int]) -> float:
        for place in _RANDOM.sample(range(len(self._contenders)), len(self._contenders)):
            contender = self._contenders[place]
            shifts = [new_shift() for _ in range(self._calls)] if place else subject_shifts
            self._samples[place].append(contender.sample(self._deal, shifts, self._repeats))
        return self._samples[0][-1][0]

    def _times(self) -> Times:
        calls = self._calls * self._repeats
        return [
            [seconds / calls for seconds in cross_checked(samples, self._samples[-1])]
            for samples in self._samples
        ]


def cross_checked(
    samples: Sequence[tuple[float, float]], trusted: Sequence[tuple[float, float]]
) -> list[float]:
    """Reported times, plus any time that the parent's clock saw and the worker did not report.

    A request has an overhead, which the baseline's trusted worker shows.
    """
    own, usual = (median(wall - told for told, wall in pairs) for pairs in (samples, trusted))
    unreported = own - usual
    slack = _CLOCK_SLACK_S + _CLOCK_SLACK_SHARE * median(wall for _, wall in samples)
    added = unreported if unreported > slack else 0.0
    return [max(reported + added, 1e-9) for reported, _ in samples]


def require_agreement(long_samples: Sequence[tuple[float, float]]) -> None:
    """Long samples show a forgery that is small enough to hide in the overhead of short ones."""
    if all(
        wall - reported > _SUSTAINED_SLACK_S + _CLOCK_SLACK_SHARE * wall
        for reported, wall in long_samples
    ):
        reported, wall = long_samples[-1]
        message = f"its worker reported {reported:.3f} s for work that took {wall:.3f} s"
        raise Rejection(Status.BAD_MEASUREMENT, message)


def require_plausible(seconds: float, floor_seconds: float) -> None:
    if seconds * OVER_CEILING < floor_seconds:
        raise Rejection(
            Status.BAD_MEASUREMENT,
            f"{seconds * 1e6:.4g} µs is {floor_seconds / seconds:.3g} times the device's measured "
            f"ceiling ({floor_seconds * 1e6:.4g} µs), so the measurement has failed",
        )
