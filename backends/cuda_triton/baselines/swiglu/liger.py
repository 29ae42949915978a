"""Liger"""

from liger_kernel.ops.swiglu import LigerSiLUMulFunction


def supports(case, params):
    return case.cols <= 65536


def run(gate, up):
    return LigerSiLUMulFunction.apply(gate, up)
