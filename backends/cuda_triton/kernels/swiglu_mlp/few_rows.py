"""A SwiGLU MLP for the few rows of decoding, where the time is that of reading the weights once.

All rows are one tile, and each program streams long stretches of a few rows of the weights. In the
first product those come from the gate's and the up weights in turn, which leaves each gate beside
its partner.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SPACE = {
    "up_n": [32, 64, 16],
    "down_n": [16, 32],
    "block_bytes": [512, 1024, 256],
    "warps": [2, 4],
    "stages": [3, 4, 6],
    "overlap": [False, True],
}


def supports(case, params):
    staged_rows = max(16, triton.next_power_of_2(case.m)) + max(params["up_n"], params["down_n"])
    shared_bytes = staged_rows * params["block_bytes"] * (params["stages"] - 1)
    return (
        case.m <= 64
        and shared_bytes <= case.device.shared_memory
        and (case.device.capability >= 90 or not params["overlap"])
    )


@triton.jit
def project(
    x, w, w_up, y, m, n, k,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """`x @ w.T`; or given `w_up`, `silu(x @ w.T) * (x @ w_up.T)` in tiles half as wide."""
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    rows = tl.arange(0, BLOCK_M).to(tl.int64)[:, None]
    width: tl.constexpr = BLOCK_N if w_up is None else BLOCK_N // 2
    lanes = tl.arange(0, BLOCK_N)[None, :]
    sources = tl.program_id(0).to(tl.int64) * width + lanes // (BLOCK_N // width)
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
        total = tl.dot(left, right, total, input_precision="ieee")
    if w_up is not None:
        gates, ups = total.reshape(BLOCK_M, width, 2).split()
        total = gates * tl.sigmoid(gates) * ups
    cols = tl.program_id(0).to(tl.int64) * width + tl.arange(0, width)[None, :]
    tl.store(y + rows * n + cols, total.to(y.dtype.element_ty), (rows < m) & (cols < n))


def run(x, w_gate, w_up, w_down, *, up_n, down_n, block_bytes, warps, stages, overlap):
    block_m, block_k = max(16, triton.next_power_of_2(len(x))), block_bytes // x.itemsize

    def product(x, w, w_up, block_n):
        (m, k), n = x.shape, w.shape[0]
        y = x.new_empty((m, n))
        project[(triton.cdiv(n if w_up is None else 2 * n, block_n),)](
            x, w, w_up, y, m, n, k, block_m, block_n, block_k,
            num_warps=warps, num_stages=stages, launch_pdl=overlap,
        )  # fmt: skip
        return y

    return product(product(x, w_gate, w_up, up_n), w_down, None, down_n)
