"""Chooses the sizes at which the full tier checks a kernel, within what the kernel declares."""

import secrets
from collections.abc import Callable, Iterable

from autoresearch.backend import Device
from autoresearch.task import Sizes, Task

_RANDOM_CASES = 2
# What a case may cost when it is larger than the run's own size.
_MOST_BYTES = 1 << 28
_MOST_FLOPS = 1 << 34


def wishes(workload: Task, device: Device) -> list[Sizes]:
    """The task's awkward sizes, the own size's neighbours, and some that nobody can foresee."""
    listed = workload.awkward_sizes()
    unforeseen = [
        {name: 1 + secrets.randbelow(300) for name in workload.size_names}
        for _ in range(_RANDOM_CASES)
    ]
    ragged = {
        name: max(1, size - 1 - secrets.randbelow(7)) for name, size in workload.sizes.items()
    }
    wanted = [workload.sizes, *listed, *unforeseen, ragged]
    return wanted if device.timed else [workload.resized(w).miniature().sizes for w in wanted]


def nearest(wish: Sizes, own: Sizes, serves: Callable[[Sizes], bool]) -> Sizes:
    """Sizes close to `wish` that the kernel serves, given that it serves `own`."""
    if serves(wish):
        return wish
    together = ({name: _round_up(size, 1 << b) for name, size in wish.items()} for b in range(10))
    same = ({name: _round_up(min(wish.values()), 1 << b) for name in wish} for b in range(10))
    start = next((sizes for sizes in (*together, *same) if serves(sizes)), own)
    # Then bring each size as close as it can come alone.
    for name, size in wish.items():
        steps = (start | {name: step} for step in _ladder(size, own[name]))
        start = next(filter(serves, steps), start)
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


def _ladder(size: int, own: int) -> list[int]:
    """Values that common limits admit (multiples, powers of two, upper bounds), nearest first."""
    multiples = [_round_up(size, 1 << bits) for bits in range(11)]
    powers = [1 << bits for bits in range(21)]
    return sorted({*multiples, *powers, own}, key=lambda step: max(step / size, size / step))


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
