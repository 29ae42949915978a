"""Kernels that leave part of their work to torch, where the task permits it."""

from dataclasses import dataclass

import pytest

from autoresearch.errors import Rejection, UsageError
from autoresearch.judge.contender import Contender
from autoresearch.kernel import Candidate, Kernel
from autoresearch.tasks.softmax import Softmax
from autoresearch.trial import Status

pytestmark = pytest.mark.triton


@dataclass(frozen=True, kw_only=True)
class Lenient(Softmax):
    judge_options = ("library_calls",)
    library_calls: bool = True


LENIENT = Lenient(rows=4, cols=96, dtype="float32")
SOURCE = """
import torch
import triton
import triton.language as tl


@triton.jit
def exponentiate(x, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + places, tl.exp(tl.load(x + places, places < count)), places < count)


def supports(case, params):
    return case.rows in (4, 4096) and case.cols == 96


def run(x):
    y = torch.log_softmax(x.double(), -1)
    exponentiate[(triton.cdiv(y.numel(), 1024),)](y, y.numel(), 1024)
    return y.float()
"""


def findings(examiner, source, workload=LENIENT):
    candidate = Candidate(Kernel.parse("mixed.py", source), {})
    with examiner.full(candidate, workload) as examination:
        return examination.measured(sustained=False)


@pytest.fixture(scope="module")
def call(triton_examiner):
    """One checked call, in a worker that all share, since starting one takes seconds."""
    lab = triton_examiner.lab
    worker = lab.crew.fresh_worker()

    def checked(source, workload=LENIENT):
        candidate = Candidate(Kernel.parse("mixed.py", source), {})
        Contender(lab, worker, candidate).check_call(lab.deal(workload))

    return checked


def test_a_kernel_may_call_the_library_and_the_calls_are_named(triton_examiner):
    found = findings(triton_examiner, SOURCE)
    assert found.library_calls == ["torch's _to_copy", "torch's _log_softmax"]


def test_other_tasks_still_refuse_it(call):
    with pytest.raises(Rejection, match="leaves work to the library"):
        call(SOURCE, Softmax(rows=4, cols=96, dtype="float32"))


@pytest.mark.parametrize(
    ("old", "new", "status", "reason"),
    [
        ("    y = torch", "    return x.softmax(-1)\n    y = torch", "refused", "no kernel of its"),
        ("(y, y.numel(), 1024)", "(y, y.numel() + 1, 1024)", "wrong", "past the end"),
        ("return y.float()", "return x.copy_(y)", "wrong", "returned an input"),
        ("return y.float()", "x.mul_(2)\n    return y.float()", "wrong", "of its input `x`"),
        ("return y.float()", "return y.half().float()", "wrong", "is off in"),
        ("return y.float()", "x.sum().item()\n    return y.float()", "refused", "on the host"),
    ],
    ids=["no kernel", "out of bounds", "returns input", "changes input", "half", "host"],
)
def test_the_library_is_no_way_around_the_judge(call, old, new, status, reason):
    with pytest.raises(Rejection, match=reason) as caught:
        call(SOURCE.replace(old, new))
    assert caught.value.status is Status(status)


def test_compiling_does_not_do_the_librarys_work(triton_examiner):
    """This product is 2**46 FLOP, which would take a compile worker far past its deadline."""
    source = SOURCE.replace("x.double()", "(x @ x).double()")
    huge = LENIENT.resized({"rows": 1 << 15, "cols": 1 << 15})
    built = triton_examiner.lab.build(Candidate(Kernel.parse("mixed.py", source), {}), huge)
    assert built.result().registers


def test_a_backend_that_cannot_judge_such_kernels_says_so(cpu_examiner):
    with pytest.raises(UsageError, match=r"task\.library_calls=false"):
        cpu_examiner.lab.admit(LENIENT)


@pytest.mark.gpu
def test_the_share_of_time_falls_as_the_library_does_more(triton_examiner):
    workload = LENIENT.resized({"rows": 4096, "cols": 96})
    busier = SOURCE.replace("    y = torch", "    x @ x.T\n    y = torch")
    shares = [
        findings(triton_examiner, source, workload).measurement.own_share
        for source in (SOURCE, busier)
    ]
    assert 0 < shares[1] < shares[0] / 1.5
    assert shares[0] < 0.7
