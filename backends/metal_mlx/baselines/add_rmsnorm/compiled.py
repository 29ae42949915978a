"""mx.compile"""

import mlx.core as mx


@mx.compile
def run(x, residual, weight, eps):
    wide = x.astype(mx.float32) + residual
    scale = mx.rsqrt(mx.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (wide * scale * weight).astype(x.dtype), wide.astype(x.dtype)
