"""mx.fast.rms_norm"""

import mlx.core as mx


def run(x, weight, eps):
    return mx.fast.rms_norm(x, weight, eps)
