"""benchmarks/spaces.py and tuner.py, on made-up timings and on recorded ones."""

import dataclasses
import importlib
import itertools
import math
import random
import statistics
import subprocess
import sys
from types import SimpleNamespace

import pytest

from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.cli import config
from autoresearch.errors import Rejection, UsageError
from autoresearch.kernel import Kernel
from autoresearch.settings import SearchSettings
from autoresearch.tasks.softmax import Softmax
from autoresearch.trial import Outcome, Status

from . import scripted_judge
from .support import ROOT, environment
from .test_tuner import SETTINGS

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "benchmarks")
    spaces, replay = map(importlib.import_module, ("spaces", "tuner"))

SPACE = {name: [1, 2, 4, 8, 16] for name in "abc"}
KERNEL = Kernel.parse("k.py", f"SPACE = {SPACE}\ndef run(x): ...")
PEAK, LUCKY, FLAKY = ({"a": a, "b": 2, "c": 4} for a in (8, 1, 4))


def true_speed(params):
    return 0.8 ** sum(abs(math.log2(params[name] / PEAK[name])) for name in PEAK)


class Examiner(scripted_judge.Examiner):
    """The quick timing flatters LUCKY, and FLAKY fails later. No `c` of 16 is supported."""

    def __init__(self, fails_after=math.inf):
        super().__init__(scripted_judge.Lab(CpuC()), {})
        self.lab.supported = lambda _, __, choices: [p for p in choices if p["c"] < 16]
        self.left, self.tried = fails_after, []

    def quick(self, candidate, workload, build, bar):
        if len(self.tried) >= self.left:
            raise KeyboardInterrupt
        self.tried.append(params := candidate.params)
        if params["b"] == 16:
            return Outcome(Status.UNFIT)
        return Outcome(Status.OK, speedup=2 if params in (LUCKY, FLAKY) else true_speed(params))

    def retime(self, candidate, workload):
        if candidate.params == FLAKY:
            raise Rejection(Status.WRONG, "now and then")
        return true_speed(candidate.params)

    def baseline(self, workload):
        libraries = [SimpleNamespace(name="NumPy", time_us=1)]
        return SimpleNamespace(name="NumPy", time_us=1, libraries=libraries)


def recorded(path, examiner, kernel=KERNEL):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("autoresearch.catalogue.shipped_kernels", lambda *_: [kernel])
        patch.setattr("os.fsync", lambda _: None)
        workload = Softmax(rows=8, cols=8, dtype="float32")
        spaces.Recorder(examiner, workload, spaces.Recording(path)).record(math.inf)
    return spaces.Recording(path)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("records") / "a.jsonl", Examiner())


def test_a_recording_goes_on_where_it_was_cut_and_only_with_the_same_kernels(tmp_path):
    first, second = Examiner(fails_after=30), Examiner()
    with pytest.raises(KeyboardInterrupt):
        recorded(tmp_path / "a.jsonl", first)
    with pytest.raises(UsageError, match="not complete"):
        replay.recordings(tmp_path)
    with pytest.raises(UsageError, match="other kernels"):
        recorded(tmp_path / "a.jsonl", second, Kernel.parse("k.py", KERNEL.source + " # new"))
    assert recorded(tmp_path / "a.jsonl", second).is_complete
    assert len(set(map(repr, first.tried + second.tried))) == 100 == 30 + len(second.tried)


def test_a_lucky_quick_timing_is_not_the_best(recording):
    ((_, place),) = replay.good_ones(recording, 0.02)
    assert spaces.product(SPACE)[place] == PEAK


def test_the_mean_of_random_search_is_exact(recording):
    orders = itertools.permutations([True, True, False, False, False, False])
    mean = statistics.fmean(order.index(True) + 1 for order in orders)
    assert replay.random_trials(6, 2) == pytest.approx(mean)
    good = replay.good_ones(recording, 0.02)
    in_turn = [replay.by_kernel_trials(recording, good, random.Random(seed)) for seed in range(8)]
    assert statistics.fmean(in_turn) == pytest.approx(replay.random_trials(100, 1), rel=0.1)


def test_the_defaults_are_no_help_and_a_blind_tuner_is_random_search(recording):
    blind = dataclasses.replace(SETTINGS, random_trials=1000)
    counts = [replay.tuner_trials(recording, {(0, 0)}, blind, seed) for seed in range(60)]
    assert statistics.fmean(counts) == pytest.approx(replay.random_trials(100, 1), rel=0.25)


def test_the_shipped_settings_halve_random_search_on_the_largest_recorded_space():
    recorded = replay.recordings(ROOT / "benchmarks/records/h100-spaces")
    largest = max(recorded, key=lambda each: len(each.quick))
    settings = SearchSettings(**config.choices("search")["default"])
    good = replay.good_ones(largest, 0.02)
    counts = [replay.tuner_trials(largest, good, settings, seed) for seed in range(20)]
    assert statistics.fmean(counts) <= replay.random_trials(len(largest.quick), len(good)) / 2


def test_the_sweep_prints_a_row_for_each_setting(recording, tmp_path):
    words = [f"recordings={recording.path.parent}", "seed=range(3)", "search.random_trials=6,1000"]
    command = [sys.executable, ROOT / "benchmarks/tuner.py", *words]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines() if "| search." in line]
    good = replay.good_ones(recording, 0.02)
    for row, trials in zip(rows, (6, 1000), strict=True):
        settings = dataclasses.replace(SETTINGS, random_trials=trials)
        counts = [replay.tuner_trials(recording, good, settings, seed) for seed in range(3)]
        assert row[0] == f"| search.random_trials={trials}"
        assert row[2:4] == ["1 of 100", "3"]
        assert row[4].startswith(f"{statistics.fmean(counts):.1f},")
        assert row[5] == "50.5"
