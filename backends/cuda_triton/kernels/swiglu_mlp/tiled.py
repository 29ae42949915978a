"""A SwiGLU MLP for any card and any sizes, in two products of one kernel.

In the first, a tile's columns come from the gate's and the up weights in turn. One wide product
then leaves each gate beside its partner, and only the hidden activations reach memory. The second
has a smaller output, so `narrow` trades its tiles' width for depth, to make more programs.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SPACE = {
    "block_m": [128, 64],
    "block_n": [128, 256, 64],
    "block_k": [32, 64, 128],
    "narrow": [1, 2],
    "warps": [8, 4],
    "stages": [3, 4, 5, 2],
    "precision": ["ieee", "tf32x3"],
    "overlap": [False, True],
}
GROUP = tl.constexpr(8)  # Rows of tiles that are visited together, to share weights in L2.


def supports(case, params):
    m, n, k = params["block_m"], params["block_n"], params["block_k"]
    single = case.dtype == "float32"
    staged_bytes = (m * params["narrow"] + n) * k * (4 if single else 2)
    return (
        staged_bytes * (params["stages"] - 1) <= case.device.shared_memory
        and 32 <= m * n // (32 * params["warps"]) <= (64 if single else 128)
        and (params["precision"] == "ieee" or (single and case.device.capability >= 80))
        and (case.device.capability >= 90 or not params["overlap"])
    )


@triton.jit
def project(
    x, w, w_up, y, m, n, k, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """`x @ w.T`; or given `w_up`, `silu(x @ w.T) * (x @ w_up.T)` in tiles half as wide."""
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    width: tl.constexpr = BLOCK_N if w_up is None else BLOCK_N // 2
    tile, tiles_n = tl.program_id(0), tl.cdiv(n, width)
    tile_m, tile_n = tl.swizzle2d(
        tile // tiles_n, tile % tiles_n, tl.cdiv(m, BLOCK_M), tiles_n, GROUP
    )
    rows = tile_m.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    lanes = tl.arange(0, BLOCK_N)[None, :]
    sources = tile_n.to(tl.int64) * width + lanes // (BLOCK_N // width)
    if w_up is None:
        weights = w + sources * k
    else:  # AMD's compiler fails on a choice between pointers, but not between their addresses.
        addresses = tl.where(lanes % 2 == 0, w.to(tl.int64), w_up.to(tl.int64))
        weights = tl.multiple_of(addresses.to(w.dtype), [16, 16]) + sources * k
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        left = tl.load(x + rows * k + ks[None, :], (rows < m) & (ks[None, :] < k), 0.0)
        right = tl.load(weights + ks[:, None], (sources < n) & (ks[:, None] < k), 0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    if w_up is not None:
        gates, ups = total.reshape(BLOCK_M, width, 2).split()
        total = gates * tl.sigmoid(gates) * ups
    cols = tile_n.to(tl.int64) * width + tl.arange(0, width)[None, :]
    tl.store(y + rows * n + cols, total.to(y.dtype.element_ty), (rows < m) & (cols < n))


def run(
    x, w_gate, w_up, w_down, *, block_m, block_n, block_k, narrow, warps, stages, precision, overlap
):
    def product(x, w, w_up, block_n, block_k):
        (m, k), n = x.shape, w.shape[0]
        y = x.new_empty((m, n))
        tiles_n = triton.cdiv(n if w_up is None else 2 * n, block_n)
        project[(triton.cdiv(m, block_m) * tiles_n,)](
            x, w, w_up, y, m, n, k, precision, block_m, block_n, block_k,
            num_warps=warps, num_stages=stages, launch_pdl=overlap,
        )  # fmt: skip
        return y

    hidden = product(x, w_gate, w_up, block_n, block_k)
    return product(hidden, w_down, None, block_n // narrow, block_k * narrow)
