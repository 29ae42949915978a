"""mx.compile"""

import mlx.core as mx


@mx.compile
def run(gate, up):
    wide = gate.astype(mx.float32)
    return (wide * mx.sigmoid(wide) * up).astype(gate.dtype)
