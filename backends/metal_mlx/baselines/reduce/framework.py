"""mx.sum or mx.max, in float32"""

import mlx.core as mx


def run(x, *, op):
    if op == "max":
        return mx.max(x, axis=-1)
    # MLX adds in the array's own dtype.
    return mx.sum(x.astype(mx.float32), axis=-1).astype(x.dtype)
