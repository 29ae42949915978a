"""One run over a list of shapes, and the `best.py` that dispatches among them."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

from autoresearch import catalogue
from autoresearch.backend import Device
from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.cli import config
from autoresearch.cli.arguments import parse
from autoresearch.cli.launch import launch
from autoresearch.cli.main import main
from autoresearch.errors import Rejection, UsageError
from autoresearch.export.best import Winner, combined, file_text
from autoresearch.judge.screen import screen
from autoresearch.kernel import Candidate, Kernel
from autoresearch.search.delivery import _lost
from autoresearch.search.progress import Champion
from autoresearch.tasks.softmax import Softmax
from autoresearch.trial import Findings, Measurement, Peer, Speedup

from .scripted_judge import kernel
from .support import ROOT, cli, records, summary, trials

RUN = Path("r")
TWO = ["task=softmax", "backend=cpu_c", "task.rows=[2,64]", "task.cols=8", f"run={RUN}"]
SOFTMAX = (ROOT / "backends/cpu_c/kernels/softmax/vectorised.py").read_text()
# It answers with its number, and keeps that in names that any other kernel might use too.
MARKED = """from __future__ import annotations
import numpy as {numpy}
from autoresearch.backends.cpu_c import c_function

max = os = MARK = {mark}
SPACE = {{"add": [0, 10]}}

def supports(case, params):
    return case.cols <= {widest}

def run(x, *, add, mark=MARK):
    return {numpy}.full_like(x, (max + os + mark) / 3 + add)
