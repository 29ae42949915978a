"""torch.compile"""

import torch


@torch.compile(dynamic=False)
def run(x):
    return torch.softmax(x, dim=-1)
