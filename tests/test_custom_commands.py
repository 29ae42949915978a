"""A custom task through each command, from a folder that is not the checkout."""

import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

from autoresearch.cli.main import main

from .model_server import ModelServer
from .scripted_judge import kernel, reply
from .support import ROOT, cli, summary, trials

MANUAL = (ROOT / "docs/custom-tasks.md").read_text()
WRITTEN = next(b for b in re.findall(r"```python\n(.*?)```", MANUAL, re.S) if "(Task)" in b)
KERNEL = '''import numpy as np

from autoresearch.backends.cpu_c import c_function

SOURCE = """
#include <stdint.h>
void top(const float *x, const int32_t *lengths, float *y, int64_t rows, int64_t cols, double s) {
    for (int64_t row = 0; row < rows; row++, x += cols) {
        float most = x[0];
        for (int j = 1; j < lengths[row]; j++) most = x[j] > most ? x[j] : most;
        y[row] = s * most;
    }
}
"""


def run(x, lengths, scale):
    y = np.empty(len(x), np.float32)
    c_function(SOURCE, "top")(x, lengths, y, *x.shape, float(scale))
    return y
'''
FILE = Path("my ops, ${v=2}/größte.py")
TASK = ["task=custom", f"task.path={FILE}"]
RUN = Path("r")


@pytest.fixture
def written(scripted_search):
    FILE.parent.mkdir()
    FILE.write_text(WRITTEN)
    Path("start.py").write_text(kernel(0.5, gains=[1, 2, 3]))


def refusal(capsys, *words):
    capsys.readouterr()
    assert main(list(words)) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.slow
