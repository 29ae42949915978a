"""PyTorch eager"""

import torch


def run(x, *rest, norm, bias, activation, gate, residual, layout):
    f, rest = torch.nn.functional, list(rest)
    weights = [rest.pop(0) for _ in range(1 + gate)]
    biases = [rest.pop(0) if bias else None for _ in weights]
    added = rest.pop(0) if residual else None
    if norm == "layer":
        x = f.layer_norm(x, x.shape[-1:], *rest)
    elif norm != "none":
        x = f.rms_norm(x, x.shape[-1:], rest[0] + 1 if norm == "rms_offset" else rest[0], rest[1])
    y, *up = [
        f.linear(x, w if layout == "linear" else w.T, b)
        for w, b in zip(weights, biases, strict=True)
    ]
    if activation == "gelu_tanh":
        y = f.gelu(y, approximate="tanh")
    elif activation != "none":
        y = getattr(f, activation)(y)
    y = y * up[0] if gate else y
    return y + added if residual else y
