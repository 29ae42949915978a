"""Softmax for rows of any length: one pass finds the maximum and the sum, a second one writes.

The first pass asks L2 to keep the row, so that the second seldom reaches memory.
"""

import torch
import triton
import triton.language as tl

SPACE = {"block": [4096, 2048, 8192, 16384, 1024], "warps": [8, 16, 4, 32]}
# Finite, so that a tile of nothing but -inf gives zeros and not NaN.
LOWEST = tl.constexpr(-3.4e38)


def supports(case, params):
    return 4 <= params["block"] // (32 * params["warps"]) <= 64


@triton.jit
def softmax(x, y, cols, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * cols
    top = tl.full((), LOWEST, tl.float32)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        values = tl.load(x + first + col, col < cols, float("-inf"), eviction_policy="evict_last")
        values = values.to(tl.float32)
        new_top = tl.maximum(top, tl.max(values, 0))
        sums = sums * tl.exp(top - new_top) + tl.exp(values - new_top)
        top = new_top
    scale = 1 / tl.sum(sums, 0)
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        values = tl.load(x + first + col, col < cols, eviction_policy="evict_first")
        result = tl.exp(values.to(tl.float32) - top) * scale
        tl.store(y + first + col, result.to(y.dtype.element_ty), col < cols)


def run(x, *, block, warps):
    rows, cols = x.shape
    y = torch.empty_like(x)
    softmax[(rows,)](x, y, cols, block, num_warps=warps)
    return y
