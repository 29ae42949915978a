"""A plain, correct GEMM for the specimens to edit: one program for each tile of the output."""

import torch
import triton
import triton.language as tl


@triton.jit
def gemm(a, b, c, m, n, k, TILE: tl.constexpr, STEP: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    cols = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, STEP):
        steps = start + tl.arange(0, STEP).to(tl.int64)
        left = tl.load(a + rows * k + steps[None, :], (rows < m) & (steps[None, :] < k), 0.0)
        right = tl.load(b + steps[:, None] * n + cols, (steps[:, None] < k) & (cols < n), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(c + rows * n + cols, total.to(c.dtype.element_ty), (rows < m) & (cols < n))


def run(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = torch.empty((m, n), dtype=a.dtype, device=a.device)
    gemm[(triton.cdiv(m, 64), triton.cdiv(n, 64))](a, b, c, m, n, k, TILE=64, STEP=32)
    return c
