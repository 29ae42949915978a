"""SDPA (cuDNN)"""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def supports(case, params):
    return (
        case.dtype != "float32"
        and case.device.capability >= 80
        and case.head_dim % 8 == 0
        and case.head_dim <= (256 if case.device.capability == 90 else 128)
        and case.seq > 1
    )


def run(q, k, v, *, causal):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )
