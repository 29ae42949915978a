"""The whole loop, from the command line, on real timings."""

import csv
import json
import runpy
import subprocess
import sys

import numpy as np
import pytest

from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.report.publish import publish
from autoresearch.search.loop import Search
from autoresearch.search.progress import Observer
from autoresearch.search.session import Plan
from autoresearch.settings import Budget, SearchSettings
from autoresearch.store.folder import open_run
from autoresearch.tasks.rmsnorm import RmsNorm
from autoresearch.tasks.softmax import Softmax

from .support import JUDGE, ROOT, SMALL_GEMM, SMALL_RMSNORM, cli, summary, trials

ODD_NAME = "a run, größe=${x}"
RMSNORM = (ROOT / "backends/cpu_c/kernels/rmsnorm/vectorised.py").read_text()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("search")
    options = ["task.layout=linear", "task.bias=true", "budget.trials=6", f"run={ODD_NAME}"]
    done = cli(*SMALL_GEMM, *options, cwd=home)
    assert done.returncode == 0, done.stderr
    assert "both run on one thread" in done.stdout
    assert "\x1b" not in done.stdout
    assert [path.name for path in home.iterdir()] == [ODD_NAME]
    return home / ODD_NAME


def test_the_folder_keeps_the_contract(run):
    found = summary(run)
    assert (found["format"], found["task"], found["backend"]) == (1, "gemm", "cpu_c")
    assert found["trials"] == len(trials(run)) == 6
    assert found["baseline"]["name"] == "NumPy"
    best = found["best"]
    assert best["speedup_low"] < best["speedup"] < best["speedup_high"]
    # A median of ratios and a ratio of medians differ on a busy machine, but not twofold.
    assert 0.5 < best["speedup"] * best["time_us"] / found["baseline"]["time_us"] < 2
    verdict = (
        "faster" if best["speedup_low"] > 1 else "slower" if best["speedup_high"] < 1 else "tie"
    )
    assert found["verdict"] == verdict
    assert best["peers"] == []
    for trial in trials(run):
        assert trial["status"] == "ok"
        assert trial["bit_identical"] is True
        assert trial["peak_bytes"] >= 96 * 80 * 4
        assert (run / "kernels" / f"{trial['source_hash']}.py").is_file()
    assert (run / "progress.png").read_bytes().startswith(b"\x89PNG")
    assert "the speed of NumPy" in (run / "report.html").read_text()
    assert len((run / "results.tsv").read_text().splitlines()) == 7
    assert "layout: linear" in (run / "config.yaml").read_text()


def test_best_py_needs_only_its_framework(run):
    script = "import best, numpy, sys; one = numpy.ones((3, 3), 'f'); "
    script += "print(best.run(one, one, one[0]).sum(), 'autoresearch' in sys.modules)"
    done = subprocess.run([sys.executable, "-B", "-c", script], cwd=run, capture_output=True)
    assert done.stdout.split() == [b"36.0", b"False"], done.stderr


@pytest.mark.parametrize(
    ("m", "change", "by_kernel"),
    [
        (37, lambda a: a, True),
        (0, lambda a: a, False),
        (37, np.asfortranarray, False),
        (37, lambda a: a.astype(np.float64), False),
    ],
)
def test_best_py_is_right_for_any_input(run, m, change, by_kernel):
    best = runpy.run_path(str(run / "best.py"))["run"]
    framework, calls = best.__globals__["_best_framework"], []
    best.__globals__["_best_framework"] = lambda *a, **k: calls.append(1) or framework(*a, **k)
    a, b, bias = (np.random.default_rng(0).random(s, np.float32) for s in ((m, 9), (5, 9), 5))
    np.testing.assert_allclose(best(change(a), b, bias), a @ b.T + bias, rtol=1e-5)
    assert bool(calls) != by_kernel
    with pytest.raises(ValueError, match="mismatch"):
        best(a, b[:, :8].copy(), bias)


def test_check_and_start_accept_best_py(run, tmp_path):
    options = [*SMALL_GEMM, "task.layout=linear", "task.bias=true"]
    checked = cli("check", *options, f"kernel={run / 'best.py'}", cwd=tmp_path)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    assert "correct; " in checked.stdout
    assert not list(tmp_path.iterdir())
    started = cli(*options, f"start={run / 'best.py'}", "run=again", cwd=tmp_path)
    assert "nothing is left to try" in started.stdout, started.stderr
    one = np.ones((2, 2), np.float32)
    assert runpy.run_path(str(tmp_path / "again/best.py"))["run"](one, one, one[0]).sum() == 12
    other = cli("check", *SMALL_GEMM, f"kernel={run / 'best.py'}", cwd=tmp_path)
    assert other.returncode == 2
    assert "built for task.layout=linear" in other.stderr


def test_a_kernel_that_only_the_full_tier_catches_never_wins(tmp_path):
    (tmp_path / "k.py").write_text(RMSNORM.replace("sum / cols + eps", "sum / cols + 1e-6"))
    done = cli(*SMALL_RMSNORM, "start=k.py", "run=r", cwd=tmp_path)
    assert done.returncode == 1
    assert {trial["status"] for trial in trials(tmp_path / "r")} == {"ok"}
    assert summary(tmp_path / "r")["verdict"] is None
    assert not (tmp_path / "r/best.py").exists()
    checked = cli("check", *SMALL_RMSNORM, "kernel=k.py", cwd=tmp_path)
    assert checked.returncode == 1
    assert "wrong: rmsnorm rows=32 cols=512 float32, small inputs, eps=" in checked.stdout


