"""torch.compile"""

import torch


@torch.compile(dynamic=False, fullgraph=True)
def run(x, weight, eps):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)
