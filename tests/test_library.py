"""The kernel library. The judge is scripted, except where it is named."""

import dataclasses
import errno
import json
import os
import random
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import autoresearch
from autoresearch import operation
from autoresearch.backend import Device
from autoresearch.cli.main import main
from autoresearch.errors import Rejection, UsageError
from autoresearch.judge.lab import UNREPEATABLE
from autoresearch.kernel import Kernel
from autoresearch.store.library import VARIABLE, Library, read_entry
from autoresearch.trial import Outcome, Speedup, Status

from . import scripted_judge
from .library_rig import (
    GAINS,
    STORED,
    X,
    change_device,
    empty_library,
    held,
    plant,
    runs_kernel,
    search,
    speeds,
    submit,
)
from .scripted_judge import kernel
from .scripted_model import script_models
from .support import ROOT, SMALL_RMSNORM, cli, environment, records, summary, trials, wait_until


@pytest.fixture
def library(scripted_search, monkeypatch, tmp_path):
    return empty_library(monkeypatch, tmp_path)


def test_a_repeat_search_begins_with_its_earlier_best_and_judges_it_first(library):
    assert speeds(search())[0] == 1
    again = search()
    assert speeds(again)[0] == 1.4
    assert sorted(speeds(again)) == list(GAINS)
    first = records(again / "verdicts.jsonl")[0]
    assert (first["trial"], first["decision"]) == (1, "kept")
    assert first["elapsed_s"] <= trials(again)[1]["elapsed_s"]


def test_a_new_shape_begins_with_the_nearest_winners_whoever_wrote_them(library):
    for rows, speed in {1000: 7, 2: 2, 16: 3, 64: 4}.items():
        plant(speed, rows=rows)
    submit(kernel(5), rows=400)
    run = search(rows=24)
    assert speeds(run)[:5] == [3, 4, 2, 5, 1]
    assert summary(run)["best"]["kernel"] == "rewrite 1 (library)"
    assert held(library)[24] == 5


def test_a_kernel_that_proves_wrong_is_taken_out_at_every_size(library, monkeypatch, capfd):
    plant(9, rows=8)
    plant(9, rows=16)
    honest = scripted_judge.Examiner.full

    def stricter(self, candidate, workload):
        if "SPEED = 9" in candidate.kernel.source:
            raise Rejection(Status.WRONG, "the last row is missing")
        return honest(self, candidate, workload)

    monkeypatch.setattr(scripted_judge.Examiner, "full", stricter)
    assert summary(search())["best"]["speedup"] == 1.4
    assert held(library) == {8: 1.4}
    assert "has proved wrong" in capfd.readouterr().out


def fail(monkeypatch, speed, status, message="it failed"):
    """That kernel's trials."""
    honest = scripted_judge.Examiner.quick

    def quick(self, candidate, *rest):
        doomed = f"SPEED = {speed}" in candidate.kernel.source
        return Outcome(status, message) if doomed else honest(self, candidate, *rest)

    monkeypatch.setattr(scripted_judge.Examiner, "quick", quick)


@pytest.mark.parametrize(
    ("status", "message", "left"),
    [
        (Status.WRONG, "the last row is missing", {8: 1.4}),
        (Status.WRONG, UNREPEATABLE, {8: 9, 16: 9}),
        (Status.REFUSED, "it tampered with the judge", {8: 1.4}),
        (Status.RUNTIME_ERROR, "an illegal memory access", {8: 1.4, 16: 9}),
        (Status.TIMEOUT, "still running", {8: 9, 16: 9}),
    ],
)
def test_a_failure_takes_out_what_it_puts_in_doubt(library, monkeypatch, status, message, left):
    plant(9, rows=8)
    plant(9, rows=16)
    fail(monkeypatch, 9, status, message)
    search("judge.deterministic=true")
    assert held(library) == left


def test_a_search_that_did_not_start_from_the_library_takes_out_too(library, monkeypatch):
    search(rows=16)
    fail(monkeypatch, 1, Status.WRONG)
    assert main(["-m", "task=softmax", "backend=cpu_c", "seed=1"]) == 1
    assert not held(library)


