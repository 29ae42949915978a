"""A SwiGLU MLP for a single token: two products of a matrix and a vector, without tensor cores.

A program takes only a few rows of the weights and next to no shared memory, so many run at once
and the card stays full to the end. The first product applies the activation.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SPACE = {
    "rows": [2, 4, 1],
    "block": [2048, 1024, 4096],
    "per_thread": [8, 16],
    "overlap": [False, True],
}


def supports(case, params):
    return case.m == 1 and (case.device.capability >= 90 or not params["overlap"])


@triton.jit
def project(x, w, w_up, y, n, k, ROWS: tl.constexpr, BLOCK: tl.constexpr, launch_pdl: tl.constexpr):
    """`w @ x`; or given `w_up`, `silu(w @ x) * (w_up @ x)`."""
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    totals, ups = tl.zeros((ROWS, BLOCK // 8), tl.float32), tl.zeros((ROWS, BLOCK // 8), tl.float32)
    for start in range(0, k, BLOCK):
        col = start + tl.arange(0, BLOCK)[None, :]
        offsets, inside = row * k + col, (row < n) & (col < k)
        values = tl.load(x + col, col < k, 0.0).to(tl.float32)
        products = tl.load(w + offsets, inside, 0.0) * values
        totals += tl.sum(products.reshape(ROWS, BLOCK // 8, 8), 2)
        if w_up is not None:
            products = tl.load(w_up + offsets, inside, 0.0) * values
            ups += tl.sum(products.reshape(ROWS, BLOCK // 8, 8), 2)
    total = tl.sum(totals, 1, keep_dims=True)
    if w_up is not None:
        total *= tl.sigmoid(total) * tl.sum(ups, 1, keep_dims=True)
    tl.store(y + row, total.to(y.dtype.element_ty), row < n)


def run(x, w_gate, w_up, w_down, *, rows, block, per_thread, overlap):
    def product(x, w, w_up):
        n, k = w.shape
        y = x.new_empty((1, n))
        project[(triton.cdiv(n, rows),)](
            x, w, w_up, y, n, k, rows, block,
            num_warps=block // (32 * per_thread), launch_pdl=overlap,
        )  # fmt: skip
        return y

    return product(product(x, w_gate, w_up), w_down, None)
