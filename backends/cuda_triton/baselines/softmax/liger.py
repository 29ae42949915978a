"""Liger"""

from liger_kernel.ops.softmax import LigerSoftmaxFunction


def run(x):
    return LigerSoftmaxFunction.apply(x)
