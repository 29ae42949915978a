"""mx.matmul and MLX's norms"""

import functools

import mlx.core as mx


@functools.cache
def _activation(name):
    """One launch with the gate, as mlx-lm has it. In float16, MLX's sigmoid is 0 below -11."""
    function = {
        "none": lambda x: x,
        "silu": lambda x: x * mx.sigmoid(x),
        "gelu": lambda x: x * (1 + mx.erf(x * 0.5**0.5)) / 2,
        "gelu_tanh": lambda x: x * mx.sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x)),
        "relu": lambda x: mx.maximum(x, 0),
    }[name]

    def gated(y, *up):
        return functools.reduce(mx.multiply, up, function(y.astype(mx.float32))).astype(y.dtype)

    return mx.compile(gated, shapeless=True)


def run(x, *rest, norm, bias, activation, gate, residual, layout):
    rest = list(rest)
    weights = [rest.pop(0).T if layout == "linear" else rest.pop(0) for _ in range(1 + gate)]
    biases = [rest.pop(0) if bias else None for _ in weights]
    added = rest.pop(0) if residual else None
    if norm == "layer":
        x = mx.fast.layer_norm(x, *rest)
    elif norm != "none":
        x = mx.fast.rms_norm(x, rest[0] + 1 if norm == "rms_offset" else rest[0], rest[1])
    ys = [mx.addmm(b, x, w) if bias else x @ w for w, b in zip(weights, biases, strict=True)]
    y = _activation(activation)(*ys) if gate or activation != "none" else ys[0]
    return y + added if residual else y
