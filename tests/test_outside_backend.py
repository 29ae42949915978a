"""examples/cpp_backend: a backend that is no part of the package."""

import json
import os
import shutil

import pytest

from .finished_runs import installed, without_us
from .support import ROOT, cli, summary

EXAMPLE = ROOT / "examples/cpp_backend"
SOFTMAX = ["task=softmax", "backend=cpu_cpp", "task.rows=16", "task.cols=300"]
slow = pytest.mark.slow


@pytest.fixture
def copy(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(EXAMPLE, tmp_path / "my backend", ignore=ignore)


def beside(project):
    return "--config-dir", project / "cpu_cpp/conf"


def succeeds(*words, **keywords):
    done = cli(*words, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_it_searches_from_a_config_dir(tmp_path):
    succeeds(*SOFTMAX, *beside(EXAMPLE), "budget.trials=1", "run=r", cwd=tmp_path)
    found = summary(tmp_path / "r")
    assert (found["backend"], found["best"]["time_us"] > 0) == ("cpu_cpp", True)
    script = (
        "import best, numpy as np; x = np.zeros((2, 4), np.float32); "
        "print(bool(best.kernel_for(x)), best.run(x).max())"
    )
    assert without_us(tmp_path / "r", "-c", script).stdout.split() == ["True", "0.25"]


@slow
def test_once_installed_every_command_knows_it(tmp_path, copy):
    site = installed(copy, tmp_path / "site")
    shutil.rmtree(copy)
    there = {"cwd": tmp_path, "PYTHONPATH": os.pathsep.join([str(ROOT), str(site)])}
    assert "lanes.py" in succeeds("list", **there)
    assert "1 of 1 known kernels" in succeeds("doctor", "backend=cpu_cpp", **there)
    succeeds(*SOFTMAX, "budget.trials=1", "run=r", **there)
    succeeds("run=r", "budget.trials=2", **there)
    succeeds("check", *SOFTMAX, "kernel=r/best.py", **there)
    for words in (["run=r"], ["export", "run=r", "format=package"]):
        lost = cli(*words, cwd=tmp_path)
        assert (lost.returncode, "--config-dir" in lost.stderr) == (2, True), lost.stderr

    succeeds("export", "run=r", "format=package", **there)
    clean = installed(out := tmp_path / "r/export/package", tmp_path / "clean")
    tested = without_us(clean, "-m", "pytest", out / "checks")
    assert tested.returncode == 0, tested.stdout
    assert json.loads(without_us(clean, out / "checks/benchmark.py", "--json").stdout)["time_us"]


@slow
def test_a_launchers_jobs_know_it(tmp_path):
    pytest.importorskip("joblib")
    sweep = ["-m", "seed=0,1", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "run=s"]
    succeeds(*SOFTMAX, *beside(EXAMPLE), "budget.trials=1", *sweep, cwd=tmp_path)
    runs = (path.parent for path in tmp_path.glob("s/*/trials.jsonl"))
    assert [summary(run)["backend"] for run in runs] == ["cpu_cpp"] * 2


@slow
@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("runtime.py", "from .helper", "from absent_toolkit", "No module named 'absent_toolkit'"),
        ("backend.py", "import shutil", "import shutil(", "SyntaxError"),
        ("backend.py", "def arrays", "def array", "CpuCpp lacks arrays"),
        ("backend.py", "priority =", "rank =", "CpuCpp lacks priority"),
        ("backend.py", "(Backend):", ":", "must be derived from"),
        ("backend.py", "@dataclass(frozen=True)", "", "lacks @dataclass"),
        ("backend.py", 'name = "cpu_cpp"', 'name = "cpp"', "must both have the name"),
        ("conf/backend/cpu_cpp.yaml", "default_dtype", "# ", "lacks default_dtype"),
    ],
)
def test_a_broken_one_is_named_and_stops_no_other(tmp_path, copy, file, old, new, message):
    path = copy / "cpu_cpp" / file
    path.write_text(path.read_text().replace(old, new))
    listed = succeeds("list", *beside(copy), cwd=tmp_path)
    assert (message in " ".join(listed.split()), "vectorised.py" in listed) == (True, True), listed
    done = cli(*SOFTMAX, *beside(copy), cwd=tmp_path)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert done.stderr.count("\n") == 1
