"""mx.matmul with ones"""

import mlx.core as mx


def run(x):
    # A product adds in float32, and needs no wider copy of `x`.
    return x @ mx.ones(x.shape[-1], x.dtype)
