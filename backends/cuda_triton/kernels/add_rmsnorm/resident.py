"""A sum and its RMS normalisation, with whole rows in registers: memory is passed over once.

Short rows go several to a program, so that each program still moves enough bytes. A row is held in
parts of one vector a thread, so a length that is not a power of two wastes less than one part. It
comes as a count of vectors, which lets the compiler prove that the loads are aligned.
"""

import math

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SPACE = {"elements": [4096, 2048, 8192], "per_thread": [16, 32, 8], "overlap": [False, True]}


def supports(case, params):
    return case.cols <= 32768 and (case.device.capability >= 90 or not params["overlap"])


@triton.jit
def add_rmsnorm(
    x, residual, weight, y, total, eps, rows, vectors,
    VECTOR: tl.constexpr, ROWS: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr,
    launch_pdl: tl.constexpr,
):  # fmt: skip
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    cols = vectors * VECTOR
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes = tl.arange(0, PART)[None, :]
    values, weights = (), ()
    for part in tl.static_range(PARTS):
        col = part * PART + lanes
        offsets, inside = row * cols + col, (row < rows) & (col < cols)
        left, right = tl.load(x + offsets, inside, 0.0), tl.load(residual + offsets, inside, 0.0)
        values += (left.to(tl.float32) + right,)
        # A load for each row needs no shared memory.
        weights += (tl.load(weight + col + 0 * row, inside),)
    squares = tl.zeros((ROWS, PART), tl.float32)
    for part in tl.static_range(PARTS):
        col = part * PART + lanes
        offsets, inside = row * cols + col, (row < rows) & (col < cols)
        tl.store(total + offsets, values[part].to(total.dtype.element_ty), inside)
        squares += values[part] * values[part]
    scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / cols + eps)
    for part in tl.static_range(PARTS):
        col = part * PART + lanes
        offsets, inside = row * cols + col, (row < rows) & (col < cols)
        tl.store(y + offsets, (values[part] * scale * weights[part]).to(y.dtype.element_ty), inside)


def run(x, residual, weight, eps, *, elements, per_thread, overlap):
    rows, cols = x.shape
    y, total = torch.empty_like(x), torch.empty_like(x)
    width, vector = triton.next_power_of_2(cols), math.gcd(cols, 8)
    height = min(max(1, elements // width), triton.next_power_of_2(rows))
    warps = min(16, max(1, height * width // (32 * per_thread)))
    part = min(width, max(64, 256 * warps // height))
    add_rmsnorm[(triton.cdiv(rows, height),)](
        x, residual, weight, y, total, eps, rows,
        cols // vector, vector, height, part, triton.cdiv(cols, part),
        num_warps=warps, launch_pdl=overlap,
    )  # fmt: skip
    return y, total
