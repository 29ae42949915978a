"""torch.compile"""

import torch


@torch.compile(dynamic=False, fullgraph=True)
def run(logits, targets):
    return torch.nn.functional.cross_entropy(logits.float(), targets).to(logits.dtype)
