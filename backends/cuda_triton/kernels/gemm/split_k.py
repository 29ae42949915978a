"""A GEMM for outputs with too few tiles to fill the card: several programs share each tile's k.

Their float32 partial sums go to scratch, and a second kernel adds them in a fixed order. Unlike
atomics, that needs no zeroed output and gives the same bits every time.
"""

import torch
import triton
import triton.language as tl

SPACE = {
    "block_m": [64, 16, 32, 128],
    "block_n": [64, 128, 32],
    "block_k": [64, 128, 256],
    "splits": [4, 2, 8, 16],
    "warps": [4, 8],
    "stages": [3, 4, 5],
}
MOST_SCRATCH_BYTES = 1 << 27
SUM_BLOCK = 1024


def supports(case, params):
    m, n, k = params["block_m"], params["block_n"], params["block_k"]
    single = case.dtype == "float32"
    return (
        4 * params["splits"] * case.m * case.n <= MOST_SCRATCH_BYTES
        and (m + n) * k * (4 if single else 2) * (params["stages"] - 1) <= case.device.shared_memory
        and 4 <= m * n // (32 * params["warps"]) <= (32 if single else 128)
    )


@triton.jit
def partial_products(
    a, b, partials, m, n, k, share,
    LINEAR: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tiles_m = tl.cdiv(m, BLOCK_M)
    tile, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows = tile % tiles_m * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tile // tiles_m * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(split * share, tl.minimum((split + 1) * share, tl.cdiv(k, BLOCK_K))):
        ks = step * BLOCK_K + tl.arange(0, BLOCK_K).to(tl.int64)
        left = tl.load(a + rows * k + ks[None, :], (rows < m) & (ks[None, :] < k), 0.0)
        b_tile = b + cols * k + ks[:, None] if LINEAR else b + ks[:, None] * n + cols
        right = tl.load(b_tile, (cols < n) & (ks[:, None] < k), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(partials + (split * m + rows) * n + cols, total, (rows < m) & (cols < n))


@triton.jit
def add_partials(partials, bias, c, size, n, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < size
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(partials + split * size + places, inside)
    if bias is not None:
        total += tl.load(bias + places % n, inside).to(tl.float32)
    tl.store(c + places, total.to(c.dtype.element_ty), inside)


def run(a, b, bias=None, *, layout, block_m, block_n, block_k, splits, warps, stages):
    linear = layout == "linear"
    (m, k), n = a.shape, b.shape[0 if linear else 1]
    partials = a.new_empty((splits, m, n), dtype=torch.float32)
    c = a.new_empty((m, n))
    share = triton.cdiv(triton.cdiv(k, block_k), splits)
    partial_products[(triton.cdiv(m, block_m) * triton.cdiv(n, block_n), splits)](
        a, b, partials, m, n, k, share, linear, block_m, block_n, block_k,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    add_partials[(triton.cdiv(m * n, SUM_BLOCK),)](partials, bias, c, m * n, n, splits, SUM_BLOCK)
    return c
