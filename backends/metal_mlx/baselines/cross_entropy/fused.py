"""mx.fast.cross_entropy"""

import mlx.core as mx


# Not the fallback, since MLX 0.32.2 does not have it.
@mx.compile
def run(logits, targets):
    counts = targets != -100
    losses = mx.fast.cross_entropy(logits, mx.maximum(targets, 0))
    return (mx.where(counts, losses, 0).sum() / counts.sum()).astype(logits.dtype)
