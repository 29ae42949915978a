"""Cross entropy in one read of the logits, for any number of classes.

Each vector's place has a running maximum of its own, so threads meet only at a row's end, and an
element costs little more than one exp2. A row's ragged ends are peeled off, so that the rest comes
in aligned vectors even if its length is odd. Too few rows to fill the card are each shared by
several programs. A second kernel takes the mean in a fixed order, for the same bits every time.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SPACE = {"block": [4096, 2048, 8192], "warps": [8, 4, 16], "overlap": [False, True]}
PROGRAMS_A_PROCESSOR, MOST_PIECES = 4, 1024
LOG2_E = tl.constexpr(math.log2(math.e))
# Finite, so that a tile of nothing but -inf gives zeros and not NaN.
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
LINE = tl.constexpr(64)  # Elements that fill whole cache lines.
IGNORED = tl.constexpr(-100)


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
def power(exponent):
    return tl.exp2(exponent * LOG2_E)


@triton.jit
def piece_losses(
    logits, targets, losses, cols,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """The log of a piece's sum of powers, less the label's logit."""
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    row, piece, pieces = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    body, length, ends, in_ends = peel(row * cols, cols)
    label = tl.load(targets + row)
    edge = tl.load(logits + ends, in_ends & (piece == 0), float("-inf"))
    tops = tl.full((BLOCK // VECTOR,), LOWEST, tl.float32)
    sums = tl.zeros((BLOCK // VECTOR,), tl.float32)
    lanes = tl.arange(0, BLOCK // VECTOR)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
    for step in range(piece, tl.cdiv(length, BLOCK), pieces):
        col = step * BLOCK + lanes
        values = tl.load(logits + body + col, col < length, float("-inf"))
        values = values.to(tl.float32)
        new_tops = tl.maximum(tops, tl.max(values, 1))
        sums = sums * power(tops - new_tops) + tl.sum(power(values - new_tops[:, None]), 1)
        tops = new_tops
    picked = tl.load(logits + row * cols + label, label != IGNORED, 0.0)
    top = tl.maximum(tl.max(tops, 0), tl.max(edge.to(tl.float32), 0))
    total = tl.sum(sums * power(tops - top), 0) + tl.sum(power(edge - top), 0)
    tl.store(losses + row * pieces + piece, top - picked + tl.log(total))


@triton.jit
def average(
    losses, targets, mean, rows, pieces,
    ROWS: tl.constexpr, PIECES: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    total, count = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    piece = tl.arange(0, PIECES)[None, :]
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        counted = tl.load(targets + row, row < rows, IGNORED) != IGNORED
        inside = (row < rows) & (piece < pieces)
        loss = tl.load(losses + row * pieces + piece, inside, float("-inf"))
        if PIECES > 1:
            top = tl.max(loss, 1, keep_dims=True)
            loss = top + tl.log(tl.sum(power(loss - top), 1, keep_dims=True))
        total += tl.where(counted, loss, 0.0)
        count += counted.to(tl.float32)
    tl.store(mean, (tl.sum(total) / tl.sum(count)).to(mean.dtype.element_ty))


@functools.cache
def processors(device):
    return torch.cuda.get_device_properties(device).multi_processor_count


def run(logits, targets, *, block, warps, overlap):
    rows, cols = logits.shape
    wanted = PROGRAMS_A_PROCESSOR * processors(logits.device) // rows
    pieces = max(1, min(wanted, triton.cdiv(cols, block), MOST_PIECES))
    losses = logits.new_empty((rows, pieces), dtype=torch.float32)
    mean = logits.new_empty(())
    piece_losses[rows, pieces](
        logits, targets, losses, cols, 16 // logits.itemsize, block,
        num_warps=warps, launch_pdl=overlap,
    )  # fmt: skip
    padded = triton.next_power_of_2(pieces)
    height = min(4096 // padded, triton.next_power_of_2(rows))
    average[(1,)](
        losses, targets, mean, rows, pieces, height, padded, num_warps=16, launch_pdl=overlap
    )
    return mean
