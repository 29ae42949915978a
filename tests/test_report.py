"""The page of a run and of a sweep, and the report command. The judge is scripted."""

import csv
import json
import re
import shutil
import time
from pathlib import Path
from urllib.parse import unquote

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from autoresearch.cli.main import main
from autoresearch.errors import Rejection
from autoresearch.report import table
from autoresearch.report.axis import Axis
from autoresearch.report.chart import progress_chart
from autoresearch.store.sweep import Job, State, keep_command, keep_job
from autoresearch.trial import Status

from . import scripted_judge, test_model, test_whole_model
from .pages import MARKUP, RUN, SOFTMAX, Page, eventful_run, make_night, search, submit
from .scripted_judge import kernel
from .support import ROOT, summary

pytestmark = pytest.mark.usefixtures("scripted_search")
script, gguf_model = test_whole_model.script, test_model.model
SWEEP = Path("s")
PROBLEM = """import torch
class Model(torch.nn.Module):
    def forward(self, x): return x.relu()
def get_inputs(): return [torch.randn(8, 64)]
def get_init_inputs(): return []
"""


def report(folder=RUN):
    return main(["report", f"run={folder}"])


def tsv(folder):
    with (folder / "results.tsv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def configuration(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def repeated():
    assert main([*Page().commands[0], "run=again"]) == 0
    assert Page(Path("again")).text["verdict"] == Page().text["verdict"]
    return configuration(Path("again"))


def at_trial(monkeypatch, number, action):
    quick, seen = scripted_judge.Examiner.quick, []

    def watched(*arguments):
        seen.append(arguments)
        if len(seen) == number:
            action()
        return quick(*arguments)

    monkeypatch.setattr(scripted_judge.Examiner, "quick", watched)


def test_the_page_tells_the_whole_run_and_needs_only_its_folder(capfd):
    eventful_run()
    assert "half a file" in Page().text["lineage"]
    moved = RUN.rename("a b, é")
    (moved / "report.html").unlink()
    capfd.readouterr()
    assert report(moved) == 0
    page = Page(moved)
    verdict = "faster: 3.000× the speed of NumPy (99% interval 2.985 to 3.015, 9 pairs)"
    assert page.text["verdict"] == f"{verdict}."
    assert verdict in capfd.readouterr().out
    assert "2 failed" in page.text["progress"]
    assert "1 GB/s copying" in page.text["roofline"]
    line, _, others = page.text["lineage"].partition("Other rewrites: 4")
    for words in ("rewrite 1 winner", "wider loads", "-SPEED = 1\n", "+SPEED = 3\n"):
        assert words in line
    for words in ("a typo", "skip the tail", "a poor idea", "half a file"):
        assert words in others
    for words in ("compile error", "wrong caught by the full check", "refused never tried"):
        assert words in page.text["failures"]
    assert "7 trials" in page.text["cost"]
    assert [link for link in page.links if not (moved / unquote(link)).is_file()] == ["data:,"]


def test_a_wrong_kernel_never_shows_its_speed():
    search()
    assert submit(kernel(7, fault="full", gains=(1, 1.01, 1.02, 1.03)), "skip the tail") == 1
    assert Page().text["verdict"].startswith("faster: 2.000×")
    assert "2 only timed briefly" in Page().text["progress"]
    assert not re.search(r"7\.\d+×", Page().text[None])
    assert max(float(row["speedup"] or 0) for row in tsv(RUN)) == 2
    assert search(source=kernel(7, fault="full"), run="other") == 1
    assert Page(Path("other")).text["verdict"] == "no kernel has passed the full check, in 1 trial."


def test_the_page_is_provisional_until_the_run_has_finished(monkeypatch, capfd):
    seen = []

    def look_and_stop():
        seen.append(Page().text["verdict"])
        assert report() == 0
        seen.append(Page().text["verdict"])
        raise KeyboardInterrupt

    at_trial(monkeypatch, 3, look_and_stop)
    assert search() == 130
    assert "to follow the run, open r/report.html" in capfd.readouterr().out
    assert [text.endswith("provisional, since the run is still going.") for text in seen] == [1, 1]
    assert Page().text["verdict"].endswith("provisional, since the run did not finish.")
    assert main(Page().commands[1]) == 0
    assert Page().text["verdict"].endswith("9 pairs).")


def test_a_run_that_dies_is_not_left_saying_that_it_runs(monkeypatch):
    at_trial(monkeypatch, 2, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        search()
    assert Page().text["verdict"].endswith("since the run did not finish.")


@pytest.mark.parametrize(
    "words",
    [
        ["seed=7", "task.dtype=float16", "budget.trials=2", "judge.deterministic=true"],
        ["task.rows=[4,8]", "llm.extra={stop:'a, b',top_k:1}", "llm.templates=a ${b}"],
        ["task.shapes=[{rows:2},{rows:3,cols:5}]"],
    ],
)
def test_the_pages_command_repeats_the_run(words):
    Path("a ${b}").mkdir()
    assert search(*words) == 0
    Path("start.py").unlink()
    assert repeated() == configuration(RUN)


def test_it_repeats_a_whole_model_without_the_library(script):
    assert test_whole_model.model("model.prompt=12", "model.phases=decode") == 0
    assert "library=off" in Page().commands[0]
    assert repeated() == configuration(RUN)


def test_it_repeats_a_gguf_file(gguf_model):
    assert gguf_model("tokens=[1,8]") == 0
    assert repeated() == configuration(RUN)


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.parametrize(
    "words",
    [
        ["task=custom", "task.path=level1/7_Relu.py", "task.x_0=[4,16]"],
        ["task=kernelbench", "task.path=.", "task.level=1", "task.problem=7"],
    ],
)
def test_it_repeats_a_users_task_whose_file_has_gone(words):
    Path("level1").mkdir()
    Path("level1/7_Relu.py").write_text(PROBLEM)
    Path("k.py").write_text(kernel(2))
    assert main([*words, "backend=cuda_triton", "start=k.py", f"run={RUN}"]) == 0
    shutil.rmtree("level1")
    expected = configuration(RUN)
    expected["task"]["path"] = str(RUN.absolute() / "custom-task.py")
    assert repeated() == expected


def test_a_proof_that_is_cut_short_claims_nothing(script, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("autoresearch.cli.job.prove", stop)
    assert test_whole_model.model() == 130
    assert Page().text["verdict"].startswith("the model has not been proved")
    assert summary(RUN)["state"] == "stopped"


def test_a_folders_configuration_cannot_put_a_class_in_the_command():
    search()
    stored = configuration(RUN)
    stored["task"]["_target_"], stored["hydra"] = "os.system", {"searchpath": ["."]}
    (RUN / "config.yaml").write_text(yaml.safe_dump(stored))
    assert report() == 0
    assert [word for word in Page().commands[0] if "target" in word or "hydra" in word] == []


def test_text_from_outside_stays_text(monkeypatch, capfd):
    message = f"=1+1\t{MARKUP}\x1b[2J\u202e\nfaster: 9×"
    eventful_run(note=MARKUP)

    def refuse(*_):
        raise Rejection(Status.WRONG, message)

    monkeypatch.setattr(scripted_judge.Examiner, "full", refuse)
    search(run="other")
    shown = capfd.readouterr().out
    assert not {"\x1b", "\u202e"} & set(shown)
    assert "\n    | faster: 9×" in shown
    assert Page().text["lineage"].count(MARKUP) >= 2
    assert f"{MARKUP}\\x1b[2J\\u202e" in Page(Path("other")).text["failures"]
    assert not {"script", "img"} & (Page().tags | Page(Path("other")).tags)
    assert tsv(Path("other"))[0]["message"].startswith("'=1+1 </pre>")


@given(st.lists(st.text('=+-@"\t\r\n ,;\x00\x85\u2028\uff1da1'), min_size=2, max_size=2))
def test_no_cell_is_a_formula_or_leaves_its_place(cells):
    _, row = table.tsv(["a", "b"], [cells]).splitlines()
    (read,) = csv.reader([row], delimiter="\t")
    assert len(read) == 2
    assert not any(cell.strip().startswith(tuple('=+-@"\uff1d')) for cell in read)


@given(st.lists(st.floats(1e-6, 1e9), min_size=1, max_size=3), st.booleans())
def test_an_axis_holds_its_values_and_has_ticks_to_read(values, logarithmic):
    axis = Axis.around(values, logarithmic=logarithmic)
    assert all(axis.low <= value <= axis.high for value in values)
    assert 2 <= len({text for _, text in axis.ticks}) == len(axis.ticks) <= 6


def test_a_lost_source_costs_only_its_diff():
    eventful_run()
    shutil.rmtree(RUN / "kernels")
    assert report() == 0
    assert "Its source or its parent's is missing" in Page().text["lineage"]


def test_the_first_format_opens(monkeypatch):
    monkeypatch.setattr("autoresearch.report.chart.progress_chart", progress_chart)
    shutil.copytree(ROOT / "tests/stored/format-1", RUN)
    assert report() == 0
    assert "the speed of NumPy" in Page().text["verdict"]
    assert (RUN / "progress.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "report needs a run"),
        (["run=nowhere"], "nowhere holds no run and no sweep"),
        (["run=r", "seed=1"], "takes only run=, and not seed"),
        (["run=r"], "summary.json is damaged"),
    ],
)
def test_bad_usage_names_its_cause(words, cause, capfd):
    shutil.copytree(ROOT / "tests/stored/format-1", RUN)
    (RUN / "summary.json").write_text("{")
    assert main(["report", *words]) == 2
    assert cause in capfd.readouterr().err
    assert not Path("nowhere").exists()


def test_ten_thousand_trials_stay_quick():
    make_night(RUN, 10_000)
    start = time.process_time()
    assert report() == 0
    assert time.process_time() - start < 10
    page = (RUN / "report.html").read_text(encoding="utf-8")
    assert len(page) < 8e6
    assert len(tsv(RUN)) == 10_000
    assert page.count("<summary>Diff: ") == 834


def keep_sweep(*jobs):
    """Each job is a value of `key`, a state and a speedup. Its seed is its number."""
    SWEEP.mkdir()
    keep_command(SWEEP, ["-m", "key=a,b", "run=elsewhere"])
    for number, (value, state, speedup) in enumerate(jobs):
        settings = {"task": "gemm", "key": value, "seed": str(number)}
        keep_job(SWEEP, Job(f"#{number}", number, settings, state, f"because of {value}"))
        verdict = "faster" if speedup else "untimed"
        found = {"verdict": verdict, "best": {"speedup": speedup}, "trials": 10 * number}
        (SWEEP / f"#{number}/summary.json").write_text(json.dumps(found))


def test_a_sweep_has_a_row_for_its_seeds_and_counts_only_what_is_done(capfd):
    done = [("a", State.DONE, 2), ("a", State.DONE, 8), ("b", State.DONE, 1.5)]
    rest = [("b", State.FAILED, 99), ("b", State.INTERRUPTED, 99), ("c", State.DONE, None)]
    keep_sweep(*done, *rest, (f"={MARKUP}\n", State.FAILED, None))
    assert report(SWEEP) == 0
    columns = ("key", "jobs", "speedup", "lowest", "highest", "outcome")
    assert [[row[column] for column in columns] for row in tsv(SWEEP)] == [
        ["a", "2", "4.000", "2.000", "8.000", "2 faster"],
        ["b", "3", "1.500", "1.500", "1.500", "1 faster, 1 failed, 1 interrupted"],
        ["c", "1", "", "", "", "1 untimed"],
        [f"'={MARKUP}", "1", "", "", "", "1 failed"],
    ]
    page = Page(SWEEP)
    ending = "key=a has the highest speedup, 4.000× (2.000 to 8.000 over 2 seeds); provisional"
    assert ending in page.text["verdict"]
    assert ending in capfd.readouterr().out
    assert "because of b" in page.text["failures"]
    assert not {"script", "img"} & page.tags
    assert page.commands[:2] == [["-m", "key=a,b"], ["-m", "key=a,b", f"run={SWEEP.absolute()}"]]


def amend(number, **changes):
    file = SWEEP / f"#{number}/summary.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_job_counts_only_while_its_result_stands():
    keep_sweep(*[("a", State.DONE, speedup) for speedup in (2, 99, 99, 99)])
    amend(1, state="stopped")
    amend(2, task="model", model={"proved": False})
    (SWEEP / "#3/summary.json").write_text("{")
    assert report(SWEEP) == 0
    (row,) = tsv(SWEEP)
    assert (row["highest"], row["outcome"]) == ("2.000", "2 interrupted, 1 faster, 1 unproved")
    assert "provisional" in Page(SWEEP).text["verdict"]


def test_jobs_on_different_devices_share_no_row():
    keep_sweep(("a", State.DONE, 1), ("a", State.DONE, 4))
    amend(0, device="H100")
    amend(1, device="T4")
    assert report(SWEEP) == 0
    assert [(row["device"], row["speedup"]) for row in tsv(SWEEP)] == [
        ("T4", "4.000"),
        ("H100", "1.000"),
    ]


def test_a_sweep_says_when_its_leader_is_not_clear():
    keep_sweep(*[(f"/k/{name}.py", State.DONE, x) for name, x in (("a", 1), ("a", 4), ("b", 1.5))])
    assert report(SWEEP) == 0
    assert Page(SWEEP).text["verdict"] == (
        "3 jobs: 3 faster; key=a.py has the highest speedup, 2.000× (1.000 to 4.000 over 2 seeds), "
        "which overlaps 1 other row."
    )


def test_a_sweeps_page_links_its_jobs_and_follows_one_that_went_on():
    Path("k.py").write_text(kernel(1.5))
    assert main(["-m", *SOFTMAX, "start=k.py", "seed=0,1", f"run={SWEEP}"]) == 0
    assert report(SWEEP) == 0
    first, _ = (SWEEP / unquote(link) for link in Page(SWEEP).links if "report.html" in link)
    assert Page(first.parent).text["verdict"].startswith("faster: 1.500×")
    Path("k.py").write_text(kernel(6))
    assert main(["submit", f"run={first.parent}", "kernel=k.py"]) == 0
    assert report(SWEEP) == 0
    assert [(row["speedup"], row["highest"]) for row in tsv(SWEEP)] == [("3.000", "6.000")]
