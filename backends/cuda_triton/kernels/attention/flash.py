"""Flash attention for any card: a program takes a tile of queries past all the keys that it sees.

Scores never leave registers, and only the blocks on the diagonal or at the end are masked. Under
a causal mask the longest tiles start first, so that the short ones fill the gaps at the end.
"""

import math

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SPACE = {
    "block_m": [64, 128],
    "block_n": [64, 128, 32],
    "warps": [4, 8],
    "stages": [2, 3, 4],
    "precision": ["ieee", "tf32x3"],
    "overlap": [False, True],
}
BAND_BYTES = 1 << 23  # Of keys and values that are in use at once, and should stay in L2.


def tile(block_m, block_n, head_dim, itemsize):
    """`SPACE` is for 16-bit heads of up to 128. Larger rows get fewer to a tile."""
    width = max(16, triton.next_power_of_2(head_dim))
    shrink = max(1, width * itemsize // 256)
    return max(16, block_m // max(1, shrink // 2)), max(16, block_n // shrink), width


def supports(case, params):
    itemsize = 4 if case.dtype == "float32" else 2
    m, n, width = tile(params["block_m"], params["block_n"], case.head_dim, itemsize)
    return (
        (m + 2 * n * (params["stages"] - 1)) * width * itemsize <= case.device.shared_memory
        and params["warps"] <= params["block_m"] // 16
        and m * (n + width) // (32 * params["warps"]) <= 192
        and (params["precision"] == "ieee" or (itemsize == 4 and case.device.capability >= 80))
        and (case.device.capability >= 90 or not params["overlap"])
    )


@triton.jit
def assignment(heads, seq, band, BLOCK_M: tl.constexpr):
    """This program's head and first query. In each band of heads, the last queries go first."""
    tiles = tl.cdiv(seq, BLOCK_M)
    first = tl.program_id(0) // (band * tiles) * band
    place, size = tl.program_id(0) - first * tiles, tl.minimum(heads - first, band)
    return first + place % size, (tiles - 1 - place // size) * BLOCK_M


@triton.jit
def attention(
    q, k, v, o, heads, group, seq, band,
    DIM: tl.constexpr, SCALE: tl.constexpr, CAUSAL: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, WIDTH: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    head, first = assignment(heads, seq, band, BLOCK_M)
    rows, dims = first + tl.arange(0, BLOCK_M), tl.arange(0, WIDTH)[None, :]
    own = (head.to(tl.int64) * seq + rows[:, None]) * DIM + dims
    in_own = (rows[:, None] < seq) & (dims < DIM)
    queries = tl.load(q + own, in_own, 0.0)
    first_key = (head // group).to(tl.int64) * seq
    lanes = tl.arange(0, BLOCK_N)[:, None] * DIM + dims
    top = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    result = tl.zeros((BLOCK_M, WIDTH), tl.float32)
    unmasked = first + 1 if CAUSAL else seq
    for start in range(0, tl.minimum(first + BLOCK_M, seq) if CAUSAL else seq, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        corner, inside = (first_key + start) * DIM, (keys[:, None] < seq) & (dims < DIM)
        key_tile = tl.load(k + corner + lanes, inside, 0.0)
        scores = tl.dot(queries, key_tile.T, input_precision=PRECISION)
        if start + BLOCK_N > unmasked:
            seen = keys[None, :] <= rows[:, None] if CAUSAL else keys[None, :] < seq
            scores = tl.where(seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
        powers, decay = tl.exp2(scores * SCALE - new_top[:, None]), tl.exp2(top - new_top)
        total = total * decay + tl.sum(powers, 1)
        values = tl.load(v + corner + lanes, inside, 0.0)
        result *= decay[:, None]
        result = tl.dot(powers.to(values.dtype), values, result, input_precision=PRECISION)
        top = new_top
    tl.store(o + own, (result * (1 / total)[:, None]).to(o.dtype.element_ty), in_own)


def run(q, k, v, *, causal, block_m, block_n, warps, stages, precision, overlap):
    batch, heads, seq, dim = q.shape
    o = torch.empty_like(q)
    group = heads // k.shape[1]
    band = min(batch * heads, group * max(1, BAND_BYTES // (2 * seq * dim * q.itemsize)))
    block_m, block_n, width = tile(block_m, block_n, dim, q.itemsize)
    attention[(batch * heads * triton.cdiv(seq, block_m),)](
        q, k, v, o, batch * heads, group, seq, band,
        dim, math.log2(math.e) / math.sqrt(dim), causal, precision, block_m, block_n, width,
        num_warps=warps, num_stages=stages, launch_pdl=overlap,
    )  # fmt: skip
    return o
