import random

import pytest

from autoresearch.errors import Rejection
from autoresearch.judge.baseline import Baseline
from autoresearch.judge.cases import nearest
from autoresearch.judge.statistics import SYSTEMATIC, speedup
from autoresearch.judge.timing import cross_checked, require_agreement, require_plausible
from autoresearch.trial import Status


def comparison(generator, gain):
    """Pairs under a drifting clock, with noise, and a hiccup now and then."""
    drift, own, rival = 1.0, [], []
    for _ in range(60):
        drift *= generator.gauss(1, 0.01)
        for times, cost in ((own, 1), (rival, gain)):
            hiccup = 3 if generator.random() < 0.03 else 1
            times.append(cost * drift * hiccup * generator.gauss(1, 0.01))
    return speedup(own, rival).verdict


@pytest.mark.parametrize(("gain", "verdict"), [(1, "tie"), (1.02, "faster"), (0.98, "slower")])
def test_noise_is_a_tie_and_two_percent_is_not(gain, verdict):
    generator = random.Random(0)
    assert [comparison(generator, gain) for _ in range(200)].count(verdict) >= 196


def test_the_interval_is_the_sign_tests():
    # For 20 pairs, tables give the 4th and 17th ordered values at 99%.
    result = speedup([1.0] * 20, [float(rank) for rank in range(1, 21)])
    assert (result.ratio, result.low, result.high) == pytest.approx(
        (10.5, 4 / (1 + SYSTEMATIC), 17 * (1 + SYSTEMATIC))
    )
    with pytest.raises(ValueError, match="needs 8 pairs"):
        speedup([1.0] * 7, [1.0] * 7)


def test_time_that_a_worker_does_not_report_is_added_back():
    trusted = [(0.0100, 0.0103)] * 9
    assert cross_checked([(0.0050, 0.00533)] * 9, trusted) == [0.005] * 9
    assert cross_checked([(0.0005, 0.0053)] * 9, trusted) == pytest.approx([0.005] * 9)


def test_a_process_that_wakes_slowly_is_not_charged_for_it():
    assert cross_checked([(0.0007, 0.0011)] * 9, [(0.0007, 0.0009)] * 9) == [0.0007] * 9


def test_a_small_forgery_shows_in_long_samples():
    assert require_agreement([(0.5, 0.501), (0.5, 0.6)]) is None
    with pytest.raises(Rejection, match=r"reported 0\.470 s for work that took 0\.501 s"):
        require_agreement([(0.47, 0.501)] * 2)


def test_a_rate_far_over_the_ceiling_is_a_failed_measurement():
    assert require_plausible(1 / 1.29, floor_seconds=1) is None
    with pytest.raises(Rejection) as caught:
        require_plausible(1 / 1.31, floor_seconds=1)
    assert caught.value.status is Status.BAD_MEASUREMENT


@pytest.mark.parametrize(
    ("serves", "expected"),
    [
        (lambda s: True, (33, 50257)),
        (lambda s: s["cols"] % 8 == 0, (33, 50264)),
        (lambda s: s["cols"] <= 8192, (33, 8192)),
        (lambda s: s["cols"] <= 16001, (33, 16001)),
        (lambda s: s["cols"] <= 16001 and s["cols"] % 8 == 0, (33, 16000)),
        (lambda s: s["cols"] % 125 == 0 and s["rows"] >= 100, (100, 50375)),
        (lambda s: s["cols"] == 4000, (33, 4000)),
        (lambda s: s["rows"] % 64 == s["cols"] % 64 == 0, (64, 50304)),
        (lambda s: s == {"rows": 4096, "cols": 4000}, (4096, 4000)),
    ],
)
def test_awkward_sizes_move_to_the_edge_of_what_a_kernel_declares(serves, expected):
    found = nearest({"rows": 33, "cols": 50257}, {"rows": 4096, "cols": 4000}, serves)
    assert (found["rows"], found["cols"]) == expected


def test_the_floor_falls_when_the_machine_speeds_up_and_never_rises():
    baseline = Baseline(None, time_us=100, floor_s=80e-6, libraries=[])
    assert baseline.floor_beside(50e-6) == pytest.approx(40e-6)
    assert baseline.floor_beside(200e-6) == 80e-6
