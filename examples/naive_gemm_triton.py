"""Small tiles and no tensor cores, as a place for a model or an agent to start from."""

import torch
import triton
import triton.language as tl


@triton.jit
def gemm(a, b, c, m, n, k, TILE: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    cols = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    left, right = a + rows * k, b + cols
    total = tl.zeros((TILE, TILE), tl.float32)
    for _ in range(k):
        total += tl.load(left, rows < m).to(tl.float32) * tl.load(right, cols < n).to(tl.float32)
        left += 1
        right += n
    tl.store(c + rows * n + cols, total.to(c.dtype.element_ty), (rows < m) & (cols < n))


def run(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = torch.empty((m, n), dtype=a.dtype, device=a.device)
    gemm[(triton.cdiv(m, 32), triton.cdiv(n, 32))](a, b, c, m, n, k, TILE=32)
    return c
