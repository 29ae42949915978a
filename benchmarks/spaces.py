"""Times every supported configuration of a task's shipped kernels, for `tuner.py` to replay.

    python benchmarks/spaces.py benchmarks/records/h100-spaces --minutes 8
    python benchmarks/spaces.py mine --backend cpu_c 'gemm m=256 n=256 k=256' softmax

Each configuration gets a quick trial, as in a search. Those near the best are then timed again,
longer: the best of many short timings is a lucky one, so only these say which are truly the best.
The same command goes on with a recording that was cut short; exit status 1 says that it was.
"""

import argparse
import collections
import itertools
import math
import random
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import msgspec
import yaml

from autoresearch import catalogue
from autoresearch.cli import config
from autoresearch.errors import Rejection, UsageError, unknown
from autoresearch.judge.examiner import Examiner
from autoresearch.judge.lab import Lab
from autoresearch.judge.lease import lease
from autoresearch.kernel import Candidate, Kernel
from autoresearch.settings import JudgeSettings
from autoresearch.store.journal import Journal
from autoresearch.store.library import versions_of
from autoresearch.task import Task
from autoresearch.trial import Param, Params, Resources, Status

# On an H100 these have 122, 146 and 620 configurations, and a GEMM has about 5000.
WORKLOADS = ("softmax rows=1024 cols=50257", "attention seq=1024 head_dim=64", "quant_matmul m=8")
CONTENDING = 0.9
RETIMINGS = 2
# Of the best speed. A search cuts timings short below its leader; here only far losers' are.
_BAR = 0.7
_SAME_BASELINE = 1.01

Key = tuple[int, int]
"""A kernel's place in the header, and a configuration's in the product of its choices."""


@dataclass(frozen=True)
class Space:
    name: str
    source_hash: str
    choices: dict[str, list[Param]]
    supported: list[int]


@dataclass(frozen=True)
class Header:
    workload: str
    device: str
    versions: dict[str, str]
    baseline: str
    kernels: list[Space]
    format: int = 1


class Timing(msgspec.Struct, array_like=True):
    kernel: int
    place: int
    again: bool
    result: float | Status
    """The speedup over the baseline, or how it failed."""


def product(choices: dict[str, list[Param]]) -> list[Params]:
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


class Recording:
    """A file of JSON lines: the header, then each timing."""

    def __init__(self, path: Path) -> None:
        self.path, self._journal = path, Journal(path, Header | Timing)
        self.header: Header | None = None
        self.quick: dict[Key, float | Status] = {}
        self.again: dict[Key, list[float | Status]] = collections.defaultdict(list)
        for record in self._journal.records:
            self._take(record)

    def append(self, record: Header | Timing) -> None:
        self._journal.append(record)
        self._take(record)

    @property
    def best_quick(self) -> float:
        """Of those that have not failed since."""
        return max((self.quick[key] for key in self._working()), default=0.0)

    def untried(self) -> list[Key]:
        spaces = enumerate(self.header.kernels)
        keys = ((kernel, place) for kernel, space in spaces for place in space.supported)
        return [key for key in keys if key not in self.quick]

    def unsettled(self) -> list[Key]:
        """The contenders that lack a timing. A lucky quick one must not hide the others."""
        settled = self.speedups()
        bar = CONTENDING * min(self.best_quick, max(settled.values(), default=math.inf))
        return [key for key in self._working() if self.quick[key] >= bar and key not in settled]

    def speedups(self) -> dict[Key, float]:
        """Of the contenders, from timings that took no part in choosing them."""
        settled = (key for key in self._working() if len(self.again[key]) >= RETIMINGS)
        return {key: statistics.geometric_mean(self.again[key]) for key in settled}

    @property
    def is_complete(self) -> bool:
        return bool(self.header and not self.untried() and not self.unsettled())

    def _working(self) -> Iterator[Key]:
        for key, result in self.quick.items():
            if not any(isinstance(each, Status) for each in (result, *self.again[key])):
                yield key

    def _take(self, record: Header | Timing) -> None:
        if isinstance(record, Header):
            self.header = record
        elif record.again:
            self.again[record.kernel, record.place].append(record.result)
        else:
            self.quick[record.kernel, record.place] = record.result


