"""mx.matmul and MLX's norms"""

import mlx.core as mx


def run(x, w_q, w_k, w_v, *rest, norm, bias):
    biases, rest = (rest[:3], rest[3:]) if bias else ([None] * 3, rest)
    if norm == "layer":
        x = mx.fast.layer_norm(x, *rest)
    elif norm != "none":
        x = mx.fast.rms_norm(x, rest[0] + 1 if norm == "rms_offset" else rest[0], rest[1])
    layers = zip((w_q, w_k, w_v), biases, strict=True)
    return tuple(mx.addmm(b, x, w.T) if bias else x @ w.T for w, b in layers)
