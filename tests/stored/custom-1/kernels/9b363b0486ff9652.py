"""A kernel for gated_norm.py: one program holds a whole row, so each array is read once."""

import torch
import triton
import triton.language as tl

SPACE = {"num_warps": [8, 4, 16]}


def supports(case, params):
    return case.x_1 <= 16384


@triton.jit
def gated_norm(x, residual, gate, weight, out, total, cols, eps, BLOCK: tl.constexpr):
    col = tl.arange(0, BLOCK)
    inside = col < cols
    at = tl.program_id(0).to(tl.int64) * cols + col
    row = tl.load(x + at, inside, 0).to(tl.float32) + tl.load(residual + at, inside, 0)
    tl.store(total + at, row, inside)
    normed = row * tl.rsqrt(tl.sum(row * row) / cols + eps) * tl.load(weight + col, inside, 0)
    g = tl.load(gate + at, inside, 0).to(tl.float32)
    tl.store(out + at, normed * g * tl.sigmoid(g), inside)


def run(x, residual, gate, weight, eps, *, num_warps):
    rows, cols = x.shape
    out, total = torch.empty_like(x), torch.empty_like(x)
    block = triton.next_power_of_2(cols)
    gated_norm[(rows,)](
        x, residual, gate, weight, out, total, cols, eps, BLOCK=block, num_warps=num_warps
    )
    return out, total
