"""SDPA (masked)"""

import torch


def run(q, k_cache, v_cache, lengths):
    live = torch.arange(k_cache.shape[2], device=q.device) < lengths[:, None, None, None]
    # A mask alone would let NaN or infinity through from past a length.
    k, v = (torch.where(live.mT, cache, 0) for cache in (k_cache, v_cache))
    folded = q.reshape(*k.shape[:2], q.shape[1] // k.shape[1], q.shape[-1])
    return torch.nn.functional.scaled_dot_product_attention(folded, k, v, live).reshape(q.shape)
