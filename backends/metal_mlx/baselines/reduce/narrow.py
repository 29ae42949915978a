"""mx.sum or mx.max"""

import mlx.core as mx


def run(x, *, op):
    return mx.max(x, axis=-1) if op == "max" else mx.sum(x, axis=-1)
