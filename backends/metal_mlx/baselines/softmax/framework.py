"""mx.softmax"""

import mlx.core as mx


def run(x):
    return mx.softmax(x, axis=-1, precise=True)
