"""Softmax for a few long rows, as in sampling: each row is cut into pieces that fill the card.

One kernel finds each piece's maximum and sum. A second merges those of its row, and writes.
"""

import math

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SPACE = {"block": [4096, 2048, 8192, 1024], "per_thread": [16, 8, 32], "overlap": [False, True]}
LOG2_E = tl.constexpr(math.log2(math.e))
# Finite, so that a tile of nothing but -inf gives zeros and not NaN.
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def supports(case, params):
    return (
        case.rows <= 2 * case.device.processors
        and case.cols <= 1024 * params["block"]
        and (case.device.capability >= 90 or not params["overlap"])
    )


@triton.jit
def load_piece(x, cols, BLOCK: tl.constexpr):
    col = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(1).to(tl.int64) * cols + col, col < cols
    return tl.load(x + offsets, inside, float("-inf")).to(tl.float32), offsets, inside


@triton.jit
def measure(
    x, tops, sums, vectors, VECTOR: tl.constexpr, BLOCK: tl.constexpr, launch_pdl: tl.constexpr
):
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    values, _, _ = load_piece(x, vectors * VECTOR, BLOCK)
    top = tl.maximum(tl.max(values, 0), LOWEST)
    place = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tl.store(tops + place, top)
    tl.store(sums + place, tl.sum(tl.exp2((values - top) * LOG2_E), 0))


@triton.jit
def normalise(
    x, tops, sums, y, vectors,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, PIECES: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    values, offsets, inside = load_piece(x, vectors * VECTOR, BLOCK)
    pieces, piece = tl.num_programs(0), tl.arange(0, PIECES)
    places = tl.program_id(1) * pieces + piece
    piece_tops = tl.load(tops + places, piece < pieces, LOWEST)
    piece_sums = tl.load(sums + places, piece < pieces, 0.0)
    top = tl.max(piece_tops, 0)
    scale = 1 / tl.sum(piece_sums * tl.exp2((piece_tops - top) * LOG2_E), 0)
    tl.store(y + offsets, (tl.exp2((values - top) * LOG2_E) * scale).to(y.dtype.element_ty), inside)


def run(x, *, block, per_thread, overlap):
    rows, cols = x.shape
    pieces, vector = triton.cdiv(cols, block), math.gcd(cols, 8)
    tops, sums = (x.new_empty((rows, pieces), dtype=torch.float32) for _ in range(2))
    y = torch.empty_like(x)
    launch = {"num_warps": min(16, block // (32 * per_thread)), "launch_pdl": overlap}
    measure[pieces, rows](x, tops, sums, cols // vector, vector, block, **launch)
    normalise[pieces, rows](
        x, tops, sums, y, cols // vector, vector, block, triton.next_power_of_2(pieces), **launch
    )
    return y
