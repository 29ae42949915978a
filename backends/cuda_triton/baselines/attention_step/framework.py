"""PyTorch eager"""

import torch


def run(q, k, v, k_cache, v_cache, position, mask, scale, *rest, rope, norm):
    f = torch.nn.functional

    def treated(x, which):
        if norm != "none":
            weight = rest[which - 3]
            x = f.rms_norm(
                x, x.shape[-1:], weight + 1 if norm == "rms_offset" else weight, rest[-1]
            )
        if rope == "none":
            return x
        axis, pairs = (-1, (-1, 2)) if rope == "interleaved" else (-2, (2, -1))
        a, b = x.unflatten(-1, pairs).unbind(axis)
        cos, sin = rest[0][:, None, None], rest[1][:, None, None]
        return x * cos + torch.stack([-b, a], axis).flatten(-2) * sin

    k_cache.index_copy_(2, position, treated(k, 1))
    v_cache.index_copy_(2, position, v)
    # A group's heads become more queries of one head, so that no key is repeated.
    folded = treated(q, 0).reshape(*k.shape[:2], q.shape[1] // k.shape[1], q.shape[-1])
    o = f.scaled_dot_product_attention(folded, k_cache, v_cache, mask[:, None, None], scale=scale)
    return o.reshape(q.shape)
