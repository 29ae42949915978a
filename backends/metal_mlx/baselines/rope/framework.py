"""mx.multiply and mx.stack"""

import mlx.core as mx


# `mx.fast.rope` works out its own angles, and cannot take these tables.
def run(x, cos, sin, *, interleaved):
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else mx.split(x, 2, axis=-1)
    turned = [a * cos - b * sin, b * cos + a * sin]
    return mx.stack(turned, axis=-1 if interleaved else -2).reshape(x.shape)
