"""torch.compile"""

import torch


@torch.compile(dynamic=False, fullgraph=True)
def run(x):
    return torch.softmax(x, dim=-1)
