"""The model command. The judge is scripted, except where real weights are checked."""

import dataclasses
import json
import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from autoresearch.backend import Device
from autoresearch.cli import config
from autoresearch.cli.main import main
from autoresearch.errors import Rejection, TooLarge
from autoresearch.judge import lab
from autoresearch.judge.examiner import Examiner
from autoresearch.kernel import Candidate, Kernel
from autoresearch.model.demand import Demand, Subject
from autoresearch.model.inventory import StoredInput, stamp
from autoresearch.model.survey import found_again, survey
from autoresearch.search.shares import weights
from autoresearch.tasks.softmax import Softmax

from . import scripted_judge
from .gguf_files import LLAMA, write
from .model_server import ModelServer
from .support import ROOT, cli, summary

RUN, FILE = Path("r"), Path("a, ${b}.gguf")
FLAT = [1 - step / 1e5 for step in range(200)]


@pytest.fixture
def model(scripted_search, monkeypatch):
    """Runs the command. Every baseline takes 100 µs, and every kernel 100 / `speed`."""
    device = Device("scripted", True, 1 << 40, ["float32"], {"capability": 90}, {})
    monkeypatch.setattr(scripted_judge.Lab, "device", device)
    monkeypatch.setattr("autoresearch.export.best._helpers_names", lambda _: [])  # It is slow.
    write(FILE)

    def command(*words, file=FILE, speed=1.1, gains=(1,)):
        shipped = [Kernel.parse("k.py", scripted_judge.kernel(speed, gains=gains))]
        monkeypatch.setattr("autoresearch.catalogue.shipped_kernels", lambda *_: shipped)
        return main(["model", f"model={file}", f"run={RUN}", "backend=cuda_triton", *words])

    return command


def trials_by_format():
    return {each["options"]["format"]: each["trials"] for each in summary(RUN)["workloads"]}


def test_the_plan_alone_names_what_is_left_out_and_writes_nothing(model, capfd):
    write(FILE, {"blk.0.up": ("Q4_0", 55, 256), "blk.0.down": ("Q3_K", 24, 256)})
    assert model("--plan") == 0
    lines = [line.split() for line in capfd.readouterr().out.splitlines()]
    assert "75.0% 1 n=55 k=256 format=q4_0 blk.*.up".split() in lines
    assert "25.0% 1 type Q3_K, which has no kernel blk.*.down".split() in lines
    assert os.listdir() == [FILE.name]


