"""A judge that believes what a kernel says of itself, for testing the search around it quickly."""

import contextlib
import re
from concurrent.futures import Future
from types import SimpleNamespace

from autoresearch import catalogue
from autoresearch.backend import Ceilings, Device
from autoresearch.errors import Rejection
from autoresearch.judge.baseline import Baseline
from autoresearch.trial import Findings, Measurement, Outcome, Resources, Speedup, Status, Sustained


def kernel(speed, *, fault=None, gains=(1,), design="plain"):
    """Its speedup is `speed` times its parameter `gain`. `fault` is "quick" or "full".

    Or it is "company", and shows only in a file with another such kernel.
    """
    body = "\n".join(f"    {design}_{letter} = x" for letter in "abcdefghijklmnopqrstuvwxyz")
    space = f"SPACE = {{'gain': {list(gains)}}}"
    return f"SPEED = {speed}\nFAULT = {fault!r}\n{space}\n\n\ndef run(x, gain):\n{body}\n"


def reply(source, hypothesis="an idea"):
    return f"Hypothesis: {hypothesis}\n\n```python\n{source}```\n"


def speed_of(candidate):
    source = candidate.kernel.source
    gain = candidate.params.get("gain") or float(re.findall(r"gain=([\d.]+)", source)[-1])
    return float(re.search(r"SPEED = (\S+)", source)[1]) * gain


class Lab(contextlib.AbstractContextManager):
    device = Device("scripted", True, 1 << 40, ["float32"], {"lanes": 8, "capability": 90}, {})
    crew = SimpleNamespace(compilers=1)
    warnings = ()

    def __init__(self, backend, *_):
        self.backend = backend

    def __exit__(self, *_):
        pass

    def admit(self, workload):
        pass

    def rivals(self):
        pass

    def ceilings(self, dtype):
        return Ceilings(1e9, 1e12)

    def supported(self, kernel, workload, choices):
        return choices

    def build(self, candidate, workload):
        built = Future()
        built.set_result(Resources(40, 8, 1024, 0.5, "mma"))
        return built


class Examiner:
    def __init__(self, lab, stored):
        self.lab = lab

    def _library(self, workload):
        return catalogue.baselines(self.lab.backend, workload)[0].name

    def baseline(self, workload):
        library = SimpleNamespace(kernel=SimpleNamespace(name=self._library(workload)))
        return Baseline(SimpleNamespace(candidate=library), 100.0, 80e-6, [])

    def quick(self, candidate, workload, build, bar):
        if "FAULT = 'quick'" in candidate.kernel.source:
            return Outcome(Status.COMPILE_ERROR, "line 3: no such thing")
        speed = speed_of(candidate)
        return Outcome(Status.OK, "", 100 / speed, speed, 1, build.result())

    def check_at_each(self, kernel, as_written, workloads):
        if kernel.source.count("FAULT = 'company'") > 1:
            raise Rejection(Status.WRONG, "they are at odds")

    def retime(self, candidate, workload):
        return speed_of(candidate)

    @contextlib.contextmanager
    def full(self, candidate, workload):
        if "FAULT = 'full'" in candidate.kernel.source:
            raise Rejection(Status.WRONG, "the last row is missing")
        speed = speed_of(candidate)

        def measured(sustained):
            figures = (100 / speed, self._library(workload), 100, _interval(speed), 9, 0.5, 0.8)
            load = Sustained(100 / speed, 100) if sustained else None
            return Findings([], None, None, measurement=Measurement(*figures, sustained=load))

        yield SimpleNamespace(against=lambda incumbent: duel(speed, incumbent), measured=measured)


def duel(speed, incumbent):
    return _interval(speed / speed_of(incumbent))


def _interval(ratio):
    return Speedup(ratio, ratio * 0.995, ratio * 1.005)
