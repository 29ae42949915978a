"""Softmax with whole rows in registers: memory is read once and written once.

Short rows go several to a program, so that each program still moves enough bytes.
"""

import torch
import triton
import triton.language as tl

SPACE = {
    "elements": [4096, 2048, 8192, 1024, 16384],
    "per_thread": [16, 32, 8, 64],
    "evict": ["", "evict_first"],
}


def supports(case, params):
    return case.cols <= 32768


@triton.jit
def softmax(x, y, rows, cols, ROWS: tl.constexpr, COLS: tl.constexpr, EVICT: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, COLS)[None, :]
    offsets, inside = row * cols + col, (row < rows) & (col < cols)
    values = tl.load(x + offsets, inside, float("-inf"), eviction_policy=EVICT).to(tl.float32)
    powers = tl.exp(values - tl.max(values, 1, keep_dims=True))
    result = powers * (1 / tl.sum(powers, 1, keep_dims=True))
    tl.store(y + offsets, result.to(y.dtype.element_ty), inside)


def run(x, *, elements, per_thread, evict):
    rows, cols = x.shape
    y = torch.empty_like(x)
    width = triton.next_power_of_2(cols)
    height = max(1, elements // width)
    warps = min(32, max(1, height * width // (32 * per_thread)))
    softmax[(triton.cdiv(rows, height),)](x, y, rows, cols, height, width, evict, num_warps=warps)
    return y
