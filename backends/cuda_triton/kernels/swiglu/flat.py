"""`silu(gate) * up` over the arrays as flat ones, so that the length of a row does not matter.

Only the last block is masked: a mask of unknown alignment would keep loads from being vectors.
"""

import math

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SPACE = {"block": [2048, 1024, 4096], "per_thread": [8, 16], "overlap": [False, True]}
LOG2_E = tl.constexpr(math.log2(math.e))


def supports(case, params):
    return case.device.capability >= 90 or not params["overlap"]


@triton.jit
def activate(gate, up, y, places, inside):
    gates = tl.load(gate + places, inside).to(tl.float32)
    ups = tl.load(up + places, inside)
    result = gates / (1 + tl.exp2(gates * -LOG2_E)) * ups
    tl.store(y + places, result.to(y.dtype.element_ty), inside)


@triton.jit
def swiglu(gate, up, y, count, BLOCK: tl.constexpr, launch_pdl: tl.constexpr):
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    first = tl.program_id(0).to(tl.int64) * BLOCK
    places = first + tl.arange(0, BLOCK)
    if first + BLOCK <= count:
        activate(gate, up, y, places, None)
    else:
        activate(gate, up, y, places, places < count)


def run(gate, up, *, block, per_thread, overlap):
    y = torch.empty_like(gate)
    swiglu[(triton.cdiv(y.numel(), block),)](
        gate, up, y, y.numel(), block,
        num_warps=max(1, block // (32 * per_thread)), launch_pdl=overlap,
    )  # fmt: skip
    return y
