"""Layer normalisation for rows of any length: one pass finds the moments, a second one writes.

The moments are taken about the first block's mean, since those about zero cancel when the mean is
large. The first pass asks L2 to keep the row, so that the second seldom reaches memory.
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
def layernorm(
    x, weight, bias, y, eps, vectors,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    cols = tl.cast(vectors, tl.int64) * VECTOR
    first = tl.program_id(0).to(tl.int64) * cols
    lanes = tl.arange(0, BLOCK)
    opening = tl.load(x + first + lanes, lanes < cols, 0.0, eviction_policy="evict_last")
    pivot = tl.sum(opening.to(tl.float32), 0) / tl.minimum(cols, BLOCK)
    sums = tl.where(lanes < cols, opening - pivot, 0.0)
    squares = sums * sums
    for start in range(BLOCK, cols, BLOCK):
        col = start + lanes
        values = tl.load(x + first + col, col < cols, 0.0, eviction_policy="evict_last")
        shifted = tl.where(col < cols, values - pivot, 0.0)
        sums += shifted
        squares += shifted * shifted
    rest = tl.sum(sums, 0) / cols
    scale = tl.rsqrt(tl.maximum(tl.sum(squares, 0) / cols - rest * rest, 0.0) + eps)
    for start in range(0, cols, BLOCK):
        col = start + lanes
        values = tl.load(x + first + col, col < cols, eviction_policy="evict_first")
        result = (values - pivot - rest) * scale * tl.load(weight + col, col < cols)
        result += tl.load(bias + col, col < cols)
        tl.store(y + first + col, result.to(y.dtype.element_ty), col < cols)


def run(x, weight, bias, eps, *, block, warps, overlap):
    rows, cols = x.shape
    y = torch.empty_like(x)
    vector = math.gcd(cols, 8)
    layernorm[(rows,)](
        x, weight, bias, y, eps, cols // vector, vector, block, num_warps=warps, launch_pdl=overlap
    )
    return y
