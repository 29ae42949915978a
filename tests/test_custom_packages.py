"""Exports of custom tasks, which must carry the task as well as the kernel."""

import dataclasses
import json
import tomllib

import pytest

from autoresearch import shipped
from autoresearch.custom import opening
from autoresearch.custom.definition import Flaw
from autoresearch.custom.tasks import example
from autoresearch.kernel import Kernel

from .finished_runs import (
    EMULATED,
    H100,
    HOST,
    Won,
    checks,
    export,
    exported,
    finished_run,
    installed,
    spoil,
    without_us,
)
from .support import ROOT

DEVICES = {"cpu_c": HOST, "cuda_triton": H100, "metal_mlx": EMULATED}
WRITTEN = """
from dataclasses import dataclass

import numpy as np
import yaml

from autoresearch.task import Expected, Operand, Task

PRIVATE = "no export needs this line"


@dataclass(frozen=True, kw_only=True)
class ScaledSquare(Task):
    size_names = ("n",)
    n: int = 1000
    times: int = 2
    inputs, outputs = (Operand("x", ("n",)),), (Operand("y", ("n",)),)
    flops = 1000

    def generate(self, values):
        return (values.array((self.n,), large=100, small=0.01),)

    def reference(self, xp, x):
        return (Expected(self.times * x * x, self.times * x * x, 2),)

    def awkward_sizes(self):
        return [{"n": 33}]

    def miniature(self):
        return self


def baseline(x, times=2):
    return np.square(x) * yaml.safe_load(str(times))
"""
SQUARE = """
import numpy as np
from autoresearch.backends.cpu_c import c_function

C = "void f(float *x, float *y, long n) { while (n--) y[n] = TIMES * x[n] * x[n]; }"


def run(x, times):
    c_function(C, "f", TIMES=times)(x, y := np.empty_like(x), x.size)
    return y
"""
MODULE = """
import torch


class Weighted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(64, bias=False)

    def forward(self, x, labels, shift):
        return x * self.norm.weight * labels[:, None], labels + shift


def example_inputs():
    return torch.randn(8, 64), torch.randint(0, 9, (8,)), 3
"""
SCALE = """
import torch
import triton
import triton.language as tl


@triton.jit
def scale(x, labels, weight, y, shifted, shift):
    row, col = tl.program_id(0), tl.arange(0, 64)
    label = tl.load(labels + row)
    tl.store(y + row * 64 + col, tl.load(x + row * 64 + col) * tl.load(weight + col) * label)
    tl.store(shifted + row, label + shift)


def supports(case, params):
    return getattr(case, "x_1", 64) == 64


def run(x, labels, shift, weight):
    y, shifted = torch.empty_like(x), torch.empty_like(labels)
    scale[(len(x),)](x, labels, weight, y, shifted, shift)
    return y, shifted
"""
COMPILED = """
import torch, tuned_weighted

x, labels, weight = torch.randn(4, 64), torch.arange(4), torch.randn(64)
compiled = torch.compile(tuned_weighted.weighted, fullgraph=True, backend="aot_eager")
for x, shift in ((x.double(), 3), (x, 3), (x, 5), (x.clone().requires_grad_(), 3)):
    wanted = x * weight * labels[:, None], labels + shift
    torch.testing.assert_close(compiled(x, labels, shift, weight), wanted)
"""
GRADIENT = """
import torch


def slope(x, bias, gain):
    with torch.enable_grad():
        leaf = x.detach().requires_grad_()
        (y,) = torch.autograd.grad(leaf.sin().sum(), leaf)
    return y * gain if bias is None else y * gain + bias


def example_inputs():
    return torch.randn(8, 64), torch.randn(64), 2.0
"""
OTHER_INPUTS = """
import torch
from tuned_slope import slope

x, bias, gain = torch.randn(2, 4, 64), torch.randn(64), torch.tensor(2.0, requires_grad=True)
compiled = torch.compile(slope, fullgraph=True, backend="aot_eager")
for own in (x, x[0]):
    torch.testing.assert_close(compiled(own, bias, 2.0), own.cos() * 2 + bias)
torch.testing.assert_close(slope(x, None, 2.0), x.cos() * 2)
slope(x, bias, gain).sum().backward()
torch.testing.assert_close(gain.grad, x.cos().sum())
"""


def defined(folder, backend, source, name="mine.py"):
    (folder / name).write_text(source)
    return opening.define(folder / name, shipped.backend(backend))


