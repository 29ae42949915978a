"""torch.compile"""

import torch


@torch.compile(dynamic=False, fullgraph=True)
def run(a, b, bias=None, *, layout):
    return torch.nn.functional.linear(a, b if layout == "linear" else b.T, bias)
