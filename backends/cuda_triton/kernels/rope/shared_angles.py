"""Rotary embedding in which a program turns the same pairs of several heads, by the same angles.

A head's pairs are numbered straight through its tokens, as the tables are, so no lane is wasted
on a head size that is not a power of two.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SPACE = {
    "pairs": [1024, 2048, 512],
    "heads": [2, 1, 4],
    "warps": [4, 8],
    "overlap": [False, True],
}


def supports(case, params):
    per_thread = params["pairs"] * params["heads"] // (32 * params["warps"])
    return 8 <= per_thread <= 16 and (case.device.capability >= 90 or not params["overlap"])


@triton.jit
def rope(
    x, cos, sin, y, heads, seq,
    HALF: tl.constexpr, INTERLEAVED: tl.constexpr, HEADS: tl.constexpr, PAIRS: tl.constexpr,
    launch_pdl: tl.constexpr,
):  # fmt: skip
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    pairs = tl.cast(seq, tl.int64) * HALF
    blocks = tl.cdiv(pairs, PAIRS).to(tl.int32)
    first = (tl.program_id(0) % blocks).to(tl.int64) * PAIRS
    head = (tl.program_id(0) // blocks).to(tl.int64) * HEADS + tl.arange(0, HEADS)[:, None]
    pair = first + tl.arange(0, PAIRS)[None, :]
    if INTERLEAVED:
        col = 2 * first + tl.arange(0, 2 * PAIRS)[None, :]
        offsets, inside = 2 * pairs * head + col, (head < heads) & (col < 2 * pairs)
        a, b = tl.load(x + offsets, inside).reshape(HEADS, PAIRS, 2).split()
    else:
        offsets = 2 * pairs * head + pair + pair // HALF * HALF
        inside = (head < heads) & (pair < pairs)
        a = tl.load(x + offsets, inside)
        b = tl.load(x + offsets + HALF, inside)
    cosines = tl.load(cos + pair, pair < pairs).to(tl.float32)
    sines = tl.load(sin + pair, pair < pairs).to(tl.float32)
    turned_a = (a * cosines - b * sines).to(y.dtype.element_ty)
    turned_b = (a * sines + b * cosines).to(y.dtype.element_ty)
    if INTERLEAVED:
        tl.store(y + offsets, tl.interleave(turned_a, turned_b), inside)
    else:
        tl.store(y + offsets, turned_a, inside)
        tl.store(y + offsets + HALF, turned_b, inside)


def run(x, cos, sin, *, interleaved, pairs, heads, warps, overlap):
    all_heads, (seq, half) = x.shape[0] * x.shape[1], cos.shape
    y = torch.empty_like(x)
    # A short sequence leaves room for more heads.
    width = min(pairs, triton.next_power_of_2(seq * half))
    height = heads * pairs // width
    rope[(triton.cdiv(all_heads, height) * triton.cdiv(seq * half, width),)](
        x, cos, sin, y, all_heads, seq, half, interleaved, height, width,
        num_warps=warps, launch_pdl=overlap,
    )  # fmt: skip
    return y
