"""mx.fast.layer_norm"""

import mlx.core as mx


def run(x, weight, bias, eps):
    return mx.fast.layer_norm(x, weight, bias, eps)
