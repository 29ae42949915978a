"""Finding KernelBench's problems, and scoring a level. The problems here are our own."""

import http.server
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from autoresearch.errors import UsageError
from autoresearch.kernelbench.problems import find_problem
from autoresearch.report import fast_p
from autoresearch.store.sweep import Job, State, keep_job

from .support import environment

ROWS = [
    {"code": "# one\n", "level": 2, "name": "1_First", "problem_id": 1},
    {"code": "# ten\n", "level": 2, "name": "../10_Tenth", "problem_id": 10},
]


@pytest.fixture
def copy(tmp_path):
    folder = tmp_path / "a copy" / "KernelBench" / "level2"
    folder.mkdir(parents=True)
    for name in ("1_First.py", "10_Tenth.py", "1_First.py~", "README.md"):
        (folder / name).write_text("")
    return tmp_path / "a copy"


@pytest.fixture
def table(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "level.parquet")
    return tmp_path / "level.parquet"


@pytest.mark.parametrize("inside", ["", "KernelBench", "KernelBench/level2"])
def test_a_problem_is_found_by_its_number_from_any_folder_of_a_copy(copy, inside):
    assert find_problem(copy / inside, 2, 1).path.name == "1_First.py"
    assert find_problem(copy / inside, 2, 10).path.name == "10_Tenth.py"


@pytest.mark.parametrize(
    ("inside", "level", "number", "reason"),
    [
        ("", 2, 3, "no problem 3: its numbers go from 1 to 10"),
        ("", 1, 1, "no folder level1"),
        ("KernelBench/level2", 1, 1, "no folder level1"),
        ("", 2, None, "task.problem=19"),
        ("absent", 2, 1, "does not exist"),
        ("KernelBench/level2/1_First.py", 2, 10, "leave out task.level"),
    ],
)
def test_what_is_not_found_is_named(copy, inside, level, number, reason):
    with pytest.raises(UsageError, match=reason):
        find_problem(copy / inside, level, number)


def test_a_runs_copy_stands_for_its_problem(tmp_path):
    (tmp_path / "custom-task.py").write_text("")
    assert find_problem(tmp_path / "custom-task.py", 2, 1).path == tmp_path / "custom-task.py"


def test_two_files_of_one_number_are_not_guessed_between(copy):
    (copy / "KernelBench/level2/01_Mine.py").write_text("")
    with pytest.raises(UsageError, match="same number"):
        find_problem(copy, 2, 1)


def test_a_row_of_the_data_set_is_found_and_its_name_is_no_path(table):
    assert find_problem(table, 2, 10) == (Path("___10_Tenth.py"), "# ten\n")
    with pytest.raises(UsageError, match="it has none at all"):
        find_problem(table, 1, 10)
    table.write_text("version 1 of a large file's pointer")
    with pytest.raises(UsageError, match="not a Parquet file"):
        find_problem(table, 2, 10)


def test_the_data_set_is_fetched_from_the_hub(table, tmp_path):
    pytest.importorskip("huggingface_hub")
    content = table.read_bytes()
    served = "/datasets/ScalingIntelligence/KernelBench/resolve/main/data/level_2-00000-of-00001"

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == f"{served}.parquet" else 404)
            headers = {"ETag": '"1"', "X-Repo-Commit": 40 * "a", "Content-Length": len(content)}
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content * (self.command == "GET"))

        do_HEAD = do_GET

    program = (
        "from autoresearch.kernelbench.problems import find_problem\n"
        "print(find_problem(None, 2, 1).source)\n"
        "find_problem(None, 7, 1)\n"
    )
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = environment(
            HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}",
            HF_HOME=str(tmp_path / "hub"),
            HF_HUB_OFFLINE="0",
            HF_HUB_DISABLE_IMPLICIT_TOKEN="1",
            HF_HUB_DISABLE_TELEMETRY="1",
            no_proxy="127.0.0.1",
        )
        command = [sys.executable, "-c", program]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        hub.shutdown()
    assert done.stdout == "# one\n\n", done.stderr
    assert "UsageError: cannot fetch level 7" in done.stderr


def job(sweep, number, summary=None, **settings):
    settings = {"task": "kernelbench", "task.problem": str(number)} | settings
    name = "-".join(settings.values())
    keep_job(sweep, Job(name, number, settings, State.DONE if summary else State.FAILED))
    if summary:
        (sweep / name / "summary.json").write_text(json.dumps(summary))
    return sweep / name


def result(eager, compiled, **more):
    """Each ratio's interval starts 5% under it. The faster rival is the baseline."""
    ratios = [
        {"name": name, "speedup": ratio, "speedup_low": 0.95 * ratio}
        for ratio, name in sorted([(eager, "eager"), (compiled, "torch.compile")])
    ]
    best = ratios[0] | {"name": None, "peers": ratios[1:]} | more
    return {"verdict": "faster", "baseline": {"name": ratios[0]["name"]}, "best": best}


def test_fast_p_counts_failures_and_no_ties(tmp_path):
    folders = [
        job(tmp_path, 1, result(6.0, 1.7)),
        job(tmp_path, 2, result(1.6, 3.5, library_calls=["torch's mm"], own_share=0.25)),
        job(tmp_path, 3, result(1.01, 0.5)),
        job(tmp_path, 4, {"verdict": None, "baseline": {"name": "eager"}, "best": {}}),
        job(tmp_path, 5),
    ]
    scores, each = fast_p.tables(folders)
    assert scores.columns[5:] == ("fast_1", "fast_1.5", "fast_2", "fast_3", "fast_5")
    assert [row[1:] for row in scores.rows] == [
        ("eager", "5", "3", "3", "40.0%", "40.0%", "20.0%", "20.0%", "20.0%"),
        ("torch.compile", "5", "3", "3", "40.0%", "40.0%", "20.0%", "20.0%", "0.0%"),
    ]
    assert [row[3:] for row in each.rows[:2]] == [
        ("6.000×", "1.700×", "100.0%"),
        ("1.600×", "3.500×", "25.0%"),
    ]


def test_each_setting_of_a_sweep_has_its_own_score(tmp_path):
    untimed = {"verdict": "untimed"}
    folders = [job(tmp_path, 1, result(2, 2), seed="0"), job(tmp_path, 1, untimed, seed="1")]
    rows = fast_p.tables(folders)[0].rows
    assert [(row[0], row[5]) for row in rows[::2]] == [("seed=0", "100.0%"), ("seed=1", "untimed")]


def test_other_sweeps_have_no_score(tmp_path):
    assert fast_p.tables([job(tmp_path, 1, result(2, 2), task="gemm"), tmp_path / "none"]) == []
