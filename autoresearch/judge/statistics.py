"""What counts as faster: a paired, distribution-free interval on the ratio of two times."""

import math
from collections.abc import Sequence
from statistics import median

from autoresearch.trial import Speedup

CONFIDENCE = 0.99
SYSTEMATIC = 0.005
"""Two processes place their memory differently, and no number of samples averages that away."""
FEWEST_PAIRS = 8
"""The fewest whose extremes bound the median at `CONFIDENCE`."""


def median_ratio(times: Sequence[float], rival_times: Sequence[float]) -> float:
    return median(rival / own for own, rival in zip(times, rival_times, strict=True))


def speedup(times: Sequence[float], rival_times: Sequence[float]) -> Speedup:
    """The median of the pairs' ratios, with the sign test's interval widened by `SYSTEMATIC`."""
    ratios = sorted(rival / own for own, rival in zip(times, rival_times, strict=True))
    count = len(ratios)
    if count < FEWEST_PAIRS:
        raise ValueError(f"an interval needs {FEWEST_PAIRS} pairs, not {count}")
    trimmed, tail = 0, 1
    while (tail := tail + math.comb(count, trimmed + 1)) / 2**count <= (1 - CONFIDENCE) / 2:
        trimmed += 1
    return Speedup(
        median(ratios), ratios[trimmed] / (1 + SYSTEMATIC), ratios[-1 - trimmed] * (1 + SYSTEMATIC)
    )
