"""mx.compile"""

import mlx.core as mx


@mx.compile
def run(x, weight, bias, eps):
    wide = x.astype(mx.float32)
    centred = wide - mx.mean(wide, axis=-1, keepdims=True)
    scale = mx.rsqrt(mx.mean(centred * centred, axis=-1, keepdims=True) + eps)
    return (centred * scale * weight + bias).astype(x.dtype)