def test_the_manuals_task_is_judged_and_timed_and_its_best_file_stands_alone(tmp_path):
    (tmp_path / "op.py").write_text(WRITTEN)
    (tmp_path / "right.py").write_text(KERNEL)
    (tmp_path / "wrong.py").write_text(KERNEL.replace("j < lengths[row]", "j < cols"))
    task = ["task=custom", "task.path=op.py", "task.rows=64"]
    done = cli("submit", *task, "run=r", "kernel=right.py", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    found = summary(tmp_path / "r")
    assert (found["task"], found["backend"], found["baseline"]["name"]) == (
        "custom",
        "cpu_c",
        "eager",
    )
    assert found["best"]["time_us"] > 0
    best = runpy.run_path(str(tmp_path / "r/best.py"))
    for dtype in (np.float32, np.float64):  # The kernel's, and the fallback's.
        x = np.array([[1, 2, 9], [-3, -5, -1]], dtype)
        assert best["run"](x, np.array([2, 3], np.int32), 2.0).tolist() == [4, -2]
    done = cli("check", *task, "kernel=wrong.py", cwd=tmp_path)
    assert (done.returncode, "`y` is off" in done.stdout) == (1, True), done.stdout + done.stderr


def test_a_written_task_may_have_a_constant_that_is_no_float(tmp_path):
    task = WRITTEN.replace('Scalar("scale")', 'Constant("scale", "2")')
    task = task.replace("Scalar,", "Constant,").replace("values.scalar(2, 1, 4)", "2")
    (tmp_path / "op.py").write_text(task)
    (tmp_path / "mine.py").write_text(KERNEL)
    done = cli("check", "task=custom", "task.path=op.py", "kernel=mine.py", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_run_goes_on_from_its_folder_alone(written, capsys):
    assert main([*TASK, "task.cols=100", "start=start.py", "run=first", "budget.trials=1"]) == 0
    assert Path("first/custom-task.py").read_text() == WRITTEN
    shutil.rmtree(FILE.parent)
    Path("first").rename(RUN)
    assert main([f"run={RUN}", "budget.trials=3"]) == 0
    assert {t["workload"] for t in trials(RUN)} == {"custom RaggedMax rows=256 cols=100 float32"}
    assert summary(RUN)["best"]["speedup"] == 1.5

    Path("better.py").write_text(kernel(2))
    assert main(["submit", f"run={RUN}", "kernel=better.py"]) == 0
    assert summary(RUN)["best"]["speedup"] == 2
    capsys.readouterr()
    assert main(["brief", f"run={RUN}", "--json"]) == 0
    told = str(json.loads(capsys.readouterr().out))
    for fact in ("The largest of each row", "`lengths[rows] int32`", "def baseline(x, lengths"):
        assert fact in told
    assert "task.cols=100" in refusal(capsys, f"run={RUN}", "task.cols=101")


def test_a_changed_file_is_another_task_but_a_comment_is_not(written, capsys):
    words = [*TASK, "start=start.py", f"run={RUN}"]
    assert main([*words, "budget.trials=1"]) == 0
    FILE.write_text(f"{WRITTEN}\n# A thought.\n")
    assert main([*words, "budget.trials=2"]) == 0
    FILE.write_text(WRITTEN.replace("large=100", "large=10"))
    assert "as it was before" in refusal(capsys, *words, "budget.trials=3")
    assert main([f"run={RUN}", "budget.trials=3"]) == 0
    assert (len(trials(RUN)), (RUN / "custom-task.py").read_text()) == (3, WRITTEN)
    (RUN / "custom-task.json").unlink()
    assert "has lost its custom-task.json" in refusal(capsys, f"run={RUN}")


@pytest.mark.filterwarnings("ignore::UserWarning:pydantic")
def test_a_model_writes_the_first_kernel_and_a_replay_needs_no_file(written):
    script = [reply(kernel(3, fault="quick")), reply(kernel(1.2)), reply(kernel(1.4))]
    free = ["llm.input_price=0", "llm.output_price=0", "llm.concurrency=1", "budget.replies=3"]
    with ModelServer(script) as server:
        llm = ["llm.model=openai/scripted", f"llm.api_base={server.url}", *free]
        assert main([*TASK, f"run={RUN}", *llm]) == 0
    first, second, third = server.seen
    assert "def baseline(x, lengths, scale)" in first.system
    assert ("SPEED" in first.step, "no such thing" in second.step) == (False, True)
    assert "SPEED = 1.2" in third.step
    shutil.rmtree(FILE.parent)
    assert main([f"replay={RUN}", "run=again"]) == 0
    assert [summary(each)["best"]["speedup"] for each in (RUN, Path("again"))] == [1.4, 1.4]


@pytest.mark.slow
def test_a_list_of_shapes(written):
    assert main([*TASK, "task.rows=[8,16]", "start=start.py", f"run={RUN}", "budget.trials=2"]) == 0
    assert main([f"run={RUN}", "budget.trials=4"]) == 0
    assert [each["sizes"]["rows"] for each in summary(RUN)["workloads"]] == [8, 16]


def test_a_flagged_task_spends_nothing_unless_it_is_forced(written, capsys):
    FILE.write_text(WRITTEN.replace("roundings=1", "roundings=1e6"))
    words = [*TASK, "start=start.py", f"run={RUN}", "budget.trials=1"]
    assert "cannot tell a right kernel from a wrong one" in refusal(capsys, *words)
    assert not RUN.exists()
    assert main([*words, "task.force=true"]) == 0
    assert any("a wrong kernel may pass" in each for each in summary(RUN)["warnings"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["task=custom"], "add task.path=FILE"),
        (["task=custom", "task.path=gone.py"], "is not a file"),
        (["task=custom", "task.path=."], "is not a file"),
        (TASK, "give start=FILE, or llm.model=NAME"),
        ([*TASK, "task.row=3"], "task.rows"),
        ([*TASK, "task.rows=0"], "give 1 or more"),
        ([*TASK, "task.force=maybe"], "true or false"),
        ([*TASK, "task.dtype=int3"], "float16"),
    ],
)
def test_mistakes_are_named(written, capsys, words, cause):
    assert cause in refusal(capsys, *words)


def test_a_syntax_error_has_its_line(written, capsys):
    for text in ("x = 1\ndef (\n", "x = 1\n\0\n"):
        FILE.write_text(text)
        assert "line 2: syntax error" in refusal(capsys, *TASK)


def test_a_file_as_windows_saves_it_is_the_same_task(written):
    assert main([*TASK, "start=start.py", f"run={RUN}", "budget.trials=1"]) == 0
    FILE.write_text(WRITTEN, "utf-8-sig", newline="\r\n")
    assert main([*TASK, "start=start.py", "run=windows", "budget.trials=1"]) == 0
    kept = [(each / "custom-task.json").read_bytes() for each in (RUN, Path("windows"))]
    assert kept[0] == kept[1]


@pytest.mark.triton
def test_the_worked_example(tmp_path):
    files = ["task.path=gated_norm.py", "start=gated_norm_triton.py"]
    for each in files:
        shutil.copy(ROOT / "examples" / each.partition("=")[2], tmp_path)
    done = cli(
        "task=custom",
        *files,
        "task.x_0=4",
        "task.x_1=200",
        "budget.trials=1",
        "run=r",
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert summary(tmp_path / "r")["backend"] == "cuda_triton"
    assert "F.rms_norm(total" in (tmp_path / "r/best.py").read_text()


MODULE = """import torch


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(500, 48, dtype=torch.float16)

    def forward(self, ids, keep, scale, offset):
        rows = self.table(ids) * scale * keep[:, None]
        return {"rows": rows, "top": rows.argmax(-1) + offset}


def example_inputs():
    return torch.randint(500, (6,)), torch.rand(6) < 0.7, 0.5, 3
"""
LOOKUP = """import torch
import triton
import triton.language as tl


@triton.jit
def lookup(ids, keep, table, rows, top, cols, scale, offset, BLOCK: tl.constexpr):
    at, col = tl.program_id(0), tl.arange(0, BLOCK)
    row = tl.load(table + tl.load(ids + at) * cols + col, col < cols).to(tl.float32) * scale
    row = tl.where(tl.load(keep + at), row, 0.0)
    tl.store(rows + at * cols + col, row, col < cols)
    tl.store(top + at, tl.argmax(tl.where(col < cols, row, -float("inf")), 0) + offset)


def run(ids, keep, scale, offset, table):
    count, cols = len(ids), table.shape[1]
    rows, top = table.new_empty(count, cols), torch.empty_like(ids)
    lookup[(count,)](ids, keep, table, rows, top, cols, scale, offset, triton.next_power_of_2(cols))
    return rows, top
"""


@pytest.mark.slow
@pytest.mark.triton
def test_a_module_with_every_kind_of_input_through_the_real_judge(tmp_path):
    torch = pytest.importorskip("torch")
    (tmp_path / "op.py").write_text(MODULE)
    (tmp_path / "right.py").write_text(LOOKUP)
    (tmp_path / "wrong.py").write_text(LOOKUP.replace("* scale", "* 0.5"))
    task = ["task=custom", "task.path=op.py"]
    done = cli("submit", *task, "run=r", "kernel=right.py", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    done = cli("check", *task, "kernel=r/best.py", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    (tmp_path / "op.py").unlink()
    done = cli("submit", "run=r", "kernel=wrong.py", cwd=tmp_path)
    assert (done.returncode, "`out0` is" in done.stdout) == (1, True), done.stdout + done.stderr
    best = runpy.run_path(str(tmp_path / "r/best.py"))
    table = torch.tensor([[1.0, 2.0], [4.0, 3.0]])
    rows, top = best["run"](torch.tensor([1, 0]), torch.tensor([True, True]), 2.0, 10, table)
    assert (rows.tolist(), top.tolist()) == ([[8, 6], [2, 4]], [10, 11])
