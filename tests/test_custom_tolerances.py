"""The tolerance that a survey finds passes honest kernels, and none with a subtle bug."""

import pytest

from .custom_cases import CASES

rig = pytest.importorskip("tests.custom_rig")
pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("surveying")]
QUICK = ("linear_gelu",)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in CASES]
)
def test_in_float16(name):
    case = CASES[name]
    workload = rig.workload_of(case.source)
    assert workload.definition.flaws == ()
    honest = {label: rig.fused(workload, *change) for label, change in case.liberties.items()}
    honest |= {"fused": rig.fused(workload), "step by step": rig.eager(workload)}
    if name == "batch_norm":  # On a CPU torch rounds the mean to float16, which spoils a few rows.
        del honest["step by step"]
    assert {label: rig.complaint(workload, run) for label, run in honest.items()} == dict.fromkeys(
        honest
    )
    bugs = {label: rig.fused(workload, *change) for label, change in case.bugs.items()}
    assert [label for label, run in bugs.items() if not rig.complaint(workload, run)] == []


@pytest.mark.slow
def test_in_float32_only_a_convolution_may_use_tf32():
    product = rig.workload_of(CASES["linear_gelu"].source, "float32")
    assert rig.complaint(product, rig.fused(product)) is None
    assert "is off" in rig.complaint(product, rig.fused(product, "x @", "x.half().float() @"))
    convolution = rig.workload_of(CASES["conv_block"].source, "float32")
    coarse = "self.conv(x)", "self.conv(x.half().float())"
    assert rig.complaint(convolution, rig.fused(convolution, *coarse)) is None
    assert (product.ceiling_dtype, convolution.ceiling_dtype) == ("float32", "tf32")
