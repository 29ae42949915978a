import collections
import math
import statistics

from autoresearch.kernel import Kernel
from autoresearch.search.tuner import Tuner, configurations
from autoresearch.settings import SearchSettings
from autoresearch.trial import Outcome, Status

SETTINGS = SearchSettings(6, 1.5, untimed_trials=3, compilers=None, short_trials=12, long_trials=48)
WIDE = {name: [1, 2, 4, 8, 16, 32] for name in "abcd"}


def kernel(name, space):
    return Kernel.parse(name, f"SPACE = {space}\ndef run(x): ...  # {name}")


def tuner_of(kernels, seed=0):
    tuner = Tuner(SETTINGS)
    for each in kernels:
        tuner.add(each, configurations(each, seed))
    return tuner


def drive(tuner, outcome_of, most=math.inf):
    asked = []
    while len(asked) < most and (candidate := tuner.ask()):
        asked.append(candidate)
        tuner.tell(candidate.kernel.hash, candidate.params, outcome_of(candidate))
    return asked


def peaked(candidate):
    peak = {"a": 8, "b": 2, "c": 16, "d": 4}
    distance = sum(abs(math.log2(value / peak[name])) for name, value in candidate.params.items())
    return Outcome(
        Status.OK, speedup=0.9**distance * (1 if candidate.kernel.name == "good" else 0.3)
    )


def test_tries_the_defaults_first_then_everything_once_then_stops():
    kernels = [kernel("good", {"a": [4, 1, 2], "b": [1, 2, 4, 8]}), kernel("plain", {})]
    asked = drive(tuner_of(kernels), peaked)
    assert [candidate.params for candidate in asked[:2]] == [{"a": 4, "b": 1}, {}]
    assert len({repr(candidate.params) for candidate in asked}) == len(asked) == 13


def test_finds_one_peak_among_2592_in_a_few_dozen_trials():
    needed = []
    for seed in range(5):
        asked = drive(tuner_of([kernel("bad", WIDE), kernel("good", WIDE)], seed), peaked, 80)
        needed.append([peaked(candidate).speedup for candidate in asked].index(1))
        assert sum(candidate.kernel.name == "bad" for candidate in asked) <= 10
    assert statistics.median(needed) < 50


def test_how_slow_the_slow_half_is_changes_no_choice():
    only = kernel("good", WIDE)
    tried = configurations(only, seed=0)[:21]

    def next_after(slow):
        tuner = tuner_of([only])
        for place, params in enumerate(tried):
            speedup = 2 + place / 100 if place >= 10 else slow * (1 + place % 3)
            tuner.tell(only.hash, params, Outcome(Status.OK, speedup=speedup))
        return [tuner.ask().params for _ in range(5)]

    assert next_after(0.01) == next_after(0.6)


def test_the_seed_fixes_the_choices():
    first, again, other = (
        drive(tuner_of([kernel("good", WIDE)], seed), peaked, 12) for seed in (1, 1, 2)
    )
    assert first == again != other


def test_what_an_earlier_process_tried_is_not_asked_again():
    kernels = [kernel("good", {"a": [1, 2, 4], "b": [1, 2, 4]})]
    earlier, tuner = drive(tuner_of(kernels), peaked, 5), tuner_of(kernels)
    for candidate in earlier:
        tuner.tell(candidate.kernel.hash, candidate.params, peaked(candidate))
    later = drive(tuner, peaked)
    assert len(later) == 4
    assert not any(candidate in earlier for candidate in later)


def test_gives_up_on_a_kernel_that_never_works():
    assert len(drive(tuner_of([kernel("bad", WIDE)]), lambda _: Outcome(Status.WRONG))) == 12


def test_a_huge_space_is_sampled():
    huge = kernel("good", {name: list(range(1, 11)) for name in "abcdefghijkl"})
    sample = configurations(huge, seed=0)
    assert sample[0] == huge.defaults
    assert 19_000 < len(sample) <= 20_001


def test_a_hopeless_kernel_loses_its_first_trials_until_there_is_time_to_spare():
    def outcome(candidate):
        speed = {"good": 1, "near": 0.8, "slow": 0.1}.get(candidate.kernel.name)
        return Outcome(Status.OK, speedup=speed) if speed else Outcome(Status.WRONG)

    tuner = tuner_of([kernel(name, WIDE) for name in ("slow", "wrong", "near", "good")])
    first = [candidate.kernel.name for candidate in drive(tuner, outcome, 15)]
    assert not tuner.has_met_all
    first += [candidate.kernel.name for candidate in drive(tuner, outcome, 1)]
    assert tuner.has_met_all
    assert collections.Counter(first) == {"slow": 2, "wrong": 2, "near": 6, "good": 6}
    assert "slow" in [candidate.kernel.name for candidate in drive(tuner, outcome, 60)]
