"""mx.compile"""

import mlx.core as mx


@mx.compile
def run(x):
    powers = mx.exp(x.astype(mx.float32) - x.max(axis=-1, keepdims=True))
    return (powers / powers.sum(axis=-1, keepdims=True)).astype(x.dtype)
