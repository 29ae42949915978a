"""Layer normalisation with whole rows in registers: memory is read once and written once.

Short rows go several to a program, so that each program still moves enough bytes. A row is held in
parts of one vector a thread, so a length that is not a power of two wastes less than one part. It
comes as a count of vectors, which lets the compiler prove that the loads are aligned.
"""

import math

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SPACE = {"elements": [4096, 2048, 8192], "per_thread": [32, 16, 8, 64], "overlap": [False, True]}


def supports(case, params):
    return case.cols <= 32768 and (case.device.capability >= 90 or not params["overlap"])


@triton.jit
def layernorm(
    x, weight, bias, y, eps, rows, vectors,
    VECTOR: tl.constexpr, ROWS: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr,
    launch_pdl: tl.constexpr,
):  # fmt: skip
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    cols = vectors * VECTOR
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes = tl.arange(0, PART)[None, :]
    values, centred, weights, biases = (), (), (), ()
    for part in tl.static_range(PARTS):
        col = part * PART + lanes
        offsets, inside = row * cols + col, (row < rows) & (col < cols)
        values += (tl.load(x + offsets, inside, 0.0).to(tl.float32),)
    for part in tl.static_range(PARTS):
        col = part * PART + lanes + 0 * row  # A load for each row needs no shared memory.
        weights += (tl.load(weight + col, col < cols),)
        biases += (tl.load(bias + col, col < cols),)
    sums, squares = tl.zeros((ROWS, PART), tl.float32), tl.zeros((ROWS, PART), tl.float32)
    for part in tl.static_range(PARTS):
        sums += values[part]
    mean = tl.sum(sums, 1, keep_dims=True) / cols
    for part in tl.static_range(PARTS):
        difference = values[part] - mean
        if part == PARTS - 1:
            difference = tl.where(part * PART + lanes < cols, difference, 0.0)
        centred += (difference,)
        squares += difference * difference
    scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / cols + eps)
    for part in tl.static_range(PARTS):
        col = part * PART + lanes
        offsets, inside = row * cols + col, (row < rows) & (col < cols)
        result = centred[part] * scale * weights[part] + biases[part]
        tl.store(y + offsets, result.to(y.dtype.element_ty), inside)


def run(x, weight, bias, eps, *, elements, per_thread, overlap):
    rows, cols = x.shape
    y = torch.empty_like(x)
    width, vector = triton.next_power_of_2(cols), math.gcd(cols, 8)
    height = min(max(1, elements // width), triton.next_power_of_2(rows))
    warps = min(16, max(1, height * width // (32 * per_thread)))
    part = min(width, max(64, 256 * warps // height))
    layernorm[(triton.cdiv(rows, height),)](
        x, weight, bias, y, eps, rows,
        cols // vector, vector, height, part, triton.cdiv(cols, part),
        num_warps=warps, launch_pdl=overlap,
    )  # fmt: skip
    return y
