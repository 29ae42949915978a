"""F.cross_entropy"""

import torch


def run(logits, targets):
    # On the CPU, torch's own sums overflow float16.
    wide = logits if logits.device.type == "cuda" else logits.float()
    losses = torch.nn.functional.cross_entropy(wide, targets.long(), reduction="none")
    return (losses.sum(dtype=torch.float32) / (targets != -100).sum()).to(logits.dtype)
