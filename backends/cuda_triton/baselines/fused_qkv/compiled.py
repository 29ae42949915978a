"""torch.compile"""

import torch


@torch.compile(dynamic=False, fullgraph=True)
def run(x, w_q, w_k, w_v, *rest, norm, bias):
    f = torch.nn.functional
    (bias_q, bias_k, bias_v), rest = (rest[:3], rest[3:]) if bias else ([None] * 3, rest)
    if norm == "layer":
        x = f.layer_norm(x, x.shape[-1:], *rest)
    elif norm != "none":
        x = f.rms_norm(x, x.shape[-1:], rest[0] + 1 if norm == "rms_offset" else rest[0], rest[1])
    return f.linear(x, w_q, bias_q), f.linear(x, w_k, bias_k), f.linear(x, w_v, bias_v)
