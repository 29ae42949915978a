"""A plain, correct decoding attention for the specimens to edit: one program a query head."""

import torch
import triton
import triton.language as tl


@triton.jit
def decode(q, k, v, lengths, o, heads, group, seq, dim, DIM: tl.constexpr, BLOCK: tl.constexpr):
    head = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths + head // heads)
    d = tl.arange(0, DIM)
    query = tl.load(q + head * dim + d, d < dim, 0.0).to(tl.float32) * tl.rsqrt(dim * 1.0)
    top = -float("inf")
    total = 0.0
    result = tl.zeros((DIM,), tl.float32)
    for start in range(0, length, BLOCK):
        token = start + tl.arange(0, BLOCK)
        live = token < length
        at = (head // group * seq + token[:, None]) * dim + d
        keys = tl.load(k + at, live[:, None] & (d < dim), 0.0).to(tl.float32)
        values = tl.load(v + at, live[:, None] & (d < dim), 0.0).to(tl.float32)
        scores = tl.where(live, tl.sum(keys * query, 1), -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 0))
        weights, decay = tl.exp(scores - higher), tl.exp(top - higher)
        total = total * decay + tl.sum(weights, 0)
        result = result * decay + tl.sum(weights[:, None] * values, 0)
        top = higher
    tl.store(o + head * dim + d, (result / total).to(o.dtype.element_ty), d < dim)


def run(q, k, v, lengths):
    batch, heads, _, dim = q.shape
    _, kv_heads, seq, _ = k.shape
    o = torch.empty_like(q)
    tiles = {"DIM": triton.next_power_of_2(dim), "BLOCK": 256}
    decode[(batch * heads,)](q, k, v, lengths, o, heads, heads // kv_heads, seq, dim, **tiles)
    return o
