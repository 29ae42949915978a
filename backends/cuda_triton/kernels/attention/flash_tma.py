"""Flash attention for Hopper and later, whose tiles are moved by the copy engine (TMA).

That frees the registers that addresses would take, and clips a ragged sequence or head at no cost.
Under a causal mask the longest tiles start first, so that the short ones fill the gaps at the end.
"""

import math

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

SPACE = {
    "block_m": [64, 128],
    "block_n": [64, 128],
    "warps": [4, 8],
    "stages": [3, 2, 4],
    "overlap": [True, False],
}
BAND_BYTES = 1 << 23  # Of keys and values that are in use at once, and should stay in L2.


def supports(case, params):
    m, n, warps = params["block_m"], params["block_n"], params["warps"]
    width = max(16, triton.next_power_of_2(case.head_dim))
    return (
        case.device.capability >= 90
        and case.dtype != "float32"
        and case.head_dim in range(8, 257, 8)
        and 2 * (m + 2 * n * params["stages"]) * width < case.device.shared_memory
        and warps <= m // 16
        and m * (n + width) // (32 * warps) <= 192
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
    SCALE: tl.constexpr, CAUSAL: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, WIDTH: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    head, first = assignment(heads, seq, band, BLOCK_M)
    rows, kv_head = first + tl.arange(0, BLOCK_M), head // group
    queries = q.load([head, first, 0]).reshape(BLOCK_M, WIDTH)
    top = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    result = tl.zeros((BLOCK_M, WIDTH), tl.float32)
    unmasked = first + 1 if CAUSAL else seq
    for start in range(0, tl.minimum(first + BLOCK_M, seq) if CAUSAL else seq, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        scores = tl.dot(queries, k.load([kv_head, start, 0]).reshape(BLOCK_N, WIDTH).T)
        if start + BLOCK_N > unmasked:
            seen = keys[None, :] <= rows[:, None] if CAUSAL else keys[None, :] < seq
            scores = tl.where(seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
        powers, decay = tl.exp2(scores * SCALE - new_top[:, None]), tl.exp2(top - new_top)
        total = total * decay + tl.sum(powers, 1)
        values = v.load([kv_head, start, 0]).reshape(BLOCK_N, WIDTH)
        result = tl.dot(powers.to(values.dtype), values, result * decay[:, None])
        top = new_top
    result *= (1 / total)[:, None]
    o.store([head, first, 0], result.to(o.dtype).reshape(1, BLOCK_M, WIDTH))


def run(q, k, v, *, causal, block_m, block_n, warps, stages, overlap):
    batch, heads, seq, dim = q.shape
    o = torch.empty_like(q)
    group, width = heads // k.shape[1], max(16, triton.next_power_of_2(dim))
    band = min(batch * heads, group * max(1, BAND_BYTES // (2 * seq * dim * q.itemsize)))

    def tiles(array, rows):
        return TensorDescriptor.from_tensor(array.view(-1, seq, dim), [1, rows, width])

    attention[(batch * heads * triton.cdiv(seq, block_m),)](
        tiles(q, block_m), tiles(k, block_n), tiles(v, block_n), tiles(o, block_m),
        batch * heads, group, seq, band,
        math.log2(math.e) / math.sqrt(dim), causal, block_m, block_n, width,
        num_warps=warps, num_stages=stages, launch_pdl=overlap,
    )  # fmt: skip
    return o
