"""CUDA C++ kernels: the helper against a driver that only takes notes, and the judge's path."""

import ctypes
import re
import struct
import sys

import pytest

from autoresearch import catalogue
from autoresearch.backends.cuda_triton import cuda_cpp, cuda_kernel, helper
from autoresearch.backends.cuda_triton.backend import CudaTriton
from autoresearch.cli import config
from autoresearch.errors import Rejection
from autoresearch.export import best
from autoresearch.judge.screen import screen
from autoresearch.judge.specimens import Specimen
from autoresearch.kernel import Candidate, Kernel
from autoresearch.loader import Loaded
from autoresearch.report import wording
from autoresearch.trial import Findings, Measurement, Speedup, Status

from .support import ROOT, cli, summary, trials

torch = pytest.importorskip("torch")
pytest.importorskip("cuda.bindings")
pytestmark = pytest.mark.triton

BACKEND = CudaTriton()
SOFTMAX = config.default_task("softmax", BACKEND.name, rows=64, cols=1000)
SOURCE = """
extern "C" __global__ void scale(
    T* y, int count, const __grid_constant__ TensorMap map, float by, long long far, const T* none
) { y[far + count] = none ? none[0] : T(by * map.opaque[FIRST]); }
"""
STREAM = 77


def plain(*edits):
    return Specimen("plain", "", "softmax", list(edits), [], plain="softmax_cuda").kernel(BACKEND)


class NotingDriver:
    """Reads its arguments as cuda.h lays them out."""

    def __init__(self):
        self.launches, self.attributes, self.maps = [], [], []
        self.launch_code = 0

    def __getattr__(self, name):
        return lambda *_: 0

    def cuFuncSetAttribute(self, function, attribute, value):
        self.attributes.append((attribute, value))

    def cuTensorMapEncodeTiled(self, place, kind, rank, address, shape, strides, box, _, *rest):
        assert place.value % 64 == 0
        ctypes.memset(place, 9, 128)
        self.maps.append((kind, address.value, shape[:], strides[: rank - 1], box[:], rest[1]))

    def cuLaunchKernelEx(self, config, function, pointers, extra):
        *sizes, stream, first, count = struct.unpack_from("7I2PI", config)
        found = [struct.unpack("i4x3I", ctypes.string_at(first + 72 * n, 20)) for n in range(count)]
        values = [
            struct.unpack(code, ctypes.string_at(pointer, struct.calcsize(code)))[0]
            for code, pointer in zip(["P", "i", "128s", "f", "q", "P"], pointers, strict=True)
        ]
        self.launches.append((sizes, stream, found, values))
        return self.launch_code


@pytest.fixture
def driver(monkeypatch):
    noting = NotingDriver()
    monkeypatch.setattr(helper, "_cuda_driver", lambda: noting)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: -1)  # That of host tensors.
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: STREAM, raising=False)
    yield noting
    for cached in (cuda_kernel, helper._cuda_tensor_map, helper._cuda_context):
        cached.cache_clear()


def scale_and_arguments():
    kernel, y = (
        cuda_kernel(SOURCE, "scale", T=torch.half, FIRST=True),
        torch.empty(6, 40, 64).half(),
    )
    return kernel, [y, -5, kernel.tensor_map(y[:, :30], (1, 16, 32), 64), 2, 1 << 40, None]


def test_a_launch_reaches_the_driver_as_it_was_given(driver):
    kernel, arguments = scale_and_arguments()
    kernel((4, 3), 128, *arguments, shared=70_000, cluster=2, overlap=True)
    kernel(5, (32, 2, 2), *arguments, overlap=True)
    kernel(1, 1, *arguments)
    address = arguments[0].data_ptr()
    values = [address, -5, b"\x09" * 128, 2.0, 1 << 40, 0]
    assert driver.launches == [
        ([4, 3, 1, 128, 1, 1, 70_000], STREAM, [(4, 2, 1, 1), (6, 1, 0, 0)], values),
        ([5, 1, 1, 32, 2, 2, 0], STREAM, [(6, 1, 0, 0)], values),
        ([1, 1, 1, 1, 1, 1, 0], STREAM, [], values),
    ]
    assert driver.attributes == [(8, 70_000)]
    assert driver.maps == [(6, address, [64, 30, 6], [128, 5120], [32, 16, 1], 2)]


