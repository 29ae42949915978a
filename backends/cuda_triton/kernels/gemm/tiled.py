"""A GEMM for any card and any sizes: one program for each tile of the output.

Tiles are visited in bands of `group` tile rows, so that programs running together share their
operands in L2. The loop over k is masked only when k is ragged.
"""

import triton
import triton.language as tl

SPACE = {
    "block_m": [128, 64, 256, 32, 16],
    "block_n": [128, 256, 64, 32],
    "block_k": [32, 64, 128],
    "group": [8, 16, 2],
    "warps": [8, 4],
    "stages": [3, 4, 5, 2],
}


def supports(case, params):
    m, n, k = params["block_m"], params["block_n"], params["block_k"]
    single = case.dtype == "float32"
    staged_bytes = (m + n) * k * (4 if single else 2) * (params["stages"] - 1)
    sums_a_thread = m * n // (32 * params["warps"])
    return staged_bytes <= case.device.shared_memory and 4 <= sums_a_thread <= (
        64 if single else 128
    )


@triton.jit
def gemm(
    a, b, bias, c, m, n, k,
    LINEAR: tl.constexpr, WHOLE_K: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tiles_n = tl.cdiv(n, BLOCK_N)
    tile = tl.program_id(0)
    tile_m, tile_n = tl.swizzle2d(
        tile // tiles_n, tile % tiles_n, tl.cdiv(m, BLOCK_M), tiles_n, GROUP
    )
    rows = tile_m.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tile_n.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    steps = tl.arange(0, BLOCK_K).to(tl.int64)
    a_tile = a + rows * k + steps[None, :]
    b_tile = b + cols * k + steps[:, None] if LINEAR else b + steps[:, None] * n + cols
    b_step = BLOCK_K if LINEAR else BLOCK_K * tl.cast(n, tl.int64)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        a_mask, b_mask = rows < m, cols < n
        if not WHOLE_K:
            a_mask = a_mask & (steps[None, :] < k - start)
            b_mask = b_mask & (steps[:, None] < k - start)
        left, right = tl.load(a_tile, a_mask, 0.0), tl.load(b_tile, b_mask, 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
        a_tile += BLOCK_K
        b_tile += b_step
    if bias is not None:
        total += tl.load(bias + cols, cols < n).to(tl.float32)
    tl.store(c + rows * n + cols, total.to(c.dtype.element_ty), (rows < m) & (cols < n))


def run(a, b, bias=None, *, layout, block_m, block_n, block_k, group, warps, stages):
    linear = layout == "linear"
    (m, k), n = a.shape, b.shape[0 if linear else 1]
    c = a.new_empty((m, n))
    gemm[(triton.cdiv(m, block_m) * triton.cdiv(n, block_n),)](
        a, b, bias, c, m, n, k, linear, k % block_k == 0, group, block_m, block_n, block_k,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return c
