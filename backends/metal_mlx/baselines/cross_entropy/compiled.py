"""mx.compile"""

import mlx.core as mx


@mx.compile
def run(logits, targets):
    counts = targets != -100
    picked = mx.take_along_axis(logits, mx.maximum(targets, 0)[:, None], axis=-1)[:, 0]
    # This reads the logits once and adds in float32, but rounds each row's result to the dtype.
    losses = mx.logsumexp(logits, axis=-1).astype(mx.float32) - picked
    return (mx.where(counts, losses, 0).sum() / counts.sum()).astype(logits.dtype)
