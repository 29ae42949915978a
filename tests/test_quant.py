"""The task `quant_matmul`, its families of kernels, and what the engine does for its baselines."""

import dataclasses
import shutil
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from autoresearch import catalogue
from autoresearch.backend import Ceilings
from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.backends.cuda_triton.backend import CudaTriton
from autoresearch.cli.main import main
from autoresearch.judge import referee
from autoresearch.judge.baseline import find_baseline
from autoresearch.judge.contender import Contender
from autoresearch.judge.lab import Lab
from autoresearch.judge.mailbox import Mailbox, create_mailbox
from autoresearch.judge.timing import Race
from autoresearch.kernel import Candidate, Kernel
from autoresearch.loader import Loaded
from autoresearch.numpy_arrays import NumpyArrays
from autoresearch.tasks import quant_formats, quant_matmul
from autoresearch.tasks.quant_formats import AFFINE, GGUF
from autoresearch.tasks.quant_matmul import QuantMatmul

from . import scripted_judge
from .support import JUDGE, summary
from .task_models import drawn, widened


def workload(format="q4_k", **changes):
    return QuantMatmul(**{"m": 3, "n": 21, "k": 768, "dtype": "float32"} | changes, format=format)


def dequantised(w, format):
    return gguf.dequantize(w, gguf.GGMLQuantizationType[format.upper()])


@pytest.mark.parametrize("format", GGUF)
def test_the_reference_has_exactly_the_gguf_packages_weights(format, monkeypatch):
    monkeypatch.setattr(quant_matmul, "CHUNK_ELEMENTS", 2000)
    task = workload(format, k=256)
    values, (_, w) = drawn(task, "normal")
    (expected,) = task.reference(values.xp, np.eye(task.k), w)
    np.testing.assert_array_equal(expected.value.T.astype(np.float32), dequantised(w, format))


@pytest.mark.metal
@pytest.mark.parametrize(("format", "group_size"), [("affine4", 32), ("affine8", 128)])
def test_the_affine_reference_has_mlxs_weights(format, group_size):
    import mlx.core as mx

    task = workload(format, k=256, group_size=group_size)
    values, (_, *stored) = drawn(task, "normal")
    (expected,) = task.reference(values.xp, np.eye(task.k), *widened(stored, np.float64))
    theirs = mx.dequantize(*map(mx.array, stored), group_size=group_size, bits=AFFINE[format])
    np.testing.assert_allclose(expected.value.T, np.array(theirs), atol=1e-7)


def test_a_reference_that_left_the_gguf_package_would_be_a_fault(monkeypatch):
    nibbles_alone = dataclasses.replace(GGUF["q5_k"], unpack=GGUF["q4_k"].unpack)
    monkeypatch.setitem(quant_formats.GGUF, "q5_k", nibbles_alone)
    values, (x, w) = drawn(workload("q5_k"), "normal")
    with pytest.raises(RuntimeError, match="differs from the gguf package"):
        workload("q5_k").reference(values.xp, x.astype(np.float64), w)


@pytest.mark.parametrize("format", GGUF)
def test_weights_are_sane_and_stay_so_whichever_byte_is_nudged(format):
    task = workload(format)
    _, (_, w) = drawn(task, "normal")
    blocks = w.reshape(-1, GGUF[format].bytes)
    for start in GGUF[format].halves:
        factors = blocks[:, start : start + 2].copy().view(np.float16)
        assert factors.min() < 0 < 4 * abs(factors).min() < factors.max()
    for place in range(blocks.shape[1]):
        nudged = blocks[:1].copy()
        nudged[0, place] = task.nudged("w", nudged[0, place].item())
        assert abs(dequantised(nudged, format)).max() < 1
        assert (dequantised(nudged, format) != dequantised(blocks[:1], format)).any()


