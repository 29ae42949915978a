"""`autoresearch.load`: a program gets the library's kernel where it won, or else the framework."""

import dataclasses
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import autoresearch
from autoresearch import operation, shipped
from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.cli.main import main
from autoresearch.errors import UsageError
from autoresearch.store.library import VARIABLE
from autoresearch.trial import Peer, Speedup

from .library_rig import STORED, X, change_device, empty_library, plant, runs_kernel
from .scripted_judge import kernel
from .support import ROOT, cli, environment


@pytest.fixture
def library(scripted_search, monkeypatch, tmp_path):
    return empty_library(monkeypatch, tmp_path)


def test_another_version_is_measured_again_before_load_believes_it(library, monkeypatch):
    change_device(monkeypatch, versions={"numpy": "1"})
    plant(3)
    assert runs_kernel(autoresearch.load("softmax"))
    change_device(monkeypatch, versions={"numpy": "2"})
    monkeypatch.setenv(VARIABLE, "off")
    with pytest.warns(UserWarning, match=r"numpy 1 \(now 2\)") as caught:
        result = autoresearch.load("softmax", library=library.path)(X)
    np.testing.assert_allclose(result, 1 / X.shape[-1])
    assert caught[0].filename == __file__
    assert main(shlex.split(str(caught[0].message).partition("-m autoresearch")[2])) == 0
    assert runs_kernel(autoresearch.load("softmax", library=library.path))
    assert [entry.versions["numpy"] for entry in library.entries()] in (["1", "2"], ["2", "1"])


def test_load_runs_a_kernel_only_where_it_won(library, monkeypatch):
    assert not runs_kernel(autoresearch.load("softmax"))
    for rows, speed in {8: 2, 4: 1.001, 2: 0.5}.items():
        plant(speed, rows=rows)
    loaded = autoresearch.load(" Softmax ")
    assert [rows for rows in range(1, 9) if runs_kernel(loaded, X[:rows])] == [8]
    assert "2.000× the speed of NumPy" in loaded.explain(X)
    assert loaded.explain(X[:4]) == "NumPy: the library's kernel was not faster"
    for other in (X.astype(np.float64), np.ones((16, 8), np.float32).T):
        assert not runs_kernel(loaded, other)
        assert loaded.explain(other).startswith("NumPy: ")
    assert runs_kernel(autoresearch.load("softmax", rows=8, dtype=np.float32), X[:5])
    assert not runs_kernel(autoresearch.load("softmax", rows=4))
    assert not runs_kernel(autoresearch.load("softmax", library="off"))
    change_device(monkeypatch, name="another")
    assert not runs_kernel(autoresearch.load("softmax"))


def test_the_inputs_own_device_counts_and_not_the_machines_first(library, monkeypatch):
    class Placed(np.ndarray):
        device = None

    first, second = X.view(Placed), X.view(Placed)
    first.device, second.device = "card:0", "card:1"
    models = {"card:0": "another", "card:1": "scripted"}
    monkeypatch.setattr(CpuC, "device_name", lambda _, place: models[place])
    plant(3)
    change_device(monkeypatch, name="another")
    loaded = autoresearch.load("softmax")
    assert [runs_kernel(loaded, x) for x in (second, first)] == [True, False]


@pytest.mark.triton
def test_tensors_on_the_host_leave_the_card_alone(library, monkeypatch):
    """A forked loader of data may not touch it."""
    import torch

    plant(3)
    (entry,) = library.entries()
    library.offer(dataclasses.replace(entry, backend="cuda_triton"))
    monkeypatch.setattr(operation, "_device", lambda _: pytest.fail("it asked the card"))
    assert "measured on cpu" in autoresearch.load("softmax").explain(torch.ones(8, 16))


def test_a_tie_with_a_library_that_load_cannot_call_is_a_win_over_the_framework(library):
    plant(1)
    (entry,) = library.entries()
    peers = [Peer("NumPy", 300, Speedup(3, 2.9, 3.1))]
    tie = dataclasses.replace(entry.measurement, baseline="a compiler", peers=peers)
    library.offer(dataclasses.replace(entry, measurement=tie))
    assert runs_kernel(autoresearch.load("softmax"))


