"""Attention for one new token, with the live part of each cache split among several programs.

A group's query heads are the rows of one matrix product, so its keys and values are read once.
There are as many splits as give each processor `programs` programs. A second kernel merges their
float32 results in a fixed order, and is left out where the batch alone fills the card.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SPACE = {
    "block": [32, 64, 128],
    "programs": [2, 1, 4, 32],
    "stages": [3, 4, 6],
    "overlap": [False, True],
}
MOST_SPLITS, MERGED_AT_ONCE = 256, 2048


def tile(block, group, head_dim, itemsize):
    """`SPACE` is for 16-bit heads of up to 128. Larger rows get fewer to a tile."""
    width = max(16, triton.next_power_of_2(head_dim))
    shrink = max(1, width * itemsize // 256)
    height = max(16, min(64 // shrink, triton.next_power_of_2(group)))
    return height, max(16, block // shrink), width


def supports(case, params):
    itemsize = 4 if case.dtype == "float32" else 2
    m, n, width = tile(params["block"], case.heads // case.kv_heads, case.head_dim, itemsize)
    shared_bytes = (m + 2 * n * (params["stages"] - 1)) * width * itemsize
    return shared_bytes <= case.device.shared_memory and (
        case.device.capability >= 90 or not params["overlap"]
    )


@triton.jit
def attend(
    q, k, v, lengths, partials, logs, kv_heads, seq, splits,
    GROUP: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr,
    HEIGHT: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """Attention over one split, and the base 2 logarithm of its weight among the splits."""
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    tiles: tl.constexpr = (GROUP + HEIGHT - 1) // HEIGHT
    own, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    cache = own // tiles
    length = tl.load(lengths + cache // kv_heads)
    member = own % tiles * HEIGHT + tl.arange(0, HEIGHT)
    head, dims = cache.to(tl.int64) * GROUP + member, tl.arange(0, WIDTH)[None, :]
    in_own = (member[:, None] < GROUP) & (dims < DIM)
    queries = tl.load(q + head[:, None] * DIM + dims, in_own, 0.0)
    lanes = tl.arange(0, BLOCK)[:, None] * DIM + dims
    top = tl.full((HEIGHT,), float("-inf"), tl.float32)
    totals = tl.zeros((HEIGHT, BLOCK), tl.float32)
    result = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for step in range(split, tl.cdiv(length, BLOCK), splits):
        live = step * BLOCK + tl.arange(0, BLOCK) < length
        corner = (cache.to(tl.int64) * seq + step * BLOCK) * DIM
        inside = live[:, None] & (dims < DIM)
        keys = tl.load(k + corner + lanes, inside, 0.0, eviction_policy="evict_first")
        values = tl.load(v + corner + lanes, inside, 0.0, eviction_policy="evict_first")
        scores = tl.dot(queries, keys.T, input_precision="ieee") * SCALE
        scores = tl.where(live[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        powers, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)[:, None]
        totals = totals * decay + powers
        result = tl.dot(powers.to(values.dtype), values, result * decay, input_precision="ieee")
        top = new_top
    total = tl.maximum(tl.sum(totals, 1), 1e-30)  # A split past the length has 0.
    place = head * splits + split
    result = (result * (1 / total)[:, None]).to(partials.dtype.element_ty)
    tl.store(partials + place[:, None] * DIM + dims, result, in_own)
    if logs is not None:
        tl.store(logs + place, top + tl.log2(total), member < GROUP)


@triton.jit
def merge(
    partials, logs, o, splits,
    DIM: tl.constexpr, SPLITS: tl.constexpr, WIDTH: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()
    head, split = tl.program_id(0), tl.arange(0, SPLITS)
    dims = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    place = head * splits + split
    inside = (split[:, None] < splits) & (dims[None, :] < DIM)
    results = tl.load(partials + place[:, None] * DIM + dims[None, :], inside, 0.0)
    log = tl.load(logs + place, split < splits, float("-inf"))
    weights = tl.exp2(log - tl.max(log, 0))
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(o + head * DIM + dims, merged.to(o.dtype.element_ty), dims < DIM)


@functools.cache
def processors(device):
    return torch.cuda.get_device_properties(device).multi_processor_count


def run(q, k_cache, v_cache, lengths, *, block, programs, stages, overlap):
    (batch, kv_heads, seq, dim), heads = k_cache.shape, q.shape[1]
    group = heads // kv_heads
    height, block, width = tile(block, group, dim, q.itemsize)
    tiles, blocks = batch * kv_heads * triton.cdiv(group, height), triton.cdiv(seq, block)
    most = max(1, min(programs * processors(q.device) // tiles, MOST_SPLITS))
    splits = triton.cdiv(blocks, triton.cdiv(blocks, most))  # No more than shorten the longest.
    o = torch.empty_like(q)
    partials, logs = o, None
    if splits > 1:
        partials = q.new_empty((batch * heads, splits, dim), dtype=torch.float32)
        logs = q.new_empty((batch * heads, splits), dtype=torch.float32)
    attend[(tiles * splits,)](
        q, k_cache, v_cache, lengths, partials, logs, kv_heads, seq, splits,
        group, dim, math.log2(math.e) / math.sqrt(dim), height, block, width,
        num_warps=4, num_stages=stages, launch_pdl=overlap,
    )  # fmt: skip
    if splits > 1:
        padded = triton.next_power_of_2(splits)
        part = min(width, 32, MERGED_AT_ONCE // padded)
        merge[batch * heads, triton.cdiv(dim, part)](
            partials, logs, o, splits, dim, padded, part,
            num_warps=max(1, padded * part // 1024), launch_pdl=overlap,
        )  # fmt: skip
    return o