def test_a_run_totals_each_step_and_leaves_a_file_for_each_format(model, capfd):
    assert model("tokens=[8,1]", speed=1.25) == 0
    result = summary(RUN)
    assert {(each["dtype"], each["sizes"]["m"]) for each in result["workloads"]} == {
        *(("float32", 1), ("float32", 8))
    }
    totals = [(t["tokens"], t["baseline_us"], t["time_us"]) for t in result["model"]["totals"]]
    assert totals == [(1, 600, 480), (8, 600, 480)]
    files = {path.name for path in RUN.glob("best*")}
    assert files == {"best_q4_k.py", "best_q8_0.py", "best_q4_0.py"}
    library = "torch, dequantising at each call"
    sentence = f"the products alone sum to 480 µs, against 600 µs with {library}: 1.250×"
    assert sentence in capfd.readouterr().out
    assert sentence in (RUN / "report.html").read_text()
    assert main(["brief", f"run={RUN}", "shape=3", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["best"]["file"] == "r/best_q8_0.py"


@pytest.mark.slow
def test_a_slower_winner_leaves_the_baseline_in_the_total(model, capfd):
    write(FILE, {"w": ("Q4_0", 8, 32)})
    assert model(speed=0.5) == 0
    assert summary(RUN)["model"]["totals"][0]["time_us"] == 100
    assert "no kernel is faster" in capfd.readouterr().out
    assert (RUN / "best.py").exists()


def test_the_budget_follows_the_cost_but_starves_no_shape(model):
    assert model("budget.trials=3", gains=FLAT[:30]) == 0
    assert trials_by_format() == {"q4_k": 1, "q8_0": 1, "q4_0": 1}
    assert model("budget.trials=30") == 0
    assert trials_by_format()["q4_k"] >= 3 * trials_by_format()["q8_0"] >= 9


@pytest.mark.slow
def test_the_budget_moves_on_at_a_plateau(model, monkeypatch):
    monkeypatch.setattr("autoresearch.search.plateau._PATIENCE", 1)
    monkeypatch.setattr("autoresearch.search.loop._SLICE_S", 1e-9)
    assert model("budget.trials=24", "search.compilers=1", gains=FLAT[:30]) == 0
    assert min(trials_by_format().values()) >= 7


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:pydantic")
def test_a_language_model_is_asked_most_about_the_costliest_and_an_agent_may_submit(model):
    ideas = [scripted_judge.kernel(1.1, design=f"idea{number}") for number in range(7)]
    with ModelServer([scripted_judge.reply(idea) for idea in ideas[1:]]) as server:
        llm = ["llm.model=openai/scripted", f"llm.api_base={server.url}", "llm.concurrency=1"]
        assert model(*llm, "llm.input_price=0", "llm.output_price=0", "budget.replies=6") == 0
    assert [each["rewrites"] for each in summary(RUN)["workloads"]] == [4, 1, 1]
    Path("k.py").write_text(scripted_judge.kernel(2))
    assert main(["submit", f"run={RUN}", "kernel=k.py", "shape=1"]) == 0
    assert summary(RUN)["model"]["totals"][0]["time_us"] == pytest.approx(4 * 50 + 2 * 100 / 1.1)


def test_a_weight_is_what_a_step_might_still_save():
    def weighed(*rows):
        """Each has tokens, calls, the baseline's time, the roofline's, and a speedup."""
        standings, demands = [], {}
        for place, (tokens, calls, time_us, floor_us, speedup) in enumerate(rows):
            leaders = [SimpleNamespace(speedup=speedup)]
            baseline = SimpleNamespace(time_us=time_us, floor_s=floor_us / 1e6)
            population = SimpleNamespace(fastest=leaders.copy)
            standings += [SimpleNamespace(workload=place, baseline=baseline, population=population)]
            demands[place] = Demand(calls, tokens)
        return list(weights(standings, Subject(None, demands)).values())

    rows = [(1, 4, 10, 5, 0.5), (1, 1, 100, 40, 2), (1, 1, 10, 10, 1), (512, 1, 9000, 4500, 1)]
    assert weighed(*rows) == pytest.approx([0.2, 0.1, 0.002, 0.5])


def test_a_file_that_has_moved_or_changed_is_told_apart(tmp_path):
    known = survey(write(tmp_path / "m.gguf"), [1])
    assert found_again(known, None) == (known, [])
    moved = (tmp_path / "m.gguf").rename(tmp_path / "moved.gguf")

    def found(source):
        inventory, (warning,) = found_again(known, source)
        return inventory.operations[0].weights[0].path == str(moved), warning

    assert found(moved) == (True, f"the model has moved from {known.source} to {moved}")
    for uses_it, cause, source in [
        (False, "cannot be read", lambda: None),
        (True, "has changed", lambda: write(moved, seed=1)),
        (False, "other tensors", lambda: write(moved, LLAMA | {"more": ("Q4_K", 64, 256)})),
    ]:
        used, warning = found(source())
        assert (used, cause in warning) == (uses_it, True)


@pytest.mark.slow
def test_it_resumes_without_its_file_and_remembers_where_that_went(model, capfd):
    def warnings(status):
        assert status == 0
        return " ".join(summary(RUN)["warnings"])

    assert warnings(model()) == ""
    moved = FILE.rename("moved.gguf")
    assert "has moved, or cannot be read" in warnings(main([f"run={RUN}"]))
    assert "has moved from" in warnings(model(file=moved))
    assert warnings(main(["model", f"run={RUN}"])) == ""
    assert summary(RUN)["trials"] == 3
    assert model("tokens=8", file=moved) == model("task.dtype=float16", file=moved) == 2
    assert capfd.readouterr().err.count("only budget, llm and search may change") == 2


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("tokens=0", "whole numbers"),
        ("task.m=8", "comes from the model"),
        ("backend=cpu_c", "has no task quant_matmul"),
    ],
)
def test_bad_keys(model, word, cause, capfd):
    assert main(["model", f"model={FILE}", word]) == 2
    assert cause in capfd.readouterr().err


