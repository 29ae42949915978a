"""mx.compile"""

import mlx.core as mx


@mx.compile
def run(x, weight, eps):
    wide = x.astype(mx.float32)
    scale = mx.rsqrt(mx.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (wide * scale * weight).astype(x.dtype)
