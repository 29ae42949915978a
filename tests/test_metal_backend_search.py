"""Whole commands on metal_mlx: in the emulator, as on a Mac under a made-up clock, and on one."""

import subprocess
import sys

import pytest

from autoresearch import catalogue
from autoresearch.cli.main import main
from autoresearch.judge import timing
from autoresearch.judge.contender import Contender
from autoresearch.judge.lab import Lab
from autoresearch.kernel import Candidate, Kernel
from autoresearch.tasks.rmsnorm import RmsNorm

from .simulated_mac import EVAL_S, SimulatedMac
from .support import JUDGE, ROOT, cli, summary, trials

RMSNORM = ["task=rmsnorm", "backend=metal_mlx", "task.rows=3", "task.cols=40"]
AS_ON_A_MAC = "backend._target_=tests.simulated_mac.SimulatedMac"
# With a device the full tier runs its largest sizes too, unless a kernel excludes them.
SMALL_ONLY = "\n\ndef supports(case, params):\n    return case.rows <= 3 and 8 <= case.cols <= 40\n"
PLAIN = (ROOT / "backends/metal_mlx/specimens/rmsnorm.py").read_text()


def hiding(folder, *modules):
    """Variables for a Python, and its children, to which `modules` are not installed."""
    (folder / "site").mkdir()
    lines = f"""
import importlib.metadata as metadata, sys
sys.modules.update(dict.fromkeys({modules!r}))
found = metadata.distributions
metadata.distributions = lambda **by: [] if by.get("name") in {modules!r} else found(**by)
"""
    (folder / "site/sitecustomize.py").write_text(lines)
    return {"PYTHONPATH": f"{folder / 'site'}:{ROOT}"}


