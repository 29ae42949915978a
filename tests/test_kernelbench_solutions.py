"""Solutions in KernelBench's form, in and out. The problem and the solutions here are our own."""

import runpy

import pytest

from autoresearch import catalogue
from autoresearch.backends.cuda_triton.backend import CudaTriton
from autoresearch.cli import config, custom
from autoresearch.errors import Rejection, UsageError
from autoresearch.judge.contender import Contender
from autoresearch.judge.screen import screen
from autoresearch.kernel import Candidate, Kernel
from autoresearch.kernelbench.solution import as_kernel
from autoresearch.report import fast_p
from autoresearch.store.folder import CONFIG
from autoresearch.tasks.softmax import Softmax
from autoresearch.trial import Status

from .finished_runs import H100, Won, export, finished_run
from .support import cli, summary

pytestmark = pytest.mark.triton

BACKEND = CudaTriton()
PROBLEM = """
import torch
from torch import nn

WIDTH = 6


class Model(nn.Module):
    def __init__(self, features, limit):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(features, WIDTH), nn.BatchNorm1d(WIDTH))
        self.shift = nn.Parameter(torch.randn(1, WIDTH))
        self.limit = limit

    def forward(self, x):
        return (self.layers(x) + self.shift).clamp(max=self.limit)


def get_inputs():
    return [torch.rand(12, 5)]


def get_init_inputs():
    return [5, 0.75]
"""
# Its layers have other names, its shift another shape, and WIDTH another meaning.
SOLUTION = """
import torch
import triton
import triton.language as tl

WIDTH = 128


@triton.jit
def finish(y, shift, limit, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    moved = tl.load(y + at, at < count) + tl.load(shift + at % 6)
    tl.store(y + at, tl.minimum(moved, limit), at < count)


class ModelNew(torch.nn.Module):
    def __init__(self, features, limit):
        super(ModelNew, self).__init__()
        self.dense = torch.nn.Linear(features, 6)
        self.norm = torch.nn.BatchNorm1d(6)
        self.shift = torch.nn.Parameter(torch.randn(6))
        self.limit = limit

    def forward(self, x):
        assert x.is_cuda
        y = self.norm(self.dense(x))
        finish[(triton.cdiv(y.numel(), WIDTH),)](y, self.shift, self.limit, y.numel(), WIDTH)
        return y
"""


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    root = tmp_path_factory.mktemp("copy")
    (root / "level2").mkdir()
    (root / "level2/7_Normed.py").write_text(PROBLEM)
    return root


@pytest.fixture(scope="module")
def keys(copy):
    usual = config.OmegaConf.to_container(
        config.OmegaConf.load(config.CONF / "task/kernelbench.yaml")
    )
    return usual | {"path": str(copy), "level": 2, "problem": 7}


@pytest.fixture(scope="module")
def workload(keys):
    return config.typed("task", *reversed(custom.opened(keys, BACKEND, "float16")))


def kernel_of(source, workload):
    kernel = Kernel.parse("solution.py", catalogue.as_judged(as_kernel(source, workload), BACKEND))
    screen(kernel, BACKEND)
    return kernel


def run_of(path, workload):
    won = Won(workload, kernel_of(SOLUTION, workload), 2, "eager")
    return finished_run(path, BACKEND.name, H100, won)


@pytest.fixture(scope="module")
def call(triton_examiner, workload):
    lab = triton_examiner.lab
    worker = lab.crew.fresh_worker()

    def checked(source):
        contender = Contender(lab, worker, Candidate(kernel_of(source, workload), {}))
        contender.check_call(lab.deal(workload))
        return contender.library_calls

    return checked


def test_a_solution_gets_the_judges_weights_under_its_own_names(call):
    assert "torch's addmm" in call(SOLUTION)


@pytest.mark.parametrize(
    ("old", "new", "status", "reason"),
    [
        (" + tl.load(shift + at % 6)", "", "wrong", "is off in"),
        ("self.norm(self.dense(x))", "self.dense(x)", "wrong", "is off in"),
        ("        return y", "        x.zero_()\n        return y", "wrong", "of its input `x`"),
        ("        return y", "        return torch.empty_like(y)", "wrong", "NaN"),
        (
            "        finish[",
            "        return (y + self.shift).clamp(max=0.75)\n#",
            "refused",
            "no ke",
        ),
        ("WIDTH = 128", "import os", "refused", "solution.py, line 6"),
    ],
    ids=["no shift", "no norm", "changes input", "unwritten", "only the library", "screen"],
)
def test_its_form_is_no_way_around_the_judge(call, old, new, status, reason):
    with pytest.raises(Rejection, match=reason) as caught:
        call(SOLUTION.replace(old, new))
    assert caught.value.status is Status(status)