def test_overlap_is_ignored_before_hopper(driver, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    kernel, arguments = scale_and_arguments()
    kernel(1, 1, *arguments, overlap=True)
    assert driver.launches[0][2] == []


def test_bad_launches_name_their_cause(driver):
    kernel, arguments = scale_and_arguments()
    y = arguments[0]
    with pytest.raises(TypeError, match=r"scale takes 6 arguments .* was given 5"):
        kernel(1, 1, *arguments[:5])
    for place, value in [(1, 1 << 31), (1, 0.5), (1, y), (2, y), (3, y)]:
        with pytest.raises(TypeError, match=f"argument {place + 1} of scale"):
            kernel(1, 1, *arguments[:place], value, *arguments[place + 1 :])
    with pytest.raises(ValueError, match=r"grid \(0, 1, 1\)"):
        kernel(0, 1, *arguments)
    for tensor, box, need in [
        (y[..., 1:], (1, 8, 64), "multiples of 16 bytes"),
        (y.mT, (1, 8, 8), "contiguous last axis"),
        (y, (8, 64), "a box with as many"),
        (y, (1, 8, 128), "no wider than its swizzle"),
    ]:
        with pytest.raises(ValueError, match=need):
            kernel.tensor_map(tensor, box)
    assert not driver.launches
    driver.launch_code = 701
    with pytest.raises(RuntimeError, match="CUDA error 701 in cuLaunchKernelEx"):
        kernel(1, 1, *arguments)


def test_a_build_is_made_once_for_all_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(helper, "compile_cuda", helper.compile_cuda)
    cuda_cpp.share_builds()
    macros = {"T": torch.bfloat16, "FIRST": 0}
    built = helper.compile_cuda(SOURCE, macros, 80)
    monkeypatch.setattr(helper, "compile_cuda", lambda *_: pytest.fail("compiled again"))
    cuda_cpp.share_builds()
    assert helper.compile_cuda(SOURCE, macros, 80) == built
    with pytest.raises(pytest.fail.Exception):
        helper.compile_cuda(SOURCE, macros | {"FIRST": 1}, 80)


def test_kernels_are_excused_where_they_cannot_be_built(monkeypatch):
    Loaded(plain(), cuda_cpp.imports(90))
    with pytest.raises(Rejection, match="needs an NVIDIA card"):
        Loaded(plain(), cuda_cpp.imports(0))
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(Rejection, match=r"cuda-bindings .*: install") as raised:
        Loaded(plain(), cuda_cpp.imports(90))
    assert raised.value.status is Status.NOT_RUN


@pytest.mark.parametrize(
    "line",
    [
        "from autoresearch.backends.cuda_triton import helper",
        "from autoresearch.backends.cuda_triton.helper import cuda_call",
        "from cuda.bindings import driver",
    ],
)
def test_the_screen_allows_only_the_helper(line):
    screen(plain(), BACKEND)
    with pytest.raises(Rejection, match="may not import"):
        screen(plain(("import torch", f"import torch\n{line}")), BACKEND)


@pytest.mark.no_gpu
def test_an_export_stands_alone_and_is_compiled_but_not_run(triton_examiner, tmp_path):
    lab = triton_examiner.lab
    exported = best.standalone(Candidate(plain(), {}), SOFTMAX, BACKEND, lab.device).kernel
    path = tmp_path / "best.py"
    path.write_text(best.file_text(exported, BACKEND, []))
    assert "autoresearch" not in path.read_text()
    x = torch.randn(3, 5)
    alone = Loaded(Kernel.parse("best.py", path.read_text()), {})
    assert torch.equal(alone.bind(Candidate(exported, {}), SOFTMAX)(x), x.softmax(-1))

    again = Candidate(catalogue.load_kernel(path, BACKEND), {})
    screen(again.kernel, BACKEND)
    outcome = triton_examiner.quick(again, SOFTMAX, lab.build(again, SOFTMAX))
    assert outcome.status is Status.NOT_RUN
    assert "0 bytes spilled, 2048 shared" in outcome.message


def test_a_library_that_names_streams_as_types_loads_in_a_compile_worker(triton_examiner):
    kernel = plain(("def run(x):", "def run(x, stream: torch.cuda.Stream | None = None):"))
    assert triton_examiner.lab.supported(kernel, SOFTMAX, [{}]) == [{}]


def test_the_manuals_kernel(triton_examiner):
    lab = triton_examiner.lab
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/cuda.md").read_text(), re.S)
    kernel = Kernel.parse("mine.py", source)
    screen(kernel, BACKEND)
    mine = Candidate(kernel, kernel.defaults)
    workload = config.default_task("swiglu", BACKEND.name, rows=33, cols=1001)
    outcome = triton_examiner.quick(mine, workload, lab.build(mine, workload))
    assert outcome.status is (Status.OK if lab.device.timed else Status.NOT_RUN), outcome.message


@pytest.mark.no_gpu
@pytest.mark.slow
def test_without_a_card_a_search_tries_each_once_and_ends_with_triton(tmp_path):
    sizes = ["task.rows=8", "task.cols=100", "search.compilers=1"]
    done = cli("task=softmax", "backend=cuda_triton", *sizes, "run=r", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert summary(tmp_path / "r")["verdict"] == "untimed"
    tried = [t["status"] for t in trials(tmp_path / "r") if t["kernel"].startswith("cuda_")]
    assert tried in (["not_run"], ["not_run"] * 2)  # A second may have been on its way.
    assert "triton.jit" in (tmp_path / "r" / "best.py").read_text()


@pytest.mark.gpu
def test_on_the_card_it_is_judged_timed_and_exported(triton_examiner):
    lab = triton_examiner.lab
    exported = best.standalone(Candidate(plain(), {}), SOFTMAX, BACKEND, lab.device)
    outcome = triton_examiner.quick(exported, SOFTMAX, lab.build(exported, SOFTMAX))
    assert outcome.status is Status.OK, outcome.message
    assert outcome.resources.shared_bytes == 2048
    assert not outcome.resources.overlaps
    assert outcome.time_us > 0

    alone = Kernel.parse("best.py", best.file_text(exported.kernel, BACKEND, []))
    run = Loaded(alone, {}).bind(Candidate(alone, {}), SOFTMAX)
    x, graph = torch.randn(64, 1000, device="cuda").half(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Even the first call, which compiles and loads.
        y = run(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, x.softmax(-1))


@pytest.mark.parametrize("overlap", [False, True])
def test_a_verdict_says_if_the_winner_overlaps(triton_examiner, overlap):
    lab, workload = triton_examiner.lab, config.default_task("swiglu", BACKEND.name)
    if lab.device.traits["capability"] < 90:
        pytest.skip("this card cannot overlap launches")
    kernel = catalogue.load_kernel(BACKEND.folder / "kernels/swiglu/flat.py", BACKEND)
    used = lab.build(Candidate(kernel, kernel.defaults | {"overlap": overlap}), workload).result()
    measured = Measurement(1, "library", 1, Speedup(1, 1, 1), 9, 1, 1)
    lines = dict(wording.details(Findings([], None, None, used, measured)))
    assert ("overlap" in lines) == overlap


@pytest.mark.parametrize("spaces", ["", "  ", "\t"])
def test_a_part_is_pasted_in_however_its_line_is_spaced(spaces):
    part = (BACKEND.folder / "kernels/parts/hopper.cuh").read_text()
    source = f'a\n{spaces}#include "parts/hopper.cuh"{spaces}\nb\n'
    assert catalogue.as_judged(source, BACKEND) == f"a\n{part}b\n"
