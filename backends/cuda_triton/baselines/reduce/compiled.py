"""torch.compile"""

import torch


@torch.compile(dynamic=False, fullgraph=True)
def run(x, *, op):
    return torch.amax(x, dim=-1) if op == "max" else torch.sum(x, dim=-1)
