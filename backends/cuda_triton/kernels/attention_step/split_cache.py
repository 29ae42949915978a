"""A decode step of attention, with each cache split among several programs.

A group's query heads are the rows of one matrix product, so its keys and values are read once. Each
program norms and rotates the queries for itself, and reads only from the first to the last of its
blocks that the mask shows. The new token never comes from the cache: the first split starts from
it, and writes it. A second kernel merges the splits, and is left out where the batch alone fills
the card.
"""

import functools
import math

import torch
import triton
import triton.language as tl

SPACE = {"block": [32, 64, 128], "programs": [2, 1, 4], "stages": [3, 4]}
MOST_SPLITS, MERGED_AT_ONCE = 256, 2048
LOWEST = tl.constexpr(-1e30)  # A running maximum of -inf would give NaN.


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
    return shared_bytes <= case.device.shared_memory


@triton.jit
def treated(
    rows, live, weight, eps, cos, sin, batch,
    DIM: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr, NORM: tl.constexpr,
):  # fmt: skip
    """Heads, given as a column of pointers, after their norm and rotation."""
    dims = tl.arange(0, WIDTH)[None, :]
    inside = dims < DIM
    other = dims ^ 1 if ROPE == "interleaved" else (dims + DIM // 2) % DIM
    x = tl.load(rows + dims, live & inside, 0.0).to(tl.float32)
    squares = x * x
    if NORM != "none":
        offset: tl.constexpr = 1 if NORM == "rms_offset" else 0
        x *= tl.load(weight + dims, inside, 0.0).to(tl.float32) + offset
    if ROPE != "none":
        turned = tl.load(rows + other, live & inside, 0.0).to(tl.float32)
        if NORM != "none":
            turned *= tl.load(weight + other, inside, 0.0).to(tl.float32) + offset
        x *= tl.load(cos + batch * DIM + dims, inside, 0.0)
        turned = tl.where(dims < other, -turned, turned)
        x += turned * tl.load(sin + batch * DIM + dims, inside, 0.0)
    if NORM != "none":
        x *= tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / DIM + eps)
    return x.to(rows.dtype.element_ty)


@triton.jit
def attend(
    q, k, v, k_cache, v_cache, position, mask, scale, cos, sin, q_weight, k_weight, eps,
    partials, logs, kv_heads, seq, splits,
    GROUP: tl.constexpr, DIM: tl.constexpr, ROPE: tl.constexpr, NORM: tl.constexpr,
    HEIGHT: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr, SCAN: tl.constexpr,
):  # fmt: skip
    """Attention over one split, and the base 2 logarithm of its weight among the splits."""
    tiles: tl.constexpr = (GROUP + HEIGHT - 1) // HEIGHT
    own, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    cache = (own // tiles).to(tl.int64)
    k_cache, v_cache = k_cache + cache * seq * DIM, v_cache + cache * seq * DIM
    batch, at = cache // kv_heads, tl.load(position)
    mask += batch * seq
    lanes, dims = tl.arange(0, BLOCK), tl.arange(0, WIDTH)[None, :]
    fits = (at >= 0) & (at < seq)
    starts = (split == 0) & tl.load(mask + at, fits, 0)

    member = own % tiles * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    head, single = cache * GROUP + member, tl.zeros((1, 1), tl.int32)
    value = tl.load(v + cache * DIM + dims, dims < DIM, 0.0)
    queries = treated(
        q + head * DIM, member < GROUP, q_weight, eps, cos, sin, batch, DIM, WIDTH, ROPE, NORM
    )
    new_key = k + cache * DIM + single
    key = treated(new_key, single == 0, k_weight, eps, cos, sin, batch, DIM, WIDTH, ROPE, NORM)
    begin, end = seq + 0 * split, 0
    for first in range(split * BLOCK, seq, SCAN * splits * BLOCK):
        corners = first + tl.arange(0, SCAN)[:, None] * splits * BLOCK
        shown = tl.load(mask + corners + lanes[None, :], corners + lanes[None, :] < seq, 0)
        begin = tl.minimum(begin, tl.min(tl.where(shown, corners, seq)))
        end = tl.maximum(end, tl.max(tl.where(shown, corners + 1, 0)))
    if fits & (tl.program_id(0) % (splits * tiles) == 0):
        tl.store(k_cache + at * DIM + dims, key, dims < DIM)
        tl.store(v_cache + at * DIM + dims, value, dims < DIM)

    top = tl.where(starts, tl.sum(queries.to(tl.float32) * key, 1) * scale, LOWEST)
    totals = tl.zeros((HEIGHT, BLOCK), tl.float32) + tl.where(starts & (lanes == 0), 1.0, 0.0)
    result = tl.zeros((HEIGHT, WIDTH), tl.float32) + tl.where(starts, value.to(tl.float32), 0.0)
    for corner in range(begin, end, splits * BLOCK):
        token = corner + lanes
        places = token[:, None].to(tl.int64) * DIM + dims
        inside = (token[:, None] < seq) & (dims < DIM)
        keys = tl.load(k_cache + places, inside, 0.0, eviction_policy="evict_first")
        values = tl.load(v_cache + places, inside, 0.0, eviction_policy="evict_first")
        live = tl.load(mask + token, token < seq, 0) & (token != at)
        scores = tl.dot(queries, keys.T, input_precision="ieee") * scale
        scores = tl.where(live[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        powers, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)[:, None]
        totals = totals * decay + powers
        result = tl.dot(powers.to(values.dtype), values, result * decay, input_precision="ieee")
        top = new_top
    total = tl.maximum(tl.sum(totals, 1), 1e-30)  # A split that is all hidden has 0.
    place = head * splits + split
    result = (result * (1 / total)[:, None]).to(partials.dtype.element_ty)
    tl.store(partials + place * DIM + dims, result, (member < GROUP) & (dims < DIM))
    if logs is not None:
        tl.store(logs + place, (top + tl.log2(total))[:, None], member < GROUP)


@triton.jit
def merge(partials, logs, o, splits, DIM: tl.constexpr, SPLITS: tl.constexpr, WIDTH: tl.constexpr):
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


def run(
    q, k, v, k_cache, v_cache, position, mask, scale, *rest, rope, norm, block, programs, stages
):
    (batch, kv_heads, seq, dim), heads = k_cache.shape, q.shape[1]
    angles = (None, None) if rope == "none" else rest[:2]
    norms = (None, None, 0.0) if norm == "none" else rest[-3:]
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
        q, k, v, k_cache, v_cache, position, mask, scale * math.log2(math.e), *angles, *norms,
        partials, logs, kv_heads, seq, splits, group, dim, rope, norm, height, block, width,
        1 if splits == blocks else 16, num_warps=4, num_stages=stages,
    )  # fmt: skip
    if splits > 1:
        padded = triton.next_power_of_2(splits)
        part = min(width, 32, MERGED_AT_ONCE // padded)
        warps = max(1, padded * part // 1024)
        merge[batch * heads, triton.cdiv(dim, part)](
            partials, logs, o, splits, dim, padded, part, num_warps=warps
        )
    return o
