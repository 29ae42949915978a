"""mx.compile"""

import mlx.core as mx


@mx.compile
def run(x, cos, sin, *, interleaved):
    # Each element's partner comes from a reversed view, so that nothing has to be joined.
    axis = -1 if interleaved else -2
    pairs = mx.unflatten(x, -1, (-1, 2) if interleaved else (2, -1))
    partners = pairs[..., ::-1] if interleaved else pairs[..., ::-1, :]
    turned = pairs * mx.expand_dims(cos, axis) + partners * mx.stack([-sin, sin], axis)
    return turned.reshape(x.shape)
