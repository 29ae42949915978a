"""torch.compile"""

import torch


@torch.compile(dynamic=False, fullgraph=True)
def run(x, w_gate, w_up, w_down):
    return (torch.nn.functional.silu(x @ w_gate.T) * (x @ w_up.T)) @ w_down.T
