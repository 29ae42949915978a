"""With AUTORESEARCH_GGML naming a real build, these also run its CPU or CUDA backend."""

import functools
import os
import shutil
import subprocess
from pathlib import Path
from unittest.mock import Mock

import gguf
import numpy as np
import pytest

from autoresearch import catalogue
from autoresearch.backends.cuda_triton.backend import CudaTriton
from autoresearch.backends.cuda_triton.ggml import FOLDER, NAME, OFF
from autoresearch.backends.cuda_triton.ggml.library import Library, find
from autoresearch.cli import config
from autoresearch.cli.arguments import parse
from autoresearch.cli.launch import launch
from autoresearch.errors import UsageError
from autoresearch.judge.examiner import Examiner
from autoresearch.judge.lab import Lab
from autoresearch.kernel import Candidate
from autoresearch.loader import Loaded
from autoresearch.tasks.quant_formats import GGUF

from .support import JUDGE
from .task_models import drawn

real = pytest.mark.skipif(FOLDER not in os.environ, reason=f"needs a build of ggml in {FOLDER}")


def product(**changes):
    return config.default_task("quant_matmul", "cuda_triton", **{"dtype": "float32"} | changes)


def make_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("no library")
    return tuple(root / name for name in names)


@pytest.mark.parametrize(
    "names",
    [
        ("libggml-base.so.0", "libggml-cuda.so"),
        ("build/bin/libggml-base.so", "build/bin/libggml-cuda.so"),
        ("src/libggml-base.so", "src/ggml-cuda/libggml-cuda.so"),
    ],
)
def test_the_libraries_are_found_where_builds_put_them(tmp_path, names):
    files = make_files(tmp_path, *names)
    assert find(tmp_path) == files


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ((), "is not a folder"),
        (("libggml.a",), "holds no libggml-base.so"),
        (("libggml-base.so", "libggml-cpu.so"), "is a build without CUDA"),
        (("libggml-base.so", "libggml-cuda.so"), "cannot be loaded"),
    ],
)
def test_a_folder_that_will_not_do_is_named(tmp_path, names, message):
    make_files(tmp_path / "bin", *names)
    with pytest.raises(UsageError, match=message):
        Library(tmp_path / "bin")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_library_with_other_functions_is_not_understood(tmp_path):
    command = ["cc", "-shared", "-xc", "-", "-o", tmp_path / "libggml-base.so"]
    subprocess.run(command, input=b"void ggml_init(void) {}", check=True)
    shutil.copy(tmp_path / "libggml-base.so", tmp_path / "libggml-cuda.so")
    with pytest.raises(UsageError, match=r"not understood .* no function ggml_tensor_overhead"):
        Library(tmp_path)


def test_the_key_is_a_literal_path_that_reaches_the_workers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, backends = "my ${build}, [2]='x'", []
    overrides = parse(
        ["task=quant_matmul", "task.dtype=fp32", "backend=cuda_triton", f"backend.ggml={name}"]
    ).overrides
    launch(lambda values, _: backends.append(config.build(values).backend), [], overrides)
    assert backends[0].environment(None)[FOLDER] == str(Path.cwd() / name)
    assert FOLDER not in CudaTriton().environment(None)


def test_ggml_is_not_quietly_skipped_for_the_sake_of_the_dtype():
    CudaTriton().admit(product(dtype="float16"))
    with pytest.raises(UsageError, match=r"task\.dtype=fp32"):
        CudaTriton(ggml="bin").admit(product(dtype="float16"))


@pytest.mark.triton
def test_a_captured_batch_is_one_unbroken_chain_on_ggmls_stream(monkeypatch):
    import torch

    from autoresearch.backends.cuda_triton.ggml import baseline

    calls, captures = Mock(), iter([None, None, 1, 1, 2])
    monkeypatch.setattr(os, "environ", {FOLDER: "bin"})
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: Mock(cuda_stream=7))
    monkeypatch.setattr(baseline, "_capture_of", lambda _: next(captures))
    monkeypatch.setattr(baseline, "Library", lambda _: calls)
    monkeypatch.setattr(baseline, "cuda_call", lambda name, *_: getattr(calls, name)())
    monkeypatch.setattr(baseline, "bridge", functools.cache(baseline.bridge.__wrapped__))
    (kernel,) = [k for k in catalogue.baselines(CudaTriton(), product()) if k.name == NAME]
    run = Loaded(kernel, {}).bind(Candidate(kernel, {}), product(format="q8_0"))
    x, w = torch.empty(2, 32), torch.empty(3, 34, dtype=torch.uint8)
    y = [run(x, w) for _ in range(5)][-1]
    joined = ["multiply", "record", "cuStreamWaitEvent"]
    forked = ["cuEventRecord", "wait", *joined]
    assert [call[0] for call in calls.mock_calls] == 3 * forked + joined + forked
    calls.multiply.assert_called_with("q8_0", (2, 3, 32), x.data_ptr(), w.data_ptr(), y.data_ptr())
    assert os.environ.keys() >= {"GGML_CUDA_DISABLE_GRAPHS", OFF}


@real
@pytest.mark.parametrize("format", GGUF)
def test_its_cpu_backend_agrees_with_the_gguf_package(format):
    library = Library(Path(os.environ[FOLDER]), "cpu")
    for m in (1, 9, 1):
        workload = product(m=m, n=37, k=3 * GGUF[format].weights, format=format)
        x, w = map(np.ascontiguousarray, drawn(workload, "normal")[1])
        y = np.full((m, 37), np.nan, np.float32)
        library.multiply(format, (m, 37, workload.k), x.ctypes.data, w.ctypes.data, y.ctypes.data)
        exact = x @ gguf.dequantize(w, gguf.GGMLQuantizationType[format.upper()]).T
        assert np.square(y - exact).sum() < 2e-3 * np.square(exact).sum()


@real
@pytest.mark.gpu
def test_its_cuda_backend_is_the_baseline():
    with Lab(CudaTriton(ggml=os.environ[FOLDER]), JUDGE) as lab:
        for workload in (product(), product(m=40, n=577, k=576, format="q5_0")):
            baseline = Examiner(lab).baseline(workload)
            assert baseline.name == "ggml", baseline.libraries
            assert baseline.time_us > 1e6 * workload.bytes / lab.ceilings("float32").bytes_per_s / 2
