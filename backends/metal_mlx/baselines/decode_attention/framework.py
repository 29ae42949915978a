"""mx.fast.scaled_dot_product_attention"""

import mlx.core as mx


def run(q, k_cache, v_cache, lengths):
    scale, mask = q.shape[-1] ** -0.5, mx.arange(k_cache.shape[2]) < lengths[:, None, None, None]
    return mx.fast.scaled_dot_product_attention(q, k_cache, v_cache, scale=scale, mask=mask)