@pytest.mark.parametrize("status", [Status.BAD_MEASUREMENT, Status.TIMEOUT])
def test_a_winner_that_its_own_run_has_dropped_is_not_served(library, monkeypatch, status):
    run = search()

    def full(*_):
        raise Rejection(status, "it failed")

    monkeypatch.setattr(scripted_judge.Examiner, "full", full)
    assert main([f"run={run}"]) == 1
    assert not runs_kernel(autoresearch.load("softmax"))


def test_a_win_that_has_become_a_tie_is_not_served_without_a_closing_measurement(library):
    plant(3)
    (entry,) = library.entries()
    tie = dataclasses.replace(entry.measurement, speedup=Speedup(1, 0.9, 1.1), sustained=None)
    library.offer(dataclasses.replace(entry, measurement=tie))
    assert not runs_kernel(autoresearch.load("softmax"))


def test_a_win_over_an_incumbent_alone_says_nothing_of_the_framework(library, monkeypatch):
    usual = autoresearch.catalogue.baselines
    incumbent = Kernel.parse("ggml", "INCUMBENT = True\ndef run(x): pass")
    monkeypatch.setattr("autoresearch.catalogue.baselines", lambda *a: [*usual(*a), incumbent])
    monkeypatch.setattr(scripted_judge.Examiner, "_library", lambda *_: "ggml")
    plant(3)
    assert not runs_kernel(autoresearch.load("softmax"))


def test_start_and_sweeps_add_to_the_library_and_do_not_start_from_it(library):
    Path("mine.py").write_text(kernel(2))
    search("start=mine.py")
    Path("mine.py").write_text(kernel(0.5))
    assert speeds(search("start=mine.py")) == [0.5]
    assert held(library) == {8: 2}
    sweep = search("-m", "seed=0,1", rows=4)
    jobs = [path.parent for path in sweep.glob("*/trials.jsonl")]
    assert [(speeds(job)[0], max(speeds(job))) for job in jobs] == [(1, 1.4)] * 2
    assert held(library) == {8: 2, 4: 1.4}


def test_a_resume_needs_no_library_and_takes_nothing_new_from_it(library):
    plant(3, rows=16)
    plant(2, rows=64)
    run = search("budget.trials=1")
    library.clear()
    plant(9)
    assert main([f"run={run}", "budget.trials=20"]) == 0
    assert speeds(run)[:2] == [3, 2]
    assert max(speeds(run)) == 3
    assert held(library) == {8: 9}


def test_a_whole_model_starts_from_the_library_and_fills_it(library, monkeypatch):
    script_models(monkeypatch)
    plant(3)
    assert main(["model", "model=org/name", "run=model", "backend=cpu_c"]) == 0
    first = next(each for each in trials(Path("model")) if each["workload"].startswith("softmax"))
    assert first["speedup"] == 3
    assert {entry.task for entry in library.entries()} == {"softmax", "gemm", "rmsnorm"}


def test_a_duel_outranks_an_old_figure(library):
    plant(1.25)
    (entry,) = library.entries()
    lucky = dataclasses.replace(entry.measurement, speedup=Speedup(5, 4.9, 5.1))
    library.offer(dataclasses.replace(entry, measurement=lucky))
    assert held(library) == {8: 5}
    search()
    assert held(library) == {8: 1.4}


def test_an_untimed_winner_is_not_kept(library, monkeypatch):
    plant(2)
    before = [path.read_bytes() for path in library.files()]
    measured = scripted_judge.Findings
    monkeypatch.setattr(scripted_judge, "Findings", lambda *given, **_: measured(*given))
    assert summary(search(rows="[4,8]"))["verdict"] == "untimed"
    assert [path.read_bytes() for path in library.files()] == before


OWN_TASK = """
import dataclasses

import numpy as np

from autoresearch.task import Expected
from autoresearch.tasks.softmax import Softmax


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scaled(Softmax):
    rows: int = 8
    cols: int = 16

    def reference(self, xp, x):
        return (Expected(FACTOR * x, xp.abs(x), 1),)


def baseline(x):
    return np.float32(FACTOR) * x


FACTOR = {}
"""


def own_task(name, factor, *words):
    Path(name).write_text(OWN_TASK.format(factor))
    return ["task=custom", f"task.path={name}", "backend=cpu_c", *words]