"""


def shapes_of(*words):
    arguments, built = parse(["backend=cpu_c", *words]), []
    launch(lambda v, _: built.append(config.build(v)), arguments.flags, arguments.overrides)
    return [tuple(workload.sizes.values()) for workload in built[0].workloads]


def softmax(rows, cols):
    return Softmax(rows=rows, cols=cols, dtype="float32")


def test_lists_multiply_shapes_override_and_duplicates_go():
    assert shapes_of("task=softmax", "task.rows=[1,2,1]", "task.cols=[8,4]") == [
        *((1, 8), (1, 4), (2, 8), (2, 4))
    ]
    listed = "task.shapes=[{n:3,k:4}, {m:9,n:5}, {k:4,n:3}]"
    assert shapes_of("task=gemm", listed, "task.m=[1,2]", "task.k=7") == [
        *((1, 3, 4), (2, 3, 4), (9, 5, 7))
    ]


def test_a_size_that_follows_another_does_so_in_each_shape():
    heads = [each[1:3] for each in shapes_of("task=attention", "task.heads=[4,6]")]
    assert heads == [(4, 4), (6, 6)]
    listed = "task.shapes=[{heads:6},{heads:8,kv_heads:2}]"
    assert [each[1:3] for each in shapes_of("task=attention", listed)] == [(6, 6), (8, 2)]


def test_a_file_may_hold_the_list(tmp_path):
    (tmp_path / "task").mkdir()
    text = "defaults: [softmax, _self_]\ncols: 8\nshapes:\n  - {rows: [1, 2]}\n  - rows: 3\n"
    (tmp_path / "task/mine.yaml").write_text(text)
    assert shapes_of("task=mine", "-cd", str(tmp_path)) == [(1, 8), (2, 8), (3, 8)]
    (tmp_path / "task/mine.yaml").write_text(text.partition("\n")[2])
    with pytest.raises(UsageError, match="must name its task"):
        shapes_of("task=mine", "-cd", str(tmp_path))


def test_best_py_takes_each_input_to_the_nearest_winner_that_serves_it(tmp_path):
    first = Kernel.parse("a.py", MARKED.format(numpy="np", mark=1, widest=64))
    second = Kernel.parse("b.py", MARKED.format(numpy="math", mark=2, widest=16))
    winners = [
        Winner(softmax(2, 8), Candidate(first, {"add": 0})),
        Winner(softmax(32, 8), Candidate(second, {"add": 0})),
        Winner(softmax(128, 8), Candidate(second, {"add": 10})),
        Winner(softmax(4096, 8), Candidate(first, {"add": 10}), lost=True),
    ]
    both = combined("best.py", winners, CpuC(), Device("", True, 0, [], {}, {}))
    (tmp_path / "best.py").write_text(text := file_text(both, CpuC(), ["a header"]))
    assert (text.count("full_like"), text.count("def c_function")) == (2, 1)
    screen(catalogue.load_kernel(tmp_path / "best.py", CpuC()), CpuC())
    best = runpy.run_path(str(tmp_path / "best.py"))
    best["c_function"]("void probe(void) {}", "probe")

    def answer(rows, cols, dtype=np.float32, **keywords):
        return best["run"](np.zeros((rows, cols), dtype), **keywords)[0, 0]

    assert [answer(rows, 8) for rows in (2, 32, 128, 4096)] == [1, 2, 12, 1 / 8]
    assert [answer(rows, 8) for rows in (7, 9, 70, 3000)] == [1, 2, 12, 1 / 8]
    assert [answer(32, 32), answer(32, 128), answer(2, 8, np.float64)] == [1, 1 / 128, 1 / 8]
    assert answer(4096, 8, always_kernel=True) == 11


@pytest.mark.parametrize(
    ("over_best", "over_framework", "lost"),
    [(0.9, None, True), (1.0, None, False), (0.8, 0.9, True), (0.8, 1.2, False)],
)
def test_the_framework_takes_a_shape_only_if_it_is_faster(over_best, over_framework, lost):
    def interval(ratio):
        return Speedup(ratio, ratio - 0.01, ratio + 0.01)

    peers = [Peer("eager", 1, interval(over_framework))] if over_framework else []
    measured = Measurement(1, "best", 1, interval(over_best), 9, 1, 1, peers=peers)
    champion = Champion(None, None, None, Findings([], None, None, measurement=measured))
    assert _lost(champion, "eager") == lost


def test_the_combined_file_is_verified_at_each_shape(cpu_examiner):
    right = Kernel.parse("right.py", SOFTMAX)
    wrong = Kernel.parse(
        "wrong.py", SOFTMAX.replace("    return y", "    y[...] = 0\n    return y")
    )
    lab, workloads = cpu_examiner.lab, [softmax(40, 800), softmax(2, 8)]
    winners = [
        Winner(workload, Candidate(each, each.defaults))
        for workload, each in zip(workloads, (right, wrong), strict=True)
    ]
    both = combined("best.py", winners, lab.backend, lab.device)
    as_written = Kernel.parse("best.py", file_text(both, lab.backend, []))
    cpu_examiner.check_at_each(both, as_written, workloads[:1])
    with pytest.raises(Rejection, match="rows=2 cols=8"):
        cpu_examiner.check_at_each(both, as_written, workloads)


@pytest.fixture
def started(scripted_search):
    Path("start.py").write_text(kernel(0.9, gains=[1, 0.9, 0.8]))
    assert main([*TWO, "start=start.py", "budget.trials=2"]) == 0


def submit(source, shape):
    Path("k.py").write_text(source)
    return main(["submit", f"run={RUN}", "kernel=k.py", f"shape={shape}"])


def winners():
    return [(each["best"]["kernel"], each["best"]["runs"]) for each in summary(RUN)["workloads"]]


@pytest.mark.usefixtures("started")
def test_a_list_is_resumed_and_may_not_change(capfd):
    assert [each["sizes"]["rows"] for each in summary(RUN)["workloads"]] == [2, 64]
    assert main([f"run={RUN}", "budget.trials=4"]) == main([*TWO, "budget.trials=9"]) == 0
    assert [each["trials"] for each in summary(RUN)["workloads"]] == [3, 3]
    assert "[rows=64] trial 2" in capfd.readouterr().out
    assert main([f"run={RUN}", "task.rows=[2,64,8]"]) == 2
    assert main([f"run={RUN}", "task.shapes=[{cols:8},{cols:16}]"]) == 2
    assert capfd.readouterr().err.count("only budget, llm and search may change") == 2


@pytest.mark.usefixtures("scripted_search")
def test_however_short_the_budget_each_shape_gets_a_winner():
    Path("start.py").write_text(kernel(1))
    assert main([*TWO, "start=start.py", "budget.minutes=1e-9"]) == 0
    assert winners() == [("start.py", "kernel")] * 2


@pytest.mark.usefixtures("started")
def test_an_agent_says_which_shape(capfd):
    assert submit(kernel(1.2), 2) == 0
    assert winners() == [("start.py", "framework"), ("rewrite 1", "kernel")]
    assert (RUN / "best.py").read_text().count("SPEED = ") == 2
    capfd.readouterr()
    assert main(["brief", f"run={RUN}", "shape=2", "--json"]) == 0
    answer = json.loads(capfd.readouterr().out)
    assert (answer["best"]["name"], len(answer["shapes"])) == ("rewrite 1", 2)
    assert "submit run=r shape=2" in answer["text"]
    assert main(["submit", f"run={RUN}", "kernel=k.py"]) == submit(kernel(2), 3) == 2
    assert "shape=2 is softmax rows=64 cols=8" in capfd.readouterr().err
    assert len(records(RUN / "rewrites.jsonl")) == 1


@pytest.mark.usefixtures("started")
def test_a_winner_that_breaks_the_combined_file_is_left_out():
    assert submit(kernel(1.2, fault="company"), 1) == submit(kernel(1.3, fault="company"), 2) == 0
    assert winners() == [("rewrite 1", "kernel"), ("rewrite 2", None)]
    assert "SPEED = 1.3" not in (RUN / "best.py").read_text()
    assert "rows=64 cols=8 float32 is left out of best.py" in summary(RUN)["warnings"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend", ["cpu_c", pytest.param("cuda_triton", marks=pytest.mark.triton)]
)
def test_check_and_start_accept_the_combined_file(tmp_path, backend):
    keys = [
        "task=softmax",
        f"backend={backend}",
        "task.shapes=[{rows:8,cols:64},{rows:2,cols:40000}]",
    ]
    for words in (
        [*keys, "budget.trials=6", "run=r"],
        ["check", *keys, "kernel=r/best.py"],
        [*keys, "start=r/best.py", "run=again"],
    ):
        done = cli(*words, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
    assert len({trial["workload"] for trial in trials(tmp_path / "again")}) == 2