class Recorder:
    def __init__(self, examiner: Examiner, workload: Task, recording: Recording) -> None:
        self._examiner, self._lab = examiner, examiner.lab
        self._workload, self._recording = workload, recording
        self._kernels = catalogue.shipped_kernels(self._lab.backend, workload.name, workload)
        self._products = [product(kernel.space) for kernel in self._kernels]

    def record(self, deadline: float) -> None:
        recording, workload = self._recording, self._workload
        self._begin()
        for key, candidate, build in self._built(recording.untried(), deadline):
            outcome = self._examiner.quick(candidate, workload, build, _BAR * recording.best_quick)
            result = _rounded(outcome.speedup) if outcome.speedup else outcome.status
            recording.append(Timing(*key, False, result))
        # A pass over them all for each timing, so that a slow spell spoils only one of the two.
        while not (recording.untried() or recording.is_complete) and time.monotonic() < deadline:
            for key, candidate, build in self._built(recording.unsettled(), deadline):
                try:
                    build.result()
                    result = _rounded(self._examiner.retime(candidate, workload))
                except Rejection as failure:
                    result = failure.status
                recording.append(Timing(*key, True, result))

    def _begin(self) -> None:
        device, held = self._lab.device, self._recording.header
        spaces = list(map(self._space, self._kernels, self._products))
        baseline = self._examiner.baseline(self._workload)
        # Two libraries that launch the same kernel take turns at being the fastest.
        equals = [
            library.name
            for library in baseline.libraries
            if library.time_us and library.time_us <= _SAME_BASELINE * baseline.time_us
        ]
        name = held.baseline if held and held.baseline in equals else baseline.name
        header = Header(self._workload.label, device.name, versions_of(device), name, spaces)
        if held is None:
            self._recording.append(header)
        elif changed := [key for key, value in vars(header).items() if vars(held)[key] != value]:
            raise UsageError(f"{self._recording.path} has other {changed[0]}: give a new folder")

    def _space(self, kernel: Kernel, choices: list[Params]) -> Space:
        served = set(map(repr, self._lab.supported(kernel, self._workload, choices)))
        places = [place for place, params in enumerate(choices) if repr(params) in served]
        return Space(kernel.name, kernel.hash, kernel.space, places)

    def _built(
        self, keys: list[Key], deadline: float
    ) -> Iterator[tuple[Key, Candidate, Future[Resources]]]:
        """In a random order, so that a card that warms up favours no kernel."""
        random.shuffle(keys)
        building: collections.deque[tuple[Key, Candidate, Future[Resources]]] = collections.deque()
        while (keys or building) and time.monotonic() < deadline:
            while keys and len(building) < 4 * self._lab.crew.compilers:
                kernel, place = key = keys.pop()
                candidate = Candidate(self._kernels[kernel], self._products[kernel][place])
                building.append((key, candidate, self._lab.build(candidate, self._workload)))
            yield building.popleft()
        for *_, build in building:
            build.cancel()


def _rounded(speedup: float) -> float:
    return float(f"{speedup:.5g}")


def workload_of(text: str, backend: str) -> Task:
    name, *words = text.split() or [""]
    if name not in config.choices("task"):
        raise unknown("task", name, config.choices("task"))
    pairs = (word.partition("=") for word in words)
    return config.default_task(name, backend, **{key: yaml.safe_load(v) for key, _, v in pairs})


def record(folder: Path, backend_name: str, texts: list[str], deadline: float) -> bool:
    """Returns whether all are complete."""
    backend = config.backends()[backend_name]
    workloads = [workload_of(text, backend_name) for text in texts]
    folder.mkdir(parents=True, exist_ok=True)
    recordings = {w: Recording(folder / f"{w.label.replace(' ', '-')}.jsonl") for w in workloads}
    if left := [workload for workload, each in recordings.items() if not each.is_complete]:
        settings = config.typed("judge", {}, JudgeSettings)
        with lease(backend, print), Lab(backend, settings, None, left) as lab:
            if not lab.device.timed:
                raise UsageError(f"{backend_name} has no device here, so nothing can be timed")
            examiner = Examiner(lab)
            for workload in left:
                if (start := time.monotonic()) < deadline:
                    lab.admit(workload)
                    Recorder(examiner, workload, each := recordings[workload]).record(deadline)
                    print(
                        f"{workload.label}: {len(each.quick)} tried and {len(each.untried())} "
                        f"left, {len(each.speedups())} timed again and {len(each.unsettled())} "
                        f"left; {time.monotonic() - start:.0f} s",
                        flush=True,
                    )
            if warning := lab.rivals():
                print(f"warning: {warning}")
    return all(each.is_complete for each in recordings.values())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--backend", default="cuda_triton", choices=config.choices("backend"))
    parser.add_argument("--minutes", type=float, default=math.inf)
    options = parser.parse_intermixed_args()
    deadline = time.monotonic() + 60 * options.minutes
    try:
        return 0 if record(options.folder, options.backend, options.workloads, deadline) else 1
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
