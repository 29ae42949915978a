"""RMS normalisation for rows of any length: one pass sums the squares, a second one writes.

The first pass asks L2 to keep the row, so that the second seldom reaches memory.
"""

import torch
import triton
import triton.language as tl

SPACE = {"block": [4096, 2048, 8192, 16384, 1024], "warps": [8, 16, 4, 32]}


def supports(case, params):
    return 4 <= params["block"] // (32 * params["warps"]) <= 64


@triton.jit
def rmsnorm(x, weight, y, cols, eps, BLOCK: tl.constexpr):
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
        result = values.to(tl.float32) * scale * tl.load(weight + col, col < cols).to(tl.float32)
        tl.store(y + first + col, result.to(y.dtype.element_ty), col < cols)


def run(x, weight, eps, *, block, warps):
    rows, cols = x.shape
    y = torch.empty_like(x)
    rmsnorm[(rows,)](x, weight, y, cols, eps, block, num_warps=warps)
    return y
