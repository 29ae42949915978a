"""SDPA (efficient)"""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def supports(case, params):
    # Where the other backends run, they are far faster.
    return (case.dtype == "float32" or case.device.capability < 80) and case.head_dim % 8 == 0


def run(q, k, v, *, causal):
    # This backend has no grouped-query mode, so each group is a batch whose heads share memory.
    groups = q.view(k.shape[0] * k.shape[1], -1, *q.shape[2:])
    k, v = (each.flatten(0, 1)[:, None].expand_as(groups) for each in (k, v))
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        o = torch.nn.functional.scaled_dot_product_attention(groups, k, v, is_causal=causal)
    return o.reshape(q.shape)
