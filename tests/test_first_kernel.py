"""A task with no kernel starts from torch.compile's Triton, or hears why it cannot."""

import subprocess
import sys

import pytest

from autoresearch.backend import Device
from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.backends.cuda_triton.backend import ARCHITECTURES, CudaTriton
from autoresearch.custom.tasks import example
from autoresearch.dtypes import DTYPES
from autoresearch.kernel import Candidate, Kernel
from autoresearch.search.first_kernel import first_kernels

from .custom_cases import CASES, Case, function, module
from .support import ROOT, cli, environment, summary, trials

rig = pytest.importorskip("tests.custom_rig")
pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("surveying")]

EXAMPLE = ["task=custom", f"task.path={ROOT / 'examples/gated_norm.py'}", "run=r"]
TRITON = CudaTriton()
NO_CARD = Device("none", False, 1 << 36, list(DTYPES), ARCHITECTURES["sm90"], {})
SCALED = "r(8, 16), 2.5"
CONVOLUTION = Case(
    module("self.conv = nn.Conv2d(2, 4, 3)", "return self.conv(x).tanh()"), "(r(2, 2, 8, 8),)"
)
# A product, a reduction, an index, two outputs, a constant, and arithmetic on a float.
MIXED = Case(
    function(
        "x, w, rows, beta, axis",
        "y = F.linear(x[rows], w) * (1 - beta)",
        "return y.softmax(axis), y * beta**0.5",
    ),
    "r(9, 20), r(12, 20) / 4, torch.randint(0, 9, (5,)), 0.5, -1",
)
REFUSED = {
    "without task.library_calls=true": CONVOLUTION,
    "rounds `s` in Python": Case(function("x, s", "return x * (int(s) + 1)"), SCALED),
    "steers the code": Case(function("x, s", "return x * (2 if float(s) > 1 else 3)"), SCALED),
}
MORE = {
    "vector": Case(function("x, w", "return (x @ w).tanh()"), "r(1, 40), r(40, 24) / 6"),
    "split_sum": Case(function("x", "return x.float().square().sum()"), "(r(70000),)"),
    "transposed": Case(function("x, y", "return x.t() + y"), "r(70, 40), r(40, 70)"),
    "fill": Case(
        function("x, s", "return x.minimum(torch.tensor(s, device=x.device))"), "r(8, 16), 0.5"
    ),
    "on_the_card": Case(
        function("x", "return x + torch.arange(8, device='cuda') / 8"), "(r(5, 8).cuda(),)"
    ),
}


def workload_of(case):
    return example(rig.define(case.source), TRITON)


def generated(*workloads, backend=TRITON):
    return list(first_kernels(backend, NO_CARD, list(workloads)).values())


@pytest.fixture(scope="module")
def found():
    workloads = [workload_of(case) for case in (*REFUSED.values(), MIXED)]
    *reasons, kernel = generated(*workloads)
    return dict(zip(REFUSED, reasons, strict=True)), kernel, workloads[-1]


@pytest.mark.no_gpu
def test_the_kernel_stands_alone_and_takes_any_value_of_its_float(found, tmp_path):
    kernel = found[1]
    assert "tl.dot(" in kernel.source
    assert "_inductor" not in kernel.source
    assert any("block" in name and choices[1:] for name, choices in kernel.space.items())
    (tmp_path / "kernel.py").write_text(kernel.source)
    (tmp_path / "op.py").write_text(MIXED.source)
    script = f"""
from autoresearch.backends.cuda_triton.backend import CudaTriton
CudaTriton().runtime()
import kernel, op, torch
x, w, rows, _, axis = op.example_inputs()
for beta in (0.1, 1.7):
    got = kernel.run(x, w, rows, beta, axis, **{kernel.defaults})
    wanted = op.operation(x, w, rows, beta, axis)
    torch.testing.assert_close(got, wanted, atol=0.01, rtol=0.01)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment(), check=True)


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_done_soundly_is_refused_with_the_reason(found, reason):
    assert reason in found[0][reason]


def test_without_a_card_large_sizes_get_smaller_ones_named(found):
    [reason] = generated(found[2].resized({"rows_0": 1 << 20}))
    assert "too large to check without the device (task.x_0=" in reason


def test_a_backend_with_no_compiler_says_so(found):
    assert generated(found[2], backend=CpuC()) == ["nothing generates one on cpu_c"]


@pytest.mark.slow
def test_kernels_pass_the_full_check_with_their_largest_blocks(triton_examiner):
    names = ("gated_norm", "linear_gelu")
    workloads = [workload_of(CASES[name]).shrunk(1 << 11, 1 << 18) for name in names]
    workloads += [workload_of(case) for case in (MIXED, *MORE.values())]
    workloads += [workload_of(CONVOLUTION).with_option("library_calls", True)]
    lab = triton_examiner.lab
    for workload, kernel in first_kernels(TRITON, lab.device, workloads).items():
        assert isinstance(kernel, Kernel), kernel
        params = kernel.defaults | {
            name: max(choices) for name, choices in kernel.space.items() if "block" in name
        }
        params = params if lab.supported(kernel, workload, [params]) else kernel.defaults
        with triton_examiner.full(Candidate(kernel, params), workload) as examination:
            assert examination.findings.cases == [workload.label]
            assert bool(examination.findings.library_calls) == workload.permits_library


@pytest.mark.slow
def test_a_search_starts_from_it_and_resumes_on_the_runs_copy(tmp_path):
    first = cli(*EXAMPLE, "task.x_0=4", "task.x_1=40", "budget.trials=1", cwd=tmp_path)
    assert first.returncode == 0, first.stdout + first.stderr
    assert "which torch.compile wrote" in first.stdout
    second = cli("run=r", "budget.trials=2", cwd=tmp_path)
    assert second.returncode == 0, second.stdout + second.stderr
    assert "which torch.compile wrote" not in second.stdout
    assert [trial["status"] for trial in trials(tmp_path / "r")] == ["ok", "ok"]


@pytest.mark.slow
def test_a_search_that_cannot_start_says_what_is_needed(tmp_path):
    (tmp_path / "op.py").write_text(CONVOLUTION.source)
    done = cli("task=custom", "task.path=op.py", "run=r", cwd=tmp_path)
    assert done.returncode == 2
    assert "leaves convolution to PyTorch" in done.stderr
    assert "give start=FILE, or llm.model=NAME" in done.stderr


@pytest.mark.gpu
def test_on_a_card_it_is_about_as_fast_as_torch_compile(tmp_path):
    done = cli(*EXAMPLE, "budget.trials=8", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    result = summary(tmp_path / "r")
    assert result["baseline"]["name"] == "torch.compile"
    assert result["best"]["speedup"] > 0.85
