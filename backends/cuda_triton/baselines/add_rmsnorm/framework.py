"""F.rms_norm of a sum"""

import torch


def run(x, residual, weight, eps):
    total = x + residual
    return torch.nn.functional.rms_norm(total, x.shape[-1:], weight, eps), total