def test_a_files_own_weights_can_be_dealt(tmp_path):
    task, descriptor = workload("q5_0", k=576), create_mailbox(tmp_path)
    _, (_, w) = drawn(task, "normal")
    (tmp_path / "model").write_bytes(b"header" + w.tobytes() + b"more")
    referee.Referee(CpuC(), descriptor).deal_stored(task, "w", str(tmp_path / "model"), 6)
    np.testing.assert_array_equal(Mailbox(descriptor, NumpyArrays()).fetch(task, "inputs")[1], w)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("task.format=Q4_K_M", "`python -m autoresearch model model=FILE.gguf`"),
        ("task.format=q5_k_s", "names a mix of formats"),
        ("task.format=iq4_xs", "ggml's type IQ4_XS is not covered, only q4_0"),
        ("task.format=Q3_K", "ggml's type Q3_K is not covered"),
        ("task.format=q6k", "did you mean 'q6_k'"),
        ("task.format=4", "unknown format '4'"),
        ("task.format=Q6_K task.k=576", "task.k=576 must be a multiple of 256"),
        ("task.group_size=32", "task.group_size is for affine4 and affine8, not q4_k"),
        ("task.format=affine4 task.group_size=0", "must be one of (32, 64, 128)"),
        ("task.format=affine4", "backend cuda_triton has no format affine4, only q4_0"),
        ("list kernel=triton_rows.py", "did you mean 'triton_rows_q"),
        ("list kernel=triton_rows_q4_k.py task.m=1", "takes task=NAME"),
    ],
)
def test_bad_usage(settings, message, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["task=quant_matmul", "backend=cuda_triton", *settings.split()]) == 2
    (error,) = capfd.readouterr().err.splitlines()
    assert message in error
    assert not list(tmp_path.iterdir())


def test_a_rendered_kernel_is_one_whole_file_for_one_format(capfd):
    words = "list task=quant_matmul backend=cuda_triton kernel=triton_rows_q6_k.py"
    assert main(words.split()) == 0
    kernel = Kernel.parse("mine.py", capfd.readouterr().out)
    assert kernel.unserved_option(workload("Q6_K", strict=True)) is None
    assert "built for task.format=q6_k" in kernel.excuse(workload("q4_k"))
    assert kernel in [
        dataclasses.replace(shipped, name="mine.py")
        for shipped in catalogue.shipped_kernels(CudaTriton(), "quant_matmul", workload("q6_k"))
    ]


@pytest.mark.usefixtures("scripted_search")
@pytest.mark.parametrize("tolerance", ["ggml", "strict"])
def test_a_run_hears_of_its_own_format_and_names_its_tolerance(tolerance, capfd, monkeypatch):
    def shipped(backend, task, *workloads):
        source = 'BUILT_IN = {"format": "%s"}\n' + scripted_judge.kernel(2)
        return [Kernel.parse(f"k_{format}.py", source % format) for format in ("q4_0", "q8_0")]

    monkeypatch.setattr(catalogue, "shipped_kernels", shipped)
    settings = f"backend=cuda_triton task.format=Q8_0 task.strict={tolerance == 'strict'}"
    assert main(["task=quant_matmul", "run=run", "budget.trials=2", *settings.split()]) == 0
    output = capfd.readouterr().out
    assert "k_q8_0.py" in output
    assert "q4_0" not in output
    assert summary(Path("run"))["tolerance"] == tolerance
    for text in (output, Path("run/report.html").read_text(), Path("run/best.py").read_text()):
        assert f"{tolerance}, which admits" in text


@pytest.mark.triton
@pytest.mark.parametrize("format", GGUF)
def test_the_fallback_takes_inputs_that_no_kernel_does(format):
    import torch

    task = workload(format)
    x, w = map(torch.from_numpy, drawn(task, "large")[1])
    framework = catalogue.baselines(CudaTriton(), task)[0]
    run = Loaded(framework, {}).bind(Candidate(framework, {}), task)
    wanted = x.double() @ torch.from_numpy(dequantised(w.numpy(), format)).double().T
    transposed = w.T.contiguous().T
    torch.testing.assert_close(run(x.double()[None], transposed), wanted[None])
    assert run(x[:0], w).shape == (0, task.n)
    assert run(x, w[:0]).shape == (task.m, 0)


