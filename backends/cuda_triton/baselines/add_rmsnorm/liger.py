"""Liger"""

from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction


def run(x, residual, weight, eps):
    return LigerFusedAddRMSNormFunction.apply(x, residual, weight, eps)
