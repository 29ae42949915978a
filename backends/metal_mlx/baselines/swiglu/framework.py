"""mx.sigmoid and mx.multiply"""

import mlx.core as mx


def run(gate, up):
    wide = gate.astype(mx.float32)  # In float16, MLX's sigmoid is 0 below -11.
    return (wide * mx.sigmoid(wide) * up).astype(gate.dtype)
