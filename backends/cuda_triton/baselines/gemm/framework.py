"""cuBLAS"""

import torch


def run(a, b, bias=None, *, layout):
    b = b.T if layout == "linear" else b
    return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)
