"""F.scaled_dot_product_attention"""

import torch


def run(q, k, v, *, causal):
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
    )
