"""A SwiGLU MLP for the few rows of decoding, where the time is that of reading the weights once.

All rows are one tile. Each program streams a few long rows of the weights through a deep pipeline:
the gate's and the up weights together, with the activation applied; then the down weights, of
which there is one matrix and so a tile twice as deep.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SPACE = {
    "up_n": [32, 64, 16],
    "down_n": [32, 16],
    "block_bytes": [128, 256, 512],
    "warps": [4, 2],
    "stages": [4, 3, 5, 6],
    "overlap": [False, True],
}


def supports(case, params):
    height = max(16, triton.next_power_of_2(case.m))
    staged_rows = max(height + 2 * params["up_n"], 2 * (height + params["down_n"]))
    return (
        case.m <= 64
        and staged_rows * params["block_bytes"] * (params["stages"] - 1)
        <= case.device.shared_memory
        and (case.device.capability >= 90 or not params["overlap"])
    )


@triton.jit
def project(
    x, w, w_up, y, m, n, k,
    HEIGHT: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """`x @ w.T`; or given `w_up`, `silu(x @ w.T) * (x @ w_up.T)`."""
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    rows = tl.arange(0, HEIGHT).to(tl.int64)[:, None]
    cols = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total, ups = tl.zeros((HEIGHT, BLOCK_N), tl.float32), tl.zeros((HEIGHT, BLOCK_N), tl.float32)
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


def run(x, w_gate, w_up, w_down, *, up_n, down_n, block_bytes, warps, stages, overlap):
    def product(x, w, w_up, block_n, block_k):
        (m, k), n = x.shape, w.shape[0]
        y = x.new_empty((m, n))
        project[(triton.cdiv(n, block_n),)](
            x, w, w_up, y, m, n, k, max(16, triton.next_power_of_2(m)), block_n, block_k,
            num_warps=warps, num_stages=stages, launch_pdl=overlap,
        )  # fmt: skip
        return y

    block_k = block_bytes // x.itemsize
    return product(product(x, w_gate, w_up, up_n, block_k), w_down, None, down_n, 2 * block_k)
