"""Chooses the sizes at which the full tier checks a kernel, within what the kernel declares."""

import itertools
import math
import secrets
from collections.abc import Callable, Iterable

from autoresearch.backend import Device
from autoresearch.task import Sizes, Task

_RANDOM_CASES, _RANDOM_LIMIT = 2, 300
# What a case may cost when it is larger than the run's own size.
_MOST_BYTES = 1 << 28
_MOST_FLOPS = 1 << 34


def wishes(workload: Task, device: Device) -> list[Sizes]:
    """The task's awkward sizes, the own size's neighbours, and some that nobody can foresee."""
    listed = workload.awkward_sizes()
    limits = dict.fromkeys(workload.size_names, _RANDOM_LIMIT) | workload.random_limits
    unforeseen = [
        {name: 1 + secrets.randbelow(limit) for name, limit in limits.items()}
        for _ in range(_RANDOM_CASES)
    ]
    ragged = {
        name: max(1, size - 1 - secrets.randbelow(7)) for name, size in workload.sizes.items()
    }
    wanted = [workload.valid(wish) for wish in (workload.sizes, *listed, *unforeseen, ragged)]
    if not device.timed:
        return [workload.resized(wish).miniature().sizes for wish in wanted]
    # A fast path for large, round sizes would otherwise be met at one size, often a square one.
    quarters = itertools.cycle(secrets.SystemRandom().sample([2, 3, 4], 3))
    smaller = {name: max(1, size * next(quarters) // 4) for name, size in workload.sizes.items()}
    return [*wanted, workload.valid(smaller)]


def nearest(wish: Sizes, own: Sizes, serves: Callable[[Sizes], bool]) -> Sizes:
    """Sizes close to `wish` that the kernel serves, given that it serves `own`."""
    if serves(wish):
        return wish
    alone = (wish | {name: own[name]} for name in wish)
    together = ({name: _round_up(size, 1 << b) for name, size in wish.items()} for b in range(10))
    same = ({name: _round_up(min(wish.values()), 1 << b) for name in wish} for b in range(10))
    start = next((sizes for sizes in (*alone, *together, *same) if serves(sizes)), own)
    # Then bring each size as close as it can come alone; twice, since one may hold another back.
    for name, size in 2 * list(wish.items()):

        def serves_at(value: int, name: str = name, others: Sizes = start) -> bool:
            return serves(others | {name: value})

        start = start | {name: _closest(size, start[name], own[name], serves_at)}
    return start


def affordable(workload: Task, found: Iterable[Sizes], device: Device) -> list[Task]:
    """The distinct cases that this machine can run, in order."""
    cases = dict.fromkeys(workload.resized(sizes) for sizes in found)
    if not device.timed:
        return list(filter(_interpretable, cases))
    most_bytes, most_flops = max(workload.bytes, _MOST_BYTES), max(workload.flops, _MOST_FLOPS)
    return [case for case in cases if case.bytes <= most_bytes and case.flops <= most_flops]


def _interpretable(case: Task) -> bool:
    """Rounding up to a kernel's tiles enlarges a miniature. A long loop in few tiles is cheap."""
    few_tiles = sum(map(case.elements, case.outputs)) <= 1 << 15 and case.flops <= 1 << 31
    return few_tiles or case.flops <= 16 * case.miniature().flops


def _closest(wish: int, served: int, own: int, serves: Callable[[int], bool]) -> int:
    """Tries what common limits admit (multiples, powers of two), then bisects for a bound."""

    def distance(value: int) -> float:
        return max(value / wish, wish / value)

    powers = [1 << bits for bits in range(21)]
    multiples = [_round_up(wish, step) for step in (*powers[:11], *_divisors(own))]
    ladder = sorted({*multiples, *powers, own, served}, key=distance)
    served = next(filter(serves, ladder), served)
    edges = [served]
    for step in _divisors(served):
        inside, outside = served // step, _round_up(wish, step) // step
        while abs(inside - outside) > 1:
            middle = (inside + outside) // 2
            inside, outside = (middle, outside) if serves(middle * step) else (inside, middle)
        edges.append(inside * step)
    return min(edges, key=distance)


def _divisors(number: int) -> list[int]:
    small = [value for value in range(1, math.isqrt(number) + 1) if number % value == 0]
    return small + [number // value for value in small]


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
