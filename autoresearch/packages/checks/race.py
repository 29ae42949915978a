"""A function and its baseline in turn, through the backend's own timer."""

import math
import random
import time
from dataclasses import dataclass
from statistics import median
from typing import Any

from autoresearch.backend import LazyBatch, Run
from autoresearch.errors import UsageError
from autoresearch.judge.mailbox import Deal, roll_into
from autoresearch.judge.prepared import Prepared
from autoresearch.judge.statistics import FEWEST_PAIRS, speedup
from autoresearch.judge.values import NORMAL
from autoresearch.loader import with_mutable_inputs
from autoresearch.packages.checks.subject import Dealt, Subject
from autoresearch.trial import Measurement, Speedup

_SECONDS, _ROUNDS = 2.0, 150
_LONGEST_SAMPLE_S = 0.1
_SHARE_OF_MEMORY = 1 / 16
_REST_S = 0.002
"""Between samples, as between the judge's. Unbroken load slows a device to its power limit."""
_HOST_CALLS = 9


@dataclass(frozen=True)
class Timing:
    function: str
    workload: str
    time_us: float
    baseline: str
    baseline_us: float
    speedup: Speedup
    host_us: float
    baseline_host_us: float
    recorded: Measurement | None
    recorded_on: str
    notes: list[str]


class _Runner:
    def __init__(
        self, subject: Subject, name: str, run: Run, prepared: dict[int, Prepared]
    ) -> None:
        self.name, self._prepared = name, prepared
        self._runtime = subject.export.runtime
        self._run = with_mutable_inputs(run, subject.workload)
        self.times: list[float] = []

    def warm_up(self, dealt: Dealt) -> float:
        """Returns the seconds that a whole call takes."""
        (inputs,) = self._inputs([dealt])
        for _ in range(2):
            start = time.perf_counter()
            self._runtime.verify(self._run, inputs, None)
            self._runtime.arrays.wait()
        return time.perf_counter() - start

    def host_us(self, dealt: Dealt) -> float:
        times = []

        def timed(*inputs: Any) -> object:
            start = time.perf_counter()
            result = self._run(*inputs)
            times.append(time.perf_counter() - start)
            return result

        (inputs,) = self._inputs([dealt])
        for _ in range(_HOST_CALLS):
            self._runtime.verify(timed, inputs, None)
        return median(times) * 1e6

    def arm(self, slots: list[Dealt]) -> None:
        self._batch = self._runtime.time(self._run, self._inputs(slots), [None] * len(slots))

    def sample(self, dealt: Dealt, slots: list[Dealt], repeats: int) -> float:
        """Seconds a call, each on new values in memory of its own, after the cache is emptied."""
        shifts = [random.getrandbits(40) for _ in slots]
        for slot, shift in zip(slots, shifts, strict=True):
            roll_into(dealt.workload, slot.arrays, dealt.arrays, shift)
        self._roll_prepared(shifts)
        self._runtime.arrays.wait()
        time.sleep(_REST_S)
        if isinstance(self._batch, LazyBatch):
            self._batch.stage(repeats)
        return max(self._batch.run(repeats), 1e-9) / (repeats * len(slots))

    def _roll_prepared(self, shifts: list[int]) -> None:
        for position, prepared in self._prepared.items():
            prepared.roll(self._runtime.arrays, position, shifts)

    def _inputs(self, slots: list[Dealt]) -> list[Any]:
        self._roll_prepared([0] * len(slots))
        made = []
        for place, slot in enumerate(slots):
            own = {position: each.slots[place] for position, each in self._prepared.items()}
            arrays = [own.get(position, array) for position, array in enumerate(slot.arrays)]
            made.append(Dealt(slot.workload, arrays, slot.scalars).inputs)
        return made


