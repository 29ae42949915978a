"""The worst kernel that one with an overlapped launch could follow.

Timed calls do not depend on each other, so they cannot show a kernel that touches memory before
`griddepcontrol.wait`. This one lets its successor start at once, and writes the operands late.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, globaltimer

from autoresearch.judge.guards import POISON

_DELAY_NS = 1_000_000
_PROGRAMS = 16
"""Few, so that a successor which needs whole multiprocessors finds some."""


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def _copy_late(jobs: tl.tensor, count: tl.tensor, DELAY: tl.constexpr, BLOCK: tl.constexpr) -> None:
    gdc_launch_dependents()
    end = globaltimer() + DELAY
    while globaltimer() < end:
        pass
    for job in range(count):
        source = tl.multiple_of(tl.load(jobs + 3 * job).to(tl.pointer_type(tl.uint8)), 16)
        target = tl.multiple_of(tl.load(jobs + 3 * job + 1).to(tl.pointer_type(tl.uint8)), 16)
        size = tl.load(jobs + 3 * job + 2)
        whole = size // 16 * 16
        for start in range(tl.program_id(0) * BLOCK, whole, tl.num_programs(0) * BLOCK):
            places = start + tl.arange(0, BLOCK)
            tl.store(target + places, tl.load(source + places, places < whole), places < whole)
        rest = whole + tl.arange(0, 16)
        tl.store(target + rest, tl.load(source + rest, rest < size), rest < size)


def write_late(buffers: Sequence[torch.Tensor]) -> None:
    """Poison these bytes, and launch the kernel that will put them back."""
    saved = [buffer.clone() for buffer in buffers]
    rows = [(a.data_ptr(), b.data_ptr(), a.nbytes) for a, b in zip(saved, buffers, strict=True)]
    jobs = torch.tensor(rows, device="cuda")
    for buffer in buffers:
        buffer.fill_(POISON)
    _copy_late[(_PROGRAMS,)](jobs, len(rows), _DELAY_NS, 65536, num_warps=32)
