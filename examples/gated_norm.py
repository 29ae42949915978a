"""Adds a residual, normalises each row, and gates it. Returns the result and the sum."""

import torch
import torch.nn.functional as F


def operation(x, residual, gate, weight, eps):
    total = x + residual
    return F.rms_norm(total, total.shape[-1:], weight, eps) * F.silu(gate), total


def example_inputs():
    x, residual, gate = (torch.randn(4096, 4096, dtype=torch.float16) for _ in range(3))
    return x, residual, gate, torch.ones(4096, dtype=torch.float16), 1e-6