@pytest.fixture(scope="module")
def untimed(tmp_path_factory):
    home = tmp_path_factory.mktemp("untimed")
    variables = hiding(home, "torch", "triton")
    done = cli(*RMSNORM, "budget.trials=1", "run=r", cwd=home, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return home / "r", done.stdout, variables


@pytest.mark.emulator
def test_without_a_mac_or_torch_a_search_checks_and_never_shows_a_time(untimed):
    run, output, _ = untimed
    found = summary(run)
    assert (found["backend"], found["verdict"]) == ("metal_mlx", "untimed")
    assert found["baseline"]["time_us"] is found["best"]["time_us"] is None
    assert [(t["status"], t["time_us"], t["speedup"]) for t in trials(run)] == [("ok", None, None)]
    assert trials(run)[0]["resources"]["matrix_instructions"] == ""
    assert "Nothing is timed" in output
    assert "µs" not in output


@pytest.mark.emulator
def test_check_accepts_best_py_without_torch(untimed, tmp_path):
    run, _, variables = untimed
    done = cli("check", *RMSNORM, f"kernel={run / 'best.py'}", cwd=tmp_path, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "correct; untimed" in done.stdout


@pytest.mark.emulator
def test_best_py_needs_only_mlx(untimed):
    script = """
import sys
sys.modules.update(dict.fromkeys(["autoresearch", "numpy", "torch"]))
import mlx.core as mx, best
x = mx.full((2, 9), 3, mx.float16)
print(best.run(x, x[0], 0).sum().item())
mx.metal.is_available = lambda: True
print(best.run(x.astype(mx.float32), x[0], 0).sum().item())
best.run(x, x[0], 0)
"""
    command = [sys.executable, "-B", "-c", script]
    done = subprocess.run(command, cwd=untimed[0], capture_output=True, text=True)
    # Without Metal, or in another dtype, MLX's own operation serves. Otherwise it launches.
    assert done.stdout.split() == ["54.0", "54.0"], done.stderr
    assert done.stderr.endswith("[metal_kernel] No Metal back-end.\n")


@pytest.mark.emulator
@pytest.mark.parametrize("absent", ["mlx", pytest.param("ziglang", marks=pytest.mark.slow)])
def test_a_missing_extra_is_one_line(tmp_path, absent):
    done = cli(*RMSNORM, cwd=tmp_path, **hiding(tmp_path, absent))
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert f"needs {absent}: pip install" in line
    assert "[emulator]" in line


@pytest.fixture
def made_up_time(tmp_path, monkeypatch):
    """The parent's clock sees the made-up time as well as all that really passes."""
    sample = Contender.sample

    def seen(*arguments, **keywords):
        reported, wall = sample(*arguments, **keywords)
        return reported, reported + wall

    monkeypatch.setattr(Contender, "sample", seen)
    monkeypatch.setattr(timing, "_FULL_ROUNDS", 0)  # The fewest pairs will do, without noise.
    monkeypatch.setattr(timing, "_MOST_CALLS", 2)
    monkeypatch.chdir(tmp_path)


@pytest.mark.emulator
@pytest.mark.usefixtures("made_up_time")
@pytest.mark.parametrize(("gain", "verdict"), [(1.1, "faster"), (1, "tie"), (0.8, "slower")])
def test_under_a_made_up_clock_a_search_reaches_each_verdict(tmp_path, gain, verdict):
    (tmp_path / "k.py").write_text(PLAIN + SMALL_ONLY)
    assert main([*RMSNORM, AS_ON_A_MAC, f"+backend.gain={gain}", "start=k.py", "run=r"]) == 0
    found = summary(tmp_path / "r")
    assert (found["device"], found["verdict"]) == ("Apple M1", verdict)
    assert found["baseline"]["name"] == "mx.fast.rms_norm"
    assert found["baseline"]["time_us"] == pytest.approx(200_000, rel=0.01)
    assert found["best"]["speedup"] == pytest.approx(gain, rel=0.01)
    (peer,) = found["best"]["peers"]
    assert peer["speedup"] == pytest.approx(gain * peer["time_us"] / 200_000, rel=0.01)
    assert found["best"]["launch_us"] > 0 < found["best"]["sustained_time_us"]


@pytest.mark.slow
@pytest.mark.emulator
@pytest.mark.usefixtures("made_up_time")
@pytest.mark.parametrize(
    ("format", "library"),
    [
        ("q5_0", "mx.matmul on the matrix dequantised beforehand"),
        ("affine4", "mx.quantized_matmul"),
    ],
)
def test_under_a_made_up_clock_a_quantised_kernel_races_its_library(tmp_path, format, library):
    kernels = catalogue.shipped_kernels(SimulatedMac(), "quant_matmul")
    (source,) = (kernel.source for kernel in kernels if kernel.name == f"few_rows_{format}.py")
    small = source.replace("case.m <= 8", "case.m == 2 and case.n <= 9 and case.k <= 192")
    (tmp_path / "k.py").write_text(small)
    task = ["task=quant_matmul", f"task.format={format}", "task.m=2", "task.n=9", "task.k=192"]
    mac = ["backend=metal_mlx", AS_ON_A_MAC, "+backend.gain=1.5"]
    assert main([*task, *mac, "start=k.py", "budget.trials=1", "run=r"]) == 0
    found = summary(tmp_path / "r")
    assert found["verdict"] == "faster"
    assert library in [each["name"] for each in (found["baseline"], *found["best"]["peers"])]


@pytest.mark.emulator
@pytest.mark.usefixtures("made_up_time")
def test_a_short_batch_is_repeated_until_the_cost_of_evaluating_is_hidden():
    with Lab(SimulatedMac(call_s=0.5e-3, tests_itself=True), JUDGE, compilers=1) as lab:
        candidate = Candidate(Kernel.parse("k.py", PLAIN), {})
        contender = Contender(lab, lab.crew.fresh_worker(), candidate)
        deal = lab.deal(RmsNorm(rows=3, cols=40, dtype="float16"))
        (times,) = timing.Race(lab, deal, [contender]).full()
    calls = round(EVAL_S / (times[0] - 0.5e-3))
    assert times == pytest.approx([0.5e-3 + EVAL_S / calls] * 8)
    assert 16 <= calls <= 20


@pytest.mark.apple_gpu
@pytest.mark.parametrize("task", ["gemm", "softmax", "rmsnorm"])
def test_on_a_mac_a_search_is_timed_and_its_best_py_runs(tmp_path, task):
    done = cli(f"task={task}", "budget.trials=4", "budget.minutes=5", "run=r", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "containment is not in force" not in done.stdout
    found = summary(tmp_path / "r")
    assert found["backend"] == "metal_mlx"
    assert found["verdict"] in ("faster", "tie", "slower")
    arguments, wanted = {
        "gemm": ("x, x", "x @ x"),
        "softmax": ("x", "mx.softmax(x, axis=-1, precise=True)"),
        "rmsnorm": ("x, x[0], 1e-6", "mx.fast.rms_norm(x, x[0], 1e-6)"),
    }[task]
    script = f"""
import mlx.core as mx, best
x = mx.random.normal((67, 67)).astype(mx.float16).T
assert mx.allclose(best.run({arguments}), {wanted}, atol=0.005, rtol=0.01)
"""
    subprocess.run([sys.executable, "-B", "-c", script], cwd=tmp_path / "r", check=True)
