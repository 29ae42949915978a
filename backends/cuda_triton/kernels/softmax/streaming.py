"""Softmax for rows of any length: one pass finds the maximum and the sum, a second one writes.

A row's ragged ends are peeled off, so that the rest moves in aligned vectors even if its length is
odd. Each vector's place has a running maximum of its own, so threads meet only once. The second
pass goes backwards, to start with what is freshest in the caches.
"""

import math

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SPACE = {"block": [8192, 16384, 4096, 2048], "warps": [16, 32, 8, 4], "overlap": [False, True]}
LOG2_E = tl.constexpr(math.log2(math.e))
# Finite, so that a tile of nothing but -inf gives zeros and not NaN.
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
LINE = tl.constexpr(64)  # Elements that fill whole cache lines.


def supports(case, params):
    per_thread = params["block"] // (32 * params["warps"])
    return 8 <= per_thread <= 32 and (case.device.capability >= 90 or not params["overlap"])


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
def softmax(x, y, cols, VECTOR: tl.constexpr, BLOCK: tl.constexpr, launch_pdl: tl.constexpr):
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    body, length, ends, in_ends = peel(tl.program_id(0).to(tl.int64) * cols, cols)
    edge = tl.load(x + ends, in_ends, float("-inf"))
    tops = tl.full((BLOCK // VECTOR,), LOWEST, tl.float32)
    sums = tl.zeros((BLOCK // VECTOR,), tl.float32)
    lanes = tl.arange(0, BLOCK // VECTOR)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
    for start in range(0, length, BLOCK):
        col = start + lanes
        values = tl.load(x + body + col, col < length, float("-inf"), eviction_policy="evict_last")
        values = values.to(tl.float32)
        new_tops = tl.maximum(tops, tl.max(values, 1))
        sums = sums * power(tops - new_tops) + tl.sum(power(values - new_tops[:, None]), 1)
        tops = new_tops
    top = tl.maximum(tl.max(tops, 0), tl.max(edge.to(tl.float32), 0))
    edge_powers = power(edge - top)
    scale = 1 / (tl.sum(sums * power(tops - top), 0) + tl.sum(edge_powers, 0))
    tl.store(y + ends, (edge_powers * scale).to(y.dtype.element_ty), in_ends)
    blocks = tl.cdiv(length, BLOCK)
    for step in range(blocks):
        col = (blocks - 1 - step) * BLOCK + lanes
        values = tl.load(x + body + col, col < length, eviction_policy="evict_first")
        tl.store(y + body + col, (power(values - top) * scale).to(y.dtype.element_ty), col < length)


def run(x, *, block, warps, overlap):
    rows, cols = x.shape
    y = torch.empty_like(x)
    softmax[(rows,)](x, y, cols, 16 // x.itemsize, block, num_warps=warps, launch_pdl=overlap)
    return y
