"""torch.compile"""

import torch


@torch.compile(dynamic=False, fullgraph=True)
def run(x, cos, sin, *, interleaved):
    cos, sin = cos.float(), sin.float()
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    turned = [(a * cos - b * sin).to(x.dtype), (a * sin + b * cos).to(x.dtype)]
    return torch.stack(turned, dim=-1).flatten(-2) if interleaved else torch.cat(turned, dim=-1)