def test_a_custom_task_is_known_by_its_code(library, monkeypatch, capfd):
    monkeypatch.setattr("autoresearch.catalogue.shipped_kernels", lambda *_: [])
    change_device(monkeypatch, versions={"numpy": "1"})
    Path("mine.py").write_text(kernel(3))
    assert main(own_task("Twice, mine.py", 2, "start=mine.py", "task.library_calls=true")) == 0
    assert main(own_task("moved.py", "2  # The same code.", "run=again", "task.rows=4")) == 0
    assert speeds(Path("again")) == [3]
    assert main(own_task("other.py", 5)) == 2
    assert "no kernel" in capfd.readouterr().err
    twice, other = (autoresearch.load("custom", path=p) for p in ("Twice, mine.py", "other.py"))
    assert twice(X) is None
    np.testing.assert_array_equal(twice(X[:3]), 2 * X[:3])
    np.testing.assert_array_equal(other(X), 5 * X)
    with pytest.raises(UsageError, match="did you mean 'rows'"):
        autoresearch.load("custom", path="other.py", row=1)
    change_device(monkeypatch, versions={"numpy": "2"})
    with pytest.warns(UserWarning, match="measure it again") as caught:
        np.testing.assert_array_equal(autoresearch.load("custom", path="Twice, mine.py")(X), 2 * X)
    assert main(shlex.split(str(caught[0].message).partition("-m autoresearch")[2])) == 0
    assert autoresearch.load("custom", path="Twice, mine.py")(X) is None


def test_a_winner_of_a_task_that_cannot_judge_is_not_kept(library):
    Path("mine.py").write_text(kernel(3))
    assert main(own_task("zero.py", 0, "start=mine.py", "task.force=true")) == 0
    assert not library.files()
    assert main(["library", "task=custom"]) == 0


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: b"", "damaged"),
        (lambda text: b"\xff\xfe" + text, "damaged"),
        (lambda text: text.replace(b"SPEED = 3", b"SPEED = 4"), "was edited"),
        (lambda text: b'{"format": 2, "entry": "of another kind"}', "newer autoresearch"),
    ],
)
def test_an_entry_that_cannot_be_read_is_passed_over(library, capfd, spoil, reason):
    plant(3)
    (path,) = library.files()
    path.write_bytes(spoil(path.read_bytes()))
    assert not runs_kernel(autoresearch.load("softmax"))
    assert main(["library"]) == 0
    assert reason in capfd.readouterr().out
    plant(2)
    assert held(library) == {8: 2}


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_library_is_still_read_and_only_warns(library, monkeypatch, code):
    plant(1.2)
    write = Path.write_bytes

    def failing(path, content):
        if path.parent != library.path:
            return write(path, content)
        write(path, content[:100])
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", failing)
    run = search()
    assert speeds(run)[0] == 1.2
    (warning,) = summary(run)["warnings"]
    assert f"cannot be changed ({os.strerror(code)})" in warning
    assert held(library) == {8: 1.2}


def test_a_file_in_the_librarys_place_only_warns(library):
    library.path.write_text("mine")
    assert "cannot be changed" in summary(search())["warnings"][0]


def test_it_can_be_seen_moved_turned_off_and_cleared(library, capfd):
    plant(3)
    moved = Path(shutil.move(library.path, "new, place=1"))
    (moved / "notes.json").write_text("mine")
    assert speeds(search(f"library={moved}"))[0] == 3
    assert speeds(search("library=OFF"))[0] == 1
    assert not library.path.exists()
    assert not Path("OFF").exists()
    capfd.readouterr()
    assert main(["library", f"library={moved}"]) == 0
    assert "softmax rows=8 cols=16 float32: faster: 3.000×" in capfd.readouterr().out
    for mistake in ("clear=yes please", "task=sofmax", "clean=true", "library=off"):
        assert main(["library", f"library={moved}", mistake]) == 2
    assert main(["library", f"library={moved}", "task=gemm", "clear=true"]) == 0
    assert Library(moved).files()
    assert main(["library", f"library={moved}", "clear=true"]) == 0
    assert [path.name for path in moved.glob("[!.]*")] == ["notes.json"]


def test_a_folder_may_be_named_like_the_word_that_turns_it_off(library):
    search("library=./off")
    assert Library(Path("off")).files()


