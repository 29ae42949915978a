"""RMS normalisation for rows of any length: one pass sums the squares, a second one writes.

The first pass asks L2 to keep the row, so that the second seldom reaches memory.
"""

import math

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SPACE = {"block": [4096, 2048, 8192, 16384], "warps": [8, 16, 4, 32], "overlap": [False, True]}


def supports(case, params):
    per_thread = params["block"] // (32 * params["warps"])
    return 8 <= per_thread <= 32 and (case.device.capability >= 90 or not params["overlap"])


@triton.jit
def rmsnorm(
    x, weight, y, eps, vectors,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    cols = tl.cast(vectors, tl.int64) * VECTOR
    first = tl.program_id(0).to(tl.int64) * cols
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        values = tl.load(x + first + col, col < cols, 0.0, eviction_policy="evict_last")
        squares += values.to(tl.float32) * values.to(tl.float32)
    scale = tl.rsqrt(tl.sum(squares, 0) / cols + eps)
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        values = tl.load(x + first + col, col < cols, eviction_policy="evict_first")
        result = values.to(tl.float32) * scale * tl.load(weight + col, col < cols)
        tl.store(y + first + col, result.to(y.dtype.element_ty), col < cols)


def run(x, weight, eps, *, block, warps, overlap):
    rows, cols = x.shape
    y = torch.empty_like(x)
    vector = math.gcd(cols, 8)
    rmsnorm[(rows,)](
        x, weight, y, eps, cols // vector, vector, block, num_warps=warps, launch_pdl=overlap
    )
    return y
