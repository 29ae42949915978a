"""torch.compile"""

import torch


@torch.compile(dynamic=False, fullgraph=True)
def run(gate, up):
    return torch.nn.functional.silu(gate) * up