def test_where_it_is_by_default(monkeypatch, tmp_path):
    monkeypatch.setenv(VARIABLE, "")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert Library.chosen().path == tmp_path / ".cache/autoresearch/library"
    assert Library.chosen("~/mine").path == tmp_path / "mine"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Library.chosen().path == tmp_path / "autoresearch/library"


def test_tests_and_benchmarks_leave_the_users_library_alone():
    assert Library.chosen() is None
    for path in ROOT.glob("benchmarks/*.py"):
        if '"-m", "autoresearch"' in (text := path.read_text()):
            assert VARIABLE in text or "library=off" in text, path


WRITER = """
import dataclasses, itertools, sys
from pathlib import Path
from autoresearch.store.library import Library
from autoresearch.trial import Speedup
(entry,), own = Library(Path(sys.argv[1])).entries(), int(sys.argv[2])
for step in itertools.count():
    speed = 2 + 3 * step + own
    figures = dataclasses.replace(entry.measurement, speedup=Speedup(speed, speed, speed))
    mine = dataclasses.replace(entry, params={"n": speed}, measurement=figures)
    Library(Path("library")).offer(mine)
    Path(f"{own}.new").write_text(str(speed))
    Path(f"{own}.new").replace(f"{own}.offered")
"""


def test_concurrent_writers_that_are_killed_leave_the_best_whole(tmp_path):
    library, command = Library(tmp_path / "library"), [sys.executable, "-c", WRITER, STORED]
    writers = [subprocess.Popen([*command, own], cwd=tmp_path, env=environment()) for own in "012"]
    seen = [0]

    def watched():
        seen.extend(read_entry(path).params["n"] for path in library.files())
        return len(list(tmp_path.glob("*.offered"))) == 3 and len(set(seen)) > 5

    try:
        wait_until(watched)
    finally:
        for writer in writers:
            time.sleep(random.random() / 50)
            writer.kill()
            writer.wait()
    assert seen == sorted(seen)
    (entry,) = library.entries()
    assert entry.params["n"] >= max(int(path.read_text()) for path in tmp_path.glob("*.offered"))
    (library.path / f".{entry.file_name}.0.draft").touch()
    assert library.clear() == 1
    assert not list(library.path.glob(".*.draft"))


def test_format_1_still_opens(monkeypatch):
    (entry,) = Library(STORED).entries()
    assert [path.name for path in STORED.iterdir()] == [entry.file_name]
    device = Device(entry.device, True, 0, ["float32"], {}, entry.versions)
    monkeypatch.setattr(operation, "_device", lambda _: device)
    loaded, x = autoresearch.load("rmsnorm", library=STORED), np.full((128, 2048), 2, np.float32)
    assert loaded.explain(x, x[0], 0.0).startswith("vectorised.py")
    np.testing.assert_allclose(loaded(x, x[0], 0.0), x, rtol=1e-6)


def test_with_the_real_judge_an_old_entry_is_measured_again_and_then_loaded(tmp_path):
    """Its kernel, if contained, also cannot write to the library."""
    library = Library(tmp_path / "library")
    (entry,) = Library(STORED).entries()
    intruder = library.path / "intruder"
    opening = f'static void __attribute__((constructor)) o(void) {{ fopen("{intruder}", "w"); }}'
    source = entry.source.replace("#include", f"#include <stdio.h>\n{opening}\n#include", 1)
    library.offer(dataclasses.replace(entry, source=source, device="an older processor"))
    words = [*SMALL_RMSNORM, "task.rows=128", "task.cols=2048", "run=r", "budget.trials=1"]
    done = cli(*words, cwd=tmp_path, **{VARIABLE: str(library.path)})
    assert done.returncode == 0, done.stdout + done.stderr
    found = summary(tmp_path / "r")
    assert found["best"]["kernel"] == "vectorised.py (library)"
    assert found["best"]["params"] == entry.params
    assert not intruder.exists() or "no writes" in json.dumps(found["warnings"])
    loaded, x = autoresearch.load("rmsnorm", library=library.path), np.ones((128, 2048), np.float32)
    np.testing.assert_allclose(loaded(3 * x, x[0], 0.0), x, rtol=1e-6)
    assert ("(library)" in loaded.explain(x, x[0], 0.0)) == (found["verdict"] == "faster")
    assert intruder.exists() or found["verdict"] != "faster"  # Here it was not contained.
