"""mx.matmul"""

import mlx.core as mx


def run(a, b, bias=None, *, layout):
    b = b.T if layout == "linear" else b
    return mx.matmul(a, b) if bias is None else mx.addmm(bias, a, b)
