"""F.cross_entropy"""

import torch


def run(logits, targets):
    # torch's own mean keeps its sum and its count in the dtype, where 16 bits overflow.
    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    return (losses.sum(dtype=torch.float32) / (targets != -100).sum()).to(logits.dtype)
