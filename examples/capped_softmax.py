"""A softmax of soft-capped logits, with each row's log-sum-exp: a custom task in plain MLX.

python -m autoresearch task=custom task.path=examples/capped_softmax.py \
    start=examples/capped_softmax_metal.py
"""

import mlx.core as mx


def operation(logits, bias, cap):
    capped = cap * mx.tanh((logits.astype(mx.float32) + bias) / cap)
    return mx.softmax(capped, axis=-1).astype(logits.dtype), mx.logsumexp(capped, axis=-1)


def example_inputs():
    return (
        4 * mx.random.normal((1024, 4096), mx.float16),
        mx.random.normal((4096,), mx.float16),
        30.0,
    )
