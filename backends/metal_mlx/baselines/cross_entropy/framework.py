"""mx.logsumexp, in float32"""

import mlx.core as mx


def run(logits, targets):
    counts = targets != -100
    picked = mx.take_along_axis(logits, mx.maximum(targets, 0)[:, None], axis=-1)[:, 0]
    losses = mx.logsumexp(logits.astype(mx.float32), axis=-1) - picked
    return (mx.where(counts, losses, 0).sum() / counts.sum()).astype(logits.dtype)
