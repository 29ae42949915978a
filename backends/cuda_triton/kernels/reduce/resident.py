"""The sum or maximum of each row, for rows short enough to be loaded at once.

Short rows go several to a program, so that each program still moves enough bytes. A row is held in
parts of one vector a thread, so a length that is not a power of two wastes less than one part. It
comes as a count of vectors, which lets the compiler prove that the loads are aligned.
"""

import math

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SPACE = {
    "elements": [4096, 8192, 2048],
    "per_thread": [16, 32, 8],
    "evict": ["", "evict_first"],
    "overlap": [False, True],
}


def supports(case, params):
    return case.cols <= 16384 and (case.device.capability >= 90 or not params["overlap"])


@triton.jit
def reduce(
    x, y, MAX: tl.constexpr, EVICT: tl.constexpr, rows, vectors,
    VECTOR: tl.constexpr, ROWS: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr,
    launch_pdl: tl.constexpr,
):  # fmt: skip
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    cols = vectors * VECTOR
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes = tl.arange(0, PART)[None, :]
    nothing = float("-inf") if MAX else 0.0
    totals = tl.full((ROWS, PART), nothing, tl.float32)
    for part in tl.static_range(PARTS):
        col = part * PART + lanes
        offsets, inside = row * cols + col, (row < rows) & (col < cols)
        values = tl.load(x + offsets, inside, nothing, eviction_policy=EVICT).to(tl.float32)
        totals = tl.maximum(totals, values) if MAX else totals + values
    result = tl.max(totals, 1, keep_dims=True) if MAX else tl.sum(totals, 1, keep_dims=True)
    tl.store(y + row, result.to(y.dtype.element_ty), row < rows)


def run(x, *, op, elements, per_thread, evict, overlap):
    rows, cols = x.shape
    y = x.new_empty(rows)
    width, vector = triton.next_power_of_2(cols), math.gcd(cols, 8)
    height = min(max(1, elements // width), triton.next_power_of_2(rows))
    warps = min(16, max(1, height * width // (32 * per_thread)))
    part = min(width, max(64, 256 * warps // height))
    reduce[(triton.cdiv(rows, height),)](
        x, y, op == "max", evict, rows,
        cols // vector, vector, height, part, triton.cdiv(cols, part),
        num_warps=warps, launch_pdl=overlap,
    )  # fmt: skip
    return y
