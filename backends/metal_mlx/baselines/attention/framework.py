"""mx.fast.scaled_dot_product_attention"""

import mlx.core as mx


def run(q, k, v, *, causal):
    scale, mask = q.shape[-1] ** -0.5, "causal" if causal else None
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask)