def test_load_gives_a_kernel_the_helpers_that_it_was_judged_with(library, monkeypatch):
    """As `load_inline`, where torch's own would launch on another stream."""
    line = "from math import tau"
    monkeypatch.setattr(CpuC, "helpers", {line: "tau = 'the stand-in'\n"})
    plant(3)
    (entry,) = library.entries()
    source = f"{line}\n{entry.exported}\nrun = lambda x: tau\n"
    library.offer(dataclasses.replace(entry, exported=source))
    assert autoresearch.load("softmax")(X) == "the stand-in"


def test_load_keeps_options_apart(library):
    Path("mine.py").write_text(kernel(2).replace("(x, gain)", "(x, b, gain, layout)"))
    sizes = ["task.m=4", "task.n=4", "task.k=4", "task.layout=linear"]
    assert main(["task=gemm", "backend=cpu_c", "start=mine.py", *sizes]) == 0
    a = np.arange(16, dtype=np.float32).reshape(4, 4)
    assert autoresearch.load("gemm", layout="linear")(a, a) is None
    np.testing.assert_array_equal(autoresearch.load("gemm")(a, a), a @ a)
    with_bias = autoresearch.load("gemm", layout="linear", bias=True)
    np.testing.assert_array_equal(with_bias(a, a, a[0]), a @ a.T + a[0])


@pytest.mark.slow
@pytest.mark.triton
def test_load_takes_plain_pytorch():
    import torch

    loaded = autoresearch.load("custom", path=ROOT / "examples/gated_norm.py", dtype=torch.float32)
    x = torch.full((3, 8), 2.0)
    result, total = loaded(x, x, x, x[0], 0.0)
    torch.testing.assert_close((result, total), (x * torch.nn.functional.silu(x), 2 * x))


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda: autoresearch.load("gem"), UsageError, "did you mean 'gemm'"),
        (lambda: autoresearch.load("gemm", layot="linear"), UsageError, "did you mean 'layout'"),
        (lambda: autoresearch.load("gemm", m=0), UsageError, "m=0 is not a size"),
        (lambda: autoresearch.load("gemm", dtype="int3"), UsageError, "unknown dtype"),
        (lambda: autoresearch.load("rope", backend="cpu_c"), UsageError, "has no task rope"),
        (lambda: autoresearch.load("custom"), UsageError, "needs your file"),
        (lambda: autoresearch.load("custom", path="none.py"), UsageError, "is not a file"),
        (lambda: autoresearch.load("kernelbench"), UsageError, "by its file"),
        (lambda: autoresearch.load("gemm")(X), TypeError, r"takes \(a\[m,k\], b\[k,n\]\)"),
        (lambda: autoresearch.load("softmax")([1.0]), TypeError, "takes"),
    ],
)
def test_load_names_a_mistake(call, kind, text):
    with pytest.raises(kind, match=text):
        call()


def test_load_takes_every_shipped_task():
    for task in set(shipped.names("task")) - {"custom", "kernelbench"}:
        assert callable(autoresearch.load(task))


@pytest.mark.triton
def test_the_inputs_choose_the_backend():
    import torch

    result = autoresearch.load("softmax", dtype=torch.float16)(torch.nn.Parameter(torch.ones(2, 4)))
    assert torch.equal(result, torch.full((2, 4), 0.25))


def test_load_is_light():
    script = (
        "import sys, autoresearch; "
        "assert not [m for m in sys.modules if m.startswith('autoresearch.')]; "
        f"autoresearch.load('rmsnorm', library={str(STORED)!r}); "
        "heavy = {'hydra', 'torch', 'mlx', 'litellm', 'rich', 'matplotlib', 'filelock', 'numpy'}; "
        "assert not heavy & set(sys.modules), heavy & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], env=environment(), check=True)


@pytest.mark.gpu
def test_on_a_card_a_program_gets_the_winner_and_can_capture_it(tmp_path):
    import torch

    words = ["task=softmax", "backend=cuda_triton", "budget.trials=3", f"library={tmp_path}/own"]
    done = cli(*words, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    softmax = autoresearch.load("softmax", library=tmp_path / "own")
    x = torch.randn(4096, 4096, dtype=torch.float16, device="cuda")
    assert "× the speed of" in softmax.explain(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        softmax(x)
    assert "aten::softmax" not in {event.name for event in profile.events()}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = softmax(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, torch.softmax(x, -1), rtol=4e-3, atol=1e-6)
    assert torch.equal(softmax(x[:5]), torch.softmax(x[:5], -1))
