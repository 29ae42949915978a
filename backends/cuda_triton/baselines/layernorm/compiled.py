"""torch.compile"""

import torch


@torch.compile(dynamic=False, fullgraph=True)
def run(x, weight, bias, eps):
    return torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias, eps)
