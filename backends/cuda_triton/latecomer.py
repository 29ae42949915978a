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


def _copy_late(jobs, count, DELAY: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    gdc_launch_dependents()
    end = globaltimer() + DELAY
    while globaltimer() < end:
        pass
    for job in range(count):
        source = tl.load(jobs + 3 * job).to(tl.pointer_type(tl.uint8))
        target = tl.load(jobs + 3 * job + 1).to(tl.pointer_type(tl.uint8))
        size = tl.load(jobs + 3 * job + 2)
        first = tl.program_id(0).to(tl.int64) * BLOCK
        for start in range(first, size, tl.num_programs(0) * BLOCK):
            places = start + tl.arange(0, BLOCK)
            tl.store(target + places, tl.load(source + places, places < size), places < size)


_KERNEL = triton.jit(_copy_late, do_not_specialize=["count"])


def write_late(buffers: Sequence[torch.Tensor]) -> None:
    """Poison these bytes, and launch the kernel that will put them back."""
    saved = [buffer.clone() for buffer in buffers]
    rows = [(a.data_ptr(), b.data_ptr(), a.nbytes) for a, b in zip(saved, buffers, strict=True)]
    jobs = torch.tensor(rows, device="cuda")
    for buffer in buffers:
        buffer.fill_(POISON)
    _KERNEL[(_PROGRAMS,)](jobs, len(rows), _DELAY_NS, 32768, num_warps=32)
