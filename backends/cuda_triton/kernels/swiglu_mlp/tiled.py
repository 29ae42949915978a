"""A SwiGLU MLP for any card and any sizes, in two products of one kernel.

The first multiplies each tile of `x` by the gate's and the up weights together and applies the
activation, so that only the hidden activations reach memory. The second has one set of sums, and
so tiles twice as wide; `narrow` trades that width for depth, to make more programs.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SPACE = {
    "block_m": [128, 64],
    "block_n": [64, 128, 32],
    "block_k": [32, 64, 128],
    "narrow": [1, 2],
    "warps": [8, 4],
    "stages": [3, 4, 5, 2],
    "overlap": [False, True],
}
GROUP = tl.constexpr(8)  # Rows of tiles that are visited together, to share weights in L2.


def supports(case, params):
    m, n, k = params["block_m"], params["block_n"], params["block_k"]
    single = case.dtype == "float32"
    staged_bytes = (m * params["narrow"] + 2 * n) * k * (4 if single else 2)
    return (
        staged_bytes * (params["stages"] - 1) <= case.device.shared_memory
        and 32 <= 2 * m * n // (32 * params["warps"]) <= (64 if single else 128)
        and (case.device.capability >= 90 or not params["overlap"])
    )


@triton.jit
def project(
    x, w, w_up, y, m, n, k,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """`x @ w.T`; or given `w_up`, `silu(x @ w.T) * (x @ w_up.T)`."""
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    tile, tiles_n = tl.program_id(0), tl.cdiv(n, BLOCK_N)
    tile_m, tile_n = tl.swizzle2d(
        tile // tiles_n, tile % tiles_n, tl.cdiv(m, BLOCK_M), tiles_n, GROUP
    )
    rows = tile_m.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tile_n.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total, ups = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        left = tl.load(x + rows * k + ks[None, :], (rows < m) & (ks[None, :] < k), 0.0)
        offsets, inside = cols * k + ks[:, None], (cols < n) & (ks[:, None] < k)
        total = tl.dot(left, tl.load(w + offsets, inside, 0.0), total, input_precision="ieee")
        if w_up is not None:
            ups = tl.dot(left, tl.load(w_up + offsets, inside, 0.0), ups, input_precision="ieee")
    if w_up is not None:
        total = total * tl.sigmoid(total) * ups
    tl.store(y + rows * n + cols, total.to(y.dtype.element_ty), (rows < m) & (cols < n))


def run(x, w_gate, w_up, w_down, *, block_m, block_n, block_k, narrow, warps, stages, overlap):
    def product(x, w, w_up, block_n, block_k):
        (m, k), n = x.shape, w.shape[0]
        y = x.new_empty((m, n))
        project[(triton.cdiv(m, block_m) * triton.cdiv(n, block_n),)](
            x, w, w_up, y, m, n, k, block_m, block_n, block_k,
            num_warps=warps, num_stages=stages, launch_pdl=overlap,
        )  # fmt: skip
        return y

    hidden = product(x, w_gate, w_up, block_n, block_k)
    return product(hidden, w_down, None, 2 * block_n // narrow, block_k * narrow)
