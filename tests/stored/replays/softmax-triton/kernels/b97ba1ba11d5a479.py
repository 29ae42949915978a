"""A plain softmax."""

import torch
import triton
import triton.language as tl


@triton.jit
def softmax(x, y, cols, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * cols
    tops = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        tops = tl.maximum(tops, tl.load(x + first + col, col < cols, -float("inf")).to(tl.float32))
    top = tl.max(tops, 0)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        terms = tl.load(x + first + col, col < cols, -float("inf")).to(tl.float32)
        sums += tl.exp(terms - top)
    total = tl.sum(sums, 0)
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        values = tl.load(x + first + col, col < cols).to(tl.float32)
        result = tl.exp(values - top) / total
        tl.store(y + first + col, result.to(y.dtype.element_ty), col < cols)


def run(x):
    rows, cols = x.shape
    y = torch.empty_like(x)
    softmax[(rows,)](x, y, cols, BLOCK=4096)
    return y
