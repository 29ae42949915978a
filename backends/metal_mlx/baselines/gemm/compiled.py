"""mx.compile"""

import mlx.core as mx


@mx.compile
def run(a, b, bias=None, *, layout):
    c = a @ (b.T if layout == "linear" else b)
    return c if bias is None else c + bias
