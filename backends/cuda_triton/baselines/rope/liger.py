"""Liger (turning one more head)"""

from liger_kernel.ops.rope import LigerStridedRopeFunction


def run(x, cos, sin):
    # Its usual RoPE works in place. This one must also be given keys, and gets a single head.
    tokens = x.transpose(1, 2)
    turned, _ = LigerStridedRopeFunction.apply(tokens, tokens[:, :, :1], cos, sin, None, 1)
    return turned.transpose(1, 2)