def race(subject: Subject) -> Timing:
    if not subject.export.on_device:
        raise UsageError("there is no device here to time, and emulated time is never speed")
    shape, dealt = subject.shape, subject.deal(subject.workload)
    notes = ["the kernel lost at this shape, so the framework runs"] if shape.lost else []
    if not (shape.lost or subject.uses_kernel(dealt)):
        tuned_on = subject.operation.device.name
        raise UsageError(f"the kernel does not run on this device: it was tuned for {tuned_on}")
    if complaint := subject.complaint(subject.function, dealt):
        raise UsageError(f"{shape.label} is wrong here, and so is not timed: {complaint}")
    own = _Runner(subject, subject.operation.name, subject.function, {})
    runners = [own, *_baselines(subject, dealt, notes)]
    slowest = max(runner.warm_up(subject.copy(dealt)) for runner in runners)
    calls = max(1, min(shape.calls, int(_LONGEST_SAMPLE_S / slowest)))
    slots = [subject.copy(dealt) for _ in range(calls)]
    for runner in runners:
        runner.arm(slots)
    repeats = _repeats(subject, [each.sample(dealt, slots, 1) * calls for each in runners], calls)
    deadline = time.monotonic() + _SECONDS
    while len(own.times) < (_ROUNDS if time.monotonic() < deadline else FEWEST_PAIRS):
        for runner in random.sample(runners, len(runners)):
            runner.times.append(runner.sample(dealt, slots, repeats))
    rival = min(runners[1:], key=lambda runner: median(runner.times))
    return Timing(
        function=own.name,
        workload=shape.label,
        time_us=median(own.times) * 1e6,
        baseline=rival.name,
        baseline_us=median(rival.times) * 1e6,
        speedup=speedup(own.times, rival.times),
        host_us=own.host_us(slots[0]),
        baseline_host_us=rival.host_us(slots[0]),
        recorded=None if shape.lost else shape.measurement,
        recorded_on=subject.operation.device.name,
        notes=notes,
    )


def _repeats(subject: Subject, seconds: list[float], calls: int) -> int:
    """Where starting the device has a cost, a sample repeats its batch, into new memory."""
    workload, memory = subject.workload, subject.operation.device.memory_bytes * _SHARE_OF_MEMORY
    fitting = memory / (calls * max(1, sum(map(workload.bytes_of, workload.outputs))))
    wanted = math.ceil(subject.export.record.sample_seconds / min(seconds))
    return max(1, int(min(wanted, fitting, _LONGEST_SAMPLE_S / max(seconds))))


def _baselines(subject: Subject, dealt: Dealt, notes: list[str]) -> list[_Runner]:
    """The recorded one. If there is none, or it cannot run here, all that can."""
    names, measured = subject.operation.baselines, subject.shape.measurement

    def running(places: list[int]) -> list[_Runner]:
        found = []
        for place in places:
            try:
                found += _baseline(subject, place, dealt)
            except Exception as error:  # Libraries fail in ways of their own.
                notes.append(f"{names[place]} does not run here: {error!r}".splitlines()[0])
        return found

    recorded = [place for place, name in enumerate(names) if measured and name == measured.baseline]
    if found := running(recorded):
        return found
    if measured:
        notes.append(f"the baseline is not the recorded one, {measured.baseline}")
    if found := running([place for place in range(len(names)) if place not in recorded]):
        return found
    raise UsageError(f"no baseline runs here: {'; '.join(notes)}")


def _baseline(subject: Subject, place: int, dealt: Dealt) -> list[_Runner]:
    """None, if it does not serve the workload."""
    (loaded, candidate), workload = subject.baseline(place), dealt.workload
    if not loaded.supports(workload, {}, subject.operation.device):
        return []
    prepared = {}
    for position, operand in enumerate(workload.array_inputs):
        if loaded.defines(function := f"prepare_{operand.name}"):
            prepare = loaded.bind(candidate, workload, function)
            made = subject.export.runtime.verify(prepare, dealt.inputs, None)
            deal = Deal(0, workload, NORMAL, dealt.scalars)
            prepared[position] = Prepared(deal, made[0] if isinstance(made, tuple) else made)
    runner = _Runner(subject, candidate.kernel.name, loaded.bind(candidate, workload), prepared)
    runner.warm_up(subject.copy(dealt))
    return [runner]
