"""mx.add and mx.fast.rms_norm"""

import mlx.core as mx


def run(x, residual, weight, eps):
    total = x + residual
    return mx.fast.rms_norm(total, weight, eps), total