def test_other_files_and_other_tasks_are_left_alone(workload):
    for source in (f"{SOLUTION}\nrun = None\n", "class ModelNew(:", "class Other: ..."):
        assert as_kernel(source, workload) == source
    assert as_kernel(SOLUTION, Softmax(rows=1, cols=1, dtype="float32")) == SOLUTION


def test_a_winner_exports_as_a_solution_with_the_problems_weights(tmp_path, workload, call):
    torch = pytest.importorskip("torch")
    status, output = export(f"run={run_of(tmp_path / 'run', workload)}", "format=kernelbench")
    assert status == 0, output
    file = tmp_path / "run/export/kernelbench/7_Normed.py"
    assert "autoresearch" not in file.read_text()
    call(file.read_text())  # Its kernel.
    exec(PROBLEM, problem := {})
    results, x = [], torch.rand(12, 5)
    for kind in (problem["Model"], runpy.run_path(str(file))["ModelNew"]):
        torch.manual_seed(1)
        results.append(kind(*problem["get_init_inputs"]())(x))
    assert torch.equal(*results)  # On the host, its fallback.


def test_a_winner_of_another_task_is_not_exported(tmp_path):
    kernel = catalogue.shipped_kernels(BACKEND, "softmax")[0]
    won = Won(Softmax(rows=4, cols=8, dtype="float16"), kernel)
    run = finished_run(tmp_path / "run", BACKEND.name, H100, won)
    status, output = export(f"run={run}", "format=kernelbench")
    assert status == 1
    assert "not a problem in KernelBench's form" in output


def test_a_score_says_which_problems_were_resized(tmp_path, workload):
    runs = [run_of(tmp_path / "a", workload), run_of(tmp_path / "b", workload.resized({"x_0": 9}))]
    for run in runs:
        (run / CONFIG).write_text("task: {name: kernelbench, level: 2}")
    scores, each = fast_p.tables(runs)
    assert scores.title.endswith("; 1 resized")
    assert [(row[1], "resized" in row[2]) for row in each.rows] == [
        ("7_Normed.py", False),
        ("7_Normed.py", True),
    ]


def test_a_run_keeps_to_its_problem(tmp_path, workload, keys):
    run, unsaid = run_of(tmp_path / "run", workload), dict.fromkeys(["path", "level", "problem"])
    for given in (keys, keys | unsaid, keys | {"level": None, "problem": "07"}):
        custom.require_same(run, given, keys)
    with pytest.raises(UsageError, match=r"a run of 7_Normed\.py"):
        custom.require_same(run, keys | unsaid | {"problem": 8}, keys)
    (tmp_path / "level2").mkdir()
    (tmp_path / "level2/7_Normed.py").write_text(PROBLEM.replace("0.75", "0.5"))
    with pytest.raises(UsageError, match="as it was before"):
        custom.require_same(run, keys | {"path": str(tmp_path)}, keys)


@pytest.mark.slow
def test_a_row_of_the_data_set_is_the_same_task_as_its_file(tmp_path, workload, keys):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    row = {"code": PROBLEM, "level": 2, "name": "7_Normed", "problem_id": 7}
    parquet.write_table(pyarrow.Table.from_pylist([row]), table := tmp_path / "level.parquet")
    kind, _ = custom.opened(given := keys | {"path": str(table)}, BACKEND, "float16")
    assert (kind.definition.file, kind.definition.source) == ("7_Normed.py", PROBLEM)
    custom.require_same(run_of(tmp_path / "run", workload), given, keys)


@pytest.mark.slow
def test_a_level_is_swept_scored_worked_on_and_exported(tmp_path, copy):
    (tmp_path / "mine.py").write_text(SOLUTION)
    (tmp_path / "other.py").write_text(SOLUTION.replace("128", "64"))
    level = ["task=kernelbench", f"task.path={copy}", "task.level=2"]
    done = cli("check", *level, "task.problem=7", "task.x_0=9", "kernel=mine.py", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    done = cli("-m", *level, "task.problem=7,8", "start=mine.py", "run=level", cwd=tmp_path)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "fast_1.5" in done.stdout
    assert "fast_1.5" in (tmp_path / "level/report.html").read_text()
    jobs = sorted(job.parent for job in (tmp_path / "level").glob("*/job.json"))
    assert fast_p.tables(jobs)[0].rows[0][1:4] == ("eager", "2", "1")
    (run,) = (job for job in jobs if (job / "summary.json").is_file())
    assert summary(run)["best"]["library_calls"]
    assert "may call for part of the work" in cli("brief", f"run={run}", cwd=tmp_path).stdout
    done = cli("submit", f"run={run}", "kernel=other.py", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert cli("export", "run=level", "format=kernelbench", cwd=tmp_path).returncode == 0
    assert (tmp_path / "level/export/kernelbench/7_Normed.py").is_file()
