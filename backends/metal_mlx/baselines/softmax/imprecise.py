"""mx.softmax(precise=False)"""

import mlx.core as mx


def run(x):
    return mx.softmax(x, axis=-1)