@pytest.mark.triton
def test_float32_activations_also_race_a_float16_product():
    import torch

    task = workload("q4_k").with_option("strict", False)
    (half,) = [k for k in catalogue.baselines(CudaTriton(), task) if "float16" in k.name]
    names = {}
    exec(half.source, names)
    x, w = map(torch.from_numpy, drawn(task, "normal")[1])
    got = names["run"](x, names["prepare_w"](x, w))
    wanted = x @ torch.from_numpy(dequantised(w.numpy(), "q4_k")).T
    torch.testing.assert_close(got, wanted, rtol=0, atol=float(wanted.abs().max()) / 200)
    cases = [SimpleNamespace(dtype="float32", strict=strict) for strict in (False, True)]
    assert [names["supports"](case, {}) for case in cases] == [True, False]


def test_eight_bit_arithmetic_may_pass_the_roofline_only_where_arithmetic_sets_it():
    ceilings = Ceilings(bytes_per_s=1e12, flops_per_s=7e13)
    one, many = (workload(m=m, n=4096, k=14336) for m in (1, 512))
    assert (ceilings.headroom(one), ceilings.headroom(many)) == (1, pytest.approx(4))
    assert ceilings.headroom(many.with_option("strict", True)) == 1


@dataclasses.dataclass(frozen=True)
class Shelved(CpuC):
    """The one backend that can time here, with baselines that a test writes."""

    shelf: str = ""

    @property
    def folder(self):
        return Path(self.shelf)


LIBRARY = '''"""{}"""
import time
from types import SimpleNamespace

import gguf
import numpy as np

def weights(w):
    time.sleep(0.005)
    return gguf.dequantize(w, gguf.GGMLQuantizationType.Q4_K)
'''
PREPARES = "def prepare_w(x, w): return weights(w)\n"
BASELINES = {
    "framework": "def run(x, w): return x @ weights(w).T",
    "prepared": PREPARES + "def run(x, w): return x @ w.T",
    "misprepared": PREPARES + "def run(x, w): return x @ w[::-1].T",
    "incumbent": "INCUMBENT = True\ndef run(x, w): return np.float16(x) @ weights(w).T",
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    shelf = tmp_path_factory.mktemp("backend")
    shutil.copy(CpuC().folder / "helper.py", shelf)
    (folder := shelf / "baselines/quant_matmul").mkdir(parents=True)
    for name, source in BASELINES.items():
        (folder / f"{name}.py").write_text(LIBRARY.format(name) + source)
    with Lab(Shelved(str(shelf)), JUDGE, compilers=1) as opened:
        # Slow enough that a batch is a few calls.
        opened.ceilings = lambda _: Ceilings(2e7, 1e12)
        yield opened


def test_a_baselines_preparation_is_off_the_clock_and_follows_each_deal_and_roll(lab):
    (kernel,) = [k for k in catalogue.baselines(lab.backend, workload()) if k.name == "prepared"]
    contender = Contender(lab, lab.crew.library, Candidate(kernel, {}, library=True))
    (times,) = Race(lab, lab.deal(workload()), [contender]).full(0.1)
    assert contender.calls > 1
    assert min(times) < 0.001
    deal = lab.deal(workload())
    contender.sample(deal, [5] * contender.calls)
    contender.check_sample(deal, 1, 5)
    contender.check_call(lab.deal(workload(n=5)), 7)


@pytest.mark.slow
def test_the_incumbent_stays_the_baseline_where_it_fails_a_stress_case(lab):
    found = find_baseline(lab, workload())
    libraries = {library.name: library for library in found.libraries}
    assert found.name == "incumbent"
    assert libraries["prepared"].time_us < found.time_us
    assert "`y` is off" in libraries["misprepared"].note
    assert "incumbent stays the baseline" in found.warnings[0]
    assert "fails the check on 'large'" in found.warnings[0]

    strict = find_baseline(lab, workload(strict=True))
    assert strict.name == "prepared"
    assert "incumbent is not the baseline" in strict.warnings[0]
