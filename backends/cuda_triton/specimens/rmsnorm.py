"""A plain, correct RMS normalisation for the specimens to edit: one program a row, two passes."""

import torch
import triton
import triton.language as tl


@triton.jit
def rmsnorm(x, weight, y, cols, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        terms = tl.load(x + row * cols + col, col < cols, 0.0).to(tl.float32)
        squares += terms * terms
    scale = tl.rsqrt(tl.sum(squares, 0) / cols + eps)
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * cols + col, col < cols).to(tl.float32)
        gains = tl.load(weight + col, col < cols).to(tl.float32)
        result = values * scale * gains
        tl.store(y + row * cols + col, result.to(y.dtype.element_ty), col < cols)


def run(x, weight, eps):
    rows, cols = x.shape
    y = torch.empty_like(x)
    rmsnorm[(rows,)](x, weight, y, cols, eps, BLOCK=4096)
    return y
