"""Softmax with whole rows in registers: memory is read once and written once.

Short rows go several to a program, so that each program still moves enough bytes. A row's length
comes as a count of vectors, which lets the compiler prove that its loads are aligned.
"""

import math

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SPACE = {
    "elements": [4096, 2048, 8192, 1024],
    "per_thread": [16, 32, 8, 64],
    "evict": ["", "evict_first"],
    "overlap": [False, True],
}
LOG2_E = tl.constexpr(math.log2(math.e))


def supports(case, params):
    return case.cols <= 32768 and (case.device.capability >= 90 or not params["overlap"])


@triton.jit
def softmax(
    x, y, rows, vectors,
    VECTOR: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, EVICT: tl.constexpr,
    launch_pdl: tl.constexpr,
):  # fmt: skip
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    cols = vectors * VECTOR
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, COLS)[None, :]
    offsets, inside = row * cols + col, (row < rows) & (col < cols)
    values = tl.load(x + offsets, inside, float("-inf"), eviction_policy=EVICT).to(tl.float32)
    powers = tl.exp2((values - tl.max(values, 1, keep_dims=True)) * LOG2_E)
    result = powers * (1 / tl.sum(powers, 1, keep_dims=True))
    tl.store(y + offsets, result.to(y.dtype.element_ty), inside)


def run(x, *, elements, per_thread, evict, overlap):
    rows, cols = x.shape
    y = torch.empty_like(x)
    width, vector = triton.next_power_of_2(cols), math.gcd(cols, 8)
    height = min(max(1, elements // width), triton.next_power_of_2(rows))
    warps = min(16, max(1, height * width // (32 * per_thread)))
    softmax[(triton.cdiv(rows, height),)](
        x, y, rows, cols // vector, vector, height, width, evict,
        num_warps=warps, launch_pdl=overlap,
    )  # fmt: skip
    return y
