"""A plain, correct decode step of attention for the specimens to edit: one program a query head."""

import torch
import triton
import triton.language as tl


@triton.jit
def rotated(x, cos, sin, d, dim):
    turned = tl.load(x + (d + dim // 2) % dim).to(tl.float32) * tl.where(d < dim // 2, -1, 1)
    own = tl.load(x + d, d < dim, 0.0).to(tl.float32)
    return own * tl.load(cos + d, d < dim, 0.0) + turned * tl.load(sin + d, d < dim, 0.0)


@triton.jit
def step(
    q, k, v, k_cache, v_cache, position, mask, scale, cos, sin, o, heads, group, seq, dim,
    DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    head, d, new = tl.program_id(0).to(tl.int64), tl.arange(0, DIM), tl.load(position)
    batch, cache = head // heads, head // group
    query = rotated(q + head * dim, cos + batch * dim, sin + batch * dim, d, dim) * scale
    key = rotated(k + cache * dim, cos + batch * dim, sin + batch * dim, d, dim)
    key, value = key.to(k.dtype.element_ty), tl.load(v + cache * dim + d, d < dim, 0.0)
    row, writes = (cache * seq + new) * dim + d, (head % group == 0) & (d < dim)
    tl.store(k_cache + row, key, writes)
    tl.store(v_cache + row, value, writes)
    top = -1e30
    total = 0.0
    result = tl.zeros((DIM,), tl.float32)
    for start in range(0, seq, BLOCK):
        token = start + tl.arange(0, BLOCK)[:, None]
        live = tl.load(mask + batch * seq + token, token < seq, 0)
        at = (cache * seq + token) * dim + d
        keys = tl.where(token == new, key, tl.load(k_cache + at, live & (d < dim), 0.0))
        values = tl.where(token == new, value, tl.load(v_cache + at, live & (d < dim), 0.0))
        scores = tl.where(live, tl.sum(keys * query, 1, keep_dims=True), -float("inf"))
        higher = tl.maximum(top, tl.max(scores))
        weights, decay = tl.exp(scores - higher), tl.exp(top - higher)
        total = total * decay + tl.sum(weights)
        result = result * decay + tl.sum(weights * values, 0)
        top = higher
    tl.store(o + head * dim + d, (result / total).to(o.dtype.element_ty), d < dim)


def run(q, k, v, k_cache, v_cache, position, mask, scale, cos, sin):
    (batch, kv_heads, seq, dim), heads = k_cache.shape, q.shape[1]
    o = torch.empty_like(q)
    step[(batch * heads,)](
        q, k, v, k_cache, v_cache, position, mask, scale, cos, sin, o,
        heads, heads // kv_heads, seq, dim, triton.next_power_of_2(dim), 128,
    )  # fmt: skip
    return o