def run_of(folder, backend, definition, kernel, *shapes):
    usual, kernel = example(definition, shipped.backend(backend)), Kernel.parse("k.py", kernel)
    winners = [
        Won(dataclasses.replace(usual, **each), kernel, 2, "eager") for each in shapes or [{}]
    ]
    return finished_run(folder / "run", backend, DEVICES[backend], *winners)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return defined(tmp_path_factory.mktemp("task"), "cpu_c", WRITTEN)


def test_a_written_task_goes_with_its_option_and_its_dependencies(tmp_path, written):
    out = exported(run_of(tmp_path, "cpu_c", written, SQUARE, {"times": 3}))
    project = tomllib.loads((out / "pyproject.toml").read_text())["project"]
    assert (project["name"], project["dependencies"][1:]) == ("tuned-scaled-square", ["PyYAML"])
    assert not any(b"no export needs" in path.read_bytes() for path in out.rglob("*.*"))
    outcomes, said = checks(out, out / "src")
    assert (len(outcomes), set(outcomes.values())) == (3, {"PASSED"}), said


def test_a_forced_tasks_flaw_goes_with_it(tmp_path, written):
    flawed = dataclasses.replace(written, flaws=(Flaw("tiny", "its outputs are tiny"),))
    run = run_of(tmp_path, "cpu_c", flawed, SQUARE)
    said, out = export(f"run={run}", "format=package")[1], run / "export/package"
    for text in (said, (out / "README.md").read_text(), (out / "record.json").read_text()):
        assert "a wrong kernel may pass: its outputs are tiny" in " ".join(text.split())


def test_a_baseline_that_needs_us_is_refused(tmp_path, written):
    needy = written.baselines[0].replace("import yaml", "import yaml, autoresearch")
    run = run_of(tmp_path, "cpu_c", dataclasses.replace(written, baselines=(needy,)), SQUARE)
    status, said = export(f"run={run}", "format=package")
    assert (status, "imports autoresearch" in said, (run / "export").exists()) == (2, True, False)


@pytest.mark.triton
@pytest.mark.slow
def test_plain_pytorch_at_two_shapes_passes_its_tests_until_it_is_wrong(tmp_path):
    pytest.importorskip("kernels")
    task, kernel = ((ROOT / f"examples/gated_norm{end}.py").read_text() for end in ("", "_triton"))
    definition = defined(tmp_path, "cuda_triton", task, "gated_norm.py")
    run = run_of(tmp_path, "cuda_triton", definition, kernel, {}, {"x_0": 16})
    outcomes, said = checks(out := exported(run, "kernels"), tmp_path / "site")
    assert (len(outcomes), set(outcomes.values())) == (12, {"PASSED"}), said
    assert json.loads((out / "record.json").read_text())["name"] == "tuned_gated_norm"
    site = installed(out := exported(run), tmp_path / "site")
    spoil(site / "tuned_gated_norm/_gated_norm.py", "/ cols + eps", "/ (cols + 9) + eps")
    outcomes, said = checks(out, site, "-k", "awkward_sizes")
    assert set(outcomes.values()) == {"FAILED"}, said


@pytest.mark.triton
@pytest.mark.slow
def test_a_module_with_integers_and_a_constant_compiles_whole_on_either_path(tmp_path):
    out = exported(run_of(tmp_path, "cuda_triton", defined(tmp_path, "cuda_triton", MODULE), SCALE))
    assert "pass norm.weight as norm_weight" in (out / "README.md").read_text()
    outcomes, said = checks(out, site := installed(out, tmp_path / "site"))
    assert (len(outcomes), set(outcomes.values())) == (6, {"PASSED"}), said
    done = without_us(site, "-c", COMPILED)
    assert done.returncode == 0, done.stderr


@pytest.mark.triton
@pytest.mark.slow
def test_the_fallback_takes_none_a_tensor_for_a_float_and_code_that_uses_autograd(tmp_path):
    definition = defined(tmp_path, "cuda_triton", GRADIENT)
    out = exported(run_of(tmp_path, "cuda_triton", definition, "def run(x, bias, gain): pass"))
    done = without_us(out / "src", "-c", OTHER_INPUTS)
    assert done.returncode == 0, done.stderr


@pytest.mark.emulator
@pytest.mark.slow
def test_plain_mlx_passes_its_tests(tmp_path):
    files = (ROOT / f"examples/capped_softmax{end}.py" for end in ("", "_metal"))
    task, kernel = (file.read_text() for file in files)
    out = exported(run_of(tmp_path, "metal_mlx", defined(tmp_path, "metal_mlx", task), kernel))
    outcomes, said = checks(out, installed(out, tmp_path / "site"))
    assert (len(outcomes), set(outcomes.values())) == (4, {"PASSED"}), said
