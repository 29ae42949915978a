"""The sum or maximum of each row, for rows of any length.

A row's ragged ends are peeled off, so that the rest comes in aligned vectors even if its length is
odd. Too few rows to fill the card are each shared by several programs, which take its blocks in
turn; a second kernel combines their float32 results in a fixed order.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SPACE = {"block": [4096, 2048, 8192], "warps": [8, 4, 16], "overlap": [False, True]}
PROGRAMS_A_PROCESSOR, MOST_PIECES = 4, 1024
LINE = tl.constexpr(64)  # Elements that fill whole cache lines.


def supports(case, params):
    per_thread = params["block"] // (32 * params["warps"])
    return 16 <= per_thread <= 32 and (case.device.capability >= 90 or not params["overlap"])


@triton.jit
def peel(first, cols):
    """A row's whole lines, as a start and a length; and the places around them, with a mask."""
    body = (first + LINE - 1) // LINE * LINE
    head = tl.minimum(body - first, cols)
    length = (cols - head) // LINE * LINE
    lanes = tl.arange(0, 2 * LINE)
    ends = tl.where(lanes < head, lanes, lanes + length)
    return body, length, first + ends, ends < cols


@triton.jit
def fold(values, AXIS: tl.constexpr, MAX: tl.constexpr):
    return tl.max(values.to(tl.float32), AXIS) if MAX else tl.sum(values.to(tl.float32), AXIS)


@triton.jit
def combine(a, b, MAX: tl.constexpr):
    return tl.maximum(a, b) if MAX else a + b


@triton.jit
def reduce(
    x, y, cols,
    MAX: tl.constexpr, VECTOR: tl.constexpr, BLOCK: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    row, piece, pieces = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    nothing = float("-inf") if MAX else 0.0
    body, length, ends, in_ends = peel(row * cols, cols)
    edge = tl.load(x + ends, in_ends & (piece == 0), nothing)
    totals = tl.full((BLOCK // VECTOR,), nothing, tl.float32)
    lanes = tl.arange(0, BLOCK // VECTOR)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
    for step in range(piece, tl.cdiv(length, BLOCK), pieces):
        col = step * BLOCK + lanes
        values = tl.load(x + body + col, col < length, nothing)
        totals = combine(totals, fold(values, 1, MAX), MAX)
    total = combine(fold(totals, 0, MAX), fold(edge, 0, MAX), MAX)
    tl.store(y + row * pieces + piece, total.to(y.dtype.element_ty))


@triton.jit
def finish(partials, y, pieces, MAX: tl.constexpr, PIECES: tl.constexpr, launch_pdl: tl.constexpr):
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    row, piece = tl.program_id(0), tl.arange(0, PIECES)
    values = tl.load(partials + row * pieces + piece, piece < pieces, float("-inf") if MAX else 0.0)
    tl.store(y + row, fold(values, 0, MAX).to(y.dtype.element_ty))


@functools.cache
def processors(device):
    return torch.cuda.get_device_properties(device).multi_processor_count


def run(x, *, op, block, warps, overlap):
    rows, cols = x.shape
    wanted = PROGRAMS_A_PROCESSOR * processors(x.device) // rows
    pieces = max(1, min(wanted, triton.cdiv(cols, block), MOST_PIECES))
    y = x.new_empty(rows)
    partials = y if pieces == 1 else x.new_empty((rows, pieces), dtype=torch.float32)
    reduce[rows, pieces](
        x, partials, cols, op == "max", 16 // x.itemsize, block,
        num_warps=warps, launch_pdl=overlap,
    )  # fmt: skip
    if pieces > 1:
        padded = triton.next_power_of_2(pieces)
        finish[(rows,)](partials, y, pieces, op == "max", padded, num_warps=1, launch_pdl=overlap)
    return y
