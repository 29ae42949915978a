"""F.cross_entropy"""

import torch


def run(logits, targets):
    # On the CPU, torch's own mean over many rows overflows float16.
    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    return (losses.sum(dtype=torch.float32) / (targets != -100).sum()).to(logits.dtype)
