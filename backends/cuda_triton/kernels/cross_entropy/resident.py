"""Cross entropy over few classes: a program holds several whole rows, and adds up their losses.

A row is held in parts of one vector a thread, so a short one stays within a warp. A second kernel
adds the programs' sums in a fixed order, which gives the same bits every time.
"""

import math

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SPACE = {"elements": [8192, 4096, 16384], "per_thread": [32, 16, 64], "overlap": [False, True]}
LOG2_E = tl.constexpr(math.log2(math.e))
IGNORED = tl.constexpr(-100)


def supports(case, params):
    return case.cols <= 16384 and (case.device.capability >= 90 or not params["overlap"])


@triton.jit
def add_losses(
    logits, targets, sums, counts, rows, vectors,
    VECTOR: tl.constexpr, ROWS: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr,
    launch_pdl: tl.constexpr,
):  # fmt: skip
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    cols = vectors * VECTOR
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    lanes = tl.arange(0, PART)[None, :]
    label = tl.load(targets + row, row < rows, IGNORED)
    values = ()
    tops = tl.full((ROWS, PART), float("-inf"), tl.float32)
    for part in tl.static_range(PARTS):
        col = part * PART + lanes
        offsets, inside = row[:, None] * cols + col, (row[:, None] < rows) & (col < cols)
        values += (tl.load(logits + offsets, inside, float("-inf")).to(tl.float32),)
        tops = tl.maximum(tops, values[part])
    counted = label != IGNORED
    picked = tl.load(logits + row * cols + label, counted, 0.0)
    top = tl.max(tops, 1)
    powers = tl.zeros((ROWS, PART), tl.float32)
    for part in tl.static_range(PARTS):
        powers += tl.exp2((values[part] - top[:, None]) * LOG2_E)
    losses = top - picked + tl.log(tl.sum(powers, 1))
    tl.store(sums + tl.program_id(0), tl.sum(tl.where(counted, losses, 0.0)))
    tl.store(counts + tl.program_id(0), tl.sum(counted.to(tl.int32)))


@triton.jit
def average(sums, counts, mean, programs, BLOCK: tl.constexpr, launch_pdl: tl.constexpr):
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    total, count = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, programs, BLOCK):
        places = start + tl.arange(0, BLOCK)
        total += tl.load(sums + places, places < programs, 0.0)
        count += tl.load(counts + places, places < programs, 0)
    tl.store(mean, (tl.sum(total) / tl.sum(count)).to(mean.dtype.element_ty))


def run(logits, targets, *, elements, per_thread, overlap):
    rows, cols = logits.shape
    width, vector = triton.next_power_of_2(cols), math.gcd(cols, 8)
    height = min(max(1, elements // width), triton.next_power_of_2(rows))
    warps = min(16, max(1, height * width // (32 * per_thread)))
    part = min(width, max(64, 256 * warps // height))
    programs = triton.cdiv(rows, height)
    sums = logits.new_empty(programs, dtype=torch.float32)
    counts = logits.new_empty(programs, dtype=torch.int32)
    mean = logits.new_empty(())
    add_losses[(programs,)](
        logits, targets, sums, counts, rows,
        cols // vector, vector, height, part, triton.cdiv(cols, part),
        num_warps=warps, launch_pdl=overlap,
    )  # fmt: skip
    average[(1,)](sums, counts, mean, programs, 4096, num_warps=16, launch_pdl=overlap)
    return mean
