"""mx.compile"""

import mlx.core as mx


@mx.compile
def run(x, w_gate, w_up, w_down):
    gate = (x @ w_gate.T).astype(mx.float32)
    return (gate * mx.sigmoid(gate) * (x @ w_up.T)).astype(x.dtype) @ w_down.T