def test_each_fault_costs_one_trial_and_its_text_stays_text(tmp_path):
    faults = """
    if lanes == 16:
        raise ValueError("<script>alert(1)</script>\\x1b[2J\\t[bold]")
    while lanes == 64:
        pass
    if lanes == 128:
        c_function("void crash(int *p) { *p = 1; }", "crash")(None)
    y = np.empty_like(x)"""
    (tmp_path / "=1+1.py").write_text(RMSNORM.replace("\n    y = np.empty_like(x)", faults))
    limits = ["judge.call_seconds=5", "judge.compile_seconds=5"]
    done = cli(*SMALL_RMSNORM, *limits, "start==1+1.py", "run=r", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    statuses = {trial["params"]["lanes"]: trial["status"] for trial in trials(tmp_path / "r")}
    assert statuses == {32: "ok", 16: "runtime_error", 64: "timeout", 128: "crashed", 8: "ok"}
    assert "\x1b" not in done.stdout
    assert "[bold]" in done.stdout
    assert "<script>" not in (tmp_path / "r/report.html").read_text()
    with (tmp_path / "r/results.tsv").open() as table:
        assert [row["kernel"] for row in csv.DictReader(table, delimiter="\t")] == ["'=1+1.py"] * 5


def test_the_user_can_require_identical_bits(tmp_path):
    wobble = "static int calls; float scale = (1 + 2e-7f * (calls++ % 5)) /"
    (tmp_path / "k.py").write_text(RMSNORM.replace("float scale = 1 /", wobble))
    check = ["check", *SMALL_RMSNORM, "kernel=k.py"]
    assert "repeats not bit-identical" in cli(*check, cwd=tmp_path).stdout
    strict = cli(*check, "judge.deterministic=true", cwd=tmp_path)
    assert strict.returncode == 1
    assert "different bits" in strict.stdout


def test_one_budget_is_shared_among_several_workloads(tmp_path):
    workloads = (
        RmsNorm(rows=8, cols=256, dtype="float32"),
        Softmax(rows=8, cols=256, dtype="float32"),
    )
    plan = Plan(CpuC(), workloads, Budget(5, 4), SearchSettings(6, 1.5, 3, 1, 12, 48), JUDGE, 0, "")
    with open_run(tmp_path) as folder:
        Search(plan, folder, Observer(), lambda result, _: publish(folder, result)).run()
    assert {trial["workload"] for trial in trials(tmp_path)} == {w.label for w in workloads}
    found = summary(tmp_path)
    assert found["trials"] == 4
    assert [each["task"] for each in found["workloads"]] == ["rmsnorm", "softmax"]
    for each in found["workloads"]:
        best, copy = each["best"], each["best"]["copy"]
        assert (tmp_path / best["file"]).is_file()
        assert copy["bytes_per_s"] * copy["time_us"] / 1e6 == pytest.approx(2 * 8 * 256 * 4)
        # The two times come from different races, on shared cores.
        assert 1 / 10 < copy["share"] * best["time_us"] / copy["time_us"] < 10


@pytest.mark.no_gpu
def test_without_a_card_it_checks_and_never_shows_a_time(tmp_path):
    done = cli("task=gemm", "backend=cuda_triton", "budget.trials=3", "run=r", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Nothing is timed" in done.stdout
    found = summary(tmp_path / "r")
    assert found["verdict"] == "untimed"
    assert found["baseline"]["time_us"] is found["best"]["time_us"] is None
    for trial in trials(tmp_path / "r"):
        assert trial["time_us"] is trial["speedup"] is None
        assert trial["resources"]["registers"] > 0 < trial["resources"]["shared_bytes"]
    assert "µs" not in done.stdout


@pytest.mark.gpu
def test_on_a_card_best_py_serves_its_range_and_torch_the_rest(tmp_path):
    import torch

    sizes = ["task.m=512", "task.n=512", "task.k=512"]
    done = cli("task=gemm", *sizes, "budget.trials=9", "run=r", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    found = summary(tmp_path / "r")
    assert (found["backend"], found["dtype"]) == ("cuda_triton", "float16")
    assert found["best"]["launch_us"] > 0 < found["best"]["sustained_time_us"]
    assert json.dumps(found["libraries"]).count("time_us") == 2
    best = runpy.run_path(str(tmp_path / "r/best.py"))["run"]
    for m, n, k, dtype in [(300, 64, 96, "half"), (3, 7, 5, "half"), (8, 8, 8, "float")]:
        a, b = (
            torch.randn(s, device="cuda", dtype=getattr(torch, dtype)) for s in ((m, k), (k, n))
        )
        torch.testing.assert_close(best(a, b), a @ b, atol=0.02, rtol=0.01)
        torch.testing.assert_close(best(b.T, a.T), b.T @ a.T)
    assert best(a.half().requires_grad_(), b.half()).requires_grad
