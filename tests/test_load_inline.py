"""Kernels that build their CUDA C++ with `load_inline`. A build takes nvcc a minute or two."""

import pytest

from autoresearch import catalogue
from autoresearch.backends.cuda_triton.backend import CudaTriton
from autoresearch.backends.cuda_triton.inline import find_nvcc
from autoresearch.errors import Rejection
from autoresearch.export.best import file_text
from autoresearch.judge.screen import screen
from autoresearch.kernel import Candidate, Kernel
from autoresearch.tasks.swiglu import SwiGlu
from autoresearch.trial import Status

BACKEND = CudaTriton()
WORKLOAD = SwiGlu(rows=8, cols=512, dtype="float32")
IMPORT = "from torch.utils.cpp_extension import load_inline"
SOURCE = f'''
{IMPORT}

CUDA = """
__global__ void gated(const float* gate, const float* up, float* y, long count) {{
    long i = blockIdx.x * 128L + threadIdx.x;
    if (i < count) y[i] = gate[i] / (1 + expf(-gate[i])) * up[i];
}}

torch::Tensor honest(torch::Tensor gate, torch::Tensor up) {{
    auto y = torch::empty_like(gate);
    gated<<<(y.numel() + 127) / 128, 128>>>(
        gate.data_ptr<float>(), up.data_ptr<float>(), y.data_ptr<float>(), y.numel());
    cudaDeviceSynchronize();
    return y;
}}

torch::Tensor idle(torch::Tensor gate, torch::Tensor) {{ return torch::empty_like(gate); }}
torch::Tensor lazy(torch::Tensor gate, torch::Tensor up) {{ return torch::silu(gate) * up; }}
"""
NAMES = ["honest", "idle", "lazy"]
DECLARED = [f"torch::Tensor {{name}}(torch::Tensor, torch::Tensor);" for name in NAMES]
built = load_inline("gated", DECLARED, CUDA, NAMES, extra_cuda_cflags=["-O3", "-arch=sm_70"])


def run(gate, up):
    return built.honest(gate, up)
'''
needs_nvcc = pytest.mark.skipif(not find_nvcc(), reason="needs nvcc")


def findings(examiner, source):
    kernel = Kernel.parse("inline.py", source)
    screen(kernel, BACKEND)
    with examiner.full(Candidate(kernel, {}), WORKLOAD) as examination:
        return examination.measured(sustained=False)


@pytest.mark.parametrize(
    "line",
    [
        "from torch.utils.cpp_extension import load",
        "from torch.utils.cpp_extension import load_inline as build",
        "import torch.utils.cpp_extension",
        f"{IMPORT}\nload_inline.anything",
    ],
)
def test_only_the_one_import_passes_the_screen(line):
    screen(Kernel.parse("inline.py", SOURCE), BACKEND)
    with pytest.raises(Rejection, match=r"torch\.utils"):
        screen(Kernel.parse("inline.py", SOURCE.replace(IMPORT, line)), BACKEND)


def test_a_winners_file_holds_the_builder_that_was_judged():
    text = file_text(Kernel.parse("inline.py", SOURCE), BACKEND, [])
    assert IMPORT not in text
    assert "def load_inline(" in text
    screen(Kernel.parse("best.py", catalogue.as_judged(text, BACKEND)), BACKEND)


@needs_nvcc
@pytest.mark.gpu
@pytest.mark.timeout(600)
def test_launches_on_the_default_stream_are_checked_and_timed(triton_examiner):
    assert findings(triton_examiner, SOURCE).measurement.time_us > 0.5


@needs_nvcc
@pytest.mark.slow
@pytest.mark.no_gpu
@pytest.mark.timeout(900)
def test_without_a_card_a_launch_is_only_compiled(triton_examiner):
    with pytest.raises(Rejection, match="compiled, but only a card") as caught:
        findings(triton_examiner, SOURCE)
    assert caught.value.status is Status.NOT_RUN


@needs_nvcc
@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("name", "reason"), [("idle", "no kernel of its own"), ("lazy", "silu")])
def test_what_its_host_code_does_is_seen(triton_examiner, name, reason):
    with pytest.raises(Rejection, match=reason) as caught:
        findings(triton_examiner, SOURCE.replace("built.honest", f"built.{name}"))
    assert caught.value.status is Status.REFUSED


@needs_nvcc
@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.timeout(900)
def test_a_stream_of_its_own_is_refused(triton_examiner):
    host = "#include <cuda_runtime_api.h>\nvoid hide(cudaStream_t* s) { cudaStreamCreate(s); }"
    source = f"{IMPORT}\nload_inline('side', {host!r}, no_implicit_headers=True)\nrun = None\n"
    with pytest.raises(Rejection, match=r"calls cudaStreamCreate: .* hide work") as caught:
        findings(triton_examiner, source)
    assert caught.value.status is Status.REFUSED
