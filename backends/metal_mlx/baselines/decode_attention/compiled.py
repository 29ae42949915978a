"""mx.compile"""

import mlx.core as mx


@mx.compile
def run(q, k_cache, v_cache, lengths):
    batch, kv_heads, seq, head_dim = k_cache.shape
    # The heads that share a cache are the rows of one product, which reads it once.
    scores = (q.reshape(batch, kv_heads, -1, head_dim) * head_dim**-0.5) @ k_cache.swapaxes(2, 3)
    scores = mx.where(mx.arange(seq) < lengths[:, None, None, None], scores, -mx.inf)
    return (mx.softmax(scores, axis=-1, precise=True) @ v_cache).reshape(q.shape)
