"""mx.matmul"""

import mlx.core as mx


def run(x, w_gate, w_up, w_down):
    gate = (x @ w_gate.T).astype(mx.float32)  # In float16, MLX's sigmoid is 0 below -11.
    return (gate * mx.sigmoid(gate) * (x @ w_up.T)).astype(x.dtype) @ w_down.T