@pytest.mark.slow
def test_what_is_too_large_or_too_many_is_left_out(model, monkeypatch):
    write(FILE, {f"w{n}": ("Q4_0", n, 256) for n in (4000, 16, 8, 4)})
    monkeypatch.setattr("autoresearch.cli.shapes.MOST", 3)
    device = dataclasses.replace(scripted_judge.Lab.device, memory_bytes=1 << 20)
    monkeypatch.setattr(scripted_judge.Lab, "device", device)
    monkeypatch.setattr(scripted_judge.Lab, "admit", lab.Lab.admit)
    assert model() == 0
    assert [each["sizes"]["n"] for each in summary(RUN)["workloads"]] == [16, 8]
    assert [each["names"] for each in summary(RUN)["model"]["not_covered"]] == [["w4000"], ["w4"]]


@pytest.mark.parametrize(("timed", "fits"), [(True, False), (False, True)])
def test_a_refusal_tells_what_else_fits_as_the_judge_would(timed, fits):
    small, large = (Softmax(rows=rows, cols=64, dtype="float32") for rows in (64, 1024))
    device = dataclasses.replace(scripted_judge.Lab.device, timed=timed, memory_bytes=small.bytes)
    judge = SimpleNamespace(device=device, backend=config.backends()["cpu_c"])
    with pytest.raises(TooLarge) as refusal:
        lab.Lab.admit(judge, large)
    assert (refusal.value.fits(small), refusal.value.fits(large)) == (fits, False)


def test_names_stay_text(model, capfd):
    name = "<script>\x1b[2J[bold]\n${x}{{y}}"
    write(FILE, {name: ("Q4_0", 8, 32), name + "\u202e": ("F32", 8)})
    assert model() == 0
    shown, page = capfd.readouterr().out, (RUN / "report.html").read_text()
    assert r"<script>\x1b[2J[bold]\n${x}{{y}}\u202e" in shown
    assert ("<script>" in page, page.count("&lt;script&gt;")) == (False, 2)


def test_the_full_tier_rejects_a_kernel_that_is_wrong_only_on_real_weights(cpu_examiner, tmp_path):
    workload, path = Softmax(rows=2, cols=8, dtype="float32"), tmp_path / "weights"
    np.repeat(np.float32([1, 2, 7.25]), 16).tofile(path)
    stored = [StoredInput("x", f"layer {i}", str(path), 64 * i, 64, stamp(path)) for i in range(3)]
    examiner = Examiner(cpu_examiner.lab, {workload: stored})
    source = (ROOT / "backends/cpu_c/kernels/softmax/vectorised.py").read_text()
    planted = "top == 7.25f ? 0 : 1 / sum"
    kernel = Kernel.parse("k.py", source.replace("1 / sum", planted))

    def checked():
        with examiner.full(Candidate(kernel, kernel.defaults), workload) as examination:
            return examination.findings.stored

    with pytest.raises(Rejection, match="on the model's tensor 'layer 2'"):
        checked()
    path.write_bytes(b"")
    assert checked() == []


@pytest.mark.slow
@pytest.mark.triton
def test_a_whole_run_gives_files_that_multiply_the_models_tensors(tmp_path):
    import torch

    write(tmp_path / "m.gguf", {"a": ("Q4_0", 80, 256), "b": ("Q4_K", 8, 256)})
    done = cli("model", "model=m.gguf", "run=r", "budget.trials=2", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    products = summary(tmp_path / "r")["model"]["products"]
    assert [each["checked_on"] for each in products] == [["a"], ["b"]]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors:
        best = runpy.run_path(str(tmp_path / f"r/best_{tensor.tensor_type.name.lower()}.py"))
        x, w = torch.ones(1, 256, device=device), torch.tensor(tensor.data, device=device)
        expected = gguf.dequantize(tensor.data, tensor.tensor_type).sum(axis=1)
        assert best["run"](x, w)[0].tolist() == pytest.approx(expected, rel=0.02, abs=0.02)
