"""Liger"""

from liger_kernel.ops.layer_norm import LigerLayerNormFunction


def supports(case, params):
    return case.cols <= 65536


def run(x, weight, bias, eps):
    return LigerLayerNormFunction.apply(x, weight, bias, eps)
