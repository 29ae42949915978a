"""Liger"""

from liger_kernel.ops.rms_norm import LigerRMSNormFunction


def supports(case, params):
    return case.cols <= 65536


def run(x, weight, eps):
    return LigerRMSNormFunction.apply(x, weight, eps)
