"""Liger"""

from liger_kernel.ops.rms_norm import LigerRMSNormFunction


def run(x, weight, eps):
    return LigerRMSNormFunction.apply(x, weight, eps)
